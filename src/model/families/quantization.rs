//! The keys of `config.json` that say how a model is quantised.

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::error::Result;
use crate::model::hf::JsonFile;
use crate::model::hf::names::QUANTIZATION;

const ONLY_NF4: &str = "Motley reads only bitsandbytes' NF4, and GGUF; use the original model";

#[derive(Deserialize)]
struct QuantizationKeys {
    quantization_config: Option<BitsAndBytesKeys>,
    compression_config: Option<IgnoredAny>,
    quantization: Option<IgnoredAny>,
}

/// The other keys say which layers are quantised and how scales are stored, which the tensors show
/// themselves, and which type bitsandbytes computes in.
#[derive(Deserialize)]
struct BitsAndBytesKeys {
    quant_method: Option<String>,
    load_in_4bit: Option<bool>,
    load_in_8bit: Option<bool>,
    bnb_4bit_quant_type: Option<String>,
}

/// Whether the model is in bitsandbytes' NF4. Any other quantisation is refused.
pub fn is_nf4(file: &JsonFile) -> Result<bool> {
    let keys: QuantizationKeys = file.parse()?;
    for (key, value) in
        [("compression_config", keys.compression_config), ("quantization", keys.quantization)]
    {
        if value.is_some() {
            return Err(file.invalid(key, ONLY_NF4));
        }
    }
    let Some(keys) = keys.quantization_config else { return Ok(false) };
    let refuse = |key, problem: &str| Err(file.invalid_in(QUANTIZATION, key, problem));
    if keys.quant_method.is_some_and(|method| method != "bitsandbytes") {
        return refuse("quant_method", ONLY_NF4);
    }
    if keys.load_in_8bit == Some(true) {
        return refuse("load_in_8bit", ONLY_NF4);
    }
    if keys.load_in_4bit != Some(true) {
        return refuse("load_in_4bit", ONLY_NF4);
    }
    match keys.bnb_4bit_quant_type.as_deref() {
        Some("nf4") => Ok(true),
        Some(_) => refuse("bnb_4bit_quant_type", ONLY_NF4),
        None => refuse("bnb_4bit_quant_type", &format!("that means fp4, and {ONLY_NF4}")),
    }
}
