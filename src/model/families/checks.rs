//! The ranges, refusals and notices that families use while they read their keys.

use serde::Deserialize;

use crate::error::Result;
use crate::model::hf::names::CONFIG;
use crate::model::hf::{JsonFile, UpTo};

// These limits are far above any real model, and low enough that no count of elements overflows.
const MAX_COUNT: usize = 1 << 14;
/// A number of layers or heads, or the width of one head.
pub type SmallSize = UpTo<MAX_COUNT>;
/// The size of the vocabulary, or the width of a layer.
pub type LargeSize = UpTo<{ 1 << 24 }>;
pub type PositionCount = UpTo<{ i32::MAX as usize }>;

pub const CAUSAL_ATTENTION: &str = "Motley supports only causal attention over one text";

/// Collects what the user should be told about a config.
#[derive(Default)]
pub struct ConfigNotices(pub Vec<String>);

impl ConfigNotices {
    /// Returns the given size, or else the default with a notice. The defaults describe a large
    /// model, which a misspelt key should not select in silence.
    pub fn size_or<const MAX: usize>(
        &mut self,
        key: &str,
        given: Option<UpTo<MAX>>,
        default: usize,
    ) -> usize {
        if given.is_none() {
            self.0.push(format!("{CONFIG} has no {key}, so it is {default} by default"));
        }
        given.map_or(default, UpTo::get)
    }

    /// Says that dropout is not applied, if any of these keys has a rate above zero.
    pub fn note_dropout(&mut self, rates: &[(&str, f64)]) {
        let used = rates.iter().filter(|(_, rate)| *rate != 0.0);
        let used: Vec<_> = used.map(|(key, rate)| format!("{key} {rate}")).collect();
        if !used.is_empty() {
            self.0.push(format!("{CONFIG} has {}; Motley applies no dropout", used.join(", ")));
        }
    }
}

/// Refuses an activation that is not one of `spellings`, which all name the same function.
pub fn require_activation(
    file: &JsonFile,
    key: &str,
    given: Option<&str>,
    spellings: &[&str],
) -> Result<()> {
    if given.is_some_and(|given| !spellings.contains(&given)) {
        return Err(file.invalid(key, format!("Motley supports only {:?}", spellings[0])));
    }
    Ok(())
}

pub fn require_heads_divide_width(file: &JsonFile, hidden_size: usize, heads: usize) -> Result<()> {
    if !hidden_size.is_multiple_of(heads) {
        return Err(file.refusal(format!(
            "hidden_size ({hidden_size}) must be a multiple of num_attention_heads ({heads})"
        )));
    }
    Ok(())
}

pub fn require_even_head_dim(file: &JsonFile, head_dim: usize) -> Result<()> {
    if head_dim == 0 || !head_dim.is_multiple_of(2) || head_dim > MAX_COUNT {
        return Err(file.refusal(format!(
            "head_dim (by default hidden_size / num_attention_heads) is {head_dim}, but must be \
             even and at most {MAX_COUNT}"
        )));
    }
    Ok(())
}

/// Refuses a sliding window that is shorter than the model's positions, unless
/// `use_sliding_window` turns it off.
pub fn refuse_sliding_window(file: &JsonFile, max_positions: usize) -> Result<()> {
    #[derive(Deserialize)]
    struct WindowKeys {
        sliding_window: Option<i64>,
        use_sliding_window: Option<bool>,
    }
    let keys: WindowKeys = file.parse()?;
    let is_short = keys.sliding_window.is_some_and(|window| window < max_positions as i64);
    if is_short && keys.use_sliding_window != Some(false) {
        return Err(file.invalid("sliding_window", "this model_type has only full attention"));
    }
    Ok(())
}

/// The number with the fewest decimal digits that rounds to `number`, as a config would give it.
pub fn shortest_decimal(number: f32) -> f64 {
    number.to_string().parse().expect("a float's text is a float")
}
