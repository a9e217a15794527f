// Attention for one token, which sees all the keys that are bound. One query would leave a GPU idle,
// so the keys are spread over it instead. Everything is f32.
//
// q, out    [1, heads head_quads]
// k, v      [keys, heads / sharing head_quads]
// scores    [heads, keys], with LOWEST after the last key
// sums      [chunks, heads head_quads]: the values of `chunk` keys, weighted by exp(score - highest)
// stats     [chunks, heads] (highest score, sum of the weights, 0, 0)
//
// "scores"  a team makes those of four keys
// "values"  an invocation makes one quad of the sums of one chunk, or of `out` if that is all keys
// "join"    an invocation makes one quad of the output from all chunks
//
// The first two take `together` heads that share their keys at once, and load those only once.

{% if pass == "scores" %}
fn reduce_row(team: Team, part: u32) {
    let head = part * {{ together }}u;
    let first = head / args.sharing * args.quads;
    let keys = 4u * team.row + vec4(0u, 1u, 2u, 3u);
    let rows = min(keys, vec4(args.keys - 1u));
  {% for own in range(together) %}
    var sum{{ own }} = vec4(0.0);
  {% endfor %}
    for (var quad = team.lane; quad < args.quads; quad += team.lanes) {
        let k = mat4x4({% for key in range(4) %}load_k(rows[{{ key }}], first + quad), {% endfor %});
  {% for own in range(together) %}
        sum{{ own }} += load_q(0u, (head + {{ own }}u) * args.quads + quad) * k;
  {% endfor %}
    }
  {% for own in range(together) %}
    sum{{ own }} = team_sum(team, sum{{ own }}) * args.scale;
    if team.writes && team.lane == 0u {
        store_scores(head + {{ own }}u, team.row, select(vec4(LOWEST), sum{{ own }}, keys < vec4(args.keys)));
    }
  {% endfor %}
}
{% elif pass == "values" %}
fn visit(chunk: u32, place: u32) {
    let head = place / args.head_quads * {{ together }}u;
    let quad = place % args.head_quads;
    let column = head / args.sharing * args.head_quads + quad;
    let first = chunk * args.chunk / 4u;
    let end = min(first + args.chunk / 4u, (args.keys + 3u) / 4u);
  {% for own in range(together) %}
    var highest{{ own }} = LOWEST;
    var weight{{ own }} = 0.0;
    var sum{{ own }} = vec4(0.0);
  {% endfor %}
    for (var four = first; four < end; four++) {
        let v = mat4x4({% for key in range(4) %}load_v(min(4u * four + {{ key }}u, args.keys - 1u), column), {% endfor %});
  {% for own in range(together) %}
        {
            let scores = load_scores(head + {{ own }}u, four);
            let highest = max(highest{{ own }}, max(max(scores.x, scores.y), max(scores.z, scores.w)));
            let fading = weight_of(vec4(highest{{ own }}), highest).x;
            let weights = weight_of(scores, highest);
            highest{{ own }} = highest;
            weight{{ own }} = weight{{ own }} * fading + total(weights);
            sum{{ own }} = sum{{ own }} * fading + v * weights;
        }
  {% endfor %}
    }
  {% for own in range(together) %}
    {% if "out" in bound %}
    store_out(0u, (head + {{ own }}u) * args.head_quads + quad, sum{{ own }} / weight{{ own }});
    {% else %}
    store_sums(chunk, (head + {{ own }}u) * args.head_quads + quad, sum{{ own }});
    if quad == 0u {
        store_stats(chunk, head + {{ own }}u, vec4(highest{{ own }}, weight{{ own }}, 0.0, 0.0));
    }
    {% endif %}
  {% endfor %}
}
{% else %}
fn visit(row: u32, quad: u32) {
    var highest = LOWEST;
    var weight = 0.0;
    var sum = vec4(0.0);
    for (var chunk = 0u; chunk < args.chunks; chunk++) {
        let stats = load_stats(chunk, quad / args.head_quads);
        let factors = weight_of(vec4(highest, stats.xxx), max(highest, stats.x));
        highest = max(highest, stats.x);
        weight = weight * factors.x + stats.y * factors.y;
        sum = sum * factors.x + load_sums(chunk, quad) * factors.y;
    }
    store_out(row, quad, sum / weight);
}
{% endif %}

// WGSL does not promise what exp makes of an argument as low as LOWEST.
fn weight_of(scores: vec4<f32>, highest: f32) -> vec4<f32> {
    let below = scores - highest;
    return select(exp(max(below, vec4(-80.0))), vec4(0.0), below < vec4(-80.0));
}
