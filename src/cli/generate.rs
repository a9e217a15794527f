//! `motley generate`.

use std::sync::atomic::AtomicBool;

use super::console::{print, warn};
use super::sampling_flags::{SamplingFlags, show};
use crate::error::{Error, Result};

/// Where memory is short, the context still has room for the prompt and this many more tokens.
const FEWEST_NEW_TOKENS: usize = 512;

#[derive(clap::Args)]
pub struct Args {
    /// The user's message, or for a model without a chat template the text to go on from
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// Go on from the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// It stops earlier at the model's end token
    #[arg(long, value_name = "N", default_value_t = 100)]
    max_tokens: usize,
    #[command(flatten)]
    flags: SamplingFlags,
}

pub fn run(args: &Args) -> Result<()> {
    let source = args.flags.open()?;
    let tokenizer = &source.tokenizer;
    let chats = tokenizer.has_chat_template() && !args.raw;
    let mut ids = match args.flags.system.as_deref() {
        system if chats => tokenizer.encode_chat_prompt(system, &args.prompt)?,
        Some(_) => {
            return Err(Error::input("--system needs a model with a chat template, and no --raw"));
        }
        None => tokenizer.encode_prompt(&args.prompt)?,
    };
    source.check_prompt(&ids)?;

    let wanted = ids.len().saturating_add(args.max_tokens);
    let mut writer = args.flags.load(&source, wanted, ids.len() + FEWEST_NEW_TOKENS)?;
    let context = writer.generator.context();
    let prompt_tokens = ids.len();
    if prompt_tokens > context {
        warn(format_args!(
            "the prompt has {prompt_tokens} tokens, and the model sees its last {context}"
        ));
    }
    show(if chats { "" } else { &args.prompt })?;
    writer.write(&mut ids, args.max_tokens, &AtomicBool::new(false), show)?;
    print("\n")?;
    if prompt_tokens <= context && ids.len() > context + 1 {
        warn(format_args!(
            "the text outgrew the context of {context} tokens, and went on from its latest half"
        ));
    }
    Ok(())
}
