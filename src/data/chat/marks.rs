//! Where each piece of a chat stands in its text.
//!
//! Searching for a message fails when it repeats another, or quotes the template's own markers. So
//! the chat is rendered once more, with a numbered mark at the end of each piece.

use std::collections::BTreeMap;

use super::frame::Render;
use super::message::Chat;

/// Something that a template may write or drop. Messages, calls and tools are counted from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Piece {
    Message(usize, Part),
    ToolName(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Reasoning,
    /// The reasoning that the content starts with.
    InlineReasoning,
    /// The rest of the content.
    Content,
    CallName(usize),
}

/// Where each piece that has text and is shown first ends.
pub struct Marks(BTreeMap<Piece, usize>);

impl Marks {
    /// None if the marks change what the template does, as when it tests how a message ends.
    pub fn locate(render: Render, chat: &Chat, text: &str) -> Option<Self> {
        // Letters and digits, so that no escaping changes it.
        let fence =
            (0..100).map(|salt| format!("Qz{salt}xJ")).find(|fence| !text.contains(fence))?;
        let (marked, pieces) = with_marks(chat, &fence);
        let marked = render(&marked, false).ok()?;
        let (mut ends, mut rest) = (BTreeMap::new(), text);
        let mut runs = marked.split(&fence);
        while let Some(run) = runs.next() {
            rest = rest.strip_prefix(run)?;
            if let Some(number) = runs.next() {
                let piece = *pieces.get(number.parse::<usize>().ok()?)?;
                ends.entry(piece).or_insert(text.len() - rest.len());
            }
        }
        rest.is_empty().then_some(Self(ends))
    }

    pub fn end_of(&self, piece: Piece) -> Option<usize> {
        self.0.get(&piece).copied()
    }

    /// The ends of a message's pieces, in no order.
    pub fn ends_in(&self, message: usize) -> impl Iterator<Item = usize> {
        let [first, next] = [message, message + 1].map(|at| Piece::Message(at, Part::Reasoning));
        self.0.range(first..next).map(|(_, &end)| end)
    }
}

/// The marked chat, and the piece for each mark's number.
fn with_marks(chat: &Chat, fence: &str) -> (Chat, Vec<Piece>) {
    let mut pieces = Vec::new();
    // Before any trailing space in `text[..end]`, because templates trim.
    let mut mark = |piece, text: &mut String, end: usize| {
        let end = text[..end.min(text.len())].trim_end().len();
        text.insert_str(end, &format!("{fence}{}{fence}", pieces.len()));
        pieces.push(piece);
    };
    let mut marked = chat.clone();
    for (at, message) in marked.messages.iter_mut().enumerate() {
        let original = &chat.messages[at];
        let (thought, said) = original.split_content();
        // Templates test whether a content is empty.
        if !said.trim().is_empty() {
            mark(Piece::Message(at, Part::Content), &mut message.content, usize::MAX);
        }
        if original.inline_reasoning().is_some() {
            mark(Piece::Message(at, Part::InlineReasoning), &mut message.content, thought.len());
        }
        if let Some(reasoning) = &mut message.reasoning {
            mark(Piece::Message(at, Part::Reasoning), reasoning, usize::MAX);
        }
        for (number, call) in message.calls.iter_mut().enumerate() {
            if let Some(name) = call.name_mut() {
                mark(Piece::Message(at, Part::CallName(number)), name, usize::MAX);
            }
        }
    }
    for (number, tool) in marked.tools.iter_mut().enumerate() {
        if let Some(name) = tool.name_mut() {
            mark(Piece::ToolName(number), name, usize::MAX);
        }
    }
    (marked, pieces)
}
