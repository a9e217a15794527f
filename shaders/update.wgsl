// Unscaling, clipping and the optimizer's update in one pass: AdamW when moments are bound, else
// SGD, both as PyTorch defines them.
//
// gradient, master, first, second  [rows] quads, f32
// working                          the same, in the precision that layers read; left out where
//                                  they read the master itself
// gradient_factor   the clip factor over the loss scale
// decay             learning rate times weight decay
// rate              the learning rate; for AdamW, over the first moment's bias correction
// blend1, blend2    1 - beta
// second_factor     1 over the root of the second moment's bias correction
// commit            0 writes only `working`. It is an argument, so that a provisional update and
//                   the one that follows it are the same compiled code and give the same bits

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= args.rows {
        return;
    }
    let gradient = load_gradient(id.x, 0u) * args.gradient_factor;
{% if "first" in bound %}
    var first = load_first(id.x, 0u);
    var second = load_second(id.x, 0u);
    first = fma(gradient - first, vec4(args.blend1), first);
    second = fma(gradient * gradient - second, vec4(args.blend2), second);
    if args.commit != 0u {
        store_first(id.x, 0u, first);
        store_second(id.x, 0u, second);
    }
    // The floor keeps padding at zero when eps is 0.
    let direction = first / max(fma(sqrt(second), vec4(args.second_factor), vec4(args.eps)), vec4(1e-30));
{% else %}
    let direction = gradient;
{% endif %}
    // One subtraction, because 1 - decay would round a small decay away.
    let before = load_master(id.x, 0u);
    let after = before - fma(before, vec4(args.decay), direction * args.rate);
    if args.commit != 0u {
        store_master(id.x, 0u, after);
    }
{% if "working" in bound %}
    store_working(id.x, 0u, after);
{% endif %}
    report_overflow();
}
