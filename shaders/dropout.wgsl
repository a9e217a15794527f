// y = x, with each number replaced by zero at random. What is kept is not scaled.
//
// x, y  [T, 4 quads], in one precision
// keys  [T] u32 (two random words of the token, ...)
//
// A number's draw is a hash of its token's key, `module_key` and its column, so nothing is stored for
// the backward pass. It is dropped if the draw is below `threshold`.

// The hash pcg4d of Jarzynski and Olano.
fn stirred(words: vec4<u32>) -> vec4<u32> {
    var v = words;
    v.x += v.y * v.w;
    v.y += v.z * v.x;
    v.z += v.x * v.y;
    v.w += v.y * v.z;
    return v;
}

fn draws_of(counter: vec4<u32>) -> vec4<u32> {
    let v = stirred(counter * 1664525u + 1013904223u);
    return stirred(v ^ (v >> vec4(16u)));
}

fn visit(row: u32, quad: u32) {
    let draws = draws_of(vec4(load_keys(row, 0u).xy, args.module_key, quad));
    store_y(row, quad, select(load_x(row, quad), vec4(0.0), draws < vec4(args.threshold)));
}
