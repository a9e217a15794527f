// Rotary positions. This rotates each pair (i, i + D/2) of every query and key head, and copies the
// values. The backward pass is the same with `direction` -1.
//
// x, y    [T, heads D] in any precision; the first `turned_heads` are rotated.
//         Half a head is `half` quads
// angles  [T, D] f32: each token's cosines, then its sines. They come from the host, because
//         WGSL bounds the error of sin and cos only within one turn. With `scales_queries` another
//         quad follows, which starts with the factor on the first `query_heads`

// An invocation rotates the same quad of pairs in `each` heads, with one load of its angles.
fn visit(row: u32, place: u32) {
    let first_head = place / {{ half }}u * {{ each }}u;
    let pair = place % {{ half }}u;
    let cosines = load_angles(row, pair);
    let sines = load_angles(row, {{ half }}u + pair) * args.direction;
{% if scales_queries %}
    let on_queries = load_angles(row, {{ 2 * half }}u).x;
{% endif %}
    for (var head = first_head; head < min(first_head + {{ each }}u, args.heads); head++) {
{% set scaled = " * select(1.0, on_queries, head < args.query_heads)" if scales_queries else "" %}
        let cosine = select(vec4(1.0), cosines, head < args.turned_heads){{ scaled }};
        let sine = select(vec4(0.0), sines, head < args.turned_heads){{ scaled }};
        let quad = head * {{ 2 * half }}u + pair;
        let first = load_x(row, quad);
        let second = load_x(row, quad + {{ half }}u);
        store_rotated(row, quad, first * cosine - second * sine);
        store_rotated(row, quad + {{ half }}u, second * cosine + first * sine);
    }
}
