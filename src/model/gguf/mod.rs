//! GGUF, the format of llama.cpp: a model's settings, tokenizer and tensors in one file.
//!
//! A file is opened as the Hugging Face folder that it was made from, so that nothing else has to
//! know the format. `header` reads the container, and `config`, `tokenizer` and `tensors` translate
//! what is in it. `export` writes a whole model and `adapter` a LoRA adapter, both through `writer`.
//! `config_export` and `tokenizer_export` translate the other way, by the same tables.

mod adapter;
mod architecture;
mod config;
mod config_export;
mod export;
mod header;
mod metadata;
mod open;
mod pre_tokenizers;
mod rope_factors;
mod tensors;
#[cfg(test)]
mod tests;
mod tokenizer;
mod tokenizer_export;
mod tokenizer_keys;
mod writer;

pub use open::GgufModel;
pub use tokenizer_export::TokenizerParts;
