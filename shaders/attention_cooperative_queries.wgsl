// The gradient of the queries on cooperative matrices, which is d_scores times k. The building
// blocks are in attention_cooperative.wgsl. The weights come from memory, so a round only gathers.
{% set score_pitch = ((stride if transposes else owned_tokens) + padding) // 8 %}
{% set score_slots = (owned_tokens if transposes else stride) * score_pitch %}
{% set score_turns = turns(stride, owned_tokens, transposes) %}

{{ operand_array("slices", right_slots + score_slots, 8) }}
{{ slice("right", "slices", stride, cols, transposes) }}
{{ slice("scores", "slices", stride, owned_tokens, transposes) }}
{{ head_fetcher("k", "k", "right", walked) }}
{{ fetcher("scores", "d_scores", "scores", owned_tokens, transposes, walked, false) }}

// This gives zeros in place of what the keys' pass may not have written.
fn only_seen(bits: Piece_scores, window: vec2<u32>, key: u32) -> Piece_scores {
{% if transposes %}
    return Piece_scores({% for i in range(piece_rows(stride, owned_tokens, true) | int) %}select(vec2(0u), bits[{{ i }}], is_within(window, key + {{ i }}u)), {% endfor %});
{% else %}
    return select(vec4(0u), bits, is_within(window, key));
{% endif %}
}

{% macro fetch_both(first) %}
        {{ fetch("k", "right", first, "kv_head") }}
        var next_scores: array<Piece_scores, {{ score_turns }}>;
  {% call(turn) each_piece(stride, owned_tokens, transposes) %}
        next_scores[{{ turn }}] = fetch_scores(piece, {{ first }}, head * args.score_quads + first_owned / 4u, args.score_quads - first_owned / 4u);
  {% endcall %}
{% endmacro %}

{% macro stage_both(first) %}
        {{ stage("k", "right", "0u") }}
  {% call(turn) each_piece(stride, owned_tokens, transposes, true) %}
        stage_scores({{ right_slots }}u, piece, only_seen(next_scores[{{ turn }}], windows[{{ turn }}], {{ first }} + place_in_scores(piece).x));
  {% endcall %}
{% endmacro %}

{% call entry() %}
    {{ begin() }}
    // The keys that any query of a piece sees.
    var windows: array<vec2<u32>, {{ score_turns }}>;
  {% call(turn) each_piece(stride, owned_tokens, transposes) %}
        windows[{{ turn }}] = window_of_all(first_owned + 4u * place_in_scores(piece).y, {{ 4 if transposes else 8 }}u);
  {% endcall %}

    {
        {{ fetch_both("walk.x") }}
        {{ stage_both("walk.x") }}
    }
    for (var first = walk.x; first < walk.y; first += STRIDE) {
        workgroupBarrier();
        {{ fetch_both("first + STRIDE") }}
  {% call(k) gather("0u") %}
    {% set own = "first_row * " ~ score_pitch ~ "u + " ~ k // 8 if transposes else "first_row / 8u + " ~ k * score_pitch %}
        let weight = {{ load_tile("A", transposes == 1, tile_at("slices", 8, right_slots ~ "u + " ~ own ~ "u", score_pitch)) }};
  {% endcall %}
        workgroupBarrier();
        {{ stage_both("first + STRIDE") }}
    }

    let factor = args.scale * (unscale_d_scores() * unscale_k());
  {% call each_result() %}
        finish(token, head * HEAD + column, sums * factor);
  {% endcall %}
{% endcall %}
