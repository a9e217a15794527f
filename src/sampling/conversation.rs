//! The history of a chat, and the answers that are added to it.
//!
//! Every turn goes through the template with all before it, as in training, so the template may
//! rewrite earlier turns. The generator then reads again only from the first token that differs.

use std::sync::atomic::AtomicBool;

use super::writer::{Ending, TextModel, Writer};
use crate::error::{Error, Result};
use crate::setting::CONTEXT;

pub struct Conversation<'a> {
    source: &'a TextModel,
    system: Option<String>,
    /// The user's messages and the answers, in turns.
    history: Vec<String>,
}

/// A message that is ready to be answered.
pub struct Question {
    message: String,
    prompt: Vec<u32>,
    /// How many of the oldest messages, each with its answer, had to make room for it.
    pub forgotten: usize,
}

impl<'a> Conversation<'a> {
    /// This fails if the model's template cannot begin such a chat.
    pub fn new(source: &'a TextModel, system: Option<String>) -> Result<Self> {
        let conversation = Self { source, system, history: Vec::new() };
        conversation.prompt(0, &["Hello"])?;
        Ok(conversation)
    }

    pub fn forget(&mut self) {
        self.history.clear();
    }

    /// Finds room for `message` in the context, and for an answer of some length. Nothing changes
    /// until it is [answered](Self::answer).
    pub fn ask(&self, message: &str, context: usize, most_tokens: usize) -> Result<Question> {
        let mut prompt = self.prompt(0, &[message])?;
        let mut forgotten = 0;
        if prompt.len() + most_tokens.min(context / 4) > context {
            // What is left must be read again. Freeing half of the context makes that rare.
            while prompt.len() > context / 2 && 2 * forgotten < self.history.len() {
                forgotten += 1;
                prompt = self.prompt(forgotten, &[message])?;
            }
        }
        if prompt.len() > context {
            return Err(Error::input(format!(
                "this message takes {} tokens with the template and the system message, and the \
                 context holds {context}. Shorten it, or raise {CONTEXT} if the model allows",
                prompt.len()
            )));
        }
        self.source.check_prompt(&prompt)?;
        Ok(Question { message: message.into(), prompt, forgotten })
    }

    /// Writes the answer, as [`Writer::write`] does, and adds both to the history. An answer that
    /// was stopped before its first word leaves the history as it was.
    pub fn answer(
        &mut self,
        question: Question,
        writer: &mut Writer,
        most_tokens: usize,
        stop: &AtomicBool,
        mut show: impl FnMut(&str) -> Result<()>,
    ) -> Result<Ending> {
        let Question { message, mut prompt, forgotten } = question;
        // A template may write this turn differently once it is no longer the last.
        let later = self.prompt(forgotten, &[&message, "Yes", "Why?"])?;
        let lasting = prompt.iter().zip(&later).take_while(|(now, later)| now == later).count();
        writer.generator.expect_change_after(lasting);

        let room = writer.generator.context() + 1 - prompt.len();
        let mut answer = String::new();
        let ending = writer.write(&mut prompt, most_tokens.min(room), stop, |text| {
            // A space before the first word belongs to the template, which will write it again.
            let text = if answer.is_empty() { text.trim_start_matches(' ') } else { text };
            answer += text;
            show(text)
        })?;
        if ending != Ending::Interrupted || !answer.is_empty() {
            self.history.drain(..2 * forgotten);
            self.history.extend([message, answer]);
        }
        let is_full = ending == Ending::MostTokens && room < most_tokens;
        Ok(if is_full { Ending::ContextFull } else { ending })
    }

    /// The ids after which the model answers, without the first `forgotten` exchanges, and with
    /// `further` turns after the history.
    fn prompt(&self, forgotten: usize, further: &[&str]) -> Result<Vec<u32>> {
        let kept = self.history[2 * forgotten..].iter().map(String::as_str);
        let turns: Vec<_> = kept.chain(further.iter().copied()).collect();
        self.source.tokenizer.encode_conversation(self.system.as_deref(), &turns)
    }
}
