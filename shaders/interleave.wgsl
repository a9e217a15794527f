// Moves the columns of `experts` matrices of `rank` columns between two orders.
//
// interleaved  [N, rank experts]: column c of expert e is at c experts + e, as PEFT stores a B
// separate     [N, experts pitch]: it is at e pitch + c, where `pitch` is `rank` in whole quads
//
// The pass "separate" overwrites `separate`, and "add" adds to `interleaved`.
{% set source = "interleaved" if pass == "separate" else "separate" %}

fn number_at(row: u32, col: u32) -> f32 {
    return load_{{ source }}(row, col / 4u)[col % 4u];
}

fn visit(row: u32, quad: u32) {
    let cols = 4u * quad + vec4(0u, 1u, 2u, 3u);
{% if pass == "separate" %}
    let own = cols % args.pitch;
    let others = min(own, vec4(args.rank - 1u)) * args.experts + cols / args.pitch;
{% else %}
    let own = cols / args.experts;
    let others = cols % args.experts * args.pitch + min(own, vec4(args.rank - 1u));
{% endif %}
    let numbers = vec4({% for i in range(4) %}number_at(row, others[{{ i }}]), {% endfor %});
    let padded = select(vec4(0.0), numbers, own < vec4(args.rank));
{% if pass == "separate" %}
    store_separate(row, quad, padded);
{% else %}
    store_interleaved(row, quad, load_interleaved(row, quad) + padded);
{% endif %}
}
