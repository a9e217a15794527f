// GPT-2's GELU, the form with tanh, as a definition for map.wgsl. It is written with a sigmoid,
// (1 + tanh(u)) / 2 = sigmoid(2 u), because that takes one exp and Metal's tanh can give NaN.

const TWICE_ROOT_2_OVER_PI = 1.5957691216057308;
const CUBIC = 0.044715;

// Beyond this bound the sigmoid is 0 or 1 already, and x cubed could overflow.
fn bounded(x: vec4<f32>) -> vec4<f32> {
    return clamp(x, vec4(-12.0), vec4(12.0));
}

fn gate(x: vec4<f32>) -> vec4<f32> {
    // The argument stays at or below 0, so nothing overflows.
    let small = exp(-abs(TWICE_ROOT_2_OVER_PI * x * (1.0 + CUBIC * x * x)));
    return select(small, vec4(1.0), x >= vec4(0.0)) / (1.0 + small);
}

fn value(x: vec4<f32>) -> vec4<f32> {
    return x * gate(bounded(x));
}

fn slope(unbounded: vec4<f32>) -> vec4<f32> {
    let x = bounded(unbounded);
    let open = gate(x);
    return open * (1.0 + x * (1.0 - open) * TWICE_ROOT_2_OVER_PI * (1.0 + 3.0 * CUBIC * x * x));
}
