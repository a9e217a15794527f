// Sums over tokens, for the gradient of a vector, in two passes with a fixed order.
//
// partial  dy [T, parts C] to partial [parts T / 64, C] f32. For a norm's gain, dy is multiplied
//          by the normalised x, with x and stats as in norm.wgsl
// total    adds all of partial [rows, C] to sum [1, C] f32; rows <= 32768

@compute @workgroup_size(32)
fn main(@builtin(global_invocation_id) id: vec3<u32>, @builtin(workgroup_id) group: vec3<u32>) {
{% if pass == "partial" %}
    // An invocation sums `each` quads, and eight neighbours share one unbroken run of them.
    let first = id.x / 8u * {{ 8 * each }}u + id.x % 8u;
    if first >= args.quads {
        return;
    }
  {% for e in range(each) %}
    var sum{{ e }} = vec4(0.0);
  {% endfor %}
    for (var row = group.y * 64u; row < min(group.y * 64u + 64u, args.rows); row++) {
  {% if "x" in bound %}
        let stats = load_stats(row, group.z);
  {% endif %}
  {% for e in range(each) %}
        if first + {{ 8 * e }}u < args.quads {
            let quad = group.z * args.quads + first + {{ 8 * e }}u;
    {% if "x" in bound %}
            sum{{ e }} = fma(load_dy(row, quad), (load_x(row, quad) - stats.y) * stats.x, sum{{ e }});
    {% else %}
            sum{{ e }} += load_dy(row, quad);
    {% endif %}
        }
  {% endfor %}
    }
  {% for e in range(each) %}
    if first + {{ 8 * e }}u < args.quads {
        store_partial(group.y * args.parts + group.z, first + {{ 8 * e }}u, sum{{ e }});
    }
  {% endfor %}
{% else %}
    if id.x >= args.quads {
        return;
    }
    var sum = vec4(0.0);
    for (var row = 0u; row < args.rows; row++) {
        sum += load_partial(row, id.x);
    }
    store_sum(0u, id.x, load_sum(0u, id.x) + sum);
{% endif %}
}
