// The frame of a shader that treats each quad alone. It defines `visit(row: u32, quad: u32)`.
//
// Invocations run through the rows end to end, so none idles at a row's end and neighbours always
// touch neighbouring memory.
//
// rows, quads  what to visit

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let row = id.x / args.quads;
    if row < args.rows {
        visit(row, id.x - row * args.quads);
    }
    report_overflow();
}
