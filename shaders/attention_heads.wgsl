// Adds up, in order, what the `sharing` query heads of a key head have found for its gradients.
//
// parts  [T, sharing 2 kv_heads D] f32; a head is `head_quads` quads
// dkv    [T, 2 kv_heads D] f32

fn visit(row: u32, quad: u32) {
    let first = quad / args.head_quads * args.sharing * args.head_quads + quad % args.head_quads;
    var sum = vec4(0.0);
    for (var head = 0u; head < args.sharing; head++) {
        sum += load_parts(row, first + head * args.head_quads);
    }
    store_dkv(row, quad, sum);
}
