// The `main` of an elementwise shader. The shader defines `visit(row: u32, quad: u32)`.
//
// The rows are taken end to end, so no invocation idles at a row's end. Each makes `visits` visits,
// and eight neighbours share one unbroken run of quads, which suits a CPU's prefetcher.
//
// `rows` and `quads` give the size of the matrix to visit.

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let first = id.x / 8u * {{ 8 * visits }}u + id.x % 8u;
    var row = first / args.quads;
    var quad = first - row * args.quads;
    for (var visited = 0u; visited < {{ visits }}u && row < args.rows; visited++) {
        visit(row, quad);
        // This moves eight quads on, without another division.
        quad += args.quads_on;
        let wraps = quad >= args.quads;
        quad -= select(0u, args.quads, wraps);
        row += args.rows_on + u32(wraps);
    }
    report_overflow();
}
