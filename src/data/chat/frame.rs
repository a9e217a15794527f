//! What a template writes around an answer.

use super::message::{Chat, ChatMessage};
use super::samples::{
    self, ANSWER, ARGUMENT, LAST_ANSWER, LAST_QUESTION, QUESTION, RESULT, Samples, THOUGHT,
};
use crate::error::{Error, Result};

/// Renders a chat, with a generation prompt or without.
pub type Render<'a> = &'a dyn Fn(&Chat, bool) -> Result<String>;

/// The markers that open and close an answer in one template.
pub struct AnswerFrame {
    /// What opens an answer that follows a user's message.
    pub after_user: Opening,
    /// What opens an answer that follows a tool's result. None if the template has no tools.
    pub after_tool: Option<Opening>,
    /// What opens an answer with reasoning. It is needed where the usual header already says that
    /// no reasoning follows.
    pub before_reasoning: Option<Opening>,
    /// What closes the last answer of a chat, such as `<|im_end|>`.
    last_closing: Option<String>,
    /// The token after an earlier answer. It may be the one that starts the next turn.
    earlier_closing: Option<String>,
    /// What closes a tool call, such as `<|call|>`, if calls have a closing of their own.
    call_closing: Option<String>,
    /// Whether the earlier closing also stands within an answer, after its reasoning.
    closes_reasoning_too: bool,
}

/// The text before an answer. It belongs to the prompt, so it is not trained.
pub struct Opening {
    /// The start of the assistant's turn, such as `<|im_start|>assistant\n`.
    pub header: String,
    /// What the generation prompt has beyond that, such as `<think>\n`.
    pub prefill: String,
}

impl AnswerFrame {
    pub fn discover(render: Render, samples: &Samples, added_tokens: &[String]) -> Result<Self> {
        let markers = Markers(added_tokens);
        let whole = render(&samples.plain(4), false)?;
        let answered = between(&whole, QUESTION, Some(ANSWER))?;
        let after_user = Opening::discover(render, &samples.plain(1), QUESTION, answered)?;
        let last = between(&whole, LAST_ANSWER, None)?;
        let earlier = between(&whole, ANSWER, Some(LAST_QUESTION))?;
        let reasoned = render(&samples.with_reasoning()[0], false).unwrap_or_default();
        let after_reasoning = between(&reasoned, THOUGHT, Some(ANSWER)).unwrap_or_default();
        let closes_reasoning = |closing: &String| after_reasoning.contains(closing);

        let mut last_closing = markers.at_start(last);
        let mut earlier_closing = markers.at_start(earlier);
        // If the reasoning and the answer end in the same token, a further token ends the whole
        // turn.
        if last_closing.as_ref().is_some_and(closes_reasoning) {
            last_closing = markers.at_end(last);
            earlier_closing = None;
        }
        let to_reasoning = between(&reasoned, QUESTION, Some(THOUGHT));
        let before_reasoning = to_reasoning
            .and_then(|lead| Opening::discover(render, &samples.plain(1), QUESTION, lead));
        let mut frame = Self {
            after_user,
            after_tool: Self::discover_after_tool(render, samples).ok(),
            before_reasoning: before_reasoning.ok(),
            last_closing: last_closing.or(Some(last.trim().into())).filter(|it| !it.is_empty()),
            closes_reasoning_too: earlier_closing.as_ref().is_some_and(closes_reasoning),
            earlier_closing,
            call_closing: None,
        };
        frame.call_closing = frame.discover_call_closing(render, samples, markers).ok().flatten();
        Ok(frame)
    }

    fn discover_after_tool(render: Render, samples: &Samples) -> Result<Opening> {
        let whole = render(&samples.with_call(6), false)?;
        let answered = between(&whole, RESULT, Some(ANSWER))?;
        let mut opening = Opening::discover(render, &samples.with_call(3), RESULT, answered)?;
        // What follows a result may name its call, which differs from chat to chat.
        for name in [samples::CALL_ID, samples::FUNCTION] {
            if let Some((_, after_name)) = opening.header.rsplit_once(name) {
                opening.header = after_name.into();
            }
        }
        Ok(opening)
    }

    fn discover_call_closing(
        &self,
        render: Render,
        samples: &Samples,
        markers: Markers,
    ) -> Result<Option<String>> {
        let called = render(&samples.with_call(2), false)?;
        let ending = between(&called, ARGUMENT, None)?;
        match &self.last_closing {
            Some(closing) if ending.contains(closing) => Ok(None),
            Some(_) => Ok(markers.at_end(ending)),
            // This template has no closing token, so a turn ends where the next one starts.
            None => {
                let answered = render(&samples.with_call(3), false)?;
                let to_result = between(&answered, ARGUMENT, Some(RESULT))?;
                Ok(markers.at_start(&to_result[common_prefix(to_result, ending).len()..]))
            }
        }
    }

    /// The markers that may close this answer, the likeliest first.
    pub fn closings(&self, answer: &ChatMessage) -> impl Iterator<Item = &String> {
        let of_call = self.call_closing.iter().filter(|_| !answer.calls.is_empty());
        of_call.chain(&self.last_closing).chain(&self.earlier_closing)
    }

    /// The closings after which a model has nothing more to write.
    pub fn stops(&self) -> impl Iterator<Item = &String> {
        let earlier = self.earlier_closing.iter().filter(|_| !self.closes_reasoning_too);
        self.last_closing.iter().chain(earlier).chain(&self.call_closing)
    }
}

impl Opening {
    /// Finds an opening from the generation prompt. `chat` ends with a message whose text is
    /// `said`, and `answered` is what the template writes between that message and an answer to it.
    fn discover(render: Render, chat: &Chat, said: &str, answered: &str) -> Result<Self> {
        let asked = render(chat, false)?;
        let prompted = render(chat, true)?;
        let asked = between(&asked, said, None)?;
        let prompted = between(&prompted, said, None)?;
        // Some templates have no generation prompt. A space belongs to the answer's first token.
        let (lead, prefill) = match common_prefix(prompted, answered) {
            lead if prompted == asked || lead.is_empty() => (answered.trim_end_matches(' '), ""),
            lead => (lead, &prompted[lead.len()..]),
        };
        // The header leaves out the end of the previous turn, unless nothing would remain, because
        // an answer may also follow another answer.
        let own = lead.strip_prefix(asked).filter(|own| !own.trim().is_empty());
        Ok(Self { header: own.unwrap_or(lead).into(), prefill: prefill.into() })
    }
}

/// The tokenizer's added tokens.
#[derive(Clone, Copy)]
struct Markers<'a>(&'a [String]);

impl Markers<'_> {
    /// The longest added token that `text` starts with.
    fn at_start(self, text: &str) -> Option<String> {
        self.longest(|token| text.trim_start().starts_with(token))
    }

    /// The longest added token that `text` ends with, or else a final `<tag>`, which may take
    /// several tokens.
    fn at_end(self, text: &str) -> Option<String> {
        let text = text.trim_end();
        let tag = || text.rfind('<').filter(|_| text.ends_with('>')).map(|at| text[at..].into());
        self.longest(|token| text.ends_with(token)).or_else(tag)
    }

    fn longest(self, fits: impl Fn(&str) -> bool) -> Option<String> {
        self.0.iter().filter(|token| fits(token)).max_by_key(|token| token.len()).cloned()
    }
}

/// The text after `first`, up to `next` or the end.
fn between<'a>(text: &'a str, first: &str, next: Option<&str>) -> Result<&'a str> {
    let rest = text.split_once(first).map(|(_, rest)| rest);
    let found = match next {
        Some(next) => rest.and_then(|rest| Some(rest.split_once(next)?.0)),
        None => rest,
    };
    found.ok_or_else(|| Error::input("it leaves messages out"))
}

fn common_prefix<'a>(a: &'a str, b: &str) -> &'a str {
    let same = a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count();
    &a[..a.floor_char_boundary(same)]
}
