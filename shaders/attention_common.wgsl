// What all variants of attention share: causal, grouped-query, over packed examples. No score is
// ever stored. A workgroup owns some tokens of one head, and walks those of the other side.
//
// pass       owns     walks    makes
// "forward"  queries  keys     out, stats
// "queries"  queries  keys     dq, and the second number of stats
// "keys"     keys     queries  dk, dv
//
// A launch covers a block of `queries` from `first_query` and one of `keys` from `first_key`. With
// `resume` it goes on from what other blocks left; without, every query must see a key.
//
// q, out, d_out  [queries, heads D]; a head is `head_quads` quads
// k, v           [keys, kv_heads D]; `sharing` query heads use each
// dq             as q, f32            dkv  [keys, 2 kv_heads D] f32: dk, then dv
// spans          u32, for the owned side: (first, past the last) place of each token's example
// stats          [queries, heads] (log2 of the softmax's sum, out . d_out, 0, 0)
{% set owned = "args.keys" if pass == "keys" else "args.queries" %}
{% set walked = "args.queries" if pass == "keys" else "args.keys" %}

{% if family == "cooperative" %}
enable wgpu_cooperative_matrix;
enable f16;
{% endif %}

const HEAD = {{ head_quads }}u;
const LOG2_E = 1.4426950408889634;

// The walked tokens that an owned one meets, as (first, past the last). Neither end ever falls
// from one owned token to the next.
fn window_of(token: u32) -> vec2<u32> {
    let example = load_spans(token, 0u);
{% if pass == "keys" %}
    let places = vec2(args.first_key + token, example.y);
    let first = vec2(args.first_query);
{% else %}
    let places = vec2(example.x, args.first_query + token + 1u);
    let first = vec2(args.first_key);
{% endif %}
    return min(max(places, first) - first, vec2({{ walked }}));
}

// All that `count` owned tokens meet. The rest is masked for each of them, and is skipped.
fn window_of_all(first: u32, count: u32) -> vec2<u32> {
    return vec2(window_of(first).x, window_of(min(first + count, {{ owned }}) - 1u).y);
}

fn is_within(window: vec2<u32>, token: u32) -> bool {
    return token - window.x < window.y - window.x;
}

// The softmax's weight for the product of a query and a key.
fn weight_of(product: f32, log_sum: f32, seen: bool) -> f32 {
    return select(0.0, exp2(min(product * (args.scale * LOG2_E) - log_sum, 0.0)), seen);
}

{% if pass != "forward" %}
{% set gradient = "dkv" if pass == "keys" else "dq" %}
fn finish(token: u32, quad: u32, sum: vec4<f32>) {
    store_{{ gradient }}(token, quad, sum{% if resume %} + load_{{ gradient }}(token, quad){% endif %});
}
{% endif %}
