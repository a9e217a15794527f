// The product on cooperative matrices. Shapes are in matmul_common.wgsl, and the way through
// workgroup memory is in cooperative_common.wgsl.
//
// A workgroup makes `rows` by `cols` numbers of c. Its `subgroups` stand in two rows, and each sums
// a block of tiles. A round stages a slice of `depth` terms of each operand, and fetches the next
// while it multiplies. With two `buffers`, it needs one barrier instead of two. With `transposes`,
// an operand whose rows do not run along k is transposed while it is staged.
//
// k is walked from its end, so that the one slice that may be short comes first, and the loop
// fetches without a test. Past the edges of m and n, fetches repeat the last row or run, and those
// sums are dropped.
{% set depth = 2 * tile %}
{% set tiles_down = rows // 2 // tile %}
{% set tiles_across = cols // (subgroups // 2) // tile %}

{% set a_turned = transposes and paired and not a_along_k %}
{% set b_turned = transposes and paired and not b_along_k %}
// For each operand: its shape in a slice as it lies in the tensor, and then as it is staged.
{% set a = {
    "name": "a", "role": "A", "extent": "args.m", "origin": "origin.y", "corner": "corner.y", "tiles": tiles_down,
    "along_k": a_along_k, "rows": rows if a_along_k else depth, "cols": depth if a_along_k else rows,
    "transposed": a_turned, "staged_along_k": a_along_k or a_turned,
    "pitch": ((depth if a_along_k or a_turned else rows) + padding) // run, "first_slot": 0,
} %}
{% set a_slots = (rows if a.staged_along_k else depth) * a.pitch %}
{% set b = {
    "name": "b", "role": "B", "extent": "args.n", "origin": "origin.x", "corner": "corner.x", "tiles": tiles_across,
    "along_k": b_along_k, "rows": cols if b_along_k else depth, "cols": depth if b_along_k else cols,
    "transposed": b_turned, "staged_along_k": b_along_k or b_turned,
    "pitch": ((depth if b_along_k or b_turned else cols) + padding) // run, "first_slot": a_slots,
} %}
{% set buffer_slots = a_slots + (cols if b.staged_along_k else depth) * b.pitch %}
{{ operand_array("slices", buffers * buffer_slots, run) }}

// A tile for each subgroup, for sums that cannot go straight to c.
{% set tile_quads = tile * tile // 4 %}
{{ sum_array("results", subgroups * tile_quads) }}

// Where a piece lies in its operand for the slice that starts at k = 0, and its first term in a slice.
struct Cursor {
    element: u32,
    term: u32,
}

fn has_whole_slice() -> bool {
    return args.k >= {{ depth }}u;
}

{% for x in [a, b] %}
  {% set name = x.name %}
  {% set in_pairs = paired and not x.transposed %}
  {% set element_quads = 2 if in_pairs else 1 %}
{{ slice(name, "slices", x.rows, x.cols, x.transposed) }}

fn cursor_in_{{ name }}(piece: u32, outer: u32) -> Cursor {
    let place = place_in_{{ name }}(piece);
  {% if x.along_k %}
    let row = min(outer + place.x, {{ x.extent }} - 1u);
    let quad = place.y;
  {% else %}
    let row = place.x;
    let quad = min(outer / 4u + place.y, {{ x.extent }} / 4u - {{ element_quads }}u);
  {% endif %}
    let element = (args.{{ name }}_offset + row * args.{{ name }}_stride + quad) / {{ element_quads }}u;
    return Cursor(element, {{ "4u * quad" if x.along_k else "row" }});
}

// In a `short` slice, the terms past k are zeros.
fn fetch_{{ name }}(cursor: Cursor, first_k: u32, short: bool) -> Piece_{{ name }} {
    let pitch = select(0u, args.{{ name }}_stride / {{ element_quads }}u, short || has_whole_slice());
    let first = cursor.element + first_k {{ "/ " ~ run ~ "u" if x.along_k else "* pitch" }};
  {% set height = piece_rows(x.rows, x.cols, x.transposed) | int %}
  {% for i in range(height) %}
    let exists{{ i }} = !short || first_k + cursor.term + {{ i }}u < args.k;
    let stored{{ i }} = {{ name }}_{{ "pairs" if in_pairs else "quads" }}[select(0u, first + {{ i }}u * pitch, exists{{ i }})];
    let bits{{ i }} = {{ "bitcast<vec4<u32>>" if operands == "f32" else "" }}(stored{{ i }}) * u32(exists{{ i }});
  {% endfor %}
    return {% if x.transposed %}Piece_{{ name }}({% for i in range(height) %}bits{{ i }}, {% endfor %}){% else %}bits0{% endif %};
}
{% endfor %}

// The first column and row of a workgroup's block. Workgroups that run together go down a band of
// eight blocks before they go across, so that they share both operands in the cache.
fn origin_of(group: vec2<u32>) -> vec2<u32> {
{% if grouped and a_along_k %}
    // Here y has chosen the group already.
    return group * vec2({{ cols }}u, {{ rows }}u);
{% else %}
    let blocks = vec2(args.n + {{ cols - 1 }}u, args.m + {{ rows - 1 }}u) / vec2({{ cols }}u, {{ rows }}u);
    let band = group.y / 8u * 8u;
    let height = min(8u, blocks.y - band);
    let place = (group.y - band) * blocks.x + group.x;
    return vec2(place / height, band + place % height) * vec2({{ cols }}u, {{ rows }}u);
{% endif %}
}

// The first column and row of a subgroup's tiles, within its workgroup's block.
fn corner_of(subgroup: u32) -> vec2<u32> {
    return vec2(subgroup / 2u * {{ tiles_across * tile }}u, subgroup % 2u * {{ tiles_down * tile }}u);
}

{% macro fetch_slices(short) %}
  {% for x in [a, b] %}{% call(turn) each_piece(x.rows, x.cols, x.transposed) %}
        next_{{ x.name }}[{{ turn }}] = fetch_{{ x.name }}(cursors_{{ x.name }}[{{ turn }}], first_k, {{ short | lower }});
  {% endcall %}{% endfor %}
{% endmacro %}

{% macro stage_slices() %}
  {% for x in [a, b] %}{% call(turn) each_piece(x.rows, x.cols, x.transposed, true) %}
        stage_{{ x.name }}(buffer + {{ x.first_slot }}u, piece, next_{{ x.name }}[{{ turn }}]);
  {% endcall %}{% endfor %}
{% endmacro %}

{% call entry() %}
    {{ find_group() }}
    let origin = origin_of(group.xy);
    let corner = corner_of(subgroup);
    let terms = terms_of(group.z);
    var first_k = (terms.y - 1u) / {{ depth }}u * {{ depth }}u;
{% for r in range(tiles_down) %}{% for c in range(tiles_across) %}
    var sum{{ r }}_{{ c }} = {{ matrix }}<f32, C>();
{% endfor %}{% endfor %}
{% for x in [a, b] %}
    var cursors_{{ x.name }}: array<Cursor, {{ turns(x.rows, x.cols, x.transposed) }}>;
    var next_{{ x.name }}: array<Piece_{{ x.name }}, {{ turns(x.rows, x.cols, x.transposed) }}>;
  {% call(turn) each_piece(x.rows, x.cols, x.transposed) %}
        cursors_{{ x.name }}[{{ turn }}] = cursor_in_{{ x.name }}(piece, {{ x.origin }});
  {% endcall %}
    let own_{{ x.name }} = {{ x.first_slot }}u + {{ x.corner }} {{ "* " ~ x.pitch if x.staged_along_k else "/ " ~ run }}u;
{% endfor %}
    var buffer = 0u;
    {{ fetch_slices(true) }}
    {{ stage_slices() }}

    // The last round fetches the slice at k = 0 in vain: with a branch, compilers would wait for
    // every fetch at once. Where that slice is not whole, it fetches the tensor's first element.
{% for x in [a, b] %}{% call(turn) each_piece(x.rows, x.cols, x.transposed) %}
        cursors_{{ x.name }}[{{ turn }}].element *= u32(has_whole_slice());
{% endcall %}{% endfor %}
    loop {
        workgroupBarrier();
        let is_last = first_k == terms.x;
        first_k = select(first_k - {{ depth }}u, 0u, is_last);
        {{ fetch_slices(false) }}
{% for k in range(0, depth, tile) %}
        {
  {% for x in [a, b] %}{% for t in range(x.tiles) %}
    {% set offset = t * tile * x.pitch + k // run if x.staged_along_k else k * x.pitch + t * tile // run %}
            let {{ x.name }}{{ t }} = {{ load_tile(x.role, x.staged_along_k, tile_at("slices", run, "buffer + own_" ~ x.name ~ " + " ~ offset ~ "u", x.pitch)) }};
  {% endfor %}{% endfor %}
  {% for r in range(tiles_down) %}{% for c in range(tiles_across) %}
            sum{{ r }}_{{ c }} = coopMultiplyAdd(a{{ r }}, b{{ c }}, sum{{ r }}_{{ c }});
  {% endfor %}{% endfor %}
        }
{% endfor %}
{% if buffers == 1 %}
        workgroupBarrier();
{% else %}
        buffer = {{ buffer_slots }}u - buffer;
{% endif %}
        {{ stage_slices() }}
        if is_last {
            break;
        }
    }

{% if direct and on_vulkan %}
    // Whole tiles of f32 go straight to c.
    if origin.y + {{ rows }}u <= args.m && origin.x + {{ cols }}u <= args.n {
        let row = {{ "group.z * args.m + " if split else "" }}origin.y + corner.y;
        let pitch = args.c_stride;
        let first = args.c_offset + row * pitch + (origin.x + corner.x) / 4u;
  {% for r in range(tiles_down) %}{% for c in range(tiles_across) %}
        {
            let at = first + {{ r * tile }}u * pitch + {{ c * tile // 4 }}u;
            let product = sum{{ r }}_{{ c }}{% if operands == "f16" %} * unscale_product(){% endif %};
            let result = product{% if accumulate %} + coopLoadT<{{ matrix }}<f32, C>>(&c_quads[at], pitch){% endif %};
            coopStoreT(result, &c_quads[at], pitch);
        }
  {% endfor %}{% endfor %}
        return;
    }
{% endif %}

    // Each subgroup stores its own sums. This is a loop, so that the code for a tile exists only
    // once.
    let own_results = subgroup * {{ tile_quads }}u;
    for (var done = 0u; done < {{ tiles_down * tiles_across }}u; done++) {
        switch done {
{% for r in range(tiles_down) %}{% for c in range(tiles_across) %}
            case {{ r * tiles_across + c }}u { coopStoreT(sum{{ r }}_{{ c }}, {{ tile_at("results", 4, "own_results", tile // 4) }}); }
{% endfor %}{% endfor %}
            default {}
        }
        subgroupBarrier();
        let start = origin + corner + vec2(done % {{ tiles_across }}u, done / {{ tiles_across }}u) * {{ tile }}u;
        for (var quad = lane; quad < {{ tile_quads }}u; quad += {{ subgroup }}u) {
            let product = {{ sums_at("results", "own_results + quad") }};
            finish(group.z, start.y + quad / {{ tile // 4 }}u, start.x / 4u + quad % {{ tile // 4 }}u, product);
        }
        subgroupBarrier();
    }
{% endcall %}
