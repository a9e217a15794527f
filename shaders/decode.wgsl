// Decodes a matrix from the format in which it is stored.
//
// bytes   as in formats_common.wgsl, from the row `first_row` of a tensor
// y       [rows, 4 quads] in any precision, with the padding that its two axes have
// tokens  [rows] u32 (id, ...), only in a look-up
// span    [1] u32 (first, past the last), optional: the rows that will be multiplied by y. If there
//         are none, y is left alone
//
// In the pass "rows", row 0 of y is the tensor's padded row `first_place`. In a "look-up" each row
// of y is the row of its token's id, and is left alone unless that id is one of the `places` from
// `first_place` on.

fn visit(row: u32, quad: u32) {
{% if "span" in bound %}
    let span = load_span(0u, 0u);
    if span.x == span.y {
        return;
    }
{% endif %}
{% if pass == "look-up" %}
    let place = load_tokens(row, 0u).x;
    // Places before the first wrap round to large numbers, so one comparison tests both ends.
    if place - args.first_place >= args.places {
        return;
    }
{% else %}
    let place = args.first_place + row;
{% endif %}
{% if pads_rows %}
    let source = unpadded(place, args.row_run, args.rows_used);
    if source == NONE {
        store_y(row, quad, vec4(0.0));
        return;
    }
{% else %}
    let source = place;
{% endif %}
    store_y(row, quad, padded_quad((source - args.first_row) * args.cols, quad));
}
