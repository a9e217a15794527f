// Adds up each token's sorted rows, in the order of their experts.
//
// places  [T, chosen] u32 (a choice's sorted row)
// sorted  [window, C] in any precision: the sorted rows from `first_place` on
// addend  [T, C], optional
// y       [T, C] f32; with `accumulate` it is its own addend

fn visit(row: u32, quad: u32) {
{% if accumulate %}
    var sum = load_y(row, quad);
{% elif "addend" in bound %}
    var sum = load_addend(row, quad);
{% else %}
    var sum = vec4(0.0);
{% endif %}
    for (var choice = 0u; choice < args.chosen; choice++) {
        // Places before a window wrap round to large numbers, so one comparison tests both ends.
        let place = load_places(row, choice).x - args.first_place;
        if place < args.window {
            sum += load_sorted(place, quad);
        }
    }
    store_y(row, quad, sum);
}
