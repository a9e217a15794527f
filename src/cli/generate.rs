//! `motley generate`.

use std::path::Path;

use super::print;
use crate::cluster::{RESULT_FOLDER, inference_kernels};
use crate::data::Tokenizer;
use crate::error::{Error, Result};
use crate::model::{Generator, Model, Sampling};

#[derive(clap::Args)]
pub struct Args {
    /// A hub id, a Hugging Face folder, or a run folder
    model: String,
    /// The text to go on from
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// It stops earlier at the model's end token
    #[arg(long, value_name = "N", default_value_t = 100)]
    max_tokens: usize,
    /// 0 always takes the likeliest token
    #[arg(long, value_name = "X", default_value_t = 0.8)]
    temperature: f64,
    /// Draw only from the likeliest tokens that together have this chance
    #[arg(long, value_name = "X", default_value_t = 0.95)]
    top_p: f64,
    /// Decides the draws
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// An adapter as `motley devices` numbers them; the first by default
    #[arg(long, value_name = "N")]
    device: Option<usize>,
}

pub fn run(args: &Args) -> Result<()> {
    let sampling = Sampling { temperature: args.temperature, top_p: args.top_p, seed: args.seed };
    sampling.check()?;
    let result = Path::new(&args.model).join(RESULT_FOLDER);
    let is_run = result.is_dir() && !Path::new(&args.model).join("config.json").exists();
    let model = Model::open(result.to_str().filter(|_| is_run).unwrap_or(&args.model))?;
    let origin = model.origin.as_ref().expect("an opened model");
    if origin.weights.is_none() {
        return Err(Error::input(format!(
            "{} has no weights to sample from: train it first",
            args.model
        )));
    }
    let tokenizer = Tokenizer::open(&origin.folder)?;
    let mut ids = tokenizer.encode_prompt(&args.prompt)?;
    if ids.is_empty() {
        return Err(Error::input(
            "the prompt is empty, and the model has no start token: give some text",
        ));
    }

    let mut generator = Generator::new(&model, inference_kernels(args.device)?, sampling)?;
    let readable = if tokenizer.is_bytes() { 256 } else { usize::MAX };
    let mut shown = tokenizer.decode(&ids)?.len();
    print(&args.prompt)?;
    for _ in 0..args.max_tokens {
        // A model's last position never had a target, so it was never trained.
        let context = &ids[ids.len().saturating_sub(origin.config.max_positions.max(2) - 1)..];
        match generator.next_token(context, readable)? {
            id if origin.config.end_tokens.contains(&id) && !tokenizer.is_bytes() => break,
            id => ids.push(id),
        }
        // A character may need several tokens, so half of one is held back.
        let text = tokenizer.decode(&ids)?;
        if let Some(new) = text.trim_end_matches(char::REPLACEMENT_CHARACTER).get(shown..) {
            print(new)?;
            shown += new.len();
        }
    }
    print("\n")
}
