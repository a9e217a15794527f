// Computes out . d_out for each query and head. The softmax's gradient subtracts that from the
// gradient of every weight.
//
// out, d_out  [T, heads D]
// stats       [T, heads], whose second number this sets

fn reduce_row(team: Team, head: u32) {
    var own = vec4(0.0);
    {% call each_quad(4) %}
        let column = head * args.quads + quad;
        own = fma(load_out(team.row, column), load_d_out(team.row, column), own);
    {% endcall %}
    let sum = team_sum(team, vec4(total(own))).x;
    if team.lane == 0u && team.writes {
        store_stats(team.row, head, vec4(load_stats(team.row, head).x, sum, 0.0, 0.0));
    }
}
