// A router's choice of `chosen` among `experts` for each token, and its gradient. All of it is f32.
//
// logits, d_logits  [T, E]
// probabilities     [T, E]: the softmax of the logits
// choices           [T, chosen] u32 (expert, the bits of its weight), by rising expert
// d_weights         [T, chosen] (the gradient of that weight, ...)
// slopes            [1, E], optional: what the balance loss gains from a token's probabilities
//
// A weight is the expert's probability. With `normalizes`, it is divided by the sum of the chosen
// ones. (chosen + 3) E / 4 is at most 32,768, because Mesa 22 ends longer loops early.

fn experts_of(quad: u32) -> vec4<u32> {
    return 4u * quad + vec4(0u, 1u, 2u, 3u);
}

{% if pass == "forward" %}
// Integers in the order of the logits. They order NaN too, so every token gets its experts.
fn keys_of(logits: vec4<f32>) -> vec4<u32> {
    let bits = bitcast<vec4<u32>>(logits);
    return select(bits | vec4(0x80000000u), ~bits, bits >= vec4(0x80000000u));
}

// Parts the experts into the best and the rest. Of equal logits, the lower expert's is better.
struct Cut {
    key: u32,
    next_expert: u32,
}

fn is_among_best(cut: Cut, logits: vec4<f32>, quad: u32) -> vec4<bool> {
    let keys = keys_of(logits);
    let is_tied = (keys == vec4(cut.key)) & (experts_of(quad) < vec4(cut.next_expert));
    return ((keys > vec4(cut.key)) | is_tied) & (experts_of(quad) < vec4(args.experts));
}

fn visit(row: u32, only_quad: u32) {
    let quads = (args.experts + 3u) / 4u;
    var cut = Cut(NONE, 0u);
    var largest = 0.0;
    for (var choice = 0u; choice < args.chosen; choice++) {
        var best = Cut(0u, 0u);
        for (var quad = 0u; quad < quads; quad++) {
            let logits = load_logits(row, quad);
            let keys = keys_of(logits);
            let is_left = !is_among_best(cut, logits, quad) & (experts_of(quad) < vec4(args.experts));
  {% for i in range(4) %}
            if is_left[{{ i }}] && (best.next_expert == 0u || keys[{{ i }}] > best.key) {
                best = Cut(keys[{{ i }}], 4u * quad + {{ i + 1 }}u);
                largest = select(largest, logits[{{ i }}], choice == 0u);
            }
  {% endfor %}
        }
        cut = best;
    }

    var of_all = vec4(0.0);
    var of_chosen = vec4(0.0);
    for (var quad = 0u; quad < quads; quad++) {
        let logits = load_logits(row, quad);
        let powers = select(vec4(0.0), exp(logits - largest), experts_of(quad) < vec4(args.experts));
        of_all += powers;
        of_chosen += select(vec4(0.0), powers, is_among_best(cut, logits, quad));
    }

    var stored = 0u;
    for (var quad = 0u; quad < quads; quad++) {
        let logits = load_logits(row, quad);
        let powers = select(vec4(0.0), exp(logits - largest), experts_of(quad) < vec4(args.experts));
        store_probabilities(row, quad, powers / total(of_all));
        let weights = powers / total(select(of_all, of_chosen, args.normalizes == 1u));
        let is_chosen = is_among_best(cut, logits, quad);
  {% for i in range(4) %}
        if is_chosen[{{ i }}] {
            store_choices(row, stored, vec4(4u * quad + {{ i }}u, bitcast<u32>(weights[{{ i }}]), 0u, 0u));
            stored++;
        }
  {% endfor %}
    }
}

{% else %}
// The weights are part of a softmax: over the chosen logits if they are normalised, else over all.
fn visit(row: u32, quad: u32) {
    var weights = vec4(0.0);
    var d_weights = vec4(0.0);
    var mean = 0.0;
    for (var choice = 0u; choice < args.chosen; choice++) {
        let record = load_choices(row, choice);
        let weight = bitcast<f32>(record.y);
        let d_weight = load_d_weights(row, choice).x;
        let is_here = experts_of(quad) == vec4(record.x);
        weights = select(weights, vec4(weight), is_here);
        d_weights = select(d_weights, vec4(d_weight), is_here);
        mean += weight * d_weight;
    }
    let probabilities = load_probabilities(row, quad);
    var d_logits = select(probabilities, weights, args.normalizes == 1u) * (d_weights - mean);
  {% if "slopes" in bound %}
    var mean_slope = vec4(0.0);
    for (var other = 0u; other < args.quads; other++) {
        mean_slope += load_probabilities(row, other) * load_slopes(0u, other);
    }
    d_logits += args.seed * probabilities * (load_slopes(0u, quad) - total(mean_slope));
  {% endif %}
    store_d_logits(row, quad, d_logits);
}
{% endif %}
