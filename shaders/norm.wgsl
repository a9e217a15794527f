// RMSNorm, y = gain x / rms(x), or with a bias LayerNorm, which first takes the mean from x.
// Everything is summed in f32.
//
// x, y, dy, dx  [T, parts C] in any precision. Each part of a row is normalised alone, by the
//               workgroups of one z. `width` is C without its padding, which for LayerNorm lies at
//               the end
// gain, bias    [1, C] f32
// addend        as x, optional: the gradient that x already has
// stats         [T, parts] (1 / rms, mean, 0, 0), for the gain's gradient

// `lanes` neighbours share a row.
var<workgroup> sums: array<vec3<f32>, 256>;

fn row_mean(index: u32, mine: vec3<f32>) -> vec3<f32> {
    sums[index] = mine;
    workgroupBarrier();
    var sum = vec3(0.0);
    for (var lane = 0u; lane < {{ lanes }}u; lane++) {
        sum += sums[index / {{ lanes }}u * {{ lanes }}u + lane];
    }
    return sum / f32(args.width);
}

fn minus(value: vec4<f32>, mean: f32, quad: u32) -> vec4<f32> {
{% if centered %}
    return select(vec4(0.0), value - mean, quad * 4u + vec4(0u, 1u, 2u, 3u) < vec4(args.width));
{% else %}
    return value;
{% endif %}
}

@compute @workgroup_size({{ lanes }}, {{ 256 // lanes }})
fn main(
    @builtin(global_invocation_id) id: vec3<u32>,
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(local_invocation_index) index: u32,
) {
    let row = min(id.y, args.rows - 1u);
    let part = group.z * args.quads;
    var mean = 0.0;
{% if centered %}
    // A pass of its own, because the mean square less the squared mean would cancel.
    var sum = vec4(0.0);
    for (var quad = id.x; quad < args.quads; quad += {{ lanes }}u) {
        sum += load_x(row, part + quad);
    }
    mean = row_mean(index, vec3(total(sum), 0.0, 0.0)).x;
    workgroupBarrier();
{% endif %}

    var squares = vec4(0.0);
    var products = vec4(0.0);
    var pulls = vec4(0.0);
    for (var quad = id.x; quad < args.quads; quad += {{ lanes }}u) {
        let x = minus(load_x(row, part + quad), mean, quad);
        squares = fma(x, x, squares);
{% if pass == "backward" %}
        let pull = load_dy(row, part + quad) * load_gain(0u, quad);
        products = fma(x, pull, products);
        pulls += pull;
{% endif %}
    }
    let means = row_mean(index, vec3(total(squares), total(products), total(pulls)));
    if id.y >= args.rows {
        return;
    }

    let scale = inverseSqrt(means.x + args.eps);
    for (var quad = id.x; quad < args.quads; quad += {{ lanes }}u) {
        let x = minus(load_x(row, part + quad), mean, quad);
{% if pass == "forward" %}
        store_y(row, part + quad, x * scale * load_gain(0u, quad){% if centered %} + load_bias(0u, quad){% endif %});
{% else %}
        let pull = minus(load_dy(row, part + quad) * load_gain(0u, quad), means.z, quad);
        let dx = scale * (pull - means.y * scale * scale * x);
        store_dx(row, part + quad, dx{% if "addend" in bound %} + load_addend(row, part + quad){% endif %});
{% endif %}
    }
{% if pass == "backward" %}
    if id.x == 0u {
        store_stats(row, group.z, vec4(scale, mean, 0.0, 0.0));
    }
{% endif %}
    report_overflow();
}
