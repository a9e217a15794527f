// A loss that is `weight` times the sum of a trained token's numbers.
//
// x, dx   [T, C]. C is runs of `run` numbers, of which `used` are not padding
// tokens  [T] u32 (id, target or NONE, ...)
// stats   [T] (0, 0, 0, loss)

{% if pass == "forward" %}
@compute @workgroup_size(1, 64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.y >= args.rows {
        return;
    }
    var sum = vec4(0.0);
    for (var quad = 0u; quad < args.quads; quad++) {
        sum += load_x(id.y, quad);
    }
    let loss = select(total(sum) * args.weight, 0.0, load_tokens(id.y, 0u).y == NONE);
    store_stats(id.y, 0u, vec4(0.0, 0.0, 0.0, loss));
}

{% else %}
fn visit(row: u32, quad: u32) {
    let used = (quad * 4u) % args.run + vec4(0u, 1u, 2u, 3u) < vec4(args.used);
    let trained = load_tokens(row, 0u).y != NONE;
    store_dx(row, quad, select(vec4(0.0), vec4(args.weight), used & vec4(trained)));
}
{% endif %}
