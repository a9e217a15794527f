// What the variants of the delta rule's products share: c = a b, for every head of every chunk.
//
// a, b, c  f32. The matrices of the heads lie side by side, and those of the chunks one above the
//          other. Each has the shape that matmul_common.wgsl gives for its `order`
// m, n, k  whole quads
// factors  [k, heads] (β, α, γ, δ)
//
// With `accumulates`, what c holds is added. A product with `factors` carries a state over one chunk.
// Its c holds two states: it writes the one at `first_row`, and adds the other, decayed over the chunk.
// A workgroup's x counts the tiles of one matrix, its y the heads, and its z the chunks.
{% set a_along_k = order != "tn" %}
{% set b_along_k = order == "nt" %}

{% if family == "cooperative" %}
enable wgpu_cooperative_matrix;
{% if operands == "f16" %}enable f16;{% endif %}
{% endif %}

{% for name, along_k, extent in [("a", a_along_k, "args.m"), ("b", b_along_k, "args.n")] %}
// The rows and the quads of one matrix.
fn shape_of_{{ name }}() -> vec2<u32> {
    return {{ "vec2(" ~ extent ~ ", args.k / 4u)" if along_k else "vec2(args.k, " ~ extent ~ " / 4u)" }};
}

// Past an edge, this repeats the last row or quad.
fn from_{{ name }}(group: vec3<u32>, row: u32, quad: u32) -> vec4<f32> {
    let shape = shape_of_{{ name }}();
    return load_{{ name }}(group.z * shape.x + min(row, shape.x - 1u), group.y * shape.y + min(quad, shape.y - 1u));
}
{% endfor %}

// The first row and column of a workgroup's tile.
fn origin_of(group: vec3<u32>) -> vec2<u32> {
    let across = (args.n + {{ cols - 1 }}u) / {{ cols }}u;
    return vec2(group.x / across * {{ rows }}u, group.x % across * {{ cols }}u);
}

fn finish(group: vec3<u32>, row: u32, quad: u32, product: vec4<f32>) {
    if row < args.m && quad < args.n / 4u {
        let c_row = args.first_row + group.z * args.m + row;
        let c_quad = group.y * (args.n / 4u) + quad;
        var sum = product;
        if args.accumulates != 0u {
            sum += load_c(c_row, c_quad);
        }
{% if "factors" in bound %}
        sum += load_factors(args.k - 1u, group.y).z * load_c(args.m - args.first_row + row, c_quad);
{% endif %}
        store_c(c_row, c_quad, sum);
    }
}
