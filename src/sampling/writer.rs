//! A model with its tokenizer, which writes on from a prompt until it has a reason to stop.

use std::sync::atomic::AtomicBool;

use super::text_stream::TextStream;
use crate::data::Tokenizer;
use crate::error::{Error, Result};
use crate::model::{Generator, Model, hf};
use crate::quant::Quantize;

/// What sampling needs from a model's files.
pub struct TextModel {
    pub model: Model,
    pub tokenizer: Tokenizer,
    /// The tokens at which it stops.
    pub stops: Vec<u32>,
}

impl TextModel {
    /// `base` is where an adapter's base is, if it has moved.
    pub fn open(name: &str, base: Option<&str>, quantize: Quantize) -> Result<Self> {
        let model = Model::open_on(name, base)?.quantized(quantize)?;
        let origin = model.origin.as_ref().expect("an opened model");
        if origin.weights.is_none() {
            return Err(Error::input(format!(
                "{name} has no weights to sample from: train it first"
            )));
        }
        let tokenizer = Tokenizer::open(&origin.folder)?;
        // Bytes have no special tokens, whatever the config's default says.
        let stops = match tokenizer.is_bytes() {
            true => Vec::new(),
            false => [model.stops(), &hf::stops_in(name.as_ref())?].concat(),
        };
        Ok(Self { model, tokenizer, stops })
    }

    pub fn check_prompt(&self, ids: &[u32]) -> Result<()> {
        if ids.is_empty() {
            return Err(Error::input(
                "the prompt is empty, and the model has no start token: give some text",
            ));
        }
        match ids.iter().find(|&&id| id as usize >= self.model.vocabulary) {
            Some(id) => Err(Error::input(format!(
                "the prompt has the token id {id}, and the model only {}: put its own \
                 tokenizer.json in its folder",
                self.model.vocabulary
            ))),
            None => Ok(()),
        }
    }
}

/// Why a text has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    EndToken,
    MostTokens,
    ContextFull,
    Interrupted,
}

pub struct Writer<'a> {
    pub source: &'a TextModel,
    pub generator: Generator<'a>,
}

impl Writer<'_> {
    /// Adds up to `most_tokens` to `ids`, and hands their text to `show` as it comes. Setting `stop`
    /// ends it early.
    pub fn write(
        &mut self,
        ids: &mut Vec<u32>,
        most_tokens: usize,
        stop: &AtomicBool,
        mut show: impl FnMut(&str) -> Result<()>,
    ) -> Result<Ending> {
        let TextModel { tokenizer, stops, .. } = self.source;
        let readable = if tokenizer.is_bytes() { 256 } else { usize::MAX };
        let mut text = TextStream::after(tokenizer, ids)?;
        for _ in 0..most_tokens {
            match self.generator.next_token(ids, readable, stop)? {
                None => return Ok(Ending::Interrupted),
                Some(id) if stops.contains(&id) => return Ok(Ending::EndToken),
                Some(id) => {
                    ids.push(id);
                    show(&text.push(id)?)?;
                }
            }
        }
        Ok(Ending::MostTokens)
    }
}
