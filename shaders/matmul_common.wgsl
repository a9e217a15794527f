// What all variants of the matrix product share:  c = a b + addends, summed in f32.
//
// order   a       b       used for
// "nt"    [M, K]  [N, K]  F, the layer's output
// "nn"    [M, K]  [K, N]  I, the input's gradient
// "tn"    [K, M]  [K, N]  W, the weight's gradient
//
// a, b              f32 or f16
// c                 [M, N] f32 or f16; with `accumulate` it is its own addend
// addend0, addend1  [M, N], optional: a residual, or a bias whose rows are all the same
// m, n, k           any size, but a row is whole quads. On a CPU k <= 8192, because Mesa 22 ends
//                   longer loops early
//
// With `split`, the workgroups of each z sum only `terms` of k, a multiple of 64, into M rows of c
// that are theirs alone. That fills a device when M and N are small.
{% set a_along_k = order != "tn" %}
{% set b_along_k = order == "nt" %}

{% if family == "cooperative" %}
enable wgpu_cooperative_matrix;
{% if operands == "f16" %}enable f16;{% endif %}
{% endif %}

// The terms that a part sums, as (first, past the last).
fn terms_of(part: u32) -> vec2<u32> {
{% if split %}
    return vec2(part * args.terms, min((part + 1u) * args.terms, args.k));
{% else %}
    return vec2(0u, args.k);
{% endif %}
}

// Operands are multiplied as they are stored, and their scales are undone on the sum.
fn unscale_product() -> f32 {
    return unscale_a() * unscale_b();
}

fn finish(part: u32, row: u32, quad: u32, product: vec4<f32>) {
    if row < args.m && quad < args.n / 4u {
        var sum = product * unscale_product();
{% for name in (["c"] if accumulate else ["addend0", "addend1"]) if name in bound %}
        sum += load_{{ name }}(row, quad);
{% endfor %}
        store_c({{ "part * args.m + row" if split else "row" }}, quad, sum);
    }
}
