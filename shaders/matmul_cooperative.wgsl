// The product on cooperative matrices (tensor cores). Shapes are in matmul_common.wgsl.
//
// Four subgroups of `subgroup` invocations, two by two, each sum `each` by `each` tiles of `tile`
// by `tile` numbers. The subgroup size cannot be pinned, so the tuner tries every size that the
// device may use, and a wrong one writes nothing. Only a tile's first address is bounds-checked,
// so operands are staged with zeros past the edges. Tiles have no element access, so results leave
// through workgroup memory too.
//
// The next slice is fetched while this one is multiplied, 16 bytes at a time where operands are f32
// or `paired`. With two `buffers`, a round needs one barrier instead of two.
{% set side = 2 * each * tile %}
{% set depth = 2 * tile %}
{% set invocations = 4 * subgroup %}
{% set matrix = "coop_mat" ~ tile ~ "x" ~ tile %}
// The numbers of one load, and the loads of one slice.
{% set run = 8 if paired else 4 %}
{% set loads = side * depth // run %}
{% set turns = range(0, loads, invocations) %}

// Slices keep their operand's orientation. Rows are padded by 8 against bank conflicts.
{% set a_stride = (depth if a_along_k else side) + 8 %}
{% set b_stride = (depth if b_along_k else side) + 8 %}
{% set a_size = (side if a_along_k else depth) * a_stride %}
{% set b_size = (side if b_along_k else depth) * b_stride %}
var<workgroup> a_slices: array<{{ operands }}, {{ buffers * a_size }}>;
var<workgroup> b_slices: array<{{ operands }}, {{ buffers * b_size }}>;
var<workgroup> results: array<f32, {{ 4 * tile * tile }}>;

alias Fetched = {{ "vec4<u32>" if paired else "vec4<f32>" }};

{% for name, along_k, stride, size in [("a", a_along_k, a_stride, a_size), ("b", b_along_k, b_stride, b_size)] %}
{% set runs = (depth if along_k else side) // run %}
fn fetch_{{ name }}(load: u32, outer: u32, first_k: u32) -> Fetched {
    let origin = {{ "vec2(outer, first_k)" if along_k else "vec2(first_k, outer)" }};
    return padded_{{ name }}(origin.x + load / {{ runs }}u, origin.y / {{ run }}u + load % {{ runs }}u);
}

fn stage_{{ name }}(load: u32, buffer: u32, fetched: Fetched) {
  {% if loads % invocations != 0 %}
    if load >= {{ loads }}u {
        return;
    }
  {% endif %}
    let at = buffer * {{ size }}u + load / {{ runs }}u * {{ stride }}u + load % {{ runs }}u * {{ run }}u;
  {% for i in range(run) %}
    {{ name }}_slices[at + {{ i }}u] = {{ operands }}({% if paired %}unpack2x16float(fetched[{{ i // 2 }}])[{{ i % 2 }}]{% else %}fetched[{{ i }}]{% endif %});
  {% endfor %}
}
{% endfor %}

// Writes out the tile that this subgroup has put into `results`.
fn finish_tile(part: u32, quarter: u32, lane: u32, corner: vec2<u32>) {
    workgroupBarrier();
    for (var quad = lane; quad < {{ tile * tile // 4 }}u; quad += {{ subgroup }}u) {
        let at = quarter * {{ tile * tile }}u + quad * 4u;
        let product = vec4(results[at], results[at + 1u], results[at + 2u], results[at + 3u]);
        finish(part, corner.y + quad / {{ tile // 4 }}u, corner.x / 4u + quad % {{ tile // 4 }}u, product);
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
    let quarter = subgroup % 4u;
    let origin = group.xy * {{ side }}u;
    let corner = vec2(quarter % 2u, quarter / 2u) * {{ side // 2 }}u;
    let terms = terms_of(group.z);
{% for r in range(each) %}{% for c in range(each) %}
    var sum{{ r }}_{{ c }} = {{ matrix }}<f32, C>();
{% endfor %}{% endfor %}
{% for turn in turns %}
    var next_a{{ turn }} = fetch_a(index + {{ turn }}u, origin.y, terms.x);
    var next_b{{ turn }} = fetch_b(index + {{ turn }}u, origin.x, terms.x);
{% endfor %}
    for (var first_k = terms.x; first_k < terms.y; first_k += {{ depth }}u) {
        let buffer = first_k / {{ depth }}u % {{ buffers }}u;
{% for turn in turns %}
        stage_a(index + {{ turn }}u, buffer, next_a{{ turn }});
        stage_b(index + {{ turn }}u, buffer, next_b{{ turn }});
{% endfor %}
        workgroupBarrier();
{% for turn in turns %}
        next_a{{ turn }} = fetch_a(index + {{ turn }}u, origin.y, first_k + {{ depth }}u);
        next_b{{ turn }} = fetch_b(index + {{ turn }}u, origin.x, first_k + {{ depth }}u);
{% endfor %}
        let a_first = buffer * {{ a_size }}u + corner.y * {{ a_stride if a_along_k else 1 }}u;
        let b_first = buffer * {{ b_size }}u + corner.x * {{ b_stride if b_along_k else 1 }}u;
        for (var k = 0u; k < {{ depth }}u; k += {{ tile }}u) {
  {% for e in range(each) %}
    {% if a_along_k %}
            let a{{ e }} = coopLoadT<{{ matrix }}<{{ operands }}, A>>(&a_slices[a_first + {{ e * tile * a_stride }}u + k], {{ a_stride }}u);
    {% else %}
            let a{{ e }} = coopLoad<{{ matrix }}<{{ operands }}, A>>(&a_slices[a_first + k * {{ a_stride }}u + {{ e * tile }}u], {{ a_stride }}u);
    {% endif %}
    {% if b_along_k %}
            let b{{ e }} = coopLoad<{{ matrix }}<{{ operands }}, B>>(&b_slices[b_first + {{ e * tile * b_stride }}u + k], {{ b_stride }}u);
    {% else %}
            let b{{ e }} = coopLoadT<{{ matrix }}<{{ operands }}, B>>(&b_slices[b_first + k * {{ b_stride }}u + {{ e * tile }}u], {{ b_stride }}u);
    {% endif %}
  {% endfor %}
  {% for r in range(each) %}{% for c in range(each) %}
            sum{{ r }}_{{ c }} = coopMultiplyAdd(a{{ r }}, b{{ c }}, sum{{ r }}_{{ c }});
  {% endfor %}{% endfor %}
        }
{% if buffers == 1 %}
        workgroupBarrier();
{% endif %}
    }
    // A loop, so that the code that writes a tile exists once.
    for (var done = 0u; done < {{ each * each }}u; done++) {
        switch done {
{% for r in range(each) %}{% for c in range(each) %}
            case {{ r * each + c }}u { coopStoreT(sum{{ r }}_{{ c }}, &results[quarter * {{ tile * tile }}u], {{ tile }}u); }
{% endfor %}{% endfor %}
            default {}
        }
        finish_tile(group.z, quarter, lane, origin + corner + vec2(done % {{ each }}u, done / {{ each }}u) * {{ tile }}u);
    }
    report_overflow();
}
