// Normalises the delta rule's queries and keys, and gives each value head the five forms of them
// that its products read. docs/delta-nets.md has the symbols.
//
// x, dx           [T, queries | keys] in any precision. A part is one of the `key_heads`, which
//                 `sharing` value heads use
// factors         [T, value heads] (β, α, γ, δ)
// forms, d_forms  [T, q | k | γq | δk | -βγk] f32, each with all value heads
// d_decays        [T, value heads] the gradients of (log γ, log δ, 0, 0)
{% set forms = ["q", "k", "gamma_q", "delta_k", "erasing_k"] %}

const EPS = 1e-6;

fn place_of(form: u32, head: u32, quad: u32) -> u32 {
    return (form * args.key_heads * args.sharing + head) * args.quads + quad;
}

{% macro load_gradients() %}
  {% for form in forms %}
            let d_{{ form }} = load_d_forms(row, place_of({{ loop.index0 }}u, head, quad));
  {% endfor %}
            let whole_dq = d_q + f.z * d_gamma_q;
            let whole_dk = d_k + f.w * d_delta_k - f.x * f.z * d_erasing_k;
{% endmacro %}

fn reduce_row(team: Team, part: u32) {
    let row = team.row;
    let first_q = part * args.quads;
    let first_k = (args.key_heads + part) * args.quads;
    let first_head = part * args.sharing;
    var squares = vec2(0.0);
    for (var quad = team.lane; quad < args.quads; quad += team.lanes) {
        let q = load_x(row, first_q + quad);
        let k = load_x(row, first_k + quad);
        squares += vec2(dot(q, q), dot(k, k));
    }
    let scales = inverseSqrt(team_sum(team, vec4(squares, 0.0, 0.0)).xy + EPS) * vec2(args.query_scale, 1.0);

{% if pass == "forward" %}
    if !team.writes {
        return;
    }
    for (var quad = team.lane; quad < args.quads; quad += team.lanes) {
        let q = load_x(row, first_q + quad) * scales.x;
        let k = load_x(row, first_k + quad) * scales.y;
        for (var head = first_head; head < first_head + args.sharing; head++) {
            let f = load_factors(row, head);
  {% for value in ["q", "k", "f.z * q", "f.w * k", "-f.x * f.z * k"] %}
            store_forms(row, place_of({{ loop.index0 }}u, head, quad), {{ value }});
  {% endfor %}
        }
    }
{% else %}
    // The products of q and of k with their gradients.
    var along = vec2(0.0);
    for (var head = first_head; head < first_head + args.sharing; head++) {
        let f = load_factors(row, head);
        var sums = vec4(0.0);
        for (var quad = team.lane; quad < args.quads; quad += team.lanes) {
            let q = load_x(row, first_q + quad) * scales.x;
            let k = load_x(row, first_k + quad) * scales.y;
            {{ load_gradients() }}
            let d_log_gamma = f.z * (dot(q, d_gamma_q) - f.x * dot(k, d_erasing_k));
            sums += vec4(d_log_gamma, f.w * dot(k, d_delta_k), dot(q, whole_dq), dot(k, whole_dk));
        }
        sums = team_sum(team, sums);
        along += sums.zw;
        if team.writes && team.lane == 0u {
            store_d_decays(row, head, vec4(sums.xy, 0.0, 0.0));
        }
    }
    if !team.writes {
        return;
    }
    along.x /= args.query_scale * args.query_scale;
    for (var quad = team.lane; quad < args.quads; quad += team.lanes) {
        var dq = -along.x * scales.x * load_x(row, first_q + quad);
        var dk = -along.y * scales.y * load_x(row, first_k + quad);
        for (var head = first_head; head < first_head + args.sharing; head++) {
            let f = load_factors(row, head);
            {{ load_gradients() }}
            dq += whole_dq;
            dk += whole_dk;
        }
        store_dx(row, first_q + quad, dq * scales.x);
        store_dx(row, first_k + quad, dk * scales.y);
    }
{% endif %}
}
