//! Llama 2 and 3, and SmolLM2.

use super::checks;
use super::decoder_config::{self, DecoderDefaults};
use super::family::Family;
use crate::error::Result;
use crate::model::config::Config;
use crate::model::hf::JsonFile;

pub const FAMILY: Family = Family {
    default_end_token: Some(2),
    ..Family::decoder("llama", "LlamaForCausalLM", read_config)
};

fn read_config(file: &JsonFile) -> Result<Config> {
    let config = decoder_config::read(file, &DecoderDefaults::LLAMA)?;
    // transformers demands this even when head_dim is given, and has to be able to load the result.
    checks::require_heads_divide_width(file, config.hidden_size, config.heads)?;
    checks::refuse_sliding_window(file, config.max_positions)?;
    Ok(Config { biases: decoder_config::biases(file)?, ..config })
}
