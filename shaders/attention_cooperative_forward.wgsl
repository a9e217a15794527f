// Attention's forward pass on cooperative matrices, in one walk over the keys. Its building blocks
// are in attention_cooperative.wgsl.
//
// Each query's weights are computed relative to a ceiling, which is one of its scores. Tiles have
// no element access, so scaling the sums down to a higher ceiling takes them through workgroup
// memory. It is therefore put off until a score passes its ceiling by GROWTH, which after a query's
// first keys is rare. The inner loop runs the rounds between two such moments.

// These are exponents of two. Weights are lifted out of the subnormals of f16, and stay at or below
// 2^15.
const GROWTH = 8.0;
const LIFT = 7.0;
// The score of a key that is not seen: far below even the first ceiling.
const UNSEEN = 2.0 * LOWEST;

{{ operand_array("slices", left_slots + right_slots, 8) }}
{{ operand_array("weights", owned_tokens * weight_pitch, 4) }}
var<workgroup> offers: array<f32, {{ invocations }}>;
// The end of the last round in which a score outgrew its ceiling.
var<workgroup> outgrown_at: atomic<u32>;

{{ slice("left", "slices", stride, cols, false) }}
{{ slice("right", "slices", stride, cols, transposes) }}
{{ head_fetcher("q", "q", "left", owned) }}
{{ head_fetcher("k", "k", "left", walked) }}
{{ head_fetcher("v", "v", "right", walked) }}

// Stores this invocation's weights of the round from the key `first` on. Returns their sum, and the
// largest of their scores.
fn weigh(row: u32, part: u32, window: vec2<u32>, first: u32, ceiling: f32) -> vec2<f32> {
    var sum = vec4(0.0);
    var largest = UNSEEN;
{% call each_own_quad() %}
        let scores = select(vec4(UNSEEN), product_of(0u, row, quad) * to_score(), are_within(window, first + 4u * quad));
        largest = max(max(max(max(largest, scores.x), scores.y), scores.z), scores.w);
        let lifted = exp2(min(scores - (ceiling - LIFT), vec4(GROWTH + LIFT)));
        sum += lifted;
        put_weights(row * {{ weight_pitch }}u + quad, bits_as_f16(lifted));
{% endcall %}
    return vec2(total(sum), largest);
}

// The sum and the largest of a number over the invocations that share a token.
fn join(index: u32, mine: f32) -> vec2<f32> {
    workgroupBarrier();
    offers[index] = mine;
    workgroupBarrier();
    var joined = vec2(0.0, UNSEEN);
    for (var other = 0u; other < SHARE; other++) {
        let offer = offers[index / SHARE * SHARE + other];
        joined = vec2(joined.x + offer, max(joined.y, offer));
    }
    return joined;
}

fn scale_products(slot: u32, factor: f32) {
{% for i in range(1 if on_vulkan else 4) %}
    products[slot{% if not on_vulkan %} * 4u + {{ i }}u{% endif %}] *= factor;
{% endfor %}
}

{% call entry() %}
    {{ begin() }}
    let window = window_of(token);
    if index == 0u {
        atomicStore(&outgrown_at, 0u);
    }
    {{ keep(["q"], "head") }}
    {
        {{ fetch("k", "left", "walk.x", "kv_head") }}
        {{ stage("k", "left", "0u") }}
    }
    workgroupBarrier();

    var first = walk.x;
    var ceiling = LOWEST;
    var own_sum = 0.0;
    loop {
        var weighed = vec2(0.0);
        var is_outgrown = false;
        // A round gathers the weights of the round before it, so that those can first be made again
        // under a higher ceiling.
        loop {
            if first > walk.x {
                {{ gather_weights(left_slots ~ "u") }}
            }
            if first >= walk.y {
                break;
            }
            {{ fetch("v", "right", "first", "kv_head") }}
            {{ fetch("k", "left", "first + STRIDE", "kv_head") }}
            {{ multiply("0u") }}
            workgroupBarrier();
            weighed = weigh(row, part, window, first, ceiling);
            {{ stage("v", "right", left_slots ~ "u") }}
            {{ stage("k", "left", "0u") }}
            first += STRIDE;
            if weighed.y > ceiling + GROWTH {
                atomicStore(&outgrown_at, first);
            }
            workgroupBarrier();
            is_outgrown = atomicLoad(&outgrown_at) == first;
            if is_outgrown {
                break;
            }
            own_sum += weighed.x;
        }
        if !is_outgrown {
            break;
        }

        let raised = max(ceiling, join(index, weighed.y).y);
        let factor = exp2(ceiling - raised);
        ceiling = raised;
        own_sum = own_sum * factor + weigh(row, part, window, first - STRIDE, ceiling).x;
        workgroupBarrier();
        // After the first round the sums are still zero.
        for (var column = 0u; column < {{ own_cols }}u && first > walk.x + STRIDE; column += STRIDE) {
  {% call(sum, place) each_sum_from("column") %}coopStoreT({{ sum }}, {{ place }});{% endcall %}
            workgroupBarrier();
            for (var maker = 0u; maker < {{ split }}u; maker++) {
  {% call each_own_quad() %}scale_products(product_slot(maker, row, quad), factor);{% endcall %}
            }
            workgroupBarrier();
  {% call(sum, place) each_sum_from("column") %}{{ sum }} = coopLoadT<{{ matrix }}<f32, C>>({{ place }});{% endcall %}
            workgroupBarrier();
        }
    }

{% if resume %}
    // Only the invocation that will replace the statistics reads them.
    var own_earlier = UNSEEN;
    if writes && part == 0u {
        own_earlier = load_stats(token, head).x;
    }
    let earlier = join(index, own_earlier).y;
{% else %}
    let earlier = UNSEEN;
{% endif %}
    // The shares of this block and of earlier ones in the softmax's sum.
    let top = max(ceiling, earlier);
    let shares = exp2(vec2(ceiling - top - LIFT, earlier - top));
    let sum = join(index, own_sum).x * shares.x + shares.y;
    if writes && part == 0u {
        store_stats(token, head, vec4(top + log2(sum), 0.0, 0.0, 0.0));
    }
    let factors = shares / sum * vec2(unscale_v(), 1.0);
  {% call each_result() %}
        let at = head * HEAD + column;
        store_out(token, at, sums * factors.x{% if resume %} + load_out(token, at) * factors.y{% endif %});
  {% endcall %}
{% endcall %}
