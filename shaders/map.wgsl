// A function of each number, which a user of the library defines as `value` and `slope`.
//
// x, y, dy, dx  [T, C] in any precision. C is runs of `run` numbers, of which `used` are not padding

{{ definition }}

@compute @workgroup_size(16, 16)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.y >= args.rows || id.x >= args.quads {
        return;
    }
    let used = (id.x * 4u) % args.run + vec4(0u, 1u, 2u, 3u) < vec4(args.used);
    let x = load_x(id.y, id.x);
{% if pass == "forward" %}
    store_y(id.y, id.x, select(vec4(0.0), value(x), used));
{% else %}
    store_dx(id.y, id.x, select(vec4(0.0), slope(x) * load_dy(id.y, id.x), used));
{% endif %}
    report_overflow();
}
