//! The scales of f16 tensors as a manifest holds them: under the names of parameters and layers.

use std::collections::BTreeMap;

use crate::autograd::Parameter;
use crate::kernels::{Position, Scales, Site};
use crate::model::Model;

/// Exponents under names such as `weight lm_head.weight` and `forward model.layers.3 5.1`.
pub type StoredScales = BTreeMap<String, i32>;

pub fn store_scales(scales: &Scales, model: &Model) -> StoredScales {
    scales.iter().map(|(site, exponent)| (name_of(site, model), exponent)).collect()
}

/// Ignores a name that this model does not have. The next overflow or measured step finds any scale
/// that is then missing.
pub fn load_scales(stored: &StoredScales, model: &Model) -> Scales {
    let mut scales = Scales::default();
    for (name, &exponent) in stored {
        if let Some(site) = site_named(name, model) {
            scales.set(site, exponent);
        }
    }
    scales
}

fn name_of(site: Site, model: &Model) -> String {
    let parameter = |number| model.spec(Parameter(number)).names().next().unwrap_or_default();
    let position = |Position { layer, operation, tensor }| {
        format!("{} {operation}.{tensor}", model.layers[layer].name)
    };
    match site {
        Site::Weight(number) => format!("weight {}", parameter(number)),
        Site::Forward(at) => format!("forward {}", position(at)),
        Site::Backward(at) => format!("backward {}", position(at)),
        Site::Wire(number) => format!("wire {}", parameter(number)),
    }
}

fn site_named(name: &str, model: &Model) -> Option<Site> {
    let (kind, rest) = name.split_once(' ')?;
    let parameter = || model.find(rest).ok().map(|parameter| parameter.0);
    let position = || {
        let (layer, numbers) = rest.rsplit_once(' ')?;
        let (operation, tensor) = numbers.split_once('.')?;
        Some(Position {
            layer: model.layers.iter().position(|own| own.name == layer)?,
            operation: operation.parse().ok()?,
            tensor: tensor.parse().ok()?,
        })
    };
    match kind {
        "weight" => parameter().map(Site::Weight),
        "forward" => position().map(Site::Forward),
        "backward" => position().map(Site::Backward),
        "wire" => parameter().map(Site::Wire),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scales_are_stored_under_these_names_and_unknown_ones_are_passed_over() {
        let model = Model::small();
        let at = Position { layer: 2, operation: 5, tensor: 1 };
        let mut scales = Scales::default();
        scales.set(Site::Weight(0), 8);
        scales.set(Site::Forward(at), -4);
        scales.set(Site::Backward(at), 12);
        scales.set(Site::Wire(2), -8);
        let mut stored = store_scales(&scales, &model);
        let expected = serde_json::json!({
            "weight model.embed_tokens.weight": 8,
            "forward model.layers.1 5.1": -4,
            "backward model.layers.1 5.1": 12,
            "wire model.layers.0.self_attn.q_proj.weight": -8,
        });
        assert_eq!(serde_json::json!(stored), expected);
        stored
            .extend(["forward gone 1.1", "weight gone", "cut 3", ""].map(|name| (name.into(), 4)));
        assert_eq!(load_scales(&stored, &model), scales);
    }
}
