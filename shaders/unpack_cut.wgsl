// Widens the rows that pack_cut.wgsl has narrowed. A row that held infinity or NaN becomes all NaN,
// which the stage's own kernels then notice as they would in f32.
//
// packed  [rows, 4 (quads + 1)] f16, as pack_cut.wgsl describes
// y       [rows, 4 quads] f32

fn visit(row: u32, quad: u32) {
    let exponent = u32(load_stored_packed(row, args.quads).x);
    let value = load_stored_packed(row, quad) * bitcast<f32>((exponent - 14u) << 23u);
    let nan_bits = vec4(select(0u, 0x7fc00000u, exponent == 255u));
    store_y(row, quad, bitcast<vec4<f32>>(bitcast<vec4<u32>>(value) | nan_bits));
}
