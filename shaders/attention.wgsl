// Causal grouped-query attention over packed examples, with the softmax taken online: no score is
// ever stored. An invocation keeps one token's head in registers and walks the other side. All of
// a workgroup walks together, so each load serves every lane.
//
// A launch covers a block of `queries` from `first_query` and one of `keys` from `first_key`. With
// `resume` it goes on from what other blocks left; without, every query must see a key.
//
// q, out, d_out  [queries, heads D]; a head is `head_quads` quads
// k, v           [keys, kv_heads D]; `sharing` query heads use each
// dq             as q, f32            dkv  [keys, 2 kv_heads D] f32: dk, then dv
// spans          u32, for this launch's own tokens: (first, past the last) place of their example
// stats          [queries, heads] (log2 of the softmax's sum, out . d_out, 0, 0)
// sharing * block <= 60000, for Mesa 22 ends loops early
{% set each = range(head_quads) %}

const LANES = 32u;
const HEAD = {{ head_quads }}u;
const LOG2_E = 1.4426950408889634;

{% macro inner(left, right) -%}
total({% for d in each %}{{ left }}{{ d }} * {{ right }}{{ d }}{{ " + " if not loop.last else "" }}{% endfor %})
{%- endmacro %}

{% if pass != "keys" %}
// The keys of this block that any query of the workgroup sees. Its first query starts earliest.
fn keys_of(group: u32) -> vec2<u32> {
    let begin = max(load_spans(group * LANES, 0u).x, args.first_key);
    let end = args.first_query + min(group * LANES + LANES, args.queries);
    return vec2(begin - args.first_key, min(end - args.first_key, args.keys));
}

fn sees(query: u32, start: u32, key: u32) -> bool {
    let place = args.first_key + key;
    return key < args.keys && place >= start && place <= args.first_query + query;
}
{% endif %}

@compute @workgroup_size(LANES)
fn main(@builtin(global_invocation_id) id: vec3<u32>, @builtin(workgroup_id) group: vec3<u32>) {
{% if pass == "forward" %}
    let query = min(id.x, args.queries - 1u);
    let start = load_spans(query, 0u).x;
    let head = group.y * HEAD;
    let kv_head = group.y / args.sharing * HEAD;
    var top = LOWEST;
    var sum = 0.0;
  {% for d in each %}
    let q{{ d }} = load_q(query, head + {{ d }}u) * (args.scale * LOG2_E);
    var out{{ d }} = vec4(0.0);
  {% endfor %}
    if args.resume != 0u {
        top = load_stats(query, group.y).x;
        sum = 1.0;
  {% for d in each %}
        out{{ d }} = load_out(query, head + {{ d }}u);
  {% endfor %}
    }

    // Two keys at a time halve the cost of rescaling what is summed so far.
    let keys = keys_of(group.x);
    for (var key = keys.x; key < keys.y; key += 2u) {
        let next = min(key + 1u, args.keys - 1u);
        let seen = vec2(sees(query, start, key), sees(query, start, key + 1u));
  {% for d in each %}
        let k{{ d }} = load_k(key, kv_head + {{ d }}u);
        let next_k{{ d }} = load_k(next, kv_head + {{ d }}u);
  {% endfor %}
        let score = select(vec2(LOWEST), vec2({{ inner("q", "k") }}, {{ inner("q", "next_k") }}), seen);
        let new_top = max(top, max(score.x, score.y));
        let kept = exp2(top - new_top);
        let weight = select(vec2(0.0), exp2(score - new_top), seen);
        top = new_top;
        sum = sum * kept + weight.x + weight.y;
  {% for d in each %}
        out{{ d }} = out{{ d }} * kept + weight.x * load_v(key, kv_head + {{ d }}u) + weight.y * load_v(next, kv_head + {{ d }}u);
  {% endfor %}
    }

    if id.x < args.queries {
        store_stats(query, group.y, vec4(top + log2(sum), 0.0, 0.0, 0.0));
  {% for d in each %}
        store_out(query, head + {{ d }}u, out{{ d }} / sum);
  {% endfor %}
    }
    report_overflow();

{% elif pass == "queries" %}
    let query = min(id.x, args.queries - 1u);
    let start = load_spans(query, 0u).x;
    let head = group.y * HEAD;
    let kv_head = group.y / args.sharing * HEAD;
    let log_sum = load_stats(query, group.y).x;
  {% for d in each %}
    let q{{ d }} = load_q(query, head + {{ d }}u) * (args.scale * LOG2_E);
    let out{{ d }} = load_out(query, head + {{ d }}u);
    let d_out{{ d }} = load_d_out(query, head + {{ d }}u);
    var dq{{ d }} = vec4(0.0);
  {% endfor %}
    let along_out = {{ inner("out", "d_out") }};

    let keys = keys_of(group.x);
    for (var key = keys.x; key < keys.y; key++) {
  {% for d in each %}
        let k{{ d }} = load_k(key, kv_head + {{ d }}u);
        let v{{ d }} = load_v(key, kv_head + {{ d }}u);
  {% endfor %}
        let weight = select(0.0, exp2(min({{ inner("q", "k") }} - log_sum, 0.0)), sees(query, start, key));
        let d_score = weight * ({{ inner("d_out", "v") }} - along_out) * args.scale;
  {% for d in each %}
        dq{{ d }} += d_score * k{{ d }};
  {% endfor %}
    }

    if id.x < args.queries {
        store_stats(query, group.y, vec4(log_sum, along_out, 0.0, 0.0));
        if args.resume != 0u {
  {% for d in each %}
            dq{{ d }} += load_dq(query, head + {{ d }}u);
  {% endfor %}
        }
  {% for d in each %}
        store_dq(query, head + {{ d }}u, dq{{ d }});
  {% endfor %}
    }

{% else %}
    let key = min(id.x, args.keys - 1u);
    let seen_by = vec2(args.first_key + key, load_spans(key, 0u).y);
    let kv_head = group.y * HEAD;
  {% for d in each %}
    let k{{ d }} = load_k(key, kv_head + {{ d }}u) * (args.scale * LOG2_E);
    let v{{ d }} = load_v(key, kv_head + {{ d }}u);
    var dk{{ d }} = vec4(0.0);
    var dv{{ d }} = vec4(0.0);
  {% endfor %}

    // The queries of this block that see any key of the workgroup. Its last key is seen longest.
    let begin = max(args.first_key + group.x * LANES, args.first_query);
    let last_key = min(group.x * LANES + LANES, args.keys) - 1u;
    let end = min(load_spans(last_key, 0u).y, args.first_query + args.queries);
    for (var head = group.y * args.sharing; head < (group.y + 1u) * args.sharing; head++) {
        for (var place = begin; place < end; place++) {
            let query = place - args.first_query;
            let stats = load_stats(query, head);
  {% for d in each %}
            let q{{ d }} = load_q(query, head * HEAD + {{ d }}u);
            let d_out{{ d }} = load_d_out(query, head * HEAD + {{ d }}u);
  {% endfor %}
            let seen = place >= seen_by.x && place < seen_by.y;
            let weight = select(0.0, exp2(min({{ inner("q", "k") }} - stats.x, 0.0)), seen);
            let d_score = weight * ({{ inner("d_out", "v") }} - stats.y) * args.scale;
  {% for d in each %}
            dk{{ d }} += d_score * q{{ d }};
            dv{{ d }} += weight * d_out{{ d }};
  {% endfor %}
        }
    }

    if id.x < args.keys {
        let values = args.kv_heads * HEAD + kv_head;
        if args.resume != 0u {
  {% for d in each %}
            dk{{ d }} += load_dkv(key, kv_head + {{ d }}u);
            dv{{ d }} += load_dkv(key, values + {{ d }}u);
  {% endfor %}
        }
  {% for d in each %}
        store_dkv(key, kv_head + {{ d }}u, dk{{ d }});
        store_dkv(key, values + {{ d }}u, dv{{ d }});
  {% endfor %}
    }
{% endif %}
}
