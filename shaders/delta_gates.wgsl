// The gradients of the delta rule's gates, where log α = -exp(log_rate) softplus(a + bias).
//
// d_heads          [T, `heads`] the gradients of (log α, b), as delta_chunk.wgsl leaves them
// d_decays         [`tokens`, `heads`] those of (log γ, log δ), for all of a slab's chunks. The
//                  first row of the other tensors is its row `first`
// gates            [T, b | a] in any precision; each half has `quads`
// log_rate, bias   [1, heads] f32
// d_gates          as gates, in f32. The rows of its second half add up to the bias's gradient
// d_log_rate       [T, heads] f32, whose rows add up to that vector's gradient

fn visit(row: u32, quad: u32) {
    let heads = 4u * quad + vec4(0u, 1u, 2u, 3u);
    let exists = heads < vec4(args.heads);
    let places = min(heads, vec4(args.heads - 1u));
    let own = transpose(mat4x4({% for i in range(4) %}load_d_heads(row, places[{{ i }}]), {% endfor %}));

    // A token's α is a factor of δ before it in its chunk, and of γ from it on.
    var d_log_alpha = own[0];
    let token = args.first + row;
    let start = token / args.chunk * args.chunk;
    for (var other = start; other < min(start + args.chunk, args.tokens); other++) {
        let d = transpose(mat4x4({% for i in range(4) %}load_d_decays(other, places[{{ i }}]), {% endfor %}));
        d_log_alpha += select(d[0], d[1], other < token);
    }
    let d_step = select(vec4(0.0), -d_log_alpha * exp(load_log_rate(0u, quad)), exists);
    let a = load_gates(row, args.quads + quad) + load_bias(0u, quad);
    store_d_gates(row, quad, select(vec4(0.0), own[1], exists));
    store_d_gates(row, args.quads + quad, d_step * sigmoid(a));
    store_d_log_rate(row, quad, d_step * softplus(a));
}
