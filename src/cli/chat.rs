//! `motley chat`.

use std::io::{BufRead, IsTerminal};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use signal_hook::consts::SIGINT;
use signal_hook::flag;

use super::console::{self, note, print, warn};
use super::sampling_flags::{SamplingFlags, show};
use crate::error::{Error, Result};
use crate::sampling::{Conversation, Ending};

/// The cache is allocated whole, so a model's full context is taken only if it is asked for.
const USUAL_CONTEXT: usize = 8192;
const NEW_CHAT: &str = "/new";
const QUIT: &str = "/exit";
/// Piped messages come without a pause, so one is made in which a second Ctrl-C ends the command.
const PAUSE_AFTER_CTRL_C: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// The longest answer. By default it ends at the model's end token, or when the context is full
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_tokens: Option<u32>,
    #[command(flatten)]
    flags: SamplingFlags,
}

pub fn run(args: &Args) -> Result<()> {
    let mut source = args.flags.open()?;
    if !source.tokenizer.has_chat_template() {
        return Err(Error::input(
            "the model has no chat template, as is usual for a base model. Use its instruct \
             version, or let it go on from a text with `motley generate`",
        ));
    }
    // An answer also ends with the token that the template closes one with.
    if !source.tokenizer.is_bytes() {
        source.stops.extend(source.tokenizer.stop_tokens());
    }
    let mut conversation = Conversation::new(&source, args.flags.system.clone())?;
    let mut writer = args.flags.load(&source, USUAL_CONTEXT, 0)?;
    let context = writer.generator.context();
    let most_tokens = args.max_tokens.map_or(usize::MAX, |tokens| tokens as usize);

    let is_typed = std::io::stdin().is_terminal();
    if is_typed {
        note(format_args!(
            "Ctrl-C ends an answer, {NEW_CHAT} starts afresh, and {QUIT} quits. A line that ends \
             with \\ goes on in the next"
        ));
    }
    let is_idle = watch_ctrl_c()?;
    while let Some(message) = next_message(is_typed)? {
        match message.trim() {
            "" => continue,
            QUIT => break,
            NEW_CHAT => {
                conversation.forget();
                continue;
            }
            _ => {}
        }
        let question = match conversation.ask(&message, context, most_tokens) {
            Err(error) if is_typed => {
                warn(error);
                continue;
            }
            question => question?,
        };
        if question.forgotten > 0 {
            warn(format_args!(
                "the context of {context} tokens is nearly full, so the model forgets the oldest {} \
                 of your messages, with their answers",
                question.forgotten
            ));
        }
        is_idle.store(false, Ordering::SeqCst);
        let ending = conversation.answer(question, &mut writer, most_tokens, &is_idle, show)?;
        is_idle.store(true, Ordering::SeqCst);
        print("\n")?;
        match ending {
            Ending::MostTokens => warn("the answer was cut at --max-tokens"),
            Ending::ContextFull => {
                warn(format_args!(
                    "the answer was cut, as it fills the context of {context} tokens"
                ));
            }
            Ending::Interrupted if !is_typed => std::thread::sleep(PAUSE_AFTER_CTRL_C),
            Ending::Interrupted | Ending::EndToken => {}
        }
    }
    Ok(())
}

/// While the flag is set, Ctrl-C ends the command as usual. While it is clear, Ctrl-C only sets it.
fn watch_ctrl_c() -> Result<Arc<AtomicBool>> {
    let is_idle = Arc::new(AtomicBool::new(true));
    flag::register_conditional_default(SIGINT, is_idle.clone())
        .and_then(|_| flag::register(SIGINT, is_idle.clone()))
        .map_err(|cause| Error::other(format!("cannot watch for Ctrl-C: {cause}")))?;
    Ok(is_idle)
}

/// One line of standard input, with those that a backslash joins to it. None at the input's end.
fn next_message(is_typed: bool) -> Result<Option<String>> {
    let prompt = |text| {
        if is_typed {
            console::prompt(text);
        }
    };
    let mut message = String::new();
    prompt("\n> ");
    for line in std::io::stdin().lock().lines() {
        let line =
            line.map_err(|cause| Error::input(format!("cannot read standard input: {cause}")))?;
        match line.strip_suffix('\\') {
            Some(start) => message.extend([start, "\n"]),
            None => return Ok(Some(message + &line)),
        }
        prompt("  ");
    }
    prompt("\n");
    Ok(Some(message).filter(|message| !message.is_empty()))
}
