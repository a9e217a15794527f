// The product on cooperative matrices (tensor cores). Shapes are in matmul_common.wgsl.
//
// Four subgroups of `subgroup` invocations, two by two, each sum `each` by `each` tiles of `tile`
// by `tile` numbers. The subgroup size cannot be pinned, so the tuner tries every size that the
// device may use, and a wrong one writes nothing. Only a tile's first address is bounds-checked,
// so operands are staged with zeros past the edges. Tiles have no element access, so results leave
// through workgroup memory too.
{% set side = 2 * each * tile %}
{% set depth = 2 * tile %}
{% set invocations = 4 * subgroup %}
{% set matrix = "coop_mat" ~ tile ~ "x" ~ tile %}

// Slices keep their operand's orientation. Rows are padded by 8 against bank conflicts.
{% set a_stride = (depth if a_along_k else side) + 8 %}
{% set b_stride = (depth if b_along_k else side) + 8 %}
var<workgroup> a_slice: array<{{ operands }}, {{ (side if a_along_k else depth) * a_stride }}>;
var<workgroup> b_slice: array<{{ operands }}, {{ (side if b_along_k else depth) * b_stride }}>;
var<workgroup> results: array<f32, {{ 4 * tile * tile }}>;

{% for name, along_k, stride in [("a", a_along_k, a_stride), ("b", b_along_k, b_stride)] %}
{% set quads = (depth if along_k else side) // 4 %}
fn stage_{{ name }}(index: u32, outer: u32, first_k: u32) {
    let origin = {{ "vec2(outer, first_k / 4u)" if along_k else "vec2(first_k, outer / 4u)" }};
  {% for first in range(0, side * depth // 4, invocations) %}
    if index + {{ first }}u < {{ side * depth // 4 }}u {
        let at = vec2((index + {{ first }}u) / {{ quads }}u, (index + {{ first }}u) % {{ quads }}u);
        let value = vec4<{{ operands }}>(padded_{{ name }}(origin.x + at.x, origin.y + at.y));
    {% for i in range(4) %}
        {{ name }}_slice[at.x * {{ stride }}u + at.y * 4u + {{ i }}u] = value[{{ i }}];
    {% endfor %}
    }
  {% endfor %}
}
{% endfor %}

// Writes out the tile that this subgroup has put into `results`.
fn finish_tile(part: u32, lane: u32, corner: vec2<u32>) {
    workgroupBarrier();
    for (var quad = lane; quad < {{ tile * tile // 4 }}u; quad += {{ subgroup }}u) {
        let at = part * {{ tile * tile }}u + quad * 4u;
        let product = vec4(results[at], results[at + 1u], results[at + 2u], results[at + 3u]);
        finish(corner.y + quad / {{ tile // 4 }}u, corner.x / 4u + quad % {{ tile // 4 }}u, product);
    }
    workgroupBarrier();
}

// Control flow depends on no invocation, but naga takes the subgroup's id for non-uniform.
@diagnostic(off, derivative_uniformity)
@compute @workgroup_size({{ invocations }})
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(local_invocation_index) index: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
    @builtin(subgroup_size) subgroup_size: u32,
) {
    // With another size, subgroups would race for a tile, and might pass the check by luck.
    if subgroup_size != {{ subgroup }}u {
        return;
    }
    let part = subgroup % 4u;
    let origin = group.xy * {{ side }}u;
    let corner = vec2(part % 2u, part / 2u) * {{ side // 2 }}u;
{% for r in range(each) %}{% for c in range(each) %}
    var sum{{ r }}_{{ c }} = {{ matrix }}<f32, C>();
{% endfor %}{% endfor %}
    for (var first_k = 0u; first_k < args.k; first_k += {{ depth }}u) {
        stage_a(index, origin.y, first_k);
        stage_b(index, origin.x, first_k);
        workgroupBarrier();
{% for k in range(0, depth, tile) %}
        {
  {% for e in range(each) %}
    {% if a_along_k %}
            let a{{ e }} = coopLoadT<{{ matrix }}<{{ operands }}, A>>(&a_slice[(corner.y + {{ e * tile }}u) * {{ a_stride }}u + {{ k }}u], {{ a_stride }}u);
    {% else %}
            let a{{ e }} = coopLoad<{{ matrix }}<{{ operands }}, A>>(&a_slice[{{ k * a_stride + e * tile }}u + corner.y], {{ a_stride }}u);
    {% endif %}
    {% if b_along_k %}
            let b{{ e }} = coopLoad<{{ matrix }}<{{ operands }}, B>>(&b_slice[(corner.x + {{ e * tile }}u) * {{ b_stride }}u + {{ k }}u], {{ b_stride }}u);
    {% else %}
            let b{{ e }} = coopLoadT<{{ matrix }}<{{ operands }}, B>>(&b_slice[{{ k * b_stride + e * tile }}u + corner.x], {{ b_stride }}u);
    {% endif %}
  {% endfor %}
  {% for r in range(each) %}{% for c in range(each) %}
            sum{{ r }}_{{ c }} = coopMultiplyAdd(a{{ r }}, b{{ c }}, sum{{ r }}_{{ c }});
  {% endfor %}{% endfor %}
        }
{% endfor %}
        workgroupBarrier();
    }
{% for r in range(each) %}{% for c in range(each) %}
    coopStoreT(sum{{ r }}_{{ c }}, &results[part * {{ tile * tile }}u], {{ tile }}u);
    finish_tile(part, lane, origin + corner + vec2({{ c * tile }}u, {{ r * tile }}u));
{% endfor %}{% endfor %}
    report_overflow();
}
