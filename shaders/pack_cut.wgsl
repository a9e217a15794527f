// Narrows rows to f16 for their way to another stage. Each row is scaled by the power of two that
// brings its largest number into [2^14, 2^15), so no finite row overflows.
//
// x       [rows, 4 quads] f32
// packed  [rows, 4 (quads + 1)] f16, without a scale of its own. The last quad of a row holds the
//         biased f32 exponent of the row's largest number, but at least 15, so that the scale and its
//         inverse are normal numbers. It is 255 if the row holds infinity or NaN, and the row is then
//         stored as zeros. No flag is raised here: unpack_cut.wgsl makes such a row NaN again

fn reduce_row(team: Team, only_part: u32) {
    var own = vec4(0u);
    {% call each_quad(4) %}
        own = max(own, magnitude_of(load_x(team.row, quad)));
    {% endcall %}
    // Exponents are joined, and not values, whose maximum might drop a NaN.
    let joined = team_max(team, vec4<f32>(own >> vec4(23u)));
    let exponent = max(u32(max(max(joined.x, joined.y), max(joined.z, joined.w))), 15u);
    if !team.writes {
        return;
    }
    let scale = bitcast<f32>((268u - exponent) << 23u);
    let kept_bits = vec4(select(0xffffffffu, 0u, exponent == 255u));
    {% call each_quad(4) %}
        let value = bitcast<vec4<f32>>(bitcast<vec4<u32>>(load_x(team.row, quad)) & kept_bits);
        store_packed(team.row, quad, value * scale);
    {% endcall %}
    if team.lane == 0u {
        store_packed(team.row, args.quads, vec4(f32(exponent)));
    }
}
