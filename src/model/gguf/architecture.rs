//! Which of llama.cpp's architectures a model is, and what those cannot compute.

use crate::error::{Error, Result};
use crate::model::config::Config;

pub const LLAMA: &str = "llama";
/// Each is also the `model_type` that its files are read as.
pub const ARCHITECTURES: [&str; 3] = [LLAMA, "qwen2", "qwen3"];
/// The family that GGUF stores as a Llama.
const MISTRAL: &str = "mistral";

/// Refuses a family that Motley does not write.
pub fn architecture_of(config: &Config) -> Result<&'static str> {
    let family = config.wrapper.as_deref().unwrap_or(&config.model_type);
    let wanted = if family == MISTRAL { LLAMA } else { family };
    ARCHITECTURES.into_iter().find(|&known| known == wanted).ok_or_else(|| {
        let known = ARCHITECTURES.join(", ");
        Error::input(format!("Motley writes GGUF only for {known} and {MISTRAL}, not for {family}"))
    })
}

/// Refuses the settings that llama.cpp does not follow in a whole model of this `architecture`.
pub fn refuse_other_maths(architecture: &str, config: &Config) -> Result<()> {
    let hides_tokens = |window: &usize| *window < config.max_positions;
    let setting = if config.windows.iter().flatten().any(hides_tokens) {
        "sliding_window"
    } else if architecture == "qwen2" && config.heads * config.head_dim != config.hidden_size {
        "head_dim of its own"
    } else if architecture == "qwen3" && config.biases.attention_output {
        "bias in attention (attention_bias)"
    } else {
        return Ok(());
    };
    Err(Error::input(format!("the model has a {setting}, which llama.cpp's {architecture} lacks")))
}
