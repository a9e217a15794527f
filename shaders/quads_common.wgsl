// The frame of a shader that treats each quad alone. It defines `visit(row: u32, quad: u32)`.
//
// An invocation takes one quad in a band of `band_rows` rows. Invocations run through the bands end
// to end, so none idles at a row's end and neighbours always touch neighbouring memory.
//
// rows, quads  what to visit

const BAND_ROWS = {{ band_rows }}u;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let band = id.x / args.quads;
    let quad = id.x - band * args.quads;
    for (var row = band * BAND_ROWS; row < min((band + 1u) * BAND_ROWS, args.rows); row++) {
        visit(row, quad);
    }
    report_overflow();
}
