// y = β x, for the delta rule's values and for their gradient.
//
// x, y     [T, heads `head_quads`] in any precision
// factors  [T, heads] (β, α, γ, δ)

fn visit(row: u32, quad: u32) {
    store_y(row, quad, load_factors(row, quad / args.head_quads).x * load_x(row, quad));
}
