// Sorts a router's R choices by expert, and those of one expert by token. It counts, and uses no
// atomics, so the order is always the same. All tensors are u32.
//
// choices  [R] (expert, weight), token after token, in blocks of `block`
// counts   [R / block, E]
// totals   [1, E]
// spans    [E] (an expert's first sorted row, the row after its last)
// tally    [E] (choices), optional, added to
// places   [R] (a choice's sorted row)
// sources  [R] (a sorted row's token, its weight)
//
// pass     for each          makes
// "count"  block and expert  how often the block chooses the expert
// "scan"   expert            the same for all earlier blocks together, in place, and the totals
// "spans"  expert            its span
// "place"  choice            its place. Row 0 of `places` is the choice `first`
// "invert" choice            its source, if that is among the `window` rows from `first_place` on

fn visit(row: u32, quad: u32) {
{% if pass == "count" %}
    let experts = 4u * quad + vec4(0u, 1u, 2u, 3u);
    var counts = vec4(0u);
    for (var at = row * {{ block }}u; at < min((row + 1u) * {{ block }}u, args.choices); at++) {
        counts += vec4<u32>(experts == vec4(load_choices(at, 0u).x));
    }
    store_counts(row, quad, counts);
{% elif pass == "scan" %}
    var earlier = load_totals(0u, quad);
    for (var block = 0u; block < args.blocks; block++) {
        let own = load_counts(block, quad);
        store_counts(block, quad, earlier);
        earlier += own;
    }
    store_totals(0u, quad, earlier);
{% elif pass == "spans" %}
    let expert = args.first + row;
    var start = 0u;
    for (var other = 0u; other < expert; other++) {
        start += load_totals(0u, other / 4u)[other % 4u];
    }
    let count = load_totals(0u, expert / 4u)[expert % 4u];
    store_spans(row, 0u, vec4(start, start + count, 0u, 0u));
  {% if "tally" in bound %}
    store_tally(row, 0u, load_tally(row, 0u) + vec4(count, 0u, 0u, 0u));
  {% endif %}
{% elif pass == "place" %}
    let own = args.first + row;
    let block = own / {{ block }}u;
    let expert = load_choices(own, 0u).x;
    var place = load_spans(expert, 0u).x + load_counts(block, expert / 4u)[expert % 4u];
    for (var at = block * {{ block }}u; at < own; at++) {
        place += u32(load_choices(at, 0u).x == expert);
    }
    store_places(row, 0u, vec4(place, 0u, 0u, 0u));
{% else %}
    // Places before a window wrap round to large numbers, so one comparison tests both ends.
    let place = load_places(row, 0u).x - args.first_place;
    if place < args.window {
        store_sources(place, 0u, vec4((args.first + row) / args.chosen, load_choices(row, 0u).y, 0u, 0u));
    }
{% endif %}
}
