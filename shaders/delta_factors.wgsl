// The numbers by which the delta rule weighs each token. docs/delta-nets.md has the symbols.
//
// gates            [tokens, b | a] in any precision, with a number for each head in each half
// log_rate, bias   [1, heads] f32
// spans            [tokens] where each token's example starts. The first row is the token `first`
// factors          [whole chunks, heads] f32 quads of (β, α, γ, δ)
//
// The first token of an example has α = 0, which forgets all before it, unless the example
// `continues` from a cache. Rows past `tokens` fill the last chunk, and change nothing.
// A workgroup takes one head of one chunk, and `chunk` <= 64.

var<workgroup> decays: array<f32, 64>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) token: u32) {
    let head = group.x;
    let row = group.y * args.chunk + token;
    var beta = 0.0;
    var alpha = 1.0;
    if token < args.chunk && row < args.tokens {
        let quad = head / 4u;
        let step = softplus(load_gates(row, args.gate_quads + quad) + load_bias(0u, quad));
        let is_first = args.continues == 0u && load_spans(row, 0u).x == args.first + row;
        beta = sigmoid(load_gates(row, quad))[head % 4u];
        alpha = select(exp(-exp(load_log_rate(0u, quad)) * step)[head % 4u], 0.0, is_first);
    }
    decays[token] = alpha;
    workgroupBarrier();

    var gamma = 1.0;
    var delta = 1.0;
    for (var other = 0u; other < args.chunk; other++) {
        gamma *= select(1.0, decays[other], other <= token);
        delta *= select(1.0, decays[other], other > token);
    }
    if token < args.chunk {
        store_factors(row, head, vec4(beta, alpha, gamma, delta));
    }
}
