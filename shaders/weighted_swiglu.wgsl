// y = weight silu(gate) up, with the router's weight of each sorted row.
//
// x, dx      [R, 2 C] in any precision: the gate, then up
// y, dy      [R, C]
// sources    [R] u32 (token, the bits of the weight)
// d_weights  [R] f32 (the weight's gradient, ...)

fn weight_of(row: u32) -> f32 {
    return bitcast<f32>(load_sources(row, 0u).y);
}

{% if pass == "forward" %}
fn visit(row: u32, quad: u32) {
    let gate = load_x(row, quad);
    store_y(row, quad, weight_of(row) * gate * sigmoid(gate) * load_x(row, args.quads + quad));
}

{% else %}
fn reduce_row(team: Team, only_part: u32) {
    let weight = weight_of(team.row);
    var own = vec4(0.0);
    {% call each_quad(2) %}
        let gate = load_x(team.row, quad);
        let up = load_x(team.row, args.quads + quad);
        let open = sigmoid(gate);
        let dy = load_dy(team.row, quad);
        own = fma(dy * gate * open, up, own);
        if team.writes {
            store_dx(team.row, quad, weight * dy * up * open * (1.0 + gate * (1.0 - open)));
            store_dx(team.row, args.quads + quad, weight * dy * gate * open);
        }
    {% endcall %}
    let sum = total(team_sum(team, own));
    if team.lane == 0u && team.writes {
        store_d_weights(team.row, 0u, vec4(sum, 0.0, 0.0, 0.0));
    }
}
{% endif %}
