// The two ends of a gradient reduction. Dividing partly before the sum and partly after it keeps
// both large and tiny gradients inside a 16-bit wire's range. A factor of 1 is left out.
//
// gradient  [rows] quads, f32
// wire      [rows] quads, f32, f16 or bf16
//
// pre   wire = gradient before
// post  gradient = (gradient before + wire) after: the owner adds its own share in f32, to the sum
//       of the others. Without a wire it only scales

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= args.rows {
        return;
    }
    let own = load_gradient(id.x, 0u){% if scales_before %} * args.before{% endif %};
{% if pass == "pre" %}
    store_wire(id.x, 0u, own);
{% else %}
    let sum = own{% if "wire" in bound %} + load_wire(id.x, 0u){% endif %};
    store_gradient(id.x, 0u, sum{% if scales_after %} * args.after{% endif %});
{% endif %}
    report_overflow();
}
