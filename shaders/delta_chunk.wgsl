// The work on a chunk's square matrices that is no product. docs/delta-nets.md has the symbols.
//
// "forward"   turns scores from (K Kᵀ | Q Kᵀ) into (A | P), and makes inverse = (I + A)⁻¹
// "backward"  turns d_scores from (dR Uᵀ | dO Uᵀ) into the gradients of (K Kᵀ | Q Kᵀ), and gives
//             d_heads the gradients of (log α, b), but for what log α gets through γ and δ
//
// scores, d_scores  [T, 2 heads chunk] f32
// inverse           [T, heads chunk] f32
// factors           [T, heads] (β, α, γ, δ)
// d_heads           [T, heads] f32 quads
// states, d_states  [chunks key_cols, heads `value_quads`] f32: the state before each chunk, and the
//                   gradient of the state after it
//
// A workgroup takes one head of one chunk, and an invocation one row. `chunk` <= 64 is whole quads.
// Decays are only ever multiplied, so no step divides by one or subtracts two of their logarithms.

// A row has one quad more than it needs, against bank conflicts.
const PITCH = 17u;
var<workgroup> square: array<vec4<f32>, 64 * PITCH>;
var<workgroup> decays: array<f32, 64>;
{% if pass == "backward" %}
var<workgroup> offers: array<f32, 64>;
{% endif %}

// A quad of a row of D. The row is walked from its end, and `so_far` starts at 1.
fn decays_to(token: u32, quad: u32, so_far: ptr<function, f32>) -> vec4<f32> {
    var d = vec4(0.0);
{% for i in [3, 2, 1, 0] %}
    if 4u * quad + {{ i }}u <= token {
        d[{{ i }}] = *so_far;
        *so_far *= decays[4u * quad + {{ i }}u];
    }
{% endfor %}
    return d;
}

fn columns_of(quad: u32) -> vec4<u32> {
    return 4u * quad + vec4(0u, 1u, 2u, 3u);
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) token: u32) {
    let head = group.x;
    let quads = args.chunk / 4u;
    let own_quads = select(0u, quads, token < args.chunk);
    let row = group.y * args.chunk + min(token, args.chunk - 1u);
    let first = head * quads;
    let second = (args.heads + head) * quads;
    let factors = load_factors(row, head);
    let beta = factors.x;
    decays[token] = factors.y;
    workgroupBarrier();
    var so_far = 1.0;

{% if pass == "forward" %}
    for (var done = 0u; done < own_quads; done++) {
        let quad = quads - 1u - done;
        let d = decays_to(token, quad, &so_far);
        let a = select(vec4(0.0), beta * d * load_scores(row, first + quad), columns_of(quad) < vec4(token));
        square[token * PITCH + quad] = a;
        store_scores(row, first + quad, a);
        store_scores(row, second + quad, d * load_scores(row, second + quad));
    }
    workgroupBarrier();

    // A row t of the inverse solves t (I + A) = e, from its end, and needs no other row of it.
    for (var done = 0u; done < own_quads; done++) {
        let quad = quads - 1u - done;
        var t = vec4<f32>(columns_of(quad) == vec4(token));
        for (var later = quad + 1u; later <= token / 4u; later++) {
            let at = 4u * later * PITCH + quad;
            t -= mat4x4({% for i in range(4) %}square[at + {{ i }}u * PITCH], {% endfor %}) * load_inverse(row, first + later);
        }
  {% for i in [3, 2, 1] %}
        t -= t[{{ i }}] * square[(4u * quad + {{ i }}u) * PITCH + quad];
  {% endfor %}
        store_inverse(row, first + quad, t);
    }
{% else %}
    var d_log_beta = 0.0;
    for (var done = 0u; done < own_quads; done++) {
        let quad = quads - 1u - done;
        let d = decays_to(token, quad, &so_far);
        let da = -load_d_scores(row, first + quad);
        let dp = load_d_scores(row, second + quad);
        d_log_beta -= dot(da, vec4<f32>(columns_of(quad) == vec4(token)));
        square[token * PITCH + quad] = da * load_scores(row, first + quad) + dp * load_scores(row, second + quad);
        store_d_scores(row, first + quad, select(vec4(0.0), beta * d * da, columns_of(quad) < vec4(token)));
        store_d_scores(row, second + quad, d * dp);
    }

    // `square` holds the gradient of log D. Each number becomes the sum of those left of it.
    var left = 0.0;
    for (var quad = 0u; quad < own_quads; quad++) {
        let e = square[token * PITCH + quad];
        square[token * PITCH + quad] = left + vec4(0.0, e.x, e.x + e.y, e.x + e.y + e.z);
        left += total(e);
    }
    var carried = vec4(0.0);
    for (var at = token; at < args.key_cols * args.value_quads; at += 64u) {
        let state_row = group.y * args.key_cols + at / args.value_quads;
        let quad = head * args.value_quads + at % args.value_quads;
        carried = fma(load_states(state_row, quad), load_d_states(state_row, quad), carried);
    }
    offers[token] = total(carried);
    workgroupBarrier();

    // Only the terms that hold this token's α are summed, so a tiny gradient keeps all its bits.
    let whole_decay = factors.z * factors.w;
    var d_log_alpha = 0.0;
    for (var other = 0u; other < 64u; other++) {
        d_log_alpha += whole_decay * offers[other];
        if token <= other && other < args.chunk {
            let sums = square[other * PITCH + token / 4u];
            d_log_alpha += sums[token % 4u];
        }
    }
    if token < args.chunk {
        store_d_heads(row, head, vec4(d_log_alpha, d_log_beta * (1.0 - beta), 0.0, 0.0));
    }
{% endif %}
}
