// What all variants of attention share. Attention is causal and grouped-query, over packed
// examples. A workgroup "owns" some tokens of one query head, which means that it makes their
// results. It "walks" the tokens of the other side, which means that it loops over them.
//
// pass       owns     walks    products                        makes
// "forward"  queries  keys     scores, out                     out, stats
// "keys"     keys     queries  scores, their gradient, dk, dv  dkv, d_scores
// "queries"  queries  keys     dq                              dq
//
// Float atomics would not repeat their bits, so dq cannot be summed where dk and dv are. The keys'
// pass leaves the gradient of a block's scores in memory instead, which spares two products.
//
// A query sees the last `reach` tokens of its example, up to and with itself.
//
// A launch covers a block of `queries` from `first_query` and one of `keys` from `first_key`. With
// `resume` it continues from what other blocks left. Without, every query must see a key.
//
// q, out, d_out  [queries, heads D]; a head is `head_quads` quads
// k, v           [keys, D heads / sharing]; `sharing` query heads use each
// dq             as q, f32
// dkv            [keys, 2 heads D] f32: what each query head adds to dk, then to dv
// d_scores       [keys, heads 4 score_quads]: a column for each query. Only the aligned runs of
//                eight in which a query sees the key are sure to be written
// spans          u32, for the owned side: (first, past the last) place of each token's example
// stats          [queries, heads] (log2 of the softmax's sum, out . d_out, 0, 0)
//
// Operands are multiplied as they are stored, and their scales are undone on the sums.
{% set owned = "args.keys" if pass == "keys" else "args.queries" %}
{% set walked = "args.queries" if pass == "keys" else "args.keys" %}

{% if family == "cooperative" %}
enable wgpu_cooperative_matrix;
enable f16;
{% endif %}

const HEAD = {{ head_quads }}u;

// The walked tokens that an owned one is paired with, as (first, past the last). Neither end ever
// falls from one owned token to the next. All masking and skipping follows from this.
fn window_of(token: u32) -> vec2<u32> {
    let example = load_spans(token, 0u);
{% if pass == "keys" %}
    let place = args.first_key + token;
    let places = vec2(place, min(example.y, place + args.reach));
    let first = vec2(args.first_query);
{% else %}
    let end = args.first_query + token + 1u;
    let places = vec2(max(example.x + args.reach, end) - args.reach, end);
    let first = vec2(args.first_key);
{% endif %}
    return min(max(places, first) - first, vec2({{ walked }}));
}

// The same range for `count` owned tokens together.
fn window_of_all(first: u32, count: u32) -> vec2<u32> {
    let last = {{ owned }} - 1u;
    return vec2(window_of(min(first, last)).x, window_of(min(first + count - 1u, last)).y);
}

// The tokens that a workgroup walks. The rest are masked for each of its tokens, and are skipped.
fn walk_of(first: u32, count: u32) -> vec2<u32> {
    let window = window_of_all(first, count);
{% if pass == "keys" %}
    return (window + vec2(0u, 7u)) / 8u * 8u;
{% else %}
    return window;
{% endif %}
}

fn is_within(window: vec2<u32>, token: u32) -> bool {
    return token - window.x < window.y - window.x;
}

{% if pass != "queries" %}
// The factor that turns the product of a stored query and key into a score, in base 2.
fn to_score() -> f32 {
    return args.scale * 1.4426950408889634 * (unscale_q() * unscale_k());
}
{% endif %}

{% if pass != "forward" %}
{% set gradient = "dkv" if pass == "keys" else "dq" %}
fn finish(token: u32, quad: u32, sum: vec4<f32>) {
    store_{{ gradient }}(token, quad, sum{% if resume %} + load_{{ gradient }}(token, quad){% endif %});
}
{% endif %}
