// Token embedding, on a window of the table that starts at `first_id` and has `ids` rows.
//
// tokens   [T] u32 (id, target, previous, next): the last two are the nearest places in the
//          microbatch with the same id, or NONE. Row 0 is the place `first_row`
// table    [ids, C] f32 or f16        y        [T, C] in any precision
// dy       [T, C]                     d_table  [ids, C] f32, added to
// The row of `padding_id` gets no gradient, as in PyTorch.
// T is at most 32,768, because Mesa 22 ends longer loops early.

fn visit(row: u32, quad: u32) {
    let token = load_tokens(row, 0u);
    // Places before a window wrap round to large numbers, so one comparison tests both ends.
    let entry = token.x - args.first_id;
    if entry >= args.ids {
        return;
    }
{% if pass == "forward" %}
    store_y(row, quad, load_table(entry, quad));
{% else %}
    // The first place with an id sums all places with that id in order. That needs no atomics, so
    // the bits repeat.
    if token.z - args.first_row < args.rows || token.x == args.padding_id {
        return;
    }
    var sum = vec4(0.0);
    for (var same = row; same < args.rows; same = load_tokens(same, 0u).w - args.first_row) {
        sum += load_dy(same, quad);
    }
    store_d_table(entry, quad, load_d_table(entry, quad) + sum);
{% endif %}
}
