// Takes the gates out of a projection in which each query head is followed by its gate ("split"),
// or puts their gradients back there ("join").
//
// mixed  [T, heads (query | gate) | keys | values] in any precision; a head has `head_quads`
// qkv    [T, queries | keys | values]
// gates  [T, `gate_quads`]

fn visit(row: u32, quad: u32) {
    let run = quad / args.head_quads;
    let is_paired = quad < 2u * args.gate_quads;
    let own = select(quad - args.gate_quads, quad - (run + 1u) / 2u * args.head_quads, is_paired);
    if is_paired && run % 2u == 1u {
        {{ "store_gates(row, own, load_mixed(row, quad))" if pass == "split" else "store_mixed(row, quad, load_gates(row, own))" }};
    } else {
        {{ "store_qkv(row, own, load_mixed(row, quad))" if pass == "split" else "store_mixed(row, quad, load_qkv(row, own))" }};
    }
}
