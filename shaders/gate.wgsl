// y = x f(gate), where f is the sigmoid or, with `silu`, SiLU.
//
// x, gate, y, and their gradients  [T, C] in any precision

fn visit(row: u32, quad: u32) {
    let x = load_x(row, quad);
    let gate = load_gate(row, quad);
    let open = {{ "gate * " if silu else "" }}sigmoid(gate);
{% if pass == "forward" %}
    store_y(row, quad, x * open);
{% else %}
    let dy = load_dy(row, quad);
    store_dx(row, quad, dy * open);
    store_d_gate(row, quad, dy * x * {{ "silu_slope(gate)" if silu else "open * sigmoid(-gate)" }});
{% endif %}
}
