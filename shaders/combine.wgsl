// y = factor x + addend, in any precisions: a copy, a conversion, a scaling or a sum.
//
// x, y    [rows, 4 quads]
// addend  the same shape, optional

@compute @workgroup_size(16, 16)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.y >= args.rows || id.x >= args.quads {
        return;
    }
    store_y(id.y, id.x, {% if scales %}args.factor * {% endif %}load_x(id.y, id.x){% if "addend" in bound %} + load_addend(id.y, id.x){% endif %});
    report_overflow();
}
