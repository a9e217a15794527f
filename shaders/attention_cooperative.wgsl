// What the three passes of attention on cooperative matrices share. They are for f16. Shapes are
// in attention_common.wgsl, and the way through workgroup memory is in cooperative_common.wgsl.
//
// A workgroup owns `owned_tokens` and walks `stride` tokens a round. A subgroup keeps one tile's
// worth of owned tokens, and their sums, in tiles. A round has up to three phases:
//
// multiply  the kept tokens by the "left" slice of walked ones, into `products`
// weigh     each invocation turns some quads of one token's products into `weights`
// gather    the weights by the "right" slice, onto the sums
//
// Slices are fetched a round ahead and staged during the second phase, so two barriers are enough.
// With `transposes`, the right slice is transposed while it is staged. Registers hold at most 128
// columns of a head, so `split` subgroups share a wider one. A head is padded with zeros to whole
// tiles. Loops may be long, because no driver with a limit on loops has cooperative matrices.
{% set roles = 2 if pass == "keys" else 1 %}
{% set row_tiles = owned_tokens // tile %}
{% set own_cols = (4 * head_quads + split * tile - 1) // (split * tile) * tile %}
{% set depths = range(0, own_cols, tile) %}
{% set cols = split * own_cols %}
// These sizes are counted in slots: from one row to the next, and of a whole slice.
{% set left_pitch = (cols + padding) // 8 %}
{% set right_pitch = (stride + padding) // 8 if transposes else left_pitch %}
{% set left_slots = stride * left_pitch %}
{% set right_slots = (cols if transposes else stride) * right_pitch %}
{% set product_pitch = stride // 4 + 1 %}
{% set weight_pitch = (stride + padding) // 4 %}
// How many invocations work on one owned token.
{% set share = invocations // owned_tokens %}

const OWNED = {{ owned_tokens }}u;
const STRIDE = {{ stride }}u;
const SHARE = {{ share }}u;

// This is indexed as [role][piece of the head][owned token][quad]. The sums also pass through it on
// their way out.
{{ sum_array("products", roles * split * owned_tokens * product_pitch) }}

fn product_slot(region: u32, row: u32, quad: u32) -> u32 {
    return (region * OWNED + row) * {{ product_pitch }}u + quad;
}

fn product_of(role: u32, row: u32, quad: u32) -> vec4<f32> {
    return {% for piece in range(split) %}{{ "" if loop.first else " + " }}{{ sums_at("products", "product_slot(role * " ~ split ~ "u + " ~ piece ~ "u, row, quad)") }}{% endfor %};
}

// fetch_NAME(piece, first, start, quads) gives a piece of a slice from the row `first` and the
// quad `start` on, of which there are `quads`. Past the last of `rows` it repeats that one, which is
// masked. Past the last quad it does the same, or gives zeros if the slice `is_padded`.
{% macro fetcher(name, tensor, slice, slice_cols, transposed, rows, is_padded) %}
  {% set piece_quads = 1 if transposed else 2 %}
fn fetch_{{ name }}(piece: u32, first: u32, start: u32, quads: u32) -> Piece_{{ slice }} {
    let place = place_in_{{ slice }}(piece);
    let pitch = args.{{ tensor }}_stride;
    let column = args.{{ tensor }}_offset + start + min(place.y, quads - {{ piece_quads }}u);
    let last = column + ({{ rows }} - 1u) * pitch;
    let at = column + place.x * pitch + first * pitch;
    let exists = {% if is_padded %}u32(place.y < quads){% else %}1u{% endif %};
  {% if transposed %}
    return Piece_{{ slice }}({% for i in range(piece_rows(stride, slice_cols, true) | int) %}{{ tensor }}_quads[min(at + {{ i }}u * pitch, last)] * exists, {% endfor %});
  {% elif transposes %}
    return vec4({{ tensor }}_quads[min(at, last)], {{ tensor }}_quads[min(at, last) + 1u]) * exists;
  {% else %}
    return {{ tensor }}_pairs[min(at, last) / 2u] * exists;
  {% endif %}
}
{% endmacro %}

{% macro head_fetcher(name, tensor, slice, rows) %}
{{ fetcher(name, tensor, slice, cols, transposes and slice == "right", rows, cols > 4 * head_quads) }}
{% endmacro %}

// Fetches this invocation's pieces of a head's slice into `next_NAME`, and later stages them.
{% macro fetch(name, slice, first, head) %}
  {% set transposed = transposes and slice == "right" %}
    var next_{{ name }}: array<Piece_{{ slice }}, {{ turns(stride, cols, transposed) }}>;
  {% call(turn) each_piece(stride, cols, transposed) %}
        next_{{ name }}[{{ turn }}] = fetch_{{ name }}(piece, {{ first }}, {{ head }} * HEAD, HEAD);
  {% endcall %}
{% endmacro %}

{% macro stage(name, slice, first_slot) %}
  {% call(turn) each_piece(stride, cols, transposes and slice == "right", true) %}
        stage_{{ slice }}({{ first_slot }}, piece, next_{{ name }}[{{ turn }}]);
  {% endcall %}
{% endmacro %}

// Declares the positions of this subgroup and this invocation, and the sums, which start at zero.
{% macro begin() %}
    let head = group.y;
    let kv_head = head / args.sharing;
    let first_owned = group.x * OWNED;
    let walk = walk_of(first_owned, OWNED);

    let first_row = subgroup % {{ row_tiles }}u * {{ tile }}u;
    let region = subgroup / {{ row_tiles }}u % {{ roles * split }}u;
    let role = region / {{ split }}u;
    let first_col = region % {{ split }}u * {{ own_cols }}u;
    let own_products = product_slot(region, first_row, 0u);

    let row = index / SHARE;
    let part = index % SHARE;
    let writes = first_owned + row < {{ owned }};
    let token = min(first_owned + row, {{ owned }} - 1u);
  {% for d in depths %}
    var sum{{ d }} = {{ matrix }}<f32, C>();
  {% endfor %}
{% endmacro %}

// Runs its body for each `quad` of this invocation's share of its token's products in a round.
{% macro each_own_quad() %}
  {% for first in range(0, stride // 4, share) %}
    {% if first + share > stride // 4 %}if part < {{ stride // 4 - first }}u {% endif %}{
        let quad = part + {{ first }}u;
        {{ caller() }}
    }
  {% endfor %}
{% endmacro %}

// Loads the owned tokens into tiles, by way of the left slices. Each role has its own fetch
// function.
{% macro keep(names, head) %}
  {% for d in depths %}
    var kept{{ d }} = {{ matrix }}<f16, A>();
  {% endfor %}
    for (var first = 0u; first < OWNED; first += STRIDE) {
  {% for name in names %}
        {{ fetch(name, "left", "first_owned + first", head) }}
        {{ stage(name, "left", loop.index0 * left_slots ~ "u") }}
  {% endfor %}
        workgroupBarrier();
        if first_row - first < STRIDE {
            let own = role * {{ left_slots }}u + (first_row - first) * {{ left_pitch }}u + first_col / 8u;
  {% for d in depths %}
            kept{{ d }} = {{ load_tile("A", true, tile_at("slices", 8, "own + " ~ d // 8 ~ "u", left_pitch)) }};
  {% endfor %}
        }
        workgroupBarrier();
    }
{% endmacro %}

{% macro multiply(left) %}
  {% for column in range(0, stride, tile) %}
    {
        let own = {{ left }} + first_col / 8u;
        let product0 = {{ matrix }}<f32, C>();
    {% for d in depths %}
        let walked{{ d }} = {{ load_tile("B", true, tile_at("slices", 8, "own + " ~ (column * left_pitch + d // 8) ~ "u", left_pitch)) }};
        let product{{ d + tile }} = coopMultiplyAdd(kept{{ d }}, walked{{ d }}, product{{ d }});
    {% endfor %}
        coopStoreT(product{{ own_cols }}, {{ tile_at("products", 4, "own_products + " ~ column // 4 ~ "u", product_pitch) }});
    }
  {% endfor %}
{% endmacro %}

// Adds the weights times the right slice to the sums. Its body is given the number of a walked
// token, and loads the tile `weight` for the tokens from there on.
{% macro gather(right) %}
  {% for k in range(0, stride, tile) %}
    {
        {{ caller(k) }}
        let own = {{ right }} + first_col {{ "* " ~ right_pitch if transposes else "/ 8" }}u;
    {% for d in depths %}
      {% set offset = d * right_pitch + k // 8 if transposes else k * right_pitch + d // 8 %}
        let walked{{ d }} = {{ load_tile("B", transposes == 1, tile_at("slices", 8, "own + " ~ offset ~ "u", right_pitch)) }};
        sum{{ d }} = coopMultiplyAdd(weight, walked{{ d }}, sum{{ d }});
    {% endfor %}
    }
  {% endfor %}
{% endmacro %}

{% macro gather_weights(right) %}
  {% call(k) gather(right) %}
        let weights_slot = (role * OWNED + first_row) * {{ weight_pitch }}u;
        let weight = {{ load_tile("A", true, tile_at("weights", 4, "weights_slot + " ~ k // 4 ~ "u", weight_pitch)) }};
  {% endcall %}
{% endmacro %}

// Runs its body for the tiles of the sums from the column `first` on, as many as `products` holds.
// The body takes a tile's name and its place there.
{% macro each_sum_from(first) %}
    switch {{ first }} {
  {% for from in range(0, own_cols, stride) %}
        case {{ from }}u {
    {% for d in depths if d >= from and d < from + stride %}
            {{ caller("sum" ~ d, tile_at("products", 4, "own_products + " ~ (d - from) // 4 ~ "u", product_pitch)) }}
    {% endfor %}
        }
  {% endfor %}
        default {}
    }
{% endmacro %}

// Runs its body for each quad of `sums` that this invocation's token has, with its `column` in the
// head and the `sums_role` that made it.
{% macro each_result() %}
    for (var first = 0u; first < {{ own_cols }}u; first += STRIDE) {
        workgroupBarrier();
  {% call(sum, place) each_sum_from("first") %}coopStoreT({{ sum }}, {{ place }});{% endcall %}
        workgroupBarrier();
        for (var maker = 0u; maker < {{ roles * split }}u && writes; maker++) {
            let sums_role = maker / {{ split }}u;
            for (var quad = part; quad < min(STRIDE, {{ own_cols }}u - first) / 4u; quad += SHARE) {
                let column = (maker % {{ split }}u * {{ own_cols }}u + first) / 4u + quad;
                let sums = {{ sums_at("products", "product_slot(maker, row, quad)") }};
                if column < HEAD {
                    {{ caller() }}
                }
            }
        }
    }
{% endmacro %}

// Whether each of four walked tokens lies in a window.
fn are_within(window: vec2<u32>, first: u32) -> vec4<bool> {
    return first - window.x + vec4(0u, 1u, 2u, 3u) < vec4(window.y - window.x);
}

// Packs a quad as f16. Its numbers must be within the range of f16.
fn bits_as_f16(numbers: vec4<f32>) -> vec2<u32> {
    return vec2(bitcast<u32>(vec2<f16>(numbers.xy)), bitcast<u32>(vec2<f16>(numbers.zw)));
}
