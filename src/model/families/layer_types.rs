//! Which layers have a sliding window, or some other token mixer than full attention.

use super::checks::PositionCount;
use crate::error::Result;
use crate::model::hf::{JsonFile, UpTo};

pub const FULL: &str = "full_attention";
pub const SLIDING: &str = "sliding_attention";

/// For each layer, whether `layer_types` gives it the type `kind`. Without that key, `usual` says so.
pub fn are_of_type(
    file: &JsonFile,
    layers: usize,
    kind: &str,
    usual: impl Fn(usize) -> bool,
) -> Result<Vec<bool>> {
    match file.get::<Vec<String>>("layer_types")? {
        None => Ok((0..layers).map(usual).collect()),
        Some(types) if types.len() == layers => Ok(types.iter().map(|own| own == kind).collect()),
        // Where all layers are alike, a list that was left as it was when some were cut is still clear.
        Some(types) if !types.is_empty() && types.iter().all(|own| own == FULL) => {
            Ok(vec![kind == FULL; layers])
        }
        Some(_) => Err(file.invalid("layer_types", format!("there are {layers} layers"))),
    }
}

/// The config's `sliding_window`. A missing key means `default`, and null means none.
pub fn sliding_window(file: &JsonFile, default: Option<usize>) -> Result<Option<usize>> {
    let given = file.get::<PositionCount>("sliding_window")?.map(UpTo::get);
    Ok(if file.fields.contains_key("sliding_window") { given } else { default })
}

/// Each layer's window: `window` if its type is sliding, or without `layer_types` if `slides` says so.
pub fn windows(
    file: &JsonFile,
    layers: usize,
    window: Option<usize>,
    slides: impl Fn(usize) -> bool,
) -> Result<Vec<Option<usize>>> {
    let sliding = are_of_type(file, layers, SLIDING, slides)?;
    if window.is_none() && sliding.contains(&true) {
        return Err(file.refusal(format!(
            "layer_types has {SLIDING} layers, but sliding_window is null or switched off"
        )));
    }
    Ok(sliding.into_iter().map(|slides| window.filter(|_| slides)).collect())
}

/// Each layer's window, in a family whose layers all have the config's `sliding_window`, if any.
pub fn one_window_for_all(file: &JsonFile, layers: usize) -> Result<Vec<Option<usize>>> {
    let window = sliding_window(file, None)?;
    if window.is_some() && file.get::<Vec<String>>("layer_types")?.is_some() {
        return Err(file.invalid("layer_types", "this model_type gives all layers its window"));
    }
    Ok(vec![window; layers])
}
