// y = silu(gate) up.
//
// x, dx  [T, 2 C] in any precision: the gate, then up
// y, dy  [T, C]

fn sigmoid(x: vec4<f32>) -> vec4<f32> {
    // The argument stays at or below 0, so nothing overflows.
    let small = exp(-abs(x));
    return select(small, vec4(1.0), x >= vec4(0.0)) / (1.0 + small);
}

@compute @workgroup_size(16, 16)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.y >= args.rows || id.x >= args.quads {
        return;
    }
    let gate = load_x(id.y, id.x);
    let up = load_x(id.y, args.quads + id.x);
    let open = sigmoid(gate);
{% if pass == "forward" %}
    store_y(id.y, id.x, gate * open * up);
{% else %}
    let dy = load_dy(id.y, id.x);
    store_dx(id.y, id.x, dy * up * open * (1.0 + gate * (1.0 - open)));
    store_dx(id.y, args.quads + id.x, dy * gate * open);
{% endif %}
    report_overflow();
}
