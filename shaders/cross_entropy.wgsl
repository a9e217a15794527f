// Cross-entropy on one chunk of the vocabulary at a time, so that all logits never exist at once.
//
// logits    [T, ids] f32, for the ids from `first_id`; what lies past `ids` is padding
// tokens    [T] u32 (id, target or NONE, ...)
// stats     [T] (largest logit, sum of exp(logit - largest), target's logit, loss), over the chunks
//           so far
// d_logits  as logits, in any precision: `seed` times the gradient of the summed loss

fn ids_of(quad: u32) -> vec4<u32> {
    return quad * 4u + vec4(0u, 1u, 2u, 3u);
}

{% if pass == "forward" %}
var<workgroup> parts: array<vec2<f32>, 256>;

// Joins two (largest, sum) pairs.
fn join(a: vec2<f32>, b: vec2<f32>) -> vec2<f32> {
    let top = max(a.x, b.x);
    return vec2(top, a.y * exp(a.x - top) + b.y * exp(b.x - top));
}

@compute @workgroup_size({{ lanes }}, {{ 256 // lanes }})
fn main(@builtin(global_invocation_id) id: vec3<u32>, @builtin(local_invocation_index) index: u32) {
    let row = min(id.y, args.rows - 1u);
    var part = vec2(LOWEST, 0.0);
    for (var quad = id.x; quad < args.quads; quad += {{ lanes }}u) {
        let logits = select(vec4(LOWEST), load_logits(row, quad), ids_of(quad) < vec4(args.ids));
        let top = max(max(max(logits.x, logits.y), max(logits.z, logits.w)), part.x);
        part = vec2(top, part.y * exp(part.x - top) + total(exp(logits - top)));
    }
    parts[index] = part;
    workgroupBarrier();
    if id.x != 0u || id.y >= args.rows {
        return;
    }
    for (var lane = 1u; lane < {{ lanes }}u; lane++) {
        part = join(part, parts[index + lane]);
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
        right = load_logits(row, place / 4u)[place % 4u];
    }
    store_stats(row, 0u, vec4(part, right, select(part.x - right + log(part.y), 0.0, wanted == NONE)));
}

{% else %}
@compute @workgroup_size(16, 16)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.y >= args.rows || id.x >= args.quads {
        return;
    }
    let stats = load_stats(id.y, 0u);
    let wanted = load_tokens(id.y, 0u).y;
    let chance = exp(min(load_logits(id.y, id.x) - stats.x, vec4(0.0))) / stats.y;
    let error = chance - vec4<f32>(ids_of(id.x) == vec4(wanted - args.first_id));
    let counts = (ids_of(id.x) < vec4(args.ids)) & vec4(wanted != NONE);
    store_d_logits(id.y, id.x, select(vec4(0.0), error * args.seed, counts));
    report_overflow();
}
{% endif %}
