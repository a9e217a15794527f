// Rotary positions on the first 2 `pairs` numbers of every query and key head. This rotates each
// pair (i, i + pairs), and copies all else. Tensors and arguments are as in rotary.wgsl.
//
// A head is stored as two halves of `half` quads, each with `half_numbers` numbers and then padding.
// The cosines take `pair_quads` quads of `angles`, and so do the sines.
{% set in_whole_quads = pairs % 4 == 0 and half_numbers % 4 == 0 %}

const PAIRS = {{ pairs }}u;

fn visit(row: u32, quad: u32) {
    let head = quad / {{ 2 * half }}u;
    let own = quad % {{ 2 * half }}u;
    var y = load_x(row, quad);
{% if in_whole_quads %}
    if head < args.turned_heads && own < {{ 2 * pair_quads }}u {
        let is_first = own < {{ pair_quads }}u;
        let other = load_x(row, select(quad - {{ pair_quads }}u, quad + {{ pair_quads }}u, is_first));
        let pair = own % {{ pair_quads }}u;
        let sines = load_angles(row, {{ pair_quads }}u + pair) * select(args.direction, -args.direction, is_first);
        y = y * load_angles(row, pair) + other * sines;
    }
{% else %}
    for (var lane = 0u; lane < 4u && head < args.turned_heads; lane++) {
        let in_half = own % {{ half }}u * 4u + lane;
        let number = own / {{ half }}u * {{ half_numbers }}u + in_half;
        if in_half < {{ half_numbers }}u && number < 2u * PAIRS {
            let is_first = number < PAIRS;
            let partner = select(number - PAIRS, number + PAIRS, is_first);
            let place = partner / {{ half_numbers }}u * {{ 4 * half }}u + partner % {{ half_numbers }}u;
            let other = load_x(row, quad - own + place / 4u)[place % 4u];
            let pair = number % PAIRS;
            let cosine = load_angles(row, pair / 4u)[pair % 4u];
            let sine = load_angles(row, {{ pair_quads }}u + pair / 4u)[pair % 4u];
            y[lane] = y[lane] * cosine + other * sine * select(args.direction, -args.direction, is_first);
        }
    }
{% endif %}
{% if scales_queries %}
    y *= select(1.0, load_angles(row, {{ 2 * pair_quads }}u).x, head < args.query_heads);
{% endif %}
    store_rotated(row, quad, y);
}
