// Cross-entropy on one block of the vocabulary at a time, so that no buffer holds all logits.
//
// logits    [T, ids] f32, for the ids from `first_id`; what lies past `ids` is padding
// tokens    [T] u32 (anything, target, the bits of an f32 weight, ...)
// stats     [T] (largest logit, sum of exp(logit - largest), target's logit, loss), over the blocks
//           so far
// d_logits  as logits, in any precision: `seed` times the gradient of the weighted losses' sum
//
// If `capped`, a logit stands for cap tanh(logit / cap). The pass "cap" writes that to `capped_logits`.

fn ids_of(quad: u32) -> vec4<u32> {
    return quad * 4u + vec4(0u, 1u, 2u, 3u);
}

{% if capped %}
// tanh(raw / cap). The built-in tanh is imprecise near zero on some GPUs, and can give NaN on Metal.
fn share_of_cap(raw: vec4<f32>) -> vec4<f32> {
    let x = raw / args.cap;
    let square = x * x;
    let series = x * (1.0 - square * (1.0 / 3.0 - square * (2.0 / 15.0 - square * (17.0 / 315.0))));
    let small = exp(-2.0 * abs(x));
    return select(sign(x) * (1.0 - small) / (1.0 + small), series, abs(x) < vec4(0.125));
}
{% endif %}

fn logits_of(row: u32, quad: u32) -> vec4<f32> {
{% if capped %}
    return args.cap * share_of_cap(load_logits(row, quad));
{% else %}
    return load_logits(row, quad);
{% endif %}
}

{% if pass == "forward" %}
// Joins two (largest, sum) pairs.
fn join(a: vec2<f32>, b: vec2<f32>) -> vec2<f32> {
    let top = max(a.x, b.x);
    return vec2(top, a.y * exp(a.x - top) + b.y * exp(b.x - top));
}

fn reduce_row(team: Team, only_part: u32) {
    let row = team.row;
    var own = vec2(LOWEST, 0.0);
    {% call each_quad(2) %}
        let logits = select(vec4(LOWEST), logits_of(row, quad), ids_of(quad) < vec4(args.ids));
        let top = max(max(max(logits.x, logits.y), max(logits.z, logits.w)), own.x);
        own = vec2(top, own.y * exp(own.x - top) + total(exp(logits - top)));
    {% endcall %}
    let top = team_max(team, vec4(own.x)).x;
    var part = vec2(top, team_sum(team, vec4(own.y * exp(own.x - top))).x);
    if team.lane != 0u || !team.writes {
        return;
    }

    var right = 0.0;
    if args.first_id != 0u {
        let earlier = load_stats(row, 0u);
        part = join(earlier.xy, part);
        right = earlier.z;
    }
    let wanted = load_tokens(row, 0u).y;
    let place = wanted - args.first_id;
    if place < args.ids {
        right = logits_of(row, place / 4u)[place % 4u];
    }
    store_stats(row, 0u, vec4(part, right, part.x - right + log(part.y)));
}

{% elif pass == "cap" %}
fn visit(row: u32, quad: u32) {
    store_capped_logits(row, quad, logits_of(row, quad));
}

{% else %}
// Eight neighbouring invocations share a run of 64 of the row's `row_quads`.
fn visit(row: u32, place: u32) {
    let stats = load_stats(row, 0u);
    let share = 1.0 / stats.y;
    let token = load_tokens(row, 0u);
    let wanted = token.y - args.first_id;
    let seed = args.seed * bitcast<f32>(token.z);
    let first = place / 8u * 64u + place % 8u;
    for (var quad = first; quad < min(first + 64u, args.row_quads); quad += 8u) {
        let logits = logits_of(row, quad);
        let chance = exp(min(logits - stats.x, vec4(0.0))) * share;
        var error = chance - vec4<f32>(ids_of(quad) == vec4(wanted));
{% if capped %}
        let bent = logits / args.cap;
        error *= 1.0 - bent * bent;
{% endif %}
        store_d_logits(row, quad, select(vec4(0.0), error * seed, ids_of(quad) < vec4(args.ids)));
    }
}
{% endif %}
