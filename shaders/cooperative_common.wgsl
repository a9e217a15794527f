// What the shaders on cooperative matrices (tensor cores) share.
//
// A workgroup has `invocations`. A subgroup of `subgroup` multiplies tiles of `tile` by `tile` numbers.
// Tiles have no element access, and only their first address is bounds-checked, so operands come in
// and sums go out through arrays in workgroup memory. Those are addressed in slots: a run of numbers
// that one instruction moves. On Vulkan they are arrays of quads, and drivers join the two stores of
// a slot of eight. Metal loads tiles only from arrays of single numbers.
{% set matrix = "coop_mat" ~ tile ~ "x" ~ tile %}
{% set operand_bytes = 2 if operands == "f16" else 4 %}
// How many numbers one load from a tensor gives, and how many pad a staged row against bank
// conflicts.
{% set run = 8 if paired else 4 %}
{% set padding = 8 %}

// An array of operands in slots of `numbers`, and put_NAME(slot, bits) to fill it.
{% macro operand_array(name, slots, numbers) %}
  {% set words = numbers * operand_bytes // 4 %}
var<workgroup> {{ name }}: {% if on_vulkan %}array<vec4<{{ operands }}>, {{ slots * numbers // 4 }}>{% else %}array<{{ operands }}, {{ slots * numbers }}>{% endif %};

fn put_{{ name }}(slot: u32, bits: vec{{ words }}<u32>) {
  {% if on_vulkan and numbers == 8 %}
    {{ name }}[slot * 2u] = bitcast<vec4<f16>>(bits.xy);
    {{ name }}[slot * 2u + 1u] = bitcast<vec4<f16>>(bits.zw);
  {% elif on_vulkan %}
    {{ name }}[slot] = bitcast<vec4<{{ operands }}>>(bits);
  {% else %}
    {% for i in range(numbers) %}
    {{ name }}[slot * {{ numbers }}u + {{ i }}u] = {% if operands == "f16" %}bitcast<vec2<f16>>(bits[{{ i // 2 }}])[{{ i % 2 }}]{% else %}bitcast<f32>(bits[{{ i }}]){% endif %};
    {% endfor %}
  {% endif %}
}
{% endmacro %}

// An array of f32 sums in slots of a quad.
{% macro sum_array(name, slots) %}
var<workgroup> {{ name }}: {% if on_vulkan %}array<vec4<f32>, {{ slots }}>{% else %}array<f32, {{ 4 * slots }}>{% endif %};
{% endmacro %}

{% macro sums_at(name, slot) -%}
  {% if on_vulkan %}{{ name }}[{{ slot }}]{% else %}vec4({% for i in range(4) %}{{ name }}[({{ slot }}) * 4u + {{ i }}u], {% endfor %}){% endif %}
{%- endmacro %}

// The arguments that name a tile: its first slot, and the slots from one row to the next.
{% macro tile_at(name, numbers, slot, pitch) -%}
  {% set elements = numbers // 4 if on_vulkan else numbers -%}
  &{{ name }}[({{ slot }}) * {{ elements }}u], {{ pitch * elements }}u
{%- endmacro %}

// A tile as the left ("A") or right ("B") operand. `along_k` says that a staged row runs along the
// terms of the sum. AMD's cards load such a tile 8 bytes at a time, and any other 2 at a time.
{% macro load_tile(role, along_k, place) -%}
  coopLoad{{ "T" if along_k == (role == "A") else "" }}<{{ matrix }}<{{ operands }}, {{ role }}>>({{ place }})
{%- endmacro %}

// A slice of `rows` by `cols` numbers goes from a tensor to workgroup memory in pieces, one for each
// invocation at a time. A piece is a run. Where the slice is `transposed` on the way, it is a quad
// from each of several rows: eight, unless that would leave invocations without a piece.
{% macro piece_rows(rows, cols, transposed) -%}
  {{ 1 if not transposed else 8 if rows * cols >= 32 * invocations else 4 }}
{%- endmacro %}

{% macro pieces(rows, cols, transposed) -%}
  {{ rows // piece_rows(rows, cols, transposed) | int * cols // (4 if transposed else run) }}
{%- endmacro %}

// The most pieces that one invocation moves.
{% macro turns(rows, cols, transposed) -%}
  {{ (pieces(rows, cols, transposed) | int + invocations - 1) // invocations }}
{%- endmacro %}

// The type of a slice's pieces, where each starts, and how it is staged into `array`.
{% macro slice(name, array, rows, cols, transposed) %}
  {% set height = piece_rows(rows, cols, transposed) | int %}
  {% set across = rows // height if transposed else cols // run %}
  {% set pitch = ((rows if transposed else cols) + padding) // run %}
alias Piece_{{ name }} = {{ "array<vec2<u32>, " ~ height ~ ">" if transposed else "vec" ~ run * operand_bytes // 4 ~ "<u32>" }};

// Where a piece starts, as (row, quad). Neighbouring invocations fill one staged row.
fn place_in_{{ name }}(piece: u32) -> vec2<u32> {
  {% if transposed %}
    return vec2(piece % {{ across }}u * {{ height }}u, piece / {{ across }}u);
  {% else %}
    return vec2(piece / {{ across }}u, piece % {{ across }}u * {{ run // 4 }}u);
  {% endif %}
}

fn stage_{{ name }}(first_slot: u32, piece: u32, bits: Piece_{{ name }}) {
  {% if transposed %}
    let first_quad = 2u * first_slot + piece / {{ across }}u * {{ 8 * pitch }}u + piece % {{ across }}u * {{ height // 4 }}u;
    {% for row in range(height) %}
    let row{{ row }} = bitcast<vec4<f16>>(bits[{{ row }}]);
    {% endfor %}
    {% for col in range(4) %}{% for first in range(0, height, 4) %}
    {{ array }}[first_quad + {{ 2 * col * pitch + first // 4 }}u] = vec4({% for i in range(4) %}row{{ first + i }}[{{ col }}], {% endfor %});
    {% endfor %}{% endfor %}
  {% else %}
    put_{{ array }}(first_slot + piece / {{ across }}u * {{ pitch }}u + piece % {{ across }}u, bits);
  {% endif %}
}
{% endmacro %}

// Runs its body for each `piece` that this invocation moves, and gives it the piece's number among
// those. An invocation that is left without a piece skips `staging`, but fetches one all the same,
// because compilers wait at once for a fetch that is behind a branch.
{% macro each_piece(rows, cols, transposed, staging=false) %}
  {% set count = pieces(rows, cols, transposed) | int %}
  {% for first in range(0, count, invocations) %}
    {% set is_partial = first + invocations > count %}
    {% if staging and is_partial %}if index < {{ count - first }}u {% endif %}{
        let piece = (index + {{ first }}u){% if is_partial %} % {{ count }}u{% endif %};
        {{ caller(loop.index0) }}
    }
  {% endfor %}
{% endmacro %}

// The start of `main`, which declares `group`, `index`, `subgroup` and `lane`. wgpu cannot pin the
// subgroup size, so where the driver has several, there is a variant for each, and a variant that
// gets the wrong size raises a flag. Where the driver has only one, as NVIDIA's does, the shader
// uses no subgroup builtins, because that driver has crashed on modules with both those and
// cooperative matrices.
{% macro entry() %}
// Control flow around tiles is the same for a whole subgroup, which naga cannot see.
@diagnostic(off, derivative_uniformity)
@compute @workgroup_size({{ invocations }})
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(local_invocation_index) index: u32,
  {% if not one_subgroup_size %}
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
    @builtin(subgroup_size) subgroup_size: u32,
  {% endif %}
) {
  {% if one_subgroup_size %}
    let subgroup = index / {{ subgroup }}u;
    let lane = index % {{ subgroup }}u;
  {% else %}
    if subgroup_size != {{ subgroup }}u {
        report_wrong_subgroup_size();
        return;
    }
  {% endif %}
    {{ caller() }}
    report_overflow();
}
{% endmacro %}
