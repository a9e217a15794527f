// The plainest product, one number of c at a time: the yardstick of the benchmark.
// Shapes are in matmul_common.wgsl.

{% macro element(name, along_k, outer) -%}
{% if along_k %}load_{{ name }}({{ outer }}, k / 4u)[k % 4u]{% else %}load_{{ name }}(k, {{ outer }} / 4u)[{{ outer }} % 4u]{% endif %}
{%- endmacro %}

@compute @workgroup_size(16, 16)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let row = min(id.y, args.m - 1u);
    var product = vec4(0.0);
    for (var lane = 0u; lane < 4u; lane++) {
        let col = min(id.x * 4u + lane, args.n - 1u);
        var sum = 0.0;
        for (var k = 0u; k < args.k; k++) {
            sum += {{ element("a", a_along_k, "row") }} * {{ element("b", b_along_k, "col") }};
        }
        product[lane] = sum;
    }
    finish(id.y, id.x, product);
    report_overflow();
}
