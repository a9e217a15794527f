// y = weight x / rms(x), for each row. Everything is summed in f32.
//
// x, y, dy, dx  [T, C] in any precision; `width` is C without its padding
// weight        [1, C] f32
// addend        [T, C], optional: the gradient that x already has
// scales        [T] (1 / rms, 0, 0, 0), from the input pass for the weight pass
// partial       [T / 64, C] f32: the weight's gradient from each 64 rows

{% if pass == "forward" or pass == "input" %}
// `lanes` neighbours share a row.
var<workgroup> sums: array<vec2<f32>, 256>;

fn row_total(index: u32, mine: vec2<f32>) -> vec2<f32> {
    sums[index] = mine;
    workgroupBarrier();
    var sum = vec2(0.0);
    for (var lane = 0u; lane < {{ lanes }}u; lane++) {
        sum += sums[index / {{ lanes }}u * {{ lanes }}u + lane];
    }
    return sum;
}

@compute @workgroup_size({{ lanes }}, {{ 256 // lanes }})
fn main(@builtin(global_invocation_id) id: vec3<u32>, @builtin(local_invocation_index) index: u32) {
    let row = min(id.y, args.rows - 1u);
    var squares = vec4(0.0);
    var products = vec4(0.0);
    for (var quad = id.x; quad < args.quads; quad += {{ lanes }}u) {
        let x = load_x(row, quad);
        squares = fma(x, x, squares);
  {% if pass == "input" %}
        products = fma(x, load_dy(row, quad) * load_weight(0u, quad), products);
  {% endif %}
    }
    let mean = row_total(index, vec2(total(squares), total(products))) / args.width;
    if id.y >= args.rows {
        return;
    }
    let scale = inverseSqrt(mean.x + args.eps);
  {% if pass == "forward" %}
    for (var quad = id.x; quad < args.quads; quad += {{ lanes }}u) {
        store_y(row, quad, load_x(row, quad) * scale * load_weight(0u, quad));
    }
  {% else %}
    let along_x = mean.y * scale * scale;
    for (var quad = id.x; quad < args.quads; quad += {{ lanes }}u) {
        let dx = scale * (load_dy(row, quad) * load_weight(0u, quad) - along_x * load_x(row, quad));
        store_dx(row, quad, dx{% if "addend" in bound %} + load_addend(row, quad){% endif %});
    }
    if id.x == 0u {
        store_scales(row, 0u, vec4(scale, 0.0, 0.0, 0.0));
    }
  {% endif %}
    report_overflow();
}

{% else %}
@compute @workgroup_size(32)
fn main(@builtin(global_invocation_id) id: vec3<u32>, @builtin(workgroup_id) group: vec3<u32>) {
    if id.x >= args.quads {
        return;
    }
    var sum = vec4(0.0);
    for (var row = group.y * 64u; row < min(group.y * 64u + 64u, args.rows); row++) {
        sum = fma(load_dy(row, id.x), load_x(row, id.x) * load_scales(row, 0u).x, sum);
    }
    store_partial(group.y, id.x, sum);
}
{% endif %}
