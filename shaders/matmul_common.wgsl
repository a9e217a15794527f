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
//
// A grouped product has a matrix for each of `groups` groups of rows: a b, or in "tn" a c. Each lies
// `group_step` quads after the one before. The rows are those of m, or in "tn" those of k.
// spans  [groups] u32 (a group's first row, the row after its last), where row 0 is `first_row`
{% set grouped = "spans" in bound %}
{% set a_along_k = order != "tn" %}
{% set b_along_k = order == "nt" %}

{% if family == "cooperative" %}
enable wgpu_cooperative_matrix;
{% if operands == "f16" %}enable f16;{% endif %}
{% endif %}

{% if grouped %}
// A workgroup moves its own copy of the arguments to its group, and goes on as in any product.
struct GroupArgs {
  {% for tensor in tensors %}
    {{ tensor.name }}_offset: u32,
    {{ tensor.name }}_stride: u32,
    {% if tensor.dtype == "f16" %}{{ tensor.name }}_scale: u32,{% endif %}
  {% endfor %}
    m: u32,
    n: u32,
    k: u32,
}
var<private> args: GroupArgs;

// The rows of a group that this launch has, as (first, past the last).
fn span_of(group: u32) -> vec2<u32> {
    let first = vec2(launch_args.first_row);
    return min(max(load_spans(group, 0u).xy, first) - first, vec2({{ "args.m" if a_along_k else "args.k" }}));
}

// The first y of the workgroups that take a group's rows. Each group gets one more than the tiles
// that start within it, which is enough wherever it starts, so no table of tiles is needed.
fn first_tile_of(group: u32) -> u32 {
    return span_of(group).x / {{ tile_rows }}u + group;
}

// Returns whether the workgroup has any rows.
fn enter_group(workgroup: vec3<u32>) -> bool {
    args = GroupArgs(
  {% for tensor in tensors %}
        launch_args.{{ tensor.name }}_offset,
        launch_args.{{ tensor.name }}_stride,
    {% if tensor.dtype == "f16" %}launch_args.{{ tensor.name }}_scale,{% endif %}
  {% endfor %}
        launch_args.m,
        launch_args.n,
        launch_args.k,
    );
  {% if a_along_k %}
    var group = 0u;
    for (var step = 1u << firstLeadingBit(launch_args.groups); step > 0u; step /= 2u) {
        let later = min(group + step, launch_args.groups - 1u);
        group = select(group, later, first_tile_of(later) <= workgroup.y);
    }
    let span = span_of(group);
    // The workgroup's rows are numbered as if the group started at this one.
    let start = first_tile_of(group) * {{ tile_rows }}u;
    // The shift may wrap round below zero, and an index then wraps back.
    let shift = span.x - start;
    {% for name in ["a", "c", "addend0", "addend1"] if name in bound %}
    args.{{ name }}_offset += shift * args.{{ name }}_stride;
    {% endfor %}
    args.b_offset += group * launch_args.group_step;
    args.m = span.y - shift;
    let first_row = workgroup.y * {{ tile_rows }}u;
    return start <= first_row && first_row < args.m;
  {% else %}
    let span = span_of(workgroup.z);
    args.a_offset += span.x * args.a_stride;
    args.b_offset += span.x * args.b_stride;
    args.c_offset += workgroup.z * launch_args.group_step;
    args.k = span.y - span.x;
    return args.k > 0u;
  {% endif %}
}
{% endif %}

// Every `main` starts with this.
{% macro find_group() %}
  {% if grouped %}
    if !enter_group(group) {
        return;
    }
  {% endif %}
{% endmacro %}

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
