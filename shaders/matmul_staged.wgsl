// The product through workgroup memory, which suits real GPUs. Shapes are in matmul_common.wgsl.
//
// 16 by 16 invocations make a square of c with `side` 64 or 128, walking k in slices of `depth`.
// A slice of each operand is 128 blocks of 4 by 4 numbers, so every invocation stages one block.
// It fetches the next block before it multiplies, which hides the wait for memory. With two
// `buffers`, a round needs one barrier instead of two.
{% set quads = side // 4 %}
{% set depth = 2048 // side %}
{% set each = side // 64 %}

// This is indexed as [buffer][operand][k][quad along m or n].
var<workgroup> slices: array<vec4<f32>, {{ buffers * 2 * depth * quads }}>;

// Where this invocation's block lies in its slice, as (quad along m or n, quad along k).
// Neighbours take neighbouring addresses of the operand.
fn block_of(index: u32) -> vec2<u32> {
    let block = index % 128u;
    if select({{ b_along_k | lower }}, {{ a_along_k | lower }}, index < 128u) {
        return vec2(block / {{ depth // 4 }}u, block % {{ depth // 4 }}u);
    }
    return vec2(block % {{ quads }}u, block / {{ quads }}u);
}

{% for name, along_k, extent in [("a", a_along_k, "args.m"), ("b", b_along_k, "args.n")] %}
// Loads from the operand as if it were padded with zeros in every direction.
fn padded_{{ name }}(row: u32, quad: u32) -> vec4<f32> {
    let rows = {{ extent if along_k else "args.k" }};
    let quads = {{ "args.k" if along_k else extent }} / 4u;
    let value = load_stored_{{ name }}(min(row, rows - 1u), min(quad, quads - 1u));
    return select(vec4(0.0), value, row < rows && quad < quads);
}

// Column i of a block runs along m or n, at the block's i-th k.
fn block_{{ name }}(outer: u32, k: u32) -> mat4x4<f32> {
  {% if along_k %}
    return transpose(mat4x4({% for i in range(4) %}padded_{{ name }}(outer * 4u + {{ i }}u, k), {% endfor %}));
  {% else %}
    return mat4x4({% for i in range(4) %}padded_{{ name }}(k * 4u + {{ i }}u, outer), {% endfor %});
  {% endif %}
}
{% endfor %}

fn fetch(group: vec2<u32>, index: u32, first_k: u32) -> mat4x4<f32> {
    let block = block_of(index);
    if index < 128u {
        return block_a(group.y * {{ quads }}u + block.x, first_k / 4u + block.y);
    }
    return block_b(group.x * {{ quads }}u + block.x, first_k / 4u + block.y);
}

@compute @workgroup_size(16, 16)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(local_invocation_id) local: vec3<u32>,
    @builtin(local_invocation_index) index: u32,
) {
    {{ find_group() }}
{% for r in range(4 * each) %}{% for q in range(each) %}
    var sum{{ r }}_{{ q }} = vec4(0.0);
{% endfor %}{% endfor %}
    let block = block_of(index);
    let slot = (index / 128u * {{ depth }}u + block.y * 4u) * {{ quads }}u + block.x;
    let terms = terms_of(group.z);
    var fetched = fetch(group.xy, index, terms.x);
    for (var first_k = terms.x; first_k < terms.y; first_k += {{ depth }}u) {
        let buffer = first_k / {{ depth }}u % {{ buffers }}u * {{ 2 * depth * quads }}u;
{% for i in range(4) %}
        slices[buffer + slot + {{ i * quads }}u] = fetched[{{ i }}];
{% endfor %}
        workgroupBarrier();
        fetched = fetch(group.xy, index, first_k + {{ depth }}u);
        for (var k = 0u; k < {{ depth }}u; k++) {
            // An invocation's quads lie 16 apart, so that neighbours read different banks.
{% for e in range(each) %}
            let a{{ e }} = slices[buffer + k * {{ quads }}u + local.y + {{ 16 * e }}u];
            let b{{ e }} = slices[buffer + ({{ depth }}u + k) * {{ quads }}u + local.x + {{ 16 * e }}u];
{% endfor %}
{% for r in range(4 * each) %}{% for q in range(each) %}
            sum{{ r }}_{{ q }} = fma(vec4(a{{ r // 4 }}[{{ r % 4 }}]), b{{ q }}, sum{{ r }}_{{ q }});
{% endfor %}{% endfor %}
        }
{% if buffers == 1 %}
        workgroupBarrier();
{% endif %}
    }
    let first_row = group.y * {{ side }}u + local.y * 4u;
    let first_quad = group.x * {{ quads }}u + local.x;
{% for r in range(4 * each) %}{% for q in range(each) %}
    finish(group.z, first_row + {{ r // 4 * 64 + r % 4 }}u, first_quad + {{ 16 * q }}u, sum{{ r }}_{{ q }});
{% endfor %}{% endfor %}
    report_overflow();
}
