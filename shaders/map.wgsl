// A function of each number, or of each pair, which a user of the library defines with its slopes.
//
// All tensors are [T, C] in any precision. C is runs of `run` numbers, of which `used` are not padding

{{ definition }}

fn visit(row: u32, quad: u32) {
{% if padded %}
    let used = (quad * 4u) % args.run + vec4(0u, 1u, 2u, 3u) < vec4(args.used);
{% else %}
    let used = true;
{% endif %}
{% if pass == "forward" %}
    store_y(row, quad, select(vec4(0.0), value(load_x(row, quad)), used));
{% elif pass == "backward" %}
    store_dx(row, quad, select(vec4(0.0), slope(load_x(row, quad)) * load_dy(row, quad), used));
{% elif pass == "zip forward" %}
    store_y(row, quad, select(vec4(0.0), value(load_a(row, quad), load_b(row, quad)), used));
{% else %}
    let first = load_a(row, quad);
    let second = load_b(row, quad);
    let upstream = load_dy(row, quad);
    store_da(row, quad, select(vec4(0.0), slope_a(first, second) * upstream, used));
    store_db(row, quad, select(vec4(0.0), slope_b(first, second) * upstream, used));
{% endif %}
}
