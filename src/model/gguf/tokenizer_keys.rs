//! The keys that hold a tokenizer in a GGUF file, and the constants in their values.

use serde_json::{Value as Json, json};

pub const MODEL: &str = "tokenizer.ggml.model";
pub const PRE_TOKENIZER: &str = "tokenizer.ggml.pre";
pub const TOKENS: &str = "tokenizer.ggml.tokens";
pub const TOKEN_KINDS: &str = "tokenizer.ggml.token_type";
pub const SCORES: &str = "tokenizer.ggml.scores";
pub const MERGES: &str = "tokenizer.ggml.merges";
pub const ADDS_SPACE: &str = "tokenizer.ggml.add_space_prefix";
pub const TEMPLATE: &str = "tokenizer.chat_template";
/// Lists the templates other than the default one.
pub const TEMPLATE_NAMES: &str = "tokenizer.chat_templates";

// The values of `MODEL`.
pub const BYTE_LEVEL: &str = "gpt2";
pub const SENTENCEPIECE: &str = "llama";

// The kinds of tokens.
pub const NORMAL: usize = 1;
pub const UNKNOWN: usize = 2;
pub const CONTROL: usize = 3;
pub const USER_DEFINED: usize = 4;
pub const UNUSED: usize = 5;
pub const BYTE: usize = 6;

/// The keys of `tokenizer_config.json` that name a token, each with that token's role in GGUF.
pub const ROLES: [(&str, &str); 4] = [
    ("bos_token", "bos"),
    ("eos_token", "eos"),
    ("unk_token", "unknown"),
    ("pad_token", "padding"),
];
/// The roles of the tokens at which llama.cpp stops generating.
pub const STOP_ROLES: [&str; 3] = ["eos", "eot", "eom"];

/// SentencePiece's stand-in for a space.
pub const SPACE: &str = "\u{2581}";

/// The key for the id of the token with this `role`.
pub fn special_key(role: &str) -> String {
    format!("tokenizer.ggml.{role}_token_id")
}

/// The key that says whether the token with this `role` is added to every text.
pub fn addition_key(role: &str) -> String {
    format!("tokenizer.ggml.add_{role}_token")
}

/// The steps of the `normalizer` in `tokenizer.json` that treat spaces as llama.cpp's SentencePiece
/// does, for a value of [`ADDS_SPACE`].
pub fn space_steps(adds_space: bool) -> Vec<Json> {
    let prepend = adds_space.then(|| json!({"type": "Prepend", "prepend": SPACE}));
    prepend.into_iter().chain([replace_step(" ", SPACE)]).collect()
}

pub fn replace_step(from: &str, to: &str) -> Json {
    json!({"type": "Replace", "pattern": {"String": from}, "content": to})
}

/// Every way to cut `token` in two.
pub fn halves(token: &str) -> impl Iterator<Item = (&str, &str)> {
    token.char_indices().skip(1).map(|(at, _)| token.split_at(at))
}
