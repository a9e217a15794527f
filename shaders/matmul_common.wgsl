// What all variants of the matrix product share:  c = a b + addend, summed in f32.
//
// order   a       b       used for
// "nt"    [M, K]  [N, K]  F, the layer's output
// "nn"    [M, K]  [K, N]  I, the input's gradient
// "tn"    [K, M]  [K, N]  W, the weight's gradient
//
// a, b      f32 or f16
// c         [M, N] f32 or f16; with `accumulate` it is its own addend
// residual  [M, N], optional addend
// m, n, k   any size, but a row is whole quads. k <= 8192, for Mesa 22 ends loops early
{% set a_along_k = order != "tn" %}
{% set b_along_k = order == "nt" %}

{% if family == "cooperative" %}
enable wgpu_cooperative_matrix;
{% if operands == "f16" %}enable f16;{% endif %}
{% endif %}

fn finish(row: u32, quad: u32, product: vec4<f32>) {
    if row < args.m && quad < args.n / 4u {
{% if accumulate %}
        store_c(row, quad, load_c(row, quad) + product);
{% elif "residual" in bound %}
        store_c(row, quad, load_residual(row, quad) + product);
{% else %}
        store_c(row, quad, product);
{% endif %}
    }
}

// The operands as if they went on with zeros in every direction.
{% for name, along_k, extent in [("a", a_along_k, "args.m"), ("b", b_along_k, "args.n")] %}
fn padded_{{ name }}(row: u32, quad: u32) -> vec4<f32> {
    let rows = {{ extent if along_k else "args.k" }};
    let quads = {{ "args.k" if along_k else extent }} / 4u;
    let value = load_{{ name }}(min(row, rows - 1u), min(quad, quads - 1u));
    return select(vec4(0.0), value, row < rows && quad < quads);
}
{% endfor %}
