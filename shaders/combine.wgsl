// y = factor x + addend, in any precisions: a copy, a conversion, a scaling or a sum.
//
// x, y    [rows, 4 quads]
// addend  the same shape, optional

fn visit(row: u32, quad: u32) {
    store_y(row, quad, {% if scales %}args.factor * {% endif %}load_x(row, quad){% if "addend" in bound %} + load_addend(row, quad){% endif %});
}
