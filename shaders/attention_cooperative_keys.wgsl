// The gradients of keys and values on cooperative matrices. The building blocks are in
// attention_cooperative.wgsl. Subgroups have one of two roles, so that none needs registers for
// both gradients:
//
// role  keeps  multiplies by  gathers            onto
// 0     k      q              d_scores by q      dk
// 1     v      d_out          weights by d_out   dv
//
// Unless it is transposed, the right slice is the same as the left one, and two buffers hold it
// alternately. With `single_buffer`, which is not for transposing, there is only one. That halves the
// memory for slices, and costs two more barriers a round.

// Weights are at most 1, and this power of two keeps the small ones out of the subnormals of f16.
const LIFT = 14.0;

{{ operand_array("slices", 2 * (left_slots + (0 if single_buffer else right_slots)), 8) }}
{{ operand_array("weights", 2 * owned_tokens * weight_pitch, 4) }}
// The statistics of a round's queries, lifted and scaled as they are used. All invocations store
// some, though only the first STRIDE count, so that the fetch is not behind a branch.
var<workgroup> statistics: array<vec2<f32>, {{ invocations }}>;

{{ slice("left", "slices", stride, cols, false) }}
{% for tensor in ["k", "v"] %}{{ head_fetcher(tensor, tensor, "left", owned) }}{% endfor %}
{% for tensor in ["q", "d_out"] %}{{ head_fetcher(tensor, tensor, "left", walked) }}{% endfor %}
{% if transposes %}
{{ slice("right", "slices", stride, cols, true) }}
{% for tensor in ["q", "d_out"] %}{{ head_fetcher(tensor ~ "_right", tensor, "right", walked) }}{% endfor %}
{% endif %}

{% call entry() %}
    {{ begin() }}
    let window = window_of(token);
    {{ keep(["k", "v"], "kv_head") }}
  {% for tensor in ["q", "d_out"] %}
    {
        {{ fetch(tensor, "left", "walk.x", "head") }}
        {{ stage(tensor, "left", loop.index0 * left_slots ~ "u") }}
    }
  {% endfor %}
    workgroupBarrier();

    // This factor turns a true d_score, times a lifted weight, into a stored one.
    let to_stored = exp2(-LIFT) / unscale_d_scores();
    let to_d_weight = to_stored * unscale_d_out() * unscale_v();
    let own_d_scores = args.d_scores_offset + token * args.d_scores_stride + head * args.score_quads;
    var largest = 0.0;
    var left = 0u;
    for (var first = walk.x; first < walk.y; first += STRIDE) {
        let stats = load_stats(min(first + index % STRIDE, args.queries - 1u), head);
  {% for tensor in ["q", "d_out"] %}
        {{ fetch(tensor, "left", "first + STRIDE", "head") }}
    {% if transposes %}{{ fetch(tensor ~ "_right", "right", "first", "head") }}{% endif %}
  {% endfor %}
        {{ multiply("left + role * " ~ left_slots ~ "u") }}
        statistics[index] = vec2(stats.x - LIFT, stats.y * to_stored);
        workgroupBarrier();

  {% if transposes %}
        let right = {{ 2 * left_slots }}u;
  {% elif single_buffer %}
        let right = left;
  {% else %}
        let right = left;
        left = {{ 2 * left_slots }}u - left;
  {% endif %}
  {% for tensor in ["q", "d_out"] if not single_buffer %}
        {{ stage(tensor, "left", "left + " ~ loop.index0 * left_slots ~ "u") }}
    {% if transposes %}{{ stage(tensor ~ "_right", "right", "right + " ~ loop.index0 * right_slots ~ "u") }}{% endif %}
  {% endfor %}
  {% call each_own_quad() %}
    {% for name, field in [("log_sum", "x"), ("delta", "y")] %}
        let {{ name }} = vec4({% for i in range(4) %}statistics[4u * quad + {{ i }}u].{{ field }}, {% endfor %});
    {% endfor %}
        let lifted = exp2(min(fma(product_of(0u, row, quad), vec4(to_score()), -log_sum), vec4(LIFT)));
        let weight = select(vec4(0.0), lifted, are_within(window, first + 4u * quad));
        let d_score = weight * fma(product_of(1u, row, quad), vec4(to_d_weight), -delta);
        largest = max(max(max(max(largest, abs(d_score.x)), abs(d_score.y)), abs(d_score.z)), abs(d_score.w));
        let bits = bits_as_f16(clamp(d_score, vec4(-65504.0), vec4(65504.0)));
        put_weights(row * {{ weight_pitch }}u + quad, bits);
        put_weights((OWNED + row) * {{ weight_pitch }}u + quad, bits_as_f16(weight));
        if writes && first / 4u + quad < args.score_quads {
            d_scores_quads[own_d_scores + first / 4u + quad] = bits;
        }
  {% endcall %}
        workgroupBarrier();
        {{ gather_weights("right + role * " ~ right_slots ~ "u") }}
  {% if single_buffer %}
        workgroupBarrier();
    {% for tensor in ["q", "d_out"] %}
        {{ stage(tensor, "left", loop.index0 * left_slots ~ "u") }}
    {% endfor %}
        workgroupBarrier();
  {% endif %}
    }
    // This reports the magnitude as store_d_scores would. That function is avoided, because it
    // rounds in slow integer arithmetic.
    largest_stored_d_scores = bitcast<u32>(largest);

    let factors = vec2(args.scale * (unscale_d_scores() * unscale_q()), exp2(-LIFT) * unscale_d_out());
  {% call each_result() %}
        finish(token, (sums_role * args.heads + head) * HEAD + column, sums * factors[sums_role]);
  {% endcall %}
{% endcall %}
