// RMSNorm, y = gain x / rms(x), or with a bias LayerNorm, which first takes the mean from x.
// Everything is summed in f32.
//
// x, y, dy, dx  [T, parts C] in any precision. Each part of a row is normalised alone, as in
//               rows_common.wgsl. `width` is C without its padding, which for LayerNorm lies at the end
// gain, bias    [1, C] f32, both optional. With `plus_one`, the gain is one more than the tensor holds
// addend        as x, optional: added to y, or in the backward pass the gradient that x already has
// stats         [T, parts] (1 / rms, mean, 0, 0), for the gain's gradient
{% set unrolled = 4 if pass == "forward" else 2 %}

fn minus(value: vec4<f32>, mean: f32, quad: u32) -> vec4<f32> {
{% if centered %}
    return select(vec4(0.0), value - mean, quad * 4u + vec4(0u, 1u, 2u, 3u) < vec4(args.width));
{% else %}
    return value;
{% endif %}
}

fn gain_of(quad: u32) -> vec4<f32> {
{% if "gain" in bound %}
    return {% if plus_one %}1.0 + {% endif %}load_gain(0u, quad);
{% else %}
    return vec4(1.0);
{% endif %}
}

fn reduce_row(team: Team, part: u32) {
    let row = team.row;
    let first = part * args.quads;
    var mean = 0.0;
{% if centered %}
    // The variance takes a pass of its own, because subtracting the squared mean from the mean
    // square would lose precision.
    var sum = vec4(0.0);
    {% call each_quad(4) %}
        sum += load_x(row, first + quad);
    {% endcall %}
    mean = team_sum(team, vec4(total(sum))).x / f32(args.width);
{% endif %}

    var squares = vec4(0.0);
    var products = vec4(0.0);
    var pulls = vec4(0.0);
    {% call each_quad(unrolled) %}
        let x = minus(load_x(row, first + quad), mean, quad);
        squares = fma(x, x, squares);
{% if pass == "backward" %}
        let pull = load_dy(row, first + quad) * gain_of(quad);
        products = fma(x, pull, products);
        pulls += pull;
{% endif %}
    {% endcall %}
    let means = team_sum(team, vec4(total(squares), total(products), total(pulls), 0.0)) / f32(args.width);
    if !team.writes {
        return;
    }

    let scale = inverseSqrt(means.x + args.eps);
    {% call each_quad(unrolled) %}
        let x = minus(load_x(row, first + quad), mean, quad);
{% if pass == "forward" %}
        store_y(row, first + quad, x * scale * gain_of(quad){% if centered %} + load_bias(0u, quad){% endif %}{% if "addend" in bound %} + load_addend(row, first + quad){% endif %});
{% else %}
        let pull = minus(load_dy(row, first + quad) * gain_of(quad), means.z, quad);
        let dx = scale * (pull - means.y * scale * scale * x);
        store_dx(row, first + quad, dx{% if "addend" in bound %} + load_addend(row, first + quad){% endif %});
{% endif %}
    {% endcall %}
{% if pass == "backward" %}
    if team.lane == 0u {
        store_stats(row, part, vec4(scale, mean, 0.0, 0.0));
    }
{% endif %}
}
