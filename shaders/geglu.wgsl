// y = gelu(gate) up, with `value` and `slope` from gelu.wgsl.
//
// x, dx  [T, 2 C] in any precision: the gate, then up
// y, dy  [T, C]

fn visit(row: u32, quad: u32) {
    let before = load_x(row, quad);
    let up = load_x(row, args.quads + quad);
{% if pass == "forward" %}
    store_y(row, quad, value(before) * up);
{% else %}
    let dy = load_dy(row, quad);
    store_dx(row, quad, dy * up * slope(before));
    store_dx(row, args.quads + quad, dy * value(before));
{% endif %}
}
