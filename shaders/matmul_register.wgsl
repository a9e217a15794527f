// The product in registers alone: each invocation sums `rows` rows by `quads` quads of c, fully
// unrolled. Shapes are in matmul_common.wgsl.
//
// A workgroup is `width` by `height` invocations. With a height of 1, the address in `a` depends
// on the workgroup alone, and a CPU driver makes one load for all its lanes instead of a gather.
// Past an edge, loads repeat the last row or quad, and `finish` drops those sums.

@compute @workgroup_size({{ width }}, {{ height }})
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(global_invocation_id) id: vec3<u32>) {
    let first_row = {{ "group.y" if height == 1 else "id.y" }} * {{ rows }}u;
    let first_quad = id.x * {{ quads }}u;
{% for q in range(quads) %}
    let quad{{ q }} = min(first_quad + {{ q }}u, args.n / 4u - 1u);
  {% for r in range(rows) %}
    var sum{{ r }}_{{ q }} = vec4(0.0);
  {% endfor %}
{% endfor %}

{% if a_along_k %}
    for (var k = 0u; k < args.k / 4u; k++) {
        // Column i of b{q} is row 4k + i of b.
  {% for q in range(quads) %}
    {% if b_along_k %}
        let b{{ q }} = transpose(mat4x4({% for i in range(4) %}load_b(quad{{ q }} * 4u + {{ i }}u, k), {% endfor %}));
    {% else %}
        let b{{ q }} = mat4x4({% for i in range(4) %}load_b(k * 4u + {{ i }}u, quad{{ q }}), {% endfor %});
    {% endif %}
  {% endfor %}
  {% for r in range(rows) %}
        let a{{ r }} = load_a(min(first_row + {{ r }}u, args.m - 1u), k);
    {% for q in range(quads) %}{% for i in range(4) %}
        sum{{ r }}_{{ q }} = fma(vec4(a{{ r }}[{{ i }}]), b{{ q }}[{{ i }}], sum{{ r }}_{{ q }});
    {% endfor %}{% endfor %}
  {% endfor %}
    }
{% else %}
    for (var k = 0u; k < args.k; k++) {
  {% for q in range(quads) %}
        let b{{ q }} = load_b(k, quad{{ q }});
  {% endfor %}
  {% for r in range(rows // 4) %}
        let a{{ r }} = load_a(k, min(first_row / 4u + {{ r }}u, args.m / 4u - 1u));
    {% for q in range(quads) %}{% for i in range(4) %}
        sum{{ 4 * r + i }}_{{ q }} = fma(vec4(a{{ r }}[{{ i }}]), b{{ q }}, sum{{ 4 * r + i }}_{{ q }});
    {% endfor %}{% endfor %}
  {% endfor %}
    }
{% endif %}

{% for r in range(rows) %}{% for q in range(quads) %}
    finish(first_row + {{ r }}u, first_quad + {{ q }}u, sum{{ r }}_{{ q }});
{% endfor %}{% endfor %}
    report_overflow();
}
