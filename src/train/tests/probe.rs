//! A model whose gradients a test dictates, replica by replica.

use std::sync::Arc;

use crate::autograd::{Parameter, PassInfo, Tape, Value};
use crate::data::Example;
use crate::error::Result;
use crate::kernels::Function;
use crate::model::Model;

const INFINITE_SLOPE: Function = Function::new(
    "fn value(x: vec4<f32>) -> vec4<f32> { return x; }
     // The bits depend on x only so that the compiler cannot refuse them.
     fn slope(x: vec4<f32>) -> vec4<f32> {
         return bitcast<vec4<f32>>(select(vec4(0x7f800000u), vec4(0u), x > vec4(1e30)));
     }",
);

/// For a layer in one pass, the gradient of each number of its tensor. None leaves it unused.
type Gradient = dyn Fn(usize, PassInfo) -> Option<f32> + Send + Sync;

/// Layer `i` lists the tensor `tensors[i]`, given by name and size; a repeated name is tied. A
/// replica on its own would find the gradient that `gradient` gives.
pub fn probe(
    tensors: &[(&str, usize)],
    gradient: impl Fn(usize, PassInfo) -> Option<f32> + Send + Sync + 'static,
) -> Model {
    let (mut model, gradient): (_, Arc<Gradient>) = (Model::new(1, 4), Arc::new(gradient));
    let stream = model.matrix("stream", 1, 4);
    for (layer, &(name, size)) in tensors.iter().enumerate() {
        let own = model.find(name).unwrap_or_else(|_| model.matrix(name, 1, size));
        let label = format!("layer {layer}");
        let gradient = gradient.clone();
        let pull = move |tape: &mut Tape| pull(tape, own, gradient(layer, tape.place()));
        match layer {
            0 => model.input_layer(&label, &[stream, own], move |tape| {
                pull(tape).and_then(|()| tape.embed(stream, None))
            }),
            _ if layer + 1 < tensors.len() => {
                model.layer(&label, &[own], move |tape, x| pull(tape).map(|()| x))
            }
            _ => model.output_layer(&label, &[own], move |tape, _| pull(tape)),
        }
    }
    model
}

fn pull(tape: &mut Tape, parameter: Parameter, gradient: Option<f32>) -> Result<()> {
    let Some(gradient) = gradient else { return Ok(()) };
    let row = tape.embed(parameter, None)?;
    match gradient.is_finite() {
        true => tape.add_loss(&row, gradient),
        false => plant_infinity(tape, &row),
    }
    Ok(())
}

/// Gives `value` an infinite gradient, and the step a finite loss.
pub fn plant_infinity(tape: &mut Tape, value: &Value) {
    let same = tape.map(value, INFINITE_SLOPE);
    tape.add_loss(&same, 1.0);
}

/// Examples of one trained token each.
pub fn batch(examples: usize) -> Vec<Example> {
    vec![Example::new(&[0, 0]); examples]
}
