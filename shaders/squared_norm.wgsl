// The squares of a gradient, summed by workgroup in a fixed order; the host adds those in f64.
// Infinity and NaN count as overflow.
//
// gradient  [rows] quads, f32, multiplied by `unscale` so that its squares stay in range
// sums      [rows / 8192] quads, f32

var<workgroup> parts: array<vec4<f32>, 64>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) index: u32) {
    let end = min(group.x * 8192u + 8192u, args.rows);
    var sum = vec4(0.0);
    for (var row = group.x * 8192u + index; row < end; row += 64u) {
        let value = bitcast<vec4<f32>>(magnitude_within(load_gradient(row, 0u), 0x7f7fffffu)) * args.unscale;
        sum = fma(value, value, sum);
    }
    parts[index] = sum;
    workgroupBarrier();
    if index == 0u {
        for (var other = 1u; other < 64u; other++) {
            sum += parts[other];
        }
        store_sums(group.x, 0u, sum);
    }
    report_overflow();
}
