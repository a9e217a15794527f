// The causal depthwise convolution with SiLU: y = silu(sum), where each channel of `sum` mixes that
// channel of a token and of the `taps` - 1 before it in its example. Everything is summed in f32.
//
// "forward"  x to y
// "slope"    x and dy to d_sum
// "input"    d_sum to dx
// "filter"   x and d_sum to partial [T / 64, C taps] f32, whose rows add up to the filter's gradient
//
// x, y, d_sum, dx  [T, C] in any precision. x starts `halo` rows early, and the d_sum of "input"
//                  goes on for as many rows as its sums reach
// weights          [C, taps] f32, with the token's own tap last
// spans            [T] where each token's example starts and ends. The first row is the token
//                  `first`. In generation, `past` rows of x lie before the example's start
{% set tap_quads = (taps + 3) // 4 %}

{% if pass != "input" %}
// The token that lies `back` before this one, or zeros if that is none of its example.
fn earlier(row: u32, quad: u32, start: u32, back: u32) -> vec4<f32> {
    let exists = args.first + row + args.past >= start + back;
    return select(vec4(0.0), load_x(args.halo + row - select(0u, back, exists), quad), exists);
}
{% endif %}

{% if pass == "filter" %}
@compute @workgroup_size(32)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let quad = id.x;
    if quad >= args.quads {
        return;
    }
  {% for tap in range(4 * tap_quads) %}
    var sum{{ tap }} = vec4(0.0);
  {% endfor %}
    for (var row = id.y * 64u; row < min(id.y * 64u + 64u, args.rows); row++) {
        let start = load_spans(row, 0u).x;
        let d_sum = load_d_sum(row, quad);
  {% for tap in range(taps) %}
        sum{{ tap }} = fma(d_sum, earlier(row, quad, start, {{ taps - 1 - tap }}u), sum{{ tap }});
  {% endfor %}
    }
  {% for q in range(tap_quads) %}
    let by_channel{{ q }} = transpose(mat4x4({% for i in range(4) %}sum{{ 4 * q + i }}, {% endfor %}));
    {% for i in range(4) %}
    store_partial(id.y, (4u * quad + {{ i }}u) * {{ tap_quads }}u + {{ q }}u, by_channel{{ q }}[{{ i }}]);
    {% endfor %}
  {% endfor %}
}
{% else %}
fn visit(row: u32, quad: u32) {
    let span = load_spans(row, 0u);
  {% for q in range(tap_quads) %}
    let by_tap{{ q }} = transpose(mat4x4({% for i in range(4) %}load_weights(4u * quad + {{ i }}u, {{ q }}u), {% endfor %}));
  {% endfor %}
    var sum = vec4(0.0);
  {% for tap in range(taps) %}
    {% set apart = taps - 1 - tap %}
    {% if pass == "input" %}
    if args.first + row + {{ apart }}u < span.y {
        sum = fma(by_tap{{ tap // 4 }}[{{ tap % 4 }}], load_d_sum(row + {{ apart }}u, quad), sum);
    }
    {% else %}
    sum = fma(by_tap{{ tap // 4 }}[{{ tap % 4 }}], earlier(row, quad, span.x, {{ apart }}u), sum);
    {% endif %}
  {% endfor %}
  {% if pass == "forward" %}
    store_y(row, quad, sum * sigmoid(sum));
  {% elif pass == "slope" %}
    store_d_sum(row, quad, load_dy(row, quad) * silu_slope(sum));
  {% else %}
    store_dx(row, quad, sum);
  {% endif %}
}
{% endif %}
