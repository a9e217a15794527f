//! Where each element of a chat stands in its text.
//!
//! Searching for a message fails when it repeats another, or quotes the template's own markers. So
//! the chat is rendered once more, with a numbered mark at the end of each element.

use std::collections::BTreeMap;

use super::frame::Render;
use super::message::Chat;

/// Something that a template may write or drop. Messages, calls and tools are counted from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ChatElement {
    Message(usize, MessagePart),
    ToolName(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MessagePart {
    Reasoning,
    /// The reasoning that the content starts with.
    InlineReasoning,
    /// The rest of the content.
    Content,
    CallName(usize),
}

/// For each element that has text and is shown, the offset at which its first occurrence ends.
pub struct Marks(BTreeMap<ChatElement, usize>);

impl Marks {
    /// Finds the elements in `text`, which is the rendering of `chat`. Returns None if the marks
    /// change what the template does, as when it tests how a message ends.
    pub fn locate(render: Render, chat: &Chat, text: &str) -> Option<Self> {
        // A mark's delimiter has only letters and digits, so that no escaping changes it.
        let delimiter = (0..100)
            .map(|salt| format!("Qz{salt}xJ"))
            .find(|delimiter| !text.contains(delimiter))?;
        let (marked, elements) = with_marks(chat, &delimiter);
        let marked = render(&marked, false).ok()?;
        let mut ends = BTreeMap::new();
        let mut rest = text;
        let mut runs = marked.split(&delimiter);
        while let Some(run) = runs.next() {
            rest = rest.strip_prefix(run)?;
            if let Some(number) = runs.next() {
                let element = *elements.get(number.parse::<usize>().ok()?)?;
                ends.entry(element).or_insert(text.len() - rest.len());
            }
        }
        rest.is_empty().then_some(Self(ends))
    }

    pub fn end_of(&self, element: ChatElement) -> Option<usize> {
        self.0.get(&element).copied()
    }

    /// The ends of a message's elements, in no order.
    pub fn ends_in(&self, message: usize) -> impl Iterator<Item = usize> {
        let [first, next] =
            [message, message + 1].map(|at| ChatElement::Message(at, MessagePart::Reasoning));
        self.0.range(first..next).map(|(_, &end)| end)
    }
}

/// The marked chat, and the element for each mark's number.
fn with_marks(chat: &Chat, delimiter: &str) -> (Chat, Vec<ChatElement>) {
    let mut elements = Vec::new();
    // A mark goes before any trailing space in `text[..end]`, because templates trim.
    let mut mark = |element, text: &mut String, end: usize| {
        let end = text[..end.min(text.len())].trim_end().len();
        text.insert_str(end, &format!("{delimiter}{}{delimiter}", elements.len()));
        elements.push(element);
    };
    let mut marked = chat.clone();
    for (at, message) in marked.messages.iter_mut().enumerate() {
        let original = &chat.messages[at];
        let (thought, said) = original.split_content();
        // An empty content gets no mark, because templates test whether a content is empty.
        if !said.trim().is_empty() {
            mark(ChatElement::Message(at, MessagePart::Content), &mut message.content, usize::MAX);
        }
        if original.inline_reasoning().is_some() {
            mark(
                ChatElement::Message(at, MessagePart::InlineReasoning),
                &mut message.content,
                thought.len(),
            );
        }
        if let Some(reasoning) = &mut message.reasoning {
            mark(ChatElement::Message(at, MessagePart::Reasoning), reasoning, usize::MAX);
        }
        for (number, call) in message.calls.iter_mut().enumerate() {
            if let Some(name) = call.name_mut() {
                mark(ChatElement::Message(at, MessagePart::CallName(number)), name, usize::MAX);
            }
        }
    }
    for (number, tool) in marked.tools.iter_mut().enumerate() {
        if let Some(name) = tool.name_mut() {
            mark(ChatElement::ToolName(number), name, usize::MAX);
        }
    }
    (marked, elements)
}
