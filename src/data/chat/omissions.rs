//! Refuses a chat of which the template has dropped any element.

use std::ops::Range;

use super::marks::{ChatElement, Marks, MessagePart};
use super::message::{Chat, ChatMessage, ChatRole};
use super::tools::ToolCall;
use crate::data::columns::{Columns, REASONING};
use crate::data::words::{holds, holds_value};
use crate::error::{Error, Result};
use crate::setting::IGNORE_COLUMNS;

const OTHER_TEMPLATE: &str = "give the model a chat template that keeps it";

pub struct OmissionCheck<'a> {
    pub chat: &'a Chat,
    /// The rendering of `chat`.
    pub text: &'a str,
    /// Where each element stands in `text`. Without marks, only the words of each element are looked
    /// for.
    pub marks: Option<&'a Marks>,
    pub columns: &'a Columns,
}

impl OmissionCheck<'_> {
    /// Checks all that the model only reads: the tools, and the messages that are not answers.
    pub fn check_context(&self) -> Result<()> {
        let mut start = 0;
        for (at, message) in self.chat.messages.iter().enumerate() {
            if message.role == ChatRole::Assistant {
                continue;
            }
            // Most messages follow the one before, which keeps the search short.
            let end = self.marks.and_then(|marks| marks.ends_in(at).max());
            let end = end.unwrap_or(self.text.len());
            let near = self.text.get(start..end).unwrap_or_default();
            let has_content = self.has_content(at, near) || self.has_content(at, &self.text[..end]);
            let is_excused = message.role == ChatRole::System && self.columns.ignores("system");
            if !has_content && !is_excused {
                return Err(lost_content(at, message));
            }
            self.check_calls(at, self.text)?;
            start = if self.marks.is_some() { end } else { 0 };
        }
        self.check_tools()
    }

    fn check_tools(&self) -> Result<()> {
        for (number, tool) in self.chat.tools.iter().enumerate() {
            let is_shown = match tool.name() {
                Some(name) => self.has(ChatElement::ToolName(number), name, self.text),
                None => holds_value(self.text, &tool.0, false),
            };
            let mut texts = tool.parameter_names().map(String::as_str).chain([tool.description()]);
            if !is_shown || !texts.all(|element| holds(self.text, element)) {
                return Err(Error::input(format!(
                    "the chat template leaves out `tools`, or a part of tool {}; {OTHER_TEMPLATE}, \
                     or use {IGNORE_COLUMNS} tools",
                    number + 1
                )));
            }
        }
        Ok(())
    }

    /// Checks each answer within its own bytes. Returns how many have had their reasoning dropped,
    /// which templates do on purpose to all but the last.
    pub fn check_answers(&self, answers: &[Option<Range<usize>>]) -> Result<u64> {
        let last = answers.iter().rposition(Option::is_some);
        let mut dropped_reasoning = 0;
        for (at, (message, bytes)) in self.chat.messages.iter().zip(answers).enumerate() {
            let Some(bytes) = bytes else { continue };
            let answer = &self.text[bytes.clone()];
            self.check_calls(at, answer)?;
            if !self.has_content(at, answer) {
                return Err(lost_content(at, message));
            }
            if self.has_reasoning(at, answer) {
                continue;
            }
            if Some(at) == last && message.is_trained && !self.columns.ignores(REASONING[0]) {
                return Err(Error::input(format!(
                    "the chat template leaves out the reasoning of message {}, so it would not be \
                     trained; {OTHER_TEMPLATE}, or use {IGNORE_COLUMNS} reasoning",
                    at + 1
                )));
            }
            dropped_reasoning += 1;
        }
        Ok(dropped_reasoning)
    }

    /// Checks that the name of each of a message's calls reached the text.
    pub fn check_call_names(&self, at: usize) -> Result<()> {
        let is_shown =
            |number| self.is_marked(ChatElement::Message(at, MessagePart::CallName(number)));
        if (0..self.chat.messages[at].calls.len()).all(is_shown) {
            Ok(())
        } else {
            Err(lost_calls(at))
        }
    }

    /// Checks that a message's calls stand in `text`, with every argument.
    fn check_calls(&self, at: usize, text: &str) -> Result<()> {
        let has_call = |(number, call): (usize, &ToolCall)| {
            let is_verbatim = call.spelled_arguments.iter().any(|spelled| text.contains(spelled));
            self.has(ChatElement::Message(at, MessagePart::CallName(number)), call.name(), text)
                && (is_verbatim || holds_value(text, call.arguments(), true))
        };
        let mut calls = self.chat.messages[at].calls.iter().enumerate();
        if calls.all(has_call) { Ok(()) } else { Err(lost_calls(at)) }
    }

    fn has_content(&self, at: usize, text: &str) -> bool {
        let said = self.chat.messages[at].split_content().1;
        said.trim().is_empty()
            || self.has(ChatElement::Message(at, MessagePart::Content), said, text)
    }

    fn has_reasoning(&self, at: usize, text: &str) -> bool {
        let message = &self.chat.messages[at];
        let has = |part, reasoning: Option<&str>| {
            reasoning
                .is_none_or(|reasoning| self.has(ChatElement::Message(at, part), reasoning, text))
        };
        has(MessagePart::Reasoning, message.reasoning.as_deref())
            && has(MessagePart::InlineReasoning, message.inline_reasoning())
    }

    /// Whether an element is shown in full. Its mark shows that its end reached the text, and its
    /// words show that the rest did.
    fn has(&self, element: ChatElement, words: &str, text: &str) -> bool {
        self.is_marked(element) && holds(text, words)
    }

    fn is_marked(&self, element: ChatElement) -> bool {
        self.marks.is_none_or(|marks| marks.end_of(element).is_some())
    }
}

fn lost_calls(at: usize) -> Error {
    Error::input(format!(
        "the chat template leaves out the `tool_calls` of message {}, or a part of them; \
         {OTHER_TEMPLATE}, or write the call in `content`",
        at + 1
    ))
}

fn lost_content(at: usize, message: &ChatMessage) -> Error {
    let other_way = match message.role {
        ChatRole::System => &format!("use {IGNORE_COLUMNS} system"),
        _ => "change the row",
    };
    Error::input(format!(
        "the chat template leaves out the `content` of message {} ({}), or a part of it; \
         {OTHER_TEMPLATE}, or {other_way}",
        at + 1,
        message.role.name()
    ))
}
