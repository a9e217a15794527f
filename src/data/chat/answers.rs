//! Where the assistant's turns stand in a rendered chat.
//!
//! Comparing the renderings of ever longer chats fails when a template treats the last turn
//! differently. Instead the frame tells what opens and closes an answer, and the marks tell where to
//! look for that, so that a message that quotes the frame misleads nothing.

use std::ops::Range;

use super::frame::{AnswerFrame, Opening};
use super::marks::Marks;
use super::message::{Chat, ChatRole};
use crate::error::{Error, Result};

pub struct AnswerFinder<'a> {
    pub frame: &'a AnswerFrame,
    pub chat: &'a Chat,
    /// The rendering of `chat`.
    pub text: &'a str,
    pub marks: Option<&'a Marks>,
}

impl AnswerFinder<'_> {
    /// Returns an entry for each message. For an answer, it is the range of bytes in the text,
    /// closing marker included.
    pub fn answers(&self) -> Result<Vec<Option<Range<usize>>>> {
        if self.marks.is_none() && self.is_frame_quoted() {
            return Err(Error::input(
                "a message quotes the chat template's own markers, so the answers cannot be told \
                 from the rest; remove the markers",
            ));
        }
        let mut answers = Vec::new();
        let mut done = 0;
        for (at, message) in self.chat.messages.iter().enumerate() {
            if message.role != ChatRole::Assistant {
                answers.push(None);
                continue;
            }
            let answer = self.answer(at, done).ok_or_else(|| self.not_shown(at))?;
            done = answer.end;
            answers.push(Some(answer));
        }
        Ok(answers)
    }

    /// Finds the answer that is message number `at`. `done` is where the previous answer ends.
    fn answer(&self, at: usize, done: usize) -> Option<Range<usize>> {
        let messages = &self.chat.messages;
        let before = at.checked_sub(1);
        let from = before.and_then(|before| self.ends_in(before).max()).unwrap_or(0).max(done);
        let first_end = self.ends_in(at).min();
        let last_end = self.ends_in(at).max();
        let until = (at + 1..messages.len()).find_map(|later| self.ends_in(later).min());
        let text = &self.text[..until.unwrap_or(self.text.len())];

        let turn = text.get(from..first_end.unwrap_or(text.len()))?;
        let follows_tool = before.is_some_and(|before| messages[before].role == ChatRole::Tool);
        let after_tool = self.frame.after_tool.iter().filter(|_| follows_tool);
        let mut openings =
            after_tool.chain([&self.frame.after_user]).chain(&self.frame.before_reasoning);
        let opened = openings.find_map(|opening| {
            let Opening { header, prefill } = opening;
            let opened = turn.split_once(header)?.1;
            Some(opened.strip_prefix(prefill).unwrap_or(opened))
        })?;
        let start = from + turn.len() - opened.len();

        let last_end = last_end.unwrap_or(start);
        let rest = text.get(last_end..)?;
        let closings = self.frame.closings(&messages[at]);
        let closed = closings.filter_map(|closing| Some(rest.find(closing)? + closing.len())).min();
        let unclosed = if at + 1 == messages.len() { rest.trim_end().len() } else { 0 };
        Some(start..last_end + closed.unwrap_or(unclosed))
    }

    fn ends_in(&self, message: usize) -> impl Iterator<Item = usize> {
        self.marks.into_iter().flat_map(move |marks| marks.ends_in(message))
    }

    fn not_shown(&self, at: usize) -> Error {
        let number = at + 1;
        let before = at.checked_sub(1).map(|before| self.chat.messages[before].role);
        Error::input(match (before, self.chat.messages[at].calls.is_empty()) {
            (Some(ChatRole::User | ChatRole::Tool), false) => format!(
                "the chat template does not show the `tool_calls` and the `content` of message \
                 {number} as one answer; give only one of them, or use another template"
            ),
            _ => format!(
                "the chat template does not show message {number} as an answer of its own; let a \
                 user's message come before it"
            ),
        })
    }

    fn is_frame_quoted(&self) -> bool {
        self.chat.messages.iter().any(|message| {
            let mut markers = self.frame.closings(message).chain([&self.frame.after_user.header]);
            markers.any(|marker| message.content.contains(marker))
        })
    }
}
