// y = silu(gate) up.
//
// x, dx  [T, 2 C] in any precision: the gate, then up
// y, dy  [T, C]

fn visit(row: u32, quad: u32) {
    let gate = load_x(row, quad);
    let up = load_x(row, args.quads + quad);
    let open = sigmoid(gate);
{% if pass == "forward" %}
    store_y(row, quad, gate * open * up);
{% else %}
    let dy = load_dy(row, quad);
    store_dx(row, quad, dy * up * open * (1.0 + gate * (1.0 - open)));
    store_dx(row, args.quads + quad, dy * gate * open);
{% endif %}
}
