// Adds all rows of x to one row, in order.
//
// x    [rows, C], rows <= 32768
// sum  [1, C] f32

@compute @workgroup_size(32)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= args.quads {
        return;
    }
    var sum = vec4(0.0);
    for (var row = 0u; row < args.rows; row++) {
        sum += load_x(row, id.x);
    }
    store_sum(0u, id.x, load_sum(0u, id.x) + sum);
}
