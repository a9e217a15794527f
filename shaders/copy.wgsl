// y = x and nothing else: the yardstick for the bandwidth of other kernels.
//
// x, y  [rows] quads, f32

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < args.rows {
        store_y(id.x, 0u, load_x(id.x, 0u));
    }
}
