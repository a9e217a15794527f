//! GGUF, the format of llama.cpp: a model's settings, tokenizer and tensors in one file.
//!
//! A file is opened as the Hugging Face folder that it was made from, so that nothing else has to
//! know the format. `header` reads the container, and `config`, `tokenizer` and `tensors` translate
//! what is in it. `adapter` writes a LoRA adapter, through `writer`.

mod adapter;
mod config;
mod header;
mod metadata;
mod open;
mod rope_factors;
mod tensors;
#[cfg(test)]
mod tests;
mod tokenizer;
mod writer;

pub use open::GgufModel;
