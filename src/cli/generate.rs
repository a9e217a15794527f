//! `motley generate`.

use super::choices;
use super::console::print;
use crate::cluster::inference_kernels;
use crate::data::Tokenizer;
use crate::error::{Error, Result};
use crate::kernels::KernelMode;
use crate::model::{Generator, Model, Sampling, hf};
use crate::quant::Quantize;
use crate::run::weights_in;

#[derive(clap::Args)]
pub struct Args {
    /// A hub id, a Hugging Face folder, a GGUF file, a PEFT adapter or a run folder
    model: String,
    /// The user's message, or for a model without a chat template the text to go on from
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// Where an adapter's base model is now, if it has moved
    #[arg(long, value_name = "M")]
    base: Option<String>,
    /// The system message of the chat
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// Go on from the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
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
    /// Whether products run on tensor cores. Sampling is in f32, which few of them take
    #[arg(long, default_value = "auto", value_parser = choices::kernels())]
    kernels: KernelMode,
    /// Store the base in fewer bits, as the adapter's run may have
    #[arg(long, default_value = "auto", value_parser = choices::quantize())]
    quantize: Quantize,
}

pub fn run(args: &Args) -> Result<()> {
    let sampling = Sampling { temperature: args.temperature, top_p: args.top_p, seed: args.seed };
    sampling.check()?;
    let name = weights_in(&args.model)?;
    let model = Model::open_on(&name, args.base.as_deref())?.quantized(args.quantize)?;
    let origin = model.origin.as_ref().expect("an opened model");
    if origin.weights.is_none() {
        return Err(Error::input(format!(
            "{} has no weights to sample from: train it first",
            args.model
        )));
    }
    let tokenizer = Tokenizer::open(&origin.folder)?;
    let chats = tokenizer.has_chat_template() && !args.raw;
    let mut ids = match &args.system {
        _ if chats => tokenizer.encode_chat_prompt(args.system.as_deref(), &args.prompt)?,
        Some(_) => {
            return Err(Error::input("--system needs a model with a chat template, and no --raw"));
        }
        None => tokenizer.encode_prompt(&args.prompt)?,
    };
    if ids.is_empty() {
        return Err(Error::input(
            "the prompt is empty, and the model has no start token: give some text",
        ));
    }
    if let Some(id) = ids.iter().find(|&&id| id as usize >= model.vocabulary) {
        return Err(Error::input(format!(
            "the prompt has the token id {id}, and the model only {}: put its own tokenizer.json in its folder",
            model.vocabulary
        )));
    }
    // Bytes have no special tokens, whatever the config's default says.
    let (stops, readable) = match tokenizer.is_bytes() {
        true => (Vec::new(), 256),
        false => ([model.stops(), &hf::stops_in(name.as_ref())?].concat(), usize::MAX),
    };

    let mut generator =
        Generator::new(&model, inference_kernels(args.device, args.kernels)?, sampling)?;
    let mut shown = tokenizer.decode(&ids)?.len();
    print(if chats { "" } else { &args.prompt })?;
    for _ in 0..args.max_tokens {
        match generator.next_token(&ids, readable)? {
            id if stops.contains(&id) => break,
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
