// The product in registers alone: each invocation sums `rows` rows by `quads` quads of c, fully
// unrolled, four terms a round. Shapes are in matmul_common.wgsl.
//
// A workgroup is `width` by `height` invocations. With a height of 1, the address in `a` depends
// on the workgroup alone, and a newer CPU driver makes one load for all its lanes. An older one
// gathers all the same, and does best with a square tile, which needs the fewest loads.
// Past an edge, loads repeat the last row or quad, and `finish` drops those sums.

@compute @workgroup_size({{ width }}, {{ height }})
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(global_invocation_id) id: vec3<u32>) {
    {{ find_group() }}
    let first_row = {{ "group.y" if height == 1 else "id.y" }} * {{ rows }}u;
    let terms = terms_of(group.z);
{% for q in range(quads) %}
    let place{{ q }} = id.x + (group.x * {{ quads - 1 }}u + {{ q }}u) * {{ width }}u;
    let quad{{ q }} = min(place{{ q }}, args.n / 4u - 1u);
  {% for r in range(rows) %}
    var sum{{ r }}_{{ q }} = vec4(0.0);
  {% endfor %}
{% endfor %}

    for (var k = terms.x; k < terms.y; k += 4u) {
        // Column i of a `b` is the operand's term k + i.
{% for q in range(quads) %}
  {% if b_along_k %}
        let b{{ q }} = transpose(mat4x4({% for i in range(4) %}load_stored_b(quad{{ q }} * 4u + {{ i }}u, k / 4u), {% endfor %}));
  {% elif a_along_k %}
        let b{{ q }} = mat4x4({% for i in range(4) %}load_stored_b(k + {{ i }}u, quad{{ q }}), {% endfor %});
  {% else %}
        // Only here can k end inside a round.
        let b{{ q }} = mat4x4(load_stored_b(k, quad{{ q }}){% for i in range(1, 4) %}, select(vec4(0.0), load_stored_b(min(k + {{ i }}u, args.k - 1u), quad{{ q }}), k + {{ i }}u < args.k){% endfor %});
  {% endif %}
{% endfor %}

        // A branch for every four rows also keeps a CPU's compiler from interleaving all rows,
        // which would spill registers.
{% for first in range(0, rows - 3, 4) %}
        if first_row + {{ first }}u < args.m {
  {% for i in range(4) %}
    {% if a_along_k %}
            let a{{ i }} = load_stored_a(min(first_row + {{ first + i }}u, args.m - 1u), k / 4u);
    {% else %}
            let a{{ i }} = load_stored_a(min(k + {{ i }}u, args.k - 1u), min(first_row + {{ first }}u, args.m - 1u) / 4u);
    {% endif %}
  {% endfor %}
  {% for q in range(quads) %}{% for r in range(4) %}{% for i in range(4) %}
            sum{{ first + r }}_{{ q }} = fma(vec4({{ "a" ~ r ~ "[" ~ i ~ "]" if a_along_k else "a" ~ i ~ "[" ~ r ~ "]" }}), b{{ q }}[{{ i }}], sum{{ first + r }}_{{ q }});
  {% endfor %}{% endfor %}{% endfor %}
        }
{% endfor %}
    }

{% for r in range(rows) %}{% for q in range(quads) %}
    finish(group.z, first_row + {{ r }}u, place{{ q }}, sum{{ r }}_{{ q }});
{% endfor %}{% endfor %}
    report_overflow();
}
