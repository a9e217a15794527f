// Attention on cooperative matrices (tensor cores), for f16. Shapes are in attention_common.wgsl.
//
// Each of four subgroups of `subgroup` invocations keeps `tile` owned tokens and their sums in
// matrices. A round stages `stride` walked tokens, multiplies, turns the products into weights, and
// multiplies again. Tiles have no element access, so products and weights pass through workgroup
// memory, and sums cannot be rescaled: the forward pass first walks once for each largest score.
// A head is staged with zeros up to whole tiles. The subgroup size is a guess, as in
// matmul_cooperative.wgsl.
// subgroup >= tile. No driver with a limit on loops has cooperative matrices
{% set matrix = "coop_mat" ~ tile ~ "x" ~ tile %}
{% set depths = range(0, 4 * head_quads, tile) %}
{% set invocations = 4 * subgroup %}
{% set pairs = (depths | length) * tile // 8 %}
// Rows are padded against bank conflicts.
{% set slice_row = 8 * pairs + 8 %}
{% set product_row = stride + 4 %}
{% set weight_row = stride + 8 %}
// Where the second of two matrices starts in each array.
{% set slice_2 = stride * slice_row %}
{% set product_2 = 4 * tile * product_row %}
{% set weight_2 = 4 * tile * weight_row %}

const OWNED = {{ 4 * tile }}u;
// The invocations that work on one owned token.
const SHARE = {{ subgroup // tile }}u;
// Weights are at most 1, and this keeps the small ones out of the subnormals of f16.
const LIFT = 1024.0;

var<workgroup> slices: array<f16, {{ [2 * stride, 4 * tile] | max * slice_row }}>;
var<workgroup> products: array<f32, {{ product_2 * (1 if pass == "forward" else 2) }}>;
var<workgroup> weights: array<f16, {{ weight_2 * (2 if pass == "keys" else 1) }}>;
var<workgroup> offers: array<vec2<f32>, {{ invocations }}>;

var<private> largest_bits: u32;

// Stages one head of `count` tokens. Past the last token it repeats that one, which is masked.
{% macro stage(tensor, head, first, count, tokens, to) %}
    for (var load = index; load < {{ count * pairs }}u; load += {{ invocations }}u) {
        let at = vec2(load / {{ pairs }}u, load % {{ pairs }}u);
        let pair = load_pair_{{ tensor }}(min({{ first }} + at.x, {{ tokens }} - 1u), {{ head }} * (HEAD / 2u) + min(at.y, HEAD / 2u - 1u));
        put_pair({{ to }}u + at.x * {{ slice_row }}u + at.y * 8u, select(vec4(0u), pair, at.y < HEAD / 2u));
    }
{% endmacro %}

fn put_pair(at: u32, pair: vec4<u32>) {
{% for word in range(4) %}
    let two{{ word }} = vec2<f16>(unpack2x16float(pair[{{ word }}]));
    slices[at + {{ 2 * word }}u] = two{{ word }}.x;
    slices[at + {{ 2 * word + 1 }}u] = two{{ word }}.y;
{% endfor %}
}

// Takes this subgroup's owned tokens into matrices.
{% macro keep(tensor, head) %}
    {{ stage(tensor, head, "first_owned", 4 * tile, owned, 0) }}
    workgroupBarrier();
  {% for d in depths %}
    let {{ tensor }}{{ d }} = coopLoadT<{{ matrix }}<f16, A>>(&slices[first_row * {{ slice_row }}u + {{ d }}u], {{ slice_row }}u);
  {% endfor %}
    workgroupBarrier();
{% endmacro %}

// products = kept tokens times staged ones.
{% macro multiply(kept, slice, to) %}
    for (var column = 0u; column < {{ stride }}u; column += {{ tile }}u) {
        let sum0 = {{ matrix }}<f32, C>();
    {% for d in depths %}
        let staged{{ d }} = coopLoad<{{ matrix }}<f16, B>>(&slices[column * {{ slice_row }}u + {{ slice + d }}u], {{ slice_row }}u);
        let sum{{ d + tile }} = coopMultiplyAdd({{ kept }}{{ d }}, staged{{ d }}, sum{{ d }});
    {% endfor %}
        coopStoreT(sum{{ depths | last + tile }}, &products[first_row * {{ product_row }}u + column + {{ to }}u], {{ product_row }}u);
    }
{% endmacro %}

// sums += weights times staged tokens.
{% macro gather(sums, weight, slice) %}
    for (var column = 0u; column < {{ stride }}u; column += {{ tile }}u) {
        let weight = coopLoadT<{{ matrix }}<f16, A>>(&weights[first_row * {{ weight_row }}u + column + {{ weight }}u], {{ weight_row }}u);
    {% for d in depths %}
        let staged{{ d }} = coopLoadT<{{ matrix }}<f16, B>>(&slices[column * {{ slice_row }}u + {{ slice + d }}u], {{ slice_row }}u);
        {{ sums }}{{ d }} = coopMultiplyAdd(weight, staged{{ d }}, {{ sums }}{{ d }});
    {% endfor %}
    }
{% endmacro %}

// Hands each quad of `sums` to leave(), as many at a time as `products` holds.
{% macro write(sums, first_quad, factors) %}
    for (var first = 0u; first < HEAD; first += {{ stride // 4 }}u) {
        switch first {
  {% for first in range(0, 4 * head_quads, stride) %}
            case {{ first // 4 }}u {
    {% for d in depths if d >= first and d < first + stride %}
                coopStoreT({{ sums }}{{ d }}, &products[first_row * {{ product_row }}u + {{ d - first }}u], {{ product_row }}u);
    {% endfor %}
            }
  {% endfor %}
            default {}
        }
        workgroupBarrier();
        for (var quad = part; quad < min({{ stride // 4 }}u, HEAD - first) && writes; quad += SHARE) {
            let at = product_row + quad * 4u;
            let sums = vec4(products[at], products[at + 1u], products[at + 2u], products[at + 3u]);
            leave(token, {{ first_quad }} + first + quad, sums, {{ factors }});
        }
        workgroupBarrier();
    }
{% endmacro %}

// `factors` are those of the sums, and of the output that other blocks left.
fn leave(token: u32, quad: u32, sums: vec4<f32>, factors: vec2<f32>) {
{% if pass == "forward" %}
    store_out(token, quad, sums * factors.x{% if resume %} + load_out(token, quad) * factors.y{% endif %});
{% else %}
    finish(token, quad, sums * factors.x);
{% endif %}
}

// The sum and the largest of a number over the invocations that share a token.
fn join(index: u32, mine: f32) -> vec2<f32> {
    offers[index].x = mine;
    workgroupBarrier();
    var joined = vec2(0.0, LOWEST);
{% for other in range(subgroup // tile) %}
    let offer{{ other }} = offers[index / SHARE * SHARE + {{ other }}u].x;
    joined = vec2(joined.x + offer{{ other }}, max(joined.y, offer{{ other }}));
{% endfor %}
    workgroupBarrier();
    return joined;
}

// A score's gradient carries the loss scale, and may overflow.
fn narrowed(d_score: f32) -> f16 {
    largest_bits = max(largest_bits, bitcast<u32>(d_score) & 0x7fffffffu);
    return f16(clamp(d_score, -65504.0, 65504.0));
}

// Control flow depends on no invocation, but naga takes the subgroup's id for non-uniform.
@diagnostic(off, derivative_uniformity)
@compute @workgroup_size({{ invocations }})
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(local_invocation_index) index: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_size) subgroup_size: u32,
) {
    if subgroup_size != {{ subgroup }}u {
        return;
    }
    let first_owned = group.x * OWNED;
    let first_row = subgroup % 4u * {{ tile }}u;
    let row = index / SHARE;
    let part = index % SHARE;
    let writes = first_owned + row < {{ owned }};
    let token = min(first_owned + row, {{ owned }} - 1u);
    let window = window_of(token);
    let walk = window_of_all(first_owned, OWNED);
    let product_row = row * {{ product_row }}u;
    let weight_row = row * {{ weight_row }}u;

{% if pass == "forward" %}
    let kv_head = group.y / args.sharing;
    {{ keep("q", "group.y") }}
    var largest = LOWEST;
    for (var first = walk.x; first < walk.y; first += {{ stride }}u) {
        {{ stage("k", "kv_head", "first", stride, walked, 0) }}
        workgroupBarrier();
        {{ multiply("q", 0, 0) }}
        workgroupBarrier();
        for (var column = part; column < {{ stride }}u; column += SHARE) {
            largest = max(largest, select(LOWEST, products[product_row + column], is_within(window, first + column)));
        }
    }
    let earlier = {{ "load_stats(token, group.y).x" if resume else "LOWEST" }};
    let top = max(join(index, largest).y * (args.scale * LOG2_E), earlier);

    var own_sum = 0.0;
  {% for d in depths %}
    var out{{ d }} = {{ matrix }}<f32, C>();
  {% endfor %}
    for (var first = walk.x; first < walk.y; first += {{ stride }}u) {
        {{ stage("k", "kv_head", "first", stride, walked, 0) }}
        {{ stage("v", "kv_head", "first", stride, walked, slice_2) }}
        workgroupBarrier();
        {{ multiply("q", 0, 0) }}
        workgroupBarrier();
        for (var column = part; column < {{ stride }}u; column += SHARE) {
            let weight = weight_of(products[product_row + column], top, is_within(window, first + column));
            own_sum += weight;
            weights[weight_row + column] = f16(weight * LIFT);
        }
        workgroupBarrier();
        {{ gather("out", 0, slice_2) }}
        workgroupBarrier();
    }
    let kept = {{ "exp2(earlier - top)" if resume else "0.0" }};
    let sum = join(index, own_sum).x + kept;
    if writes && part == 0u {
        store_stats(token, group.y, vec4(top + log2(sum), 0.0, 0.0, 0.0));
    }
    {{ write("out", "group.y * HEAD", "vec2(1.0 / LIFT, kept) / sum") }}

{% elif pass == "queries" %}
    let kv_head = group.y / args.sharing;
    let log_sum = load_stats(token, group.y).x;
    var own_along = vec4(0.0);
    for (var pair = group.y * (HEAD / 2u) + part; pair < (group.y + 1u) * (HEAD / 2u); pair += SHARE) {
        let d_out = load_pair_d_out(token, pair);
        own_along += load_out(token, 2u * pair) * widen_f16(d_out.xy) + load_out(token, 2u * pair + 1u) * widen_f16(d_out.zw);
    }
    let along_out = join(index, total(own_along)).x;
    if writes && part == 0u {
        store_stats(token, group.y, vec4(log_sum, along_out, 0.0, 0.0));
    }
    {{ keep("q", "group.y") }}
    {{ keep("d_out", "group.y") }}
  {% for d in depths %}
    var dq{{ d }} = {{ matrix }}<f32, C>();
  {% endfor %}
    for (var first = walk.x; first < walk.y; first += {{ stride }}u) {
        {{ stage("k", "kv_head", "first", stride, walked, 0) }}
        {{ stage("v", "kv_head", "first", stride, walked, slice_2) }}
        workgroupBarrier();
        {{ multiply("q", 0, 0) }}
        {{ multiply("d_out", slice_2, product_2) }}
        workgroupBarrier();
        for (var column = part; column < {{ stride }}u; column += SHARE) {
            let weight = weight_of(products[product_row + column], log_sum, is_within(window, first + column));
            weights[weight_row + column] = narrowed(weight * (products[product_row + {{ product_2 }}u + column] - along_out) * args.scale);
        }
        workgroupBarrier();
        {{ gather("dq", 0, 0) }}
        workgroupBarrier();
    }
    {{ write("dq", "group.y * HEAD", "vec2(1.0)") }}

{% else %}
    {{ keep("k", "group.y") }}
    {{ keep("v", "group.y") }}
  {% for d in depths %}
    var dk{{ d }} = {{ matrix }}<f32, C>();
    var dv{{ d }} = {{ matrix }}<f32, C>();
  {% endfor %}
    for (var head = group.y * args.sharing; head < (group.y + 1u) * args.sharing; head++) {
        for (var first = walk.x; first < walk.y; first += {{ stride }}u) {
            {{ stage("q", "head", "first", stride, walked, 0) }}
            {{ stage("d_out", "head", "first", stride, walked, slice_2) }}
            if index < {{ stride }}u {
                offers[index] = load_stats(min(first + index, args.queries - 1u), head).xy;
            }
            workgroupBarrier();
            {{ multiply("k", 0, 0) }}
            {{ multiply("v", slice_2, product_2) }}
            workgroupBarrier();
            for (var column = part; column < {{ stride }}u; column += SHARE) {
                let stats = offers[column];
                let weight = weight_of(products[product_row + column], stats.x, is_within(window, first + column));
                weights[weight_row + column] = narrowed(weight * (products[product_row + {{ product_2 }}u + column] - stats.y) * args.scale);
                weights[weight_row + {{ weight_2 }}u + column] = f16(weight * LIFT);
            }
            workgroupBarrier();
            {{ gather("dk", 0, 0) }}
            {{ gather("dv", weight_2, slice_2) }}
            workgroupBarrier();
        }
    }
    {{ write("dk", "group.y * HEAD", "vec2(1.0)") }}
    {{ write("dv", "(args.kv_heads + group.y) * HEAD", "vec2(1.0 / LIFT)") }}
{% endif %}
    overflowed |= largest_bits > LARGEST_F16;
    report_overflow();
}
