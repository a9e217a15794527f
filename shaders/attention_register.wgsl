// Attention in registers, with the softmax taken online. Shapes are in attention_common.wgsl.
//
// An invocation keeps `each` owned tokens, and all of a workgroup walks together, so that one load
// serves every lane. `split` neighbours in a subgroup share a head, each with every split-th quad
// of it, because a GPU has too few registers for a whole one.
// sharing * queries <= 60000, for Mesa 22 ends loops early
{% set quads = range(0, head_quads, split) %}
{% set mine = range(each) %}

const OWNED = {{ 32 * each }}u;
// Weights are taken against a ceiling this far above a score, so that few later scores pass it.
const HEADROOM = 4.0;

fn whole_head(part: vec4<f32>) -> f32 {
    var sum = total(part);
{% for distance in [1, 2, 4] if distance < split %}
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
    let {{ name }}_{{ d }} = load_{{ tensor }}({{ token }}, {{ head }} + {{ d }}u);
  {% endfor %}
{% endmacro %}

@compute @workgroup_size({{ 32 * split }})
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) index: u32) {
    let part = {{ "index % " ~ split ~ "u" if split > 1 else "0u" }};
    let walk = window_of_all(group.x * OWNED, OWNED);
    let to_log2 = args.scale * LOG2_E;
{% for e in mine %}
    let place{{ e }} = group.x * OWNED + index / {{ split }}u + {{ 32 * e }}u;
    let token{{ e }} = min(place{{ e }}, {{ owned }} - 1u);
    let window{{ e }} = window_of(token{{ e }});
{% endfor %}

{% if pass == "forward" %}
    let head = group.y * HEAD + part;
    let kv_head = group.y / args.sharing * HEAD + part;
  {% for e in mine %}
    {{ load_head("q" ~ e, "q", "token" ~ e, "head") }}
    var ceiling{{ e }} = {% if resume %}load_stats(token{{ e }}, group.y).x{% else %}LOWEST{% endif %};
    var sum{{ e }} = {{ "1.0" if resume else "0.0" }};
    {% for d in quads %}
    var out{{ e }}_{{ d }} = {% if resume %}load_out(token{{ e }}, head + {{ d }}u){% else %}vec4(0.0){% endif %};
    {% endfor %}
  {% endfor %}
  {% if resume and split > 1 %}
    // All who share a token read its statistics before one of them replaces those.
    workgroupBarrier();
  {% endif %}

    for (var key = walk.x; key < walk.y; key++) {
        {{ load_head("k", "k", "key", "kv_head") }}
  {% for e in mine %}
        {{ inner("product" ~ e, "q" ~ e, "k") }}
        let score{{ e }} = select(LOWEST, product{{ e }} * to_log2, is_within(window{{ e }}, key));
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
        let v_{{ d }} = load_v(key, kv_head + {{ d }}u);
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
        let share = 1.0 / sum{{ e }};
    {% for d in quads %}
        store_out(token{{ e }}, head + {{ d }}u, out{{ e }}_{{ d }} * share);
    {% endfor %}
    }
  {% endfor %}
    report_overflow();

{% elif pass == "queries" %}
    let head = group.y * HEAD + part;
    let kv_head = group.y / args.sharing * HEAD + part;
  {% for e in mine %}
    let log_sum{{ e }} = load_stats(token{{ e }}, group.y).x;
    {% for tensor in ["q", "out", "d_out"] %}{{ load_head(tensor ~ e, tensor, "token" ~ e, "head") }}{% endfor %}
    {{ inner("along_out" ~ e, "out" ~ e, "d_out" ~ e) }}
    {% for d in quads %}
    var dq{{ e }}_{{ d }} = vec4(0.0);
    {% endfor %}
  {% endfor %}

    for (var key = walk.x; key < walk.y; key++) {
        {{ load_head("v", "v", "key", "kv_head") }}
  {% for e in mine %}{{ inner("d_weight" ~ e, "d_out" ~ e, "v") }}{% endfor %}
        {{ load_head("k", "k", "key", "kv_head") }}
  {% for e in mine %}
        {{ inner("product" ~ e, "q" ~ e, "k") }}
        let weight{{ e }} = weight_of(product{{ e }}, log_sum{{ e }}, is_within(window{{ e }}, key));
        let d_score{{ e }} = weight{{ e }} * (d_weight{{ e }} - along_out{{ e }});
  {% endfor %}
  {% for d in quads %}{% for e in mine %}
        dq{{ e }}_{{ d }} = fma(vec4(d_score{{ e }}), k_{{ d }}, dq{{ e }}_{{ d }});
  {% endfor %}{% endfor %}
    }

  {% for e in mine %}
    if place{{ e }} < args.queries {
        if part == 0u {
            store_stats(token{{ e }}, group.y, vec4(log_sum{{ e }}, along_out{{ e }}, 0.0, 0.0));
        }
    {% for d in quads %}
        finish(token{{ e }}, head + {{ d }}u, dq{{ e }}_{{ d }} * args.scale);
    {% endfor %}
    }
  {% endfor %}

{% else %}
    let kv_head = group.y * HEAD + part;
  {% for e in mine %}
    {% for tensor in ["k", "v"] %}{{ load_head(tensor ~ e, tensor, "token" ~ e, "kv_head") }}{% endfor %}
    {% for d in quads %}
    var dk{{ e }}_{{ d }} = vec4(0.0);
    var dv{{ e }}_{{ d }} = vec4(0.0);
    {% endfor %}
  {% endfor %}

    for (var sharer = group.y * args.sharing; sharer < (group.y + 1u) * args.sharing; sharer++) {
        let head = sharer * HEAD + part;
        for (var query = walk.x; query < walk.y; query++) {
            let stats = load_stats(query, sharer);
            {{ load_head("q", "q", "query", "head") }}
  {% for e in mine %}{{ inner("product" ~ e, "k" ~ e, "q") }}{% endfor %}
            {{ load_head("d_out", "d_out", "query", "head") }}
  {% for e in mine %}
            {{ inner("d_weight" ~ e, "v" ~ e, "d_out") }}
            let weight{{ e }} = weight_of(product{{ e }}, stats.x, is_within(window{{ e }}, query));
            let d_score{{ e }} = weight{{ e }} * (d_weight{{ e }} - stats.y);
  {% endfor %}
  {% for d in quads %}{% for e in mine %}
            dk{{ e }}_{{ d }} = fma(vec4(d_score{{ e }}), q_{{ d }}, dk{{ e }}_{{ d }});
            dv{{ e }}_{{ d }} = fma(vec4(weight{{ e }}), d_out_{{ d }}, dv{{ e }}_{{ d }});
  {% endfor %}{% endfor %}
        }
    }

  {% for e in mine %}
    if place{{ e }} < args.keys {
    {% for d in quads %}
        finish(token{{ e }}, kv_head + {{ d }}u, dk{{ e }}_{{ d }} * args.scale);
        finish(token{{ e }}, args.kv_heads * HEAD + kv_head + {{ d }}u, dv{{ e }}_{{ d }});
    {% endfor %}
    }
  {% endfor %}
{% endif %}
}
