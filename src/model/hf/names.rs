//! The names that transformers gives to a model's files, and to keys that several of them have.

pub const CONFIG: &str = "config.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub const ADDED_TOKENS: &str = "added_tokens.json";
pub const CHAT_TEMPLATE: &str = "chat_template.jinja";
/// Where older processors keep the chat template.
pub const PROCESSOR_TEMPLATE: &str = "chat_template.json";
pub const WEIGHTS: &str = "model.safetensors";
pub const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

/// Optional files that go wherever the model goes: down from the hub, and into an export.
pub const COMPANIONS: [&str; 13] = [
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    "tokenizer.model",
    SPECIAL_TOKENS,
    ADDED_TOKENS,
    "vocab.json",
    "merges.txt",
    CHAT_TEMPLATE,
    PROCESSOR_TEMPLATE,
    PROCESSORS[0],
    PROCESSORS[1],
    PROCESSORS[2],
];
/// The files that say how a wrapper prepares images, sound and video.
pub const PROCESSORS: [&str; 3] =
    ["processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"];

/// A folder of further chat templates, which go with the model too.
pub const NAMED_TEMPLATES: &str = "additional_chat_templates";

/// The key in [`CONFIG`] that says how the weights are quantised.
pub const QUANTIZATION: &str = "quantization_config";

/// The key in [`CONFIG`] and [`GENERATION_CONFIG`] for the tokens that end generation.
pub const END_TOKENS: &str = "eos_token_id";
/// The key in a wrapper's [`CONFIG`] that describes its text model.
pub const TEXT_CONFIG: &str = "text_config";
/// The key in [`CONFIG`] that ties the head to the embedding.
pub const TIED: &str = "tie_word_embeddings";
pub const HEAD_WEIGHT: &str = "lm_head.weight";
