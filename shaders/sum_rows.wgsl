// Sums over tokens, for the gradient of a vector, in two passes with a fixed order.
//
// partial  dy [T, parts C] to partial [parts T / 64, C] f32. For a norm's gain, dy is multiplied
//          by the normalised x, with x and stats as in norm.wgsl
// total    adds all of partial [rows, C] to sum [1, C] f32; rows <= 32768

@compute @workgroup_size(32)
fn main(@builtin(global_invocation_id) id: vec3<u32>, @builtin(workgroup_id) group: vec3<u32>) {
    if id.x >= args.quads {
        return;
    }
    var sum = vec4(0.0);
{% if pass == "partial" %}
    for (var row = group.y * 64u; row < min(group.y * 64u + 64u, args.rows); row++) {
  {% if "x" in bound %}
        let stats = load_stats(row, group.z);
        let quad = group.z * args.quads + id.x;
        sum = fma(load_dy(row, quad), (load_x(row, quad) - stats.y) * stats.x, sum);
  {% else %}
        sum += load_dy(row, id.x);
  {% endif %}
    }
    store_partial(group.y * args.parts + group.z, id.x, sum);
{% else %}
    for (var row = 0u; row < args.rows; row++) {
        sum += load_partial(row, id.x);
    }
    store_sum(0u, id.x, load_sum(0u, id.x) + sum);
{% endif %}
}
