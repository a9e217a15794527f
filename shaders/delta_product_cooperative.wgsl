// The delta rule's products on cooperative matrices. Shapes are in delta_product_common.wgsl, and
// the way through workgroup memory is in cooperative_common.wgsl.
//
// A workgroup makes four by four tiles, and each of its four subgroups two by two. A round stages
// `depth` terms of each operand. The tensors are f32 and have no scales, so for f16 tiles a workgroup
// first finds the largest number of each operand that it reads, and scales that to about 2^14.
{% set depth = 2 * tile %}
{% set a = {
    "name": "a", "role": "A", "along_k": a_along_k, "axis": "x", "first_slot": 0,
    "rows": rows if a_along_k else depth, "quads": (depth if a_along_k else rows) // 4,
} %}
{% set a_slots = a.rows * (a.quads + padding // 4) %}
{% set b = {
    "name": "b", "role": "B", "along_k": b_along_k, "axis": "y", "first_slot": a_slots,
    "rows": cols if b_along_k else depth, "quads": (depth if b_along_k else cols) // 4,
} %}
{% set slots = a_slots + b.rows * (b.quads + padding // 4) %}
var<workgroup> slices: {% if on_vulkan %}array<vec4<{{ operands }}>, {{ slots }}>{% else %}array<{{ operands }}, {{ 4 * slots }}>{% endif %};

{% set tile_quads = tile * tile // 4 %}
{{ sum_array("results", 4 * tile_quads) }}

// Each operand's slice has this many quads.
const PIECES = {{ rows * depth // 4 }}u;

{% for x in [a, b] %}
// One quad of the slice that starts at the term `k`. The terms past the last are zeros.
fn piece_of_{{ x.name }}(group: vec3<u32>, k: u32, piece: u32) -> vec4<f32> {
    let outer = origin_of(group).{{ x.axis }};
    let row = piece / {{ x.quads }}u + {{ "outer" if x.along_k else "k" }};
    let quad = piece % {{ x.quads }}u + {{ "k" if x.along_k else "outer" }} / 4u;
    return select(vec4(0.0), from_{{ x.name }}(group, row, quad), {{ "4u * quad" if x.along_k else "row" }} < args.k);
}
{% endfor %}

{% if operands == "f16" %}
var<workgroup> offers: array<vec2<u32>, {{ invocations + 16 }}>;

// The biased exponents of the largest numbers that the workgroup reads of a and of b.
fn largest_exponents(group: vec3<u32>, index: u32) -> vec2<u32> {
    var largest = vec2(0u);
    for (var k = 0u; k < args.k; k += {{ depth }}u) {
        for (var piece = index; piece < PIECES; piece += {{ invocations }}u) {
            let a = magnitude_of(piece_of_a(group, k, piece));
            let b = magnitude_of(piece_of_b(group, k, piece));
            let pairs = max(vec4(a.xy, b.xy), vec4(a.zw, b.zw));
            largest = max(largest, max(pairs.xz, pairs.yw));
        }
    }
    offers[index] = largest;
    workgroupBarrier();
    if index < 16u {
        for (var other = index; other < {{ invocations }}u; other += 16u) {
            largest = max(largest, offers[other]);
        }
        offers[{{ invocations }}u + index] = largest;
    }
    workgroupBarrier();
    for (var other = 0u; other < 16u; other++) {
        largest = max(largest, offers[{{ invocations }}u + other]);
    }
    return largest >> vec2(23u);
}
{% endif %}

{% call entry() %}
{% if operands == "f16" %}
    // The bound keeps both factors normal numbers.
    let exponents = max(largest_exponents(group, index), vec2(15u));
    let scales = bitcast<vec2<f32>>((vec2(268u) - exponents) << vec2(23u));
    let unscales = bitcast<vec2<f32>>((exponents - vec2(14u)) << vec2(23u));
{% else %}
    let scales = vec2(1.0);
    let unscales = vec2(1.0);
{% endif %}
    let corner = vec2(subgroup % 2u, subgroup / 2u) * {{ 2 * tile }}u;
{% for t in range(4) %}
    var sum{{ t }} = {{ matrix }}<f32, C>();
{% endfor %}
    for (var k = 0u; k < args.k; k += {{ depth }}u) {
        for (var piece = index; piece < PIECES; piece += {{ invocations }}u) {
{% for x in [a, b] %}
            let slot_{{ x.name }} = {{ x.first_slot }}u + piece + piece / {{ x.quads }}u * {{ padding // 4 }}u;
            let {{ x.name }} = vec4<{{ operands }}>(piece_of_{{ x.name }}(group, k, piece) * scales.{{ x.axis }});
  {% if on_vulkan %}
            slices[slot_{{ x.name }}] = {{ x.name }};
  {% else %}
    {% for i in range(4) %}
            slices[4u * slot_{{ x.name }} + {{ i }}u] = {{ x.name }}[{{ i }}];
    {% endfor %}
  {% endif %}
{% endfor %}
        }
        workgroupBarrier();
{% for term in [0, tile] %}
        {
  {% for x in [a, b] %}{% for t in range(2) %}
    {% set pitch = x.quads + padding // 4 %}
    {% set outer = "(corner." ~ x.axis ~ " + " ~ t * tile ~ "u)" %}
    {% set slot = outer ~ " * " ~ pitch ~ "u + " ~ (x.first_slot + term // 4) ~ "u" if x.along_k else outer ~ " / 4u + " ~ (x.first_slot + term * pitch) ~ "u" %}
            let {{ x.name }}{{ t }} = {{ load_tile(x.role, x.along_k, tile_at("slices", 4, slot, pitch)) }};
  {% endfor %}{% endfor %}
  {% for t in range(4) %}
            sum{{ t }} = coopMultiplyAdd(a{{ t // 2 }}, b{{ t % 2 }}, sum{{ t }});
  {% endfor %}
        }
{% endfor %}
        workgroupBarrier();
    }

    let own_results = subgroup * {{ tile_quads }}u;
    for (var done = 0u; done < 4u; done++) {
        switch done {
{% for t in range(4) %}
            case {{ t }}u { coopStoreT(sum{{ t }}, {{ tile_at("results", 4, "own_results", tile // 4) }}); }
{% endfor %}
            default {}
        }
        subgroupBarrier();
        let start = origin_of(group) + corner + vec2(done / 2u, done % 2u) * {{ tile }}u;
        for (var quad = lane; quad < {{ tile_quads }}u; quad += {{ subgroup }}u) {
            let product = {{ sums_at("results", "own_results + quad") }} * unscales.x * unscales.y;
            finish(group, start.x + quad / {{ tile // 4 }}u, start.y / 4u + quad % {{ tile // 4 }}u, product);
        }
        subgroupBarrier();
    }
{% endcall %}
