//! Recognising the model that a quantised one was made from, by samples of its weights.
//!
//! A distance alone would not do: a fine-tune moves a matrix by less than 4-bit codes do. But it
//! also moves the norms' gains, which quantising leaves as they are. So a tensor that is not
//! quantised must be equal, and a quantised one must differ by no more than its rounding explains.

use super::Model;
use super::hf::{StoredWeights, WeightSample, WeightSamples, rounded};
use crate::error::Result;
use crate::gpu::Dtype;
use crate::quant::Format;

/// How many numbers are taken from the middle of a tensor. Adapters store them, so this is fixed.
const SAMPLE_LEN: usize = 256;
/// The largest distance that rounding explains, in steps. Its root mean square is 0.29 steps.
const MOST_STEPS: f32 = 0.5;
/// Blocks of tiny numbers are coarser than their size suggests, because their scales are f16.
const SMALLEST_STEP: f32 = 4e-5;
const HEAD: &str = "lm_head.weight";

impl Model {
    /// Samples of the stored weights, if those were converted from another model's.
    pub(super) fn samples_if_converted(&self) -> Result<WeightSamples> {
        let Some(weights) = self.stored_weights().filter(|weights| weights.is_converted()) else {
            return Ok(WeightSamples::new());
        };
        let take = |(name, shape): (String, _)| Ok((name.clone(), sample(weights, &name, shape)?));
        self.sampled_tensors().map(take).collect()
    }

    /// Whether the weights that gave `samples` were converted from this model's.
    pub(super) fn is_source_of(&self, samples: &WeightSamples) -> Result<bool> {
        let Some(weights) = self.stored_weights().filter(|weights| !weights.is_converted()) else {
            return Ok(false);
        };
        if !self.sampled_tensors().all(|(name, _)| samples.contains_key(&name)) {
            return Ok(false);
        }
        let shapes = self.base_tensors();
        for (name, converted) in samples {
            // Some GGUF files hold a tied head as a tensor of its own.
            let is_tied_head = name == HEAD && !shapes.contains_key(name);
            let name = if is_tied_head { &self.tables[0].tensor } else { name };
            if shapes.get(name) != Some(&converted.shape)
                || !is_rounded_from(
                    converted,
                    &sample(weights, name, converted.shape.clone())?.values,
                )
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The tensors of the first, the middle and the last block, and those outside the blocks.
    fn sampled_tensors(&self) -> impl Iterator<Item = (String, Vec<usize>)> {
        let blocks = self.origin.as_ref().map_or(1, |origin| origin.config.layers);
        self.base_tensors().into_iter().filter(move |(name, _)| {
            let block = name.split('.').find_map(|part| part.parse::<usize>().ok());
            block.is_none_or(|block| [0, blocks / 2, blocks - 1].contains(&block))
        })
    }
}

fn sample(weights: &StoredWeights, name: &str, shape: Vec<usize>) -> Result<WeightSample> {
    let start = shape.iter().product::<usize>() / 2 / SAMPLE_LEN * SAMPLE_LEN;
    let values = weights.read_part(name, start..start + SAMPLE_LEN)?;
    let format = weights.format_of(name)?;
    let step = levels_above_zero(format).map(|levels| {
        let largest = |block: &[f32]| block.iter().fold(0.0, |most, value| value.abs().max(most));
        root_mean_square(values.chunks(format.block_len()).map(largest)) / levels
    });
    Ok(WeightSample { shape, values, step })
}

/// About how many steps lie between zero and a block's largest number.
fn levels_above_zero(format: Format) -> Option<f32> {
    match format {
        Format::Float(_) => None,
        Format::Nf4 | Format::Q4_0 | Format::Q4K => Some(7.0),
        Format::Q5_0 | Format::Q5K => Some(15.0),
        Format::Q6K => Some(31.0),
        Format::Q8_0 => Some(127.0),
    }
}

fn is_rounded_from(converted: &WeightSample, original: &[f32]) -> bool {
    let pairs = || converted.values.iter().zip(original);
    let is_near = match converted.step {
        Some(step) => {
            root_mean_square(pairs().map(|(a, b)| a - b)) <= MOST_STEPS * step.max(SMALLEST_STEP)
        }
        None => {
            let are_equal_in =
                |dtype| pairs().all(|(&a, &b)| rounded(dtype, a) == rounded(dtype, b));
            are_equal_in(Dtype::Bf16) || are_equal_in(Dtype::F16)
        }
    };
    is_near && converted.values.len() == original.len()
}

fn root_mean_square(values: impl ExactSizeIterator<Item = f32>) -> f32 {
    let count = values.len() as f32;
    (values.map(|value| value * value).sum::<f32>() / count).sqrt()
}
