//! Layers that do the same work are measured once, on made-up tokens.

use std::path::PathBuf;
use std::time::SystemTime;

use crate::autograd::{Batch, PassInfo, Purpose};
use crate::kernels::{Kernels, Packed};
use crate::model::{Layer, Model};

/// A text that is equal for layers that do the same work.
pub fn layer_kind(model: &Model, layer: &Layer) -> String {
    let cost = &layer.cost;
    let shape = |&parameter| {
        let spec = model.spec(parameter);
        (
            spec.role,
            spec.rows(),
            spec.cols,
            spec.frozen,
            &spec.formats,
            cost.active_share(parameter),
        )
    };
    let shapes: Vec<_> = layer.parameters.iter().map(shape).collect();
    let family = model.origin.as_ref().map(|origin| &origin.config.model_type);
    let work = (family, cost.mixing, &cost.settings);
    // What a closure of the user's does is known only by its name and the program that holds it.
    let code =
        model.origin.is_none().then(|| (layer.name.replace(char::is_numeric, ""), this_build()));
    let further_work = (model.objective.is_some() && !layer.has_output, model.lora_dropout() > 0.0);
    format!(
        "{:?}",
        (layer.has_input, layer.has_output, model.width, shapes, work, further_work, code)
    )
}

/// Changes whenever this program is built again.
fn this_build() -> Option<(PathBuf, SystemTime)> {
    let path = std::env::current_exe().ok()?;
    let built = path.metadata().ok()?.modified().ok()?;
    Some((path, built))
}

/// A microbatch of `tokens` in examples of `length`, all of which are trained.
pub fn sample_batch(model: &Model, kernels: &mut Kernels, tokens: usize, length: usize) -> Batch {
    let mut packed = Packed::default();
    for start in (0..tokens).step_by(length) {
        let ids = (start..tokens.min(start + length)).map(|at| (at % model.vocabulary) as u32);
        let ids: Vec<_> = ids.collect();
        packed.push(&ids, &vec![Some(0); ids.len()]);
    }
    Batch::upload(kernels, &packed, Purpose::Train, PassInfo::default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layers_of_equal_shapes_are_told_apart_by_their_window_and_their_rotation() {
        let kinds = |fixture: &str| {
            let fixtures = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
            let model = Model::open(fixtures.join(fixture).join("model")).unwrap();
            [1, 2].map(|at| layer_kind(&model, &model.layers[at]))
        };
        for (fixture, are_alike) in [("mistral", true), ("ministral", false), ("smollm3", false)] {
            let [first, second] = kinds(fixture);
            assert_eq!(first == second, are_alike, "{fixture}");
        }
    }
}
