// The plainest product, one number of c at a time: the yardstick of the benchmark.
// Shapes are in matmul_common.wgsl.

// Loading a whole quad for one number would make it slower than the textbook kernel.
{% for name in ["a", "b"] %}
fn number_{{ name }}(row: u32, col: u32) -> f32 {
    let quad = args.{{ name }}_offset + row * args.{{ name }}_stride + col / 4u;
  {% if tensors[0].dtype == "f16" %}
    let pair = unpack2x16float({{ name }}_quads[quad][col / 2u % 2u]);
    return select(pair.x, pair.y, col % 2u == 1u);
  {% else %}
    return {{ name }}_quads[quad][col % 4u];
  {% endif %}
}
{% endfor %}

@compute @workgroup_size(16, 16)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(global_invocation_id) id: vec3<u32>) {
    {{ find_group() }}
    let row = min(id.y, args.m - 1u);
    let terms = terms_of(id.z);
    var product = vec4(0.0);
    for (var lane = 0u; lane < 4u; lane++) {
        let col = min(id.x * 4u + lane, args.n - 1u);
        var sum = 0.0;
        for (var k = terms.x; k < terms.y; k++) {
            sum += number_a({{ "row, k" if a_along_k else "k, row" }}) * number_b({{ "col, k" if b_along_k else "k, col" }});
        }
        product[lane] = sum;
    }
    finish(id.z, id.y, id.x, product);
    report_overflow();
}
