//! Where the assistant's turns stand in a rendered chat.
//!
//! Searching for an answer's text fails when it repeats the question, and comparing the renderings
//! of ever longer chats fails when a template treats the last turn differently. So the template is
//! asked twice. A sample chat shows what opens and what closes an answer. The real chat, rendered
//! again with a mark at the end of each message, shows where to look for those, so that a message
//! that quotes them misleads nothing.

use std::ops::Range;

use super::jinja::Jinja;
use super::message::{Chat, Message, Role};
use crate::error::{Error, Result};

/// What a template writes around an answer.
pub struct Frame {
    /// Such as `<|im_start|>assistant\n`.
    opening: String,
    /// What the generation prompt has beyond that, such as `<think>\n`. No model writes it.
    prefill: String,
    /// Such as `<|im_end|>`: that of the last turn, then that of earlier ones.
    closings: Vec<String>,
}

impl Frame {
    pub fn discover(jinja: &Jinja, added_tokens: &[String]) -> Result<Self> {
        const TURNS: [&str; 4] = ["First question", "First answer", "Last question", "Last answer"];
        // The text between one of the first `turns` messages and the next, or the end.
        let after = |turn: usize, turns: usize, add_generation_prompt: bool| {
            let roles = [Role::User, Role::Assistant].into_iter().cycle();
            let messages = roles.zip(&TURNS[..turns]).map(|(role, &text)| Message::new(role, text));
            let chat = Chat { messages: messages.collect(), tools: None };
            let text = jinja.render(&chat, add_generation_prompt)?;
            let rest = text.split_once(TURNS[turn]).map(|(_, rest)| rest);
            let between = match TURNS[..turns].get(turn + 1) {
                Some(next) => rest.and_then(|rest| Some(rest.split_once(next)?.0)),
                None => rest,
            };
            between.map(String::from).ok_or_else(|| Error::input("it leaves messages out"))
        };
        let (asked, prompted, answered) =
            (after(0, 1, false)?, after(0, 1, true)?, after(0, 4, false)?);

        // Some templates have no generation prompt. A space belongs to the answer's first token.
        let (lead, prefill) = match common_prefix(&prompted, &answered) {
            lead if prompted == asked || lead.is_empty() => (answered.trim_end_matches(' '), ""),
            lead => (lead, &prompted[lead.len()..]),
        };
        // Without the end of the user's turn, since an answer may follow a tool's too.
        let own = lead.strip_prefix(&asked).filter(|own| !own.trim().is_empty());

        let token_opening = |text: &str| {
            let tokens = added_tokens.iter().filter(|token| text.trim_start().starts_with(*token));
            tokens.max_by_key(|token| token.len()).cloned()
        };
        let (earlier, last) = (after(1, 4, false)?, after(3, 4, false)?);
        let last = token_opening(&last).unwrap_or_else(|| last.trim().into());
        let closings = [last].into_iter().chain(token_opening(&earlier));
        Ok(Self {
            opening: own.unwrap_or(lead).into(),
            prefill: prefill.into(),
            closings: closings.filter(|closing| !closing.is_empty()).collect(),
        })
    }

    /// What ends the last answer of a chat, if anything does.
    pub fn closing(&self) -> Option<&str> {
        self.closings.first().map(String::as_str)
    }

    /// The bytes of each trained answer, with what closes it, in `text`: the rendering of `chat`.
    pub fn answers(&self, jinja: &Jinja, chat: &Chat, text: &str) -> Result<Vec<Range<usize>>> {
        let ends = match content_ends(jinja, chat, text) {
            Some(ends) => ends,
            None if !self.is_quoted_in(chat) => vec![None; chat.messages.len()],
            None => {
                return Err(Error::input(
                    "a message quotes the chat template's own markers, so the answers cannot be told \
                 from the rest; remove the markers",
                ));
            }
        };
        let (mut answers, mut done) = (Vec::new(), 0);
        for (at, message) in chat.messages.iter().enumerate() {
            if message.role != Role::Assistant {
                continue;
            }
            let from = at.checked_sub(1).and_then(|before| ends[before]).unwrap_or(0).max(done);
            let until = ends[at + 1..].iter().find_map(|&end| end).unwrap_or(text.len());
            let number = at + 1;
            let answer = self.answer(&text[..until], from, ends[at]).ok_or_else(|| {
                Error::input(format!(
                    "the chat template does not show message {number} as an answer of its own; \
                     let a user's message come before it"
                ))
            })?;
            if !message.called_functions().all(|name| text[answer.clone()].contains(name)) {
                return Err(Error::input(format!(
                    "the chat template leaves out the `tool_calls` of message {number}; use a \
                     model whose template has tools, or write the call in `content`"
                )));
            }
            done = answer.end;
            answers.extend(message.is_trained.then_some(answer));
        }
        Ok(answers)
    }

    fn answer(&self, text: &str, from: usize, content_end: Option<usize>) -> Option<Range<usize>> {
        let turn = text.get(from..content_end.unwrap_or(text.len()))?;
        let opened = turn.split_once(&self.opening)?.1;
        let start = from + turn.len() - opened.strip_prefix(&self.prefill).unwrap_or(opened).len();
        let content_end = content_end.unwrap_or(start);
        let rest = text.get(content_end..)?;
        let closed = self.closings.iter().filter_map(|end| Some(rest.find(end)? + end.len())).min();
        Some(start..content_end + closed.unwrap_or(0))
    }

    fn is_quoted_in(&self, chat: &Chat) -> bool {
        let mut markers = self.closings.iter().chain([&self.opening]);
        markers.any(|marker| chat.messages.iter().any(|message| message.content.contains(marker)))
    }
}

/// Where the content of each message ends in `text`, if it has any and is shown. `None` if the
/// marks change what the template does, as when it tests how a message ends.
fn content_ends(jinja: &Jinja, chat: &Chat, text: &str) -> Option<Vec<Option<usize>>> {
    // Unicode keeps these for a program's own use.
    let mark = ('\u{fdd0}'..='\u{fdef}').find(|&mark| !text.contains(mark))?;
    let mut marked = chat.clone();
    for (at, Message { content, .. }) in marked.messages.iter_mut().enumerate() {
        // Templates trim messages and test whether they are empty.
        let end = content.trim_end().len();
        if end > 0 {
            content.insert_str(end, &format!("{mark}{at}{mark}"));
        }
    }
    let marked = jinja.render(&marked, false).ok()?;
    let (mut ends, mut rest) = (vec![None; chat.messages.len()], text);
    let mut pieces = marked.split(mark);
    while let Some(piece) = pieces.next() {
        rest = rest.strip_prefix(piece)?;
        if let Some(number) = pieces.next() {
            *ends.get_mut(number.parse::<usize>().ok()?)? = Some(text.len() - rest.len());
        }
    }
    rest.is_empty().then_some(ends)
}

fn common_prefix<'a>(a: &'a str, b: &str) -> &'a str {
    let same = a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count();
    &a[..a.floor_char_boundary(same)]
}
