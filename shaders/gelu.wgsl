// GPT-2's GELU, the form with tanh, as a definition for map.wgsl.

const ROOT_2_OVER_PI = 0.7978845608028654;
const CUBIC = 0.044715;

// Metal's tanh gives NaN for large arguments, and at 10 it is 1 already.
fn bend(x: vec4<f32>) -> vec4<f32> {
    return tanh(clamp(ROOT_2_OVER_PI * x * (1.0 + CUBIC * x * x), vec4(-10.0), vec4(10.0)));
}

fn value(x: vec4<f32>) -> vec4<f32> {
    return 0.5 * x * (1.0 + bend(x));
}

fn slope(unbounded: vec4<f32>) -> vec4<f32> {
    // The slope is flat out there, and a tanh one rounding short of 1 would grow with x cubed.
    let x = clamp(unbounded, vec4(-6.0), vec4(6.0));
    let t = bend(x);
    return 0.5 * (1.0 + t + x * (1.0 - t * t) * ROOT_2_OVER_PI * (1.0 + 3.0 * CUBIC * x * x));
}
