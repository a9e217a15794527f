// A function of each number, which a user of the library defines as `value` and `slope`.
//
// x, y, dy, dx  [T, C] in any precision. C is runs of `run` numbers, of which `used` are not padding

{{ definition }}

fn visit(row: u32, quad: u32) {
{% if padded %}
    let used = (quad * 4u) % args.run + vec4(0u, 1u, 2u, 3u) < vec4(args.used);
{% else %}
    let used = true;
{% endif %}
    let x = load_x(row, quad);
{% if pass == "forward" %}
    store_y(row, quad, select(vec4(0.0), value(x), used));
{% else %}
    store_dx(row, quad, select(vec4(0.0), slope(x) * load_dy(row, quad), used));
{% endif %}
}
