// The functions that gates are made of. The argument of `exp` stays at or below 0, so nothing overflows.

fn sigmoid(x: vec4<f32>) -> vec4<f32> {
    let small = exp(-abs(x));
    return select(small, vec4(1.0), x >= vec4(0.0)) / (1.0 + small);
}

fn silu_slope(x: vec4<f32>) -> vec4<f32> {
    let open = sigmoid(x);
    return open * (1.0 + x * (1.0 - open));
}

// log(1 + exp(x)). Near 1 a driver's `log` has only an absolute bound, so this sums the series of
// log(1 + e) = 2 atanh(e / (2 + e)), whose argument is at most a third.
fn softplus(x: vec4<f32>) -> vec4<f32> {
    let small = exp(-abs(x));
    let s = small / (2.0 + small);
    let t = s * s;
    let series = 1.0 + t * (1.0 / 3 + t * (1.0 / 5 + t * (1.0 / 7 + t * (1.0 / 9 + t * (1.0 / 11 + t / 13)))));
    return max(x, vec4(0.0)) + 2.0 * s * series;
}
