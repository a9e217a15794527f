// The delta rule's products in registers, in f32. Shapes are in delta_product_common.wgsl.
//
// A workgroup makes `rows` by `cols` numbers, and an invocation eight rows of one quad. With only
// eight `rows`, the address in `a` depends on the workgroup alone, which suits a CPU driver.

@compute @workgroup_size({{ cols // 4 }}, {{ rows // 8 }})
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_id) local: vec3<u32>) {
    let origin = origin_of(group);
    let row = origin.x{% if rows > 8 %} + 8u * local.y{% endif %};
    let quad = origin.y / 4u + local.x;
    var sums = array<vec4<f32>, 8>();
    for (var k = 0u; k < args.k; k += 4u) {
        // Column i of `b` is the operand's term k + i.
{% if b_along_k %}
        let b = transpose(mat4x4({% for i in range(4) %}from_b(group, 4u * quad + {{ i }}u, k / 4u), {% endfor %}));
{% else %}
        let b = mat4x4({% for i in range(4) %}from_b(group, k + {{ i }}u, quad), {% endfor %});
{% endif %}
{% for first in [0, 4] %}
        {
  {% if a_along_k %}
            let a = mat4x4({% for i in range(4) %}from_a(group, row + {{ first + i }}u, k / 4u), {% endfor %});
  {% else %}
            let a = transpose(mat4x4({% for i in range(4) %}from_a(group, k + {{ i }}u, (row + {{ first }}u) / 4u), {% endfor %}));
  {% endif %}
  {% for r in range(4) %}{% for i in range(4) %}
            sums[{{ first + r }}] = fma(vec4(a[{{ r }}][{{ i }}]), b[{{ i }}], sums[{{ first + r }}]);
  {% endfor %}{% endfor %}
        }
{% endfor %}
    }

    // The sums move up in a loop, so that the code which stores one exists only once.
    for (var done = 0u; done < 8u; done++) {
        finish(group, row + done, quad, sums[0]);
{% for r in range(7) %}
        sums[{{ r }}] = sums[{{ r + 1 }}];
{% endfor %}
    }
}
