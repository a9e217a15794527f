// Attention in registers, with the softmax taken online. Shapes are in attention_common.wgsl.
//
// An invocation keeps `each` owned tokens, and all of a workgroup walks together, so that one load
// serves every lane. `split` neighbours in a subgroup share a head, each with every split-th quad
// of it, because a GPU has too few registers for a whole one. A workgroup owns `owned_tokens`.
// In the queries' pass, which is a plain product, an invocation keeps four tokens instead.
// A launch has at most 60,000 queries and keys, because Mesa 22 ends longer loops early.
{% set quads = range(0, head_quads, split) %}
{% set mine = range(each) %}

const OWNED = {{ owned_tokens }}u;
// Weights are computed relative to a ceiling this far above a score, so that few later scores pass
// it.
const HEADROOM = 4.0;

fn whole_head(part: vec4<f32>) -> f32 {
    var sum = total(part);
{% for distance in [1, 2, 4, 8, 16] if distance < split %}
    sum += subgroupShuffleXor(sum, {{ distance }}u);
{% endfor %}
    return sum;
}

{% macro inner(name, left, right) %}
    var {{ name }}_parts = {{ left }}_0 * {{ right }}_0;
  {% for d in quads if d > 0 %}
    {{ name }}_parts = fma({{ left }}_{{ d }}, {{ right }}_{{ d }}, {{ name }}_parts);
  {% endfor %}
    let {{ name }} = whole_head({{ name }}_parts);
{% endmacro %}

{% macro load_head(name, tensor, token, head) %}
  {% for d in quads %}
    let {{ name }}_{{ d }} = load_stored_{{ tensor }}({{ token }}, {{ head }} + {{ d }}u);
  {% endfor %}
{% endmacro %}

@compute @workgroup_size({{ owned_tokens // (4 if pass == "queries" else each) * split }})
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) index: u32) {
    let part = {{ "index % " ~ split ~ "u" if split > 1 else "0u" }};
    let walk = walk_of(group.x * OWNED, OWNED);
    let head = group.y * HEAD + part;
    let kv_head = group.y / args.sharing * HEAD + part;
{% for e in mine if pass != "queries" %}
    let place{{ e }} = group.x * OWNED + index / {{ split }}u + {{ owned_tokens // each * e }}u;
    let token{{ e }} = min(place{{ e }}, {{ owned }} - 1u);
    let window{{ e }} = window_of(token{{ e }});
{% endfor %}

{% if pass == "forward" %}
  {% for e in mine %}
    {{ load_head("q" ~ e, "q", "token" ~ e, "head") }}
    var ceiling{{ e }} = {% if resume %}load_stats(token{{ e }}, group.y).x{% else %}LOWEST{% endif %};
    var sum{{ e }} = {{ "1.0" if resume else "0.0" }};
    {% for d in quads %}
    var out{{ e }}_{{ d }} = {% if resume %}load_out(token{{ e }}, head + {{ d }}u) / unscale_v(){% else %}vec4(0.0){% endif %};
    {% endfor %}
  {% endfor %}
  {% if resume and split > 1 %}
    // All invocations that share a token read its statistics before one of them replaces those.
    workgroupBarrier();
  {% endif %}

    for (var key = walk.x; key < walk.y; key++) {
        {{ load_head("k", "k", "key", "kv_head") }}
  {% for e in mine %}
        {{ inner("product" ~ e, "q" ~ e, "k") }}
        let score{{ e }} = select(LOWEST, product{{ e }} * to_score(), is_within(window{{ e }}, key));
        if score{{ e }} > ceiling{{ e }} {
            let kept = exp2(ceiling{{ e }} - (score{{ e }} + HEADROOM));
            ceiling{{ e }} = score{{ e }} + HEADROOM;
            sum{{ e }} *= kept;
    {% for d in quads %}
            out{{ e }}_{{ d }} *= kept;
    {% endfor %}
        }
        let weight{{ e }} = select(0.0, exp2(score{{ e }} - ceiling{{ e }}), is_within(window{{ e }}, key));
        sum{{ e }} += weight{{ e }};
  {% endfor %}
  {% for d in quads %}
        let v_{{ d }} = load_stored_v(key, kv_head + {{ d }}u);
    {% for e in mine %}
        out{{ e }}_{{ d }} = fma(vec4(weight{{ e }}), v_{{ d }}, out{{ e }}_{{ d }});
    {% endfor %}
  {% endfor %}
    }

  {% for e in mine %}
    if place{{ e }} < args.queries {
        if part == 0u {
            store_stats(token{{ e }}, group.y, vec4(ceiling{{ e }} + log2(sum{{ e }}), 0.0, 0.0, 0.0));
        }
        let share = unscale_v() / sum{{ e }};
    {% for d in quads %}
        store_out(token{{ e }}, head + {{ d }}u, out{{ e }}_{{ d }} * share);
    {% endfor %}
    }
  {% endfor %}

{% elif pass == "keys" %}
    let to_d_weight = unscale_d_out() * unscale_v();
  {% for e in mine %}
    {% for tensor in ["k", "v"] %}{{ load_head(tensor ~ e, tensor, "token" ~ e, "kv_head") }}{% endfor %}
    // These are the gradients of the scores of the last four queries.
    var d_scores{{ e }} = vec4(0.0);
    {% for d in quads %}
    var dk{{ e }}_{{ d }} = vec4(0.0);
    var dv{{ e }}_{{ d }} = vec4(0.0);
    {% endfor %}
  {% endfor %}

    for (var query = walk.x; query < walk.y; query++) {
        let row = min(query, args.queries - 1u);
        let stats = load_stats(row, group.y);
        {{ load_head("q", "q", "row", "head") }}
  {% for e in mine %}{{ inner("product" ~ e, "k" ~ e, "q") }}{% endfor %}
        {{ load_head("d_out", "d_out", "row", "head") }}
  {% for e in mine %}
        {{ inner("d_weight" ~ e, "v" ~ e, "d_out") }}
        let weight{{ e }} = select(0.0, exp2(min(product{{ e }} * to_score() - stats.x, 0.0)), is_within(window{{ e }}, query));
        let d_score{{ e }} = weight{{ e }} * (d_weight{{ e }} * to_d_weight - stats.y);
        d_scores{{ e }} = vec4(d_scores{{ e }}.yzw, d_score{{ e }});
  {% endfor %}
  {% for d in quads %}{% for e in mine %}
        dk{{ e }}_{{ d }} = fma(vec4(d_score{{ e }}), q_{{ d }}, dk{{ e }}_{{ d }});
        dv{{ e }}_{{ d }} = fma(vec4(weight{{ e }}), d_out_{{ d }}, dv{{ e }}_{{ d }});
  {% endfor %}{% endfor %}
        if query % 4u == 3u {
  {% for e in mine %}
            if part == 0u && place{{ e }} < args.keys {
                store_d_scores(token{{ e }}, group.y * args.score_quads + query / 4u, d_scores{{ e }});
            }
  {% endfor %}
        }
    }

  {% for e in mine %}
    if place{{ e }} < args.keys {
    {% for d in quads %}
        finish(token{{ e }}, head + {{ d }}u, dk{{ e }}_{{ d }} * (args.scale * unscale_q()));
        finish(token{{ e }}, args.heads * HEAD + head + {{ d }}u, dv{{ e }}_{{ d }} * unscale_d_out());
    {% endfor %}
    }
  {% endfor %}

{% else %}
    let first_token = group.x * OWNED + index / {{ split }}u * 4u;
    let window = window_of_all(first_token, 4u);
    let column = group.y * args.score_quads + min(first_token, args.queries - 1u) / 4u;
  {% for t in range(4) %}{% for d in quads %}
    var dq{{ t }}_{{ d }} = vec4(0.0);
  {% endfor %}{% endfor %}

    for (var key = walk.x; key < walk.y; key++) {
        let d_scores = select(vec4(0.0), load_stored_d_scores(key, column), is_within(window, key));
  {% for d in quads %}
        let k_{{ d }} = load_stored_k(key, kv_head + {{ d }}u);
    {% for t in range(4) %}
        dq{{ t }}_{{ d }} = fma(vec4(d_scores[{{ t }}]), k_{{ d }}, dq{{ t }}_{{ d }});
    {% endfor %}
  {% endfor %}
    }

    let factor = args.scale * (unscale_d_scores() * unscale_k());
  {% for t in range(4) %}
    if first_token + {{ t }}u < args.queries {
    {% for d in quads %}
        finish(first_token + {{ t }}u, head + {{ d }}u, dq{{ t }}_{{ d }} * factor);
    {% endfor %}
    }
  {% endfor %}
{% endif %}
    report_overflow();
}
