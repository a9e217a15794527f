// The squares of a gradient, summed by row in a fixed order; the host adds those in f64.
// Infinity and NaN count as overflow.
//
// gradient  [rows, 4 quads] f32, multiplied by `unscale` so that its squares stay in range
// sums      [rows] quads, f32

fn reduce_row(team: Team, only_part: u32) {
    var own = vec4(0.0);
    {% call each_quad(4) %}
        let value = bitcast<vec4<f32>>(magnitude_within(load_gradient(team.row, quad), 0x7f7fffffu)) * args.unscale;
        own = fma(value, value, own);
    {% endcall %}
    let sum = team_sum(team, own);
    if team.lane == 0u && team.writes {
        store_sums(team.row, 0u, sum);
    }
}
