// Where rotated heads go. All go to y, unless `kv` is bound.
//
// kv  [T, the heads after the queries]: in generation, the tokens' rows of the cache

fn store_rotated(row: u32, quad: u32, value: vec4<f32>) {
{% if "kv" in bound %}
    let query_quads = args.query_heads * {{ 2 * half }}u;
    if quad >= query_quads {
        store_kv(row, quad - query_quads, value);
        return;
    }
{% endif %}
    store_y(row, quad, value);
}
