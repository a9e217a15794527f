// The product in registers alone: each invocation sums `rows` rows of one quad of c, fully
// unrolled, four terms a round. Shapes are in matmul_common.wgsl.
//
// A workgroup is `width` by `height` invocations. With a height of 1, the address in `a` depends
// on the workgroup alone, and a CPU driver makes one load for all its lanes instead of a gather.
// Past an edge, loads repeat the last row or quad, and `finish` drops those sums.

@compute @workgroup_size({{ width }}, {{ height }})
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(global_invocation_id) id: vec3<u32>) {
    let first_row = {{ "group.y" if height == 1 else "id.y" }} * {{ rows }}u;
    let quad = min(id.x, args.n / 4u - 1u);
    let terms = terms_of(group.z);
{% for r in range(rows) %}
    var sum{{ r }} = vec4(0.0);
{% endfor %}

    for (var k = terms.x; k < terms.y; k += 4u) {
        // Column i of `b` is the operand's term k + i.
{% if b_along_k %}
        let b = transpose(mat4x4({% for i in range(4) %}load_b(quad * 4u + {{ i }}u, k / 4u), {% endfor %}));
{% elif a_along_k %}
        let b = mat4x4({% for i in range(4) %}load_b(k + {{ i }}u, quad), {% endfor %});
{% else %}
        // Only here can k end inside a round.
        let b = mat4x4(load_b(k, quad){% for i in range(1, 4) %}, select(vec4(0.0), load_b(min(k + {{ i }}u, args.k - 1u), quad), k + {{ i }}u < args.k){% endfor %});
{% endif %}

        // A branch for every four rows also keeps a CPU's compiler from mixing, and spilling, them all.
{% for first in range(0, rows - 3, 4) %}
        if first_row + {{ first }}u < args.m {
  {% for i in range(4) %}
    {% if a_along_k %}
            let a{{ i }} = load_a(min(first_row + {{ first + i }}u, args.m - 1u), k / 4u);
    {% else %}
            let a{{ i }} = load_a(min(k + {{ i }}u, args.k - 1u), min(first_row + {{ first }}u, args.m - 1u) / 4u);
    {% endif %}
  {% endfor %}
  {% for r in range(4) %}{% for i in range(4) %}
            sum{{ first + r }} = fma(vec4({{ "a" ~ r ~ "[" ~ i ~ "]" if a_along_k else "a" ~ i ~ "[" ~ r ~ "]" }}), b[{{ i }}], sum{{ first + r }});
  {% endfor %}{% endfor %}
        }
{% endfor %}
    }

{% for r in range(rows) %}
    finish(group.z, first_row + {{ r }}u, id.x, sum{{ r }});
{% endfor %}
    report_overflow();
}
