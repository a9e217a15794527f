//! From a GGUF file's keys to the `config.json` that means the same.

use serde_json::{Value as Json, json};

use super::header::TensorEntry;
use super::metadata::{ARCHITECTURE, FILE_KIND, Metadata, Value};
use super::rope_factors::{ROPE_FACTORS, rope_scaling};
use super::tensors::{EMBEDDING, HEAD};
use crate::error::{Error, Result};

/// Each is also the family's `model_type`.
pub const ARCHITECTURES: [&str; 3] = ["llama", "qwen2", "qwen3"];
const DEFAULT_THETA: f32 = 10_000.0;

/// The architecture's keys that Motley follows, or that change nothing. Any other is refused unless
/// it is zero or false, because llama.cpp gains new ones all the time.
const UNDERSTOOD: [&str; 20] = [
    "vocab_size",
    "context_length",
    "embedding_length",
    "block_count",
    "feed_forward_length",
    "tensor_data_layout",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.value_length",
    "attention.layer_norm_rms_epsilon",
    "attention.causal",
    "attention.sliding_window",
    "rope.dimension_count",
    "rope.freq_base",
    "rope.scale_linear",
    "rope.scaling.type",
    "rope.scaling.factor",
    "rope.scaling.original_context_length",
    "rope.scaling.finetuned",
];

/// The keys of a model's architecture, such as `llama.block_count`.
pub struct ModelKeys<'a> {
    metadata: &'a Metadata,
    pub architecture: &'a str,
    pub head_dim: usize,
}

impl<'a> ModelKeys<'a> {
    /// Refuses a file that is no model, or whose maths Motley does not follow.
    pub fn read(metadata: &'a Metadata) -> Result<Self> {
        if metadata.text(FILE_KIND)?.is_some_and(|kind| kind != "model") {
            return Err(metadata.invalid(FILE_KIND, "Motley reads only whole models from GGUF"));
        }
        let architecture = metadata.text(ARCHITECTURE)?.filter(|name| ARCHITECTURES.contains(name));
        let Some(architecture) = architecture else {
            let problem = format!("Motley reads only {} from GGUF", ARCHITECTURES.join(", "));
            return Err(metadata.invalid(ARCHITECTURE, problem));
        };
        let mut keys = Self { metadata, architecture, head_dim: 0 };
        let usual = keys.size("embedding_length")? / keys.size("attention.head_count")?;
        keys.head_dim = keys.count("attention.key_length")?.unwrap_or(usual);
        keys.refuse_unsupported()?;
        Ok(keys)
    }

    /// `rope_factors` are the values of the tensor [`ROPE_FACTORS`], if there is one.
    pub fn to_config(
        &self,
        tensors: &[&TensorEntry],
        rope_factors: Option<&[f32]>,
    ) -> Result<Json> {
        let find = |name: &str| tensors.iter().find(|tensor| tensor.name == name);
        let Some(vocab_size) = find(EMBEDDING).map(|embedding| embedding.shape[0]) else {
            return Err(Error::input(format!("it lacks {EMBEDDING}, so it is not a whole model")));
        };
        if self.count("vocab_size")?.is_some_and(|size| size != vocab_size) {
            return Err(self.invalid("vocab_size", &format!("{EMBEDDING} has {vocab_size} rows")));
        }
        let heads = self.size("attention.head_count")?;
        let eps_key = "attention.layer_norm_rms_epsilon";
        let eps =
            self.float(eps_key)?.ok_or_else(|| self.invalid(eps_key, "the model needs it"))?;
        let theta = self.float("rope.freq_base")?.unwrap_or(f64::from(DEFAULT_THETA));
        let mut config = json!({
            "model_type": self.architecture,
            "vocab_size": vocab_size,
            "hidden_size": self.size("embedding_length")?,
            "intermediate_size": self.size("feed_forward_length")?,
            "num_hidden_layers": self.size("block_count")?,
            "num_attention_heads": heads,
            "num_key_value_heads": self.count("attention.head_count_kv")?.unwrap_or(heads),
            "head_dim": self.head_dim,
            "max_position_embeddings": self.size("context_length")?,
            "hidden_act": "silu",
            "rms_norm_eps": eps,
            "rope_theta": theta,
            "rope_scaling": self.rope_scaling(theta, rope_factors)?,
            "tie_word_embeddings": find(HEAD).is_none(),
        });
        for (key, tensor) in
            [("attention_bias", "blk.0.attn_output.bias"), ("mlp_bias", "blk.0.ffn_down.bias")]
        {
            if find(tensor).is_some() {
                config[key] = true.into();
            }
        }
        Ok(config)
    }

    fn refuse_unsupported(&self) -> Result<()> {
        let is_off = |value: &Value| *value == Value::Bool(false) || value.as_float() == Some(0.0);
        for (key, value) in self.metadata.below(&self.key("")) {
            if !UNDERSTOOD.contains(&key) && !is_off(value) {
                return Err(self.invalid(key, "Motley does not follow that setting"));
            }
        }
        if self.head_dim == 0 || !self.head_dim.is_multiple_of(2) {
            let problem = format!("a head must have an even width, not {}", self.head_dim);
            return Err(self.invalid("attention.key_length", &problem));
        }
        for key in ["attention.value_length", "rope.dimension_count"] {
            if self.count(key)?.is_some_and(|size| size != self.head_dim) {
                let problem = format!("must be the width of a head, {}", self.head_dim);
                return Err(self.invalid(key, &problem));
            }
        }
        let full_attention = "Motley supports only full causal attention";
        if self.metadata.flag(&self.key("attention.causal"))? == Some(false) {
            return Err(self.invalid("attention.causal", full_attention));
        }
        let window = self.count("attention.sliding_window")?.unwrap_or(0);
        if (1..self.size("context_length")?).contains(&window) {
            return Err(self.invalid("attention.sliding_window", full_attention));
        }
        self.linear_factor().map(drop)
    }

    /// What all rotary frequencies are divided by, if not by 1. As in llama.cpp, a factor without a
    /// type is linear, and one of zero is none.
    fn linear_factor(&self) -> Result<Option<f64>> {
        let factor = self.float("rope.scaling.factor")?.or(self.float("rope.scale_linear")?);
        match self.metadata.text(&self.key("rope.scaling.type"))? {
            Some("none") => Ok(None),
            Some("linear") | None => Ok(factor.filter(|&factor| factor != 0.0 && factor != 1.0)),
            Some(_) => Err(self.invalid("rope.scaling.type", "Motley supports only linear")),
        }
    }

    fn rope_scaling(&self, theta: f64, rope_factors: Option<&[f32]>) -> Result<Json> {
        match (self.linear_factor()?, rope_factors) {
            (None, None) => Ok(Json::Null),
            (Some(factor), None) => Ok(json!({"rope_type": "linear", "factor": factor})),
            (None, Some(divisors)) => rope_scaling(theta, divisors),
            (Some(_), Some(_)) => {
                let problem = format!("Motley does not combine that with {ROPE_FACTORS}");
                Err(self.invalid("rope.scaling.factor", &problem))
            }
        }
    }

    fn size(&self, key: &str) -> Result<usize> {
        self.count(key)?
            .filter(|&size| size > 0)
            .ok_or_else(|| self.invalid(key, "must be above 0"))
    }

    fn count(&self, key: &str) -> Result<Option<usize>> {
        self.metadata.count(&self.key(key))
    }

    /// The shortest decimal that gives the stored f32, which is what the original config had.
    fn float(&self, key: &str) -> Result<Option<f64>> {
        let decimal = |number: f32| number.to_string().parse().expect("a printed number");
        Ok(self.metadata.float(&self.key(key))?.map(decimal))
    }

    fn invalid(&self, key: &str, problem: &str) -> Error {
        self.metadata.invalid(&self.key(key), problem)
    }

    fn key(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }
}
