//! From a GGUF file's keys to the `config.json` that means the same.

use serde_json::{Value as Json, json};

use super::architecture::ARCHITECTURES;
use super::header::TensorEntry;
use super::metadata::{ARCHITECTURE, FILE_KIND, Metadata, Value};
use super::rope_factors::{ROPE_FACTORS, rope_scaling};
use super::tensors::{EMBEDDING, HEAD};
use crate::error::{Error, Result};

pub const DEFAULT_THETA: f32 = 10_000.0;

// These keys follow the architecture's name.
pub const NORM_EPS: &str = "attention.layer_norm_rms_epsilon";
pub const THETA: &str = "rope.freq_base";
pub const SCALING_TYPE: &str = "rope.scaling.type";
pub const SCALING_FACTOR: &str = "rope.scaling.factor";
/// The key of each size, with its key in `config.json`.
pub const SIZES: [(&str, &str); 8] = [
    ("vocab_size", "vocab_size"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("block_count", "num_hidden_layers"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("context_length", "max_position_embeddings"),
];
/// The further sizes that are the width of a head in all of these families.
pub const WHOLE_HEAD_SIZES: [&str; 2] = ["attention.value_length", "rope.dimension_count"];

/// The architecture's keys other than sizes that Motley follows, or that change nothing. Any other is
/// refused unless it is zero or false, because llama.cpp gains new ones all the time.
const UNDERSTOOD: [&str; 10] = [
    "tensor_data_layout",
    NORM_EPS,
    "attention.causal",
    "attention.sliding_window",
    THETA,
    "rope.scale_linear",
    SCALING_TYPE,
    SCALING_FACTOR,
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
        let defaults = [
            ("vocab_size", vocab_size),
            ("attention.head_count_kv", self.size("attention.head_count")?),
            ("attention.key_length", self.head_dim),
        ];
        let mut config = json!({"model_type": self.architecture});
        for (key, name) in SIZES {
            config[name] = match defaults.iter().find(|(optional, _)| *optional == key) {
                Some(&(_, default)) => self.count(key)?.unwrap_or(default).into(),
                None => self.size(key)?.into(),
            };
        }
        let eps =
            self.float(NORM_EPS)?.ok_or_else(|| self.invalid(NORM_EPS, "the model needs it"))?;
        let theta = self.float(THETA)?.unwrap_or(f64::from(DEFAULT_THETA));
        config["hidden_act"] = "silu".into();
        config["rms_norm_eps"] = eps.into();
        config["rope_theta"] = theta.into();
        config["rope_scaling"] = self.rope_scaling(theta, rope_factors)?;
        config["tie_word_embeddings"] = find(HEAD).is_none().into();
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
            let is_size =
                SIZES.iter().any(|(size, _)| *size == key) || WHOLE_HEAD_SIZES.contains(&key);
            if !is_size && !UNDERSTOOD.contains(&key) && !is_off(value) {
                return Err(self.invalid(key, "Motley does not follow that setting"));
            }
        }
        if self.head_dim == 0 || !self.head_dim.is_multiple_of(2) {
            let problem = format!("a head must have an even width, not {}", self.head_dim);
            return Err(self.invalid("attention.key_length", &problem));
        }
        for key in WHOLE_HEAD_SIZES {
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
        let factor = self.float(SCALING_FACTOR)?.or(self.float("rope.scale_linear")?);
        match self.metadata.text(&self.key(SCALING_TYPE))? {
            Some("none") => Ok(None),
            Some("linear") | None => Ok(factor.filter(|&factor| factor != 0.0 && factor != 1.0)),
            Some(_) => Err(self.invalid(SCALING_TYPE, "Motley supports only linear")),
        }
    }

    fn rope_scaling(&self, theta: f64, rope_factors: Option<&[f32]>) -> Result<Json> {
        match (self.linear_factor()?, rope_factors) {
            (None, None) => Ok(Json::Null),
            (Some(factor), None) => Ok(json!({"rope_type": "linear", "factor": factor})),
            (None, Some(divisors)) => rope_scaling(theta, divisors),
            (Some(_), Some(_)) => {
                let problem = format!("Motley does not combine that with {ROPE_FACTORS}");
                Err(self.invalid(SCALING_FACTOR, &problem))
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
