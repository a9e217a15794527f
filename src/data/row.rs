//! What one row asks to be trained on.

use std::ops::Range;

use super::chat::{Chat, Message, Role};
use super::fields::{ALPACA, CHAT_FIELDS, COMPLETION, FORMS, Fields};
use super::store::{Kind, Sequence};
use super::tokenizer::Tokenizer;
use super::{id_row, pieces};
use crate::error::{Error, Result};

/// About two million tokens. A chat is tokenized whole, in a hundred times its size of memory.
const MAX_CHAT_BYTES: usize = 8 << 20;

/// The kind of a row and all its tokens, not yet cut to a length.
pub fn tokenize(json: &str, tokenizer: &Tokenizer, vocab_size: usize) -> Result<(Kind, Sequence)> {
    let fields = Fields::parse(json)?;
    if fields.has("input_ids") {
        return Ok((Kind::IdRows, id_row::read(&fields, vocab_size)?));
    }
    // A `text` beside another form is as a rule its rendering for some other model.
    let has_pair = |pair: [&str; 2]| {
        pair.iter().all(|name| fields.mentions(name)) && pair.iter().any(|name| fields.has(name))
    };
    let (kind, sequence) = if let Some(name) = chat_field(&fields)? {
        let kind = if name == "messages" { Kind::Messages } else { Kind::ShareGpt };
        (kind, from_chat(messages(&fields, name)?, &fields, tokenizer)?)
    } else if has_pair(ALPACA) {
        (Kind::Alpaca, from_alpaca(&fields, tokenizer)?)
    } else if has_pair(COMPLETION) {
        (Kind::Completions, from_completion(&fields, tokenizer)?)
    } else if let Some(text) = fields.text("text")?.filter(|_| !fields.has("role")) {
        (Kind::TextRows, Sequence { ids: from_text(&text, tokenizer)?, labels: None })
    } else {
        return Err(no_form(&fields));
    };
    tokenizer.check_vocabulary(&sequence.ids, vocab_size)?;
    Ok((kind, sequence))
}

fn chat_field(fields: &Fields) -> Result<Option<&'static str>> {
    let mut names = CHAT_FIELDS.into_iter().filter(|name| fields.has(name));
    match (names.next(), names.next()) {
        (Some(a), Some(b)) if fields.get(a)? != fields.get(b)? => {
            Err(Error::input(format!("this row has both `{a}` and `{b}`; remove one of them")))
        }
        (name, _) => Ok(name),
    }
}

fn no_form(fields: &Fields) -> Error {
    let names: Vec<_> = fields.names().take(12).collect();
    let mut pairs = [ALPACA, COMPLETION].into_iter().flat_map(|[a, b]| [(a, b), (b, a)]);
    Error::input(if let Some((given, missing)) = pairs.find(|(given, _)| fields.has(given)) {
        format!(
            "this row has `{given}` but no `{missing}` (its fields are {names:?}); add or rename \
             that field, or remove the row"
        )
    } else if fields.has("role") || fields.has("from") {
        "this row is one message of a chat; give each whole chat as {\"messages\": [...]}".into()
    } else {
        format!(
            "this row has no value for {FORMS} (its fields are {names:?}); put what should be \
             trained under those names, or remove the row"
        )
    })
}

fn required(fields: &Fields, name: &str) -> Result<String> {
    let missing = || Error::input(format!("`{name}` has no value; fill it in, or remove the row"));
    fields.text(name)?.ok_or_else(missing)
}

fn optional(fields: &Fields, name: &str) -> Result<Option<String>> {
    Ok(fields.text(name)?.filter(|text| !text.trim().is_empty()))
}

fn messages(fields: &Fields, name: &str) -> Result<Vec<Message>> {
    Message::list(name, fields.list(name, "list of messages")?.unwrap_or_default())
}

/// A whole document: between the start and end tokens, unless it spells them out itself.
fn from_text(text: &str, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
    let mut ids = pieces::encode_whole(text, tokenizer)?;
    // Framing an empty row would teach the model to stop before it has said anything.
    if ids.is_empty() {
        return Ok(ids);
    }
    if !ids.starts_with(tokenizer.start()) {
        ids.splice(..0, tokenizer.start().iter().copied());
    }
    let last = ids.last().copied();
    ids.extend(tokenizer.end().filter(|&end| Some(end) != last));
    Ok(ids)
}

fn from_chat(
    mut messages: Vec<Message>,
    fields: &Fields,
    tokenizer: &Tokenizer,
) -> Result<Sequence> {
    let template = tokenizer.template()?;
    let Some(first) = messages.first() else {
        return Ok(Sequence { ids: Vec::new(), labels: None });
    };
    if first.role != Role::System {
        messages
            .splice(..0, optional(fields, "system")?.map(|text| Message::new(Role::System, text)));
    }
    let tools = fields.list::<Vec<serde_json::Value>>("tools", "list of functions")?;
    let tools = tools.filter(|tools| !tools.is_empty()).map(Into::into);
    let (text, answers) = template.render(&Chat { messages, tools })?;
    labelled(&text, &answers, tokenizer)
}

fn from_alpaca(fields: &Fields, tokenizer: &Tokenizer) -> Result<Sequence> {
    let (instruction, output) = (required(fields, "instruction")?, required(fields, "output")?);
    let input = optional(fields, "input")?;
    let history = fields.list::<Vec<(String, String)>>("history", "list of pairs of strings")?;
    let mut turns = history.unwrap_or_default();
    if !tokenizer.has_chat_template() && turns.is_empty() {
        return from_plain(
            &alpaca_prompt(&instruction, input.as_deref()),
            &output,
            fields,
            tokenizer,
        );
    }
    let question = [instruction].into_iter().chain(input).collect::<Vec<_>>().join("\n\n");
    turns.push((question, output));
    let messages = turns.into_iter().flat_map(|(question, answer)| {
        [Message::new(Role::User, question), Message::new(Role::Assistant, answer)]
    });
    from_chat(messages.collect(), fields, tokenizer)
}

/// The wording of Stanford Alpaca, which other tools use to prompt such a model.
fn alpaca_prompt(instruction: &str, input: Option<&str>) -> String {
    let (paired, input) = match input {
        Some(input) => (
            ", paired with an input that provides further context",
            format!("### Input:\n{input}\n\n"),
        ),
        None => ("", String::new()),
    };
    format!(
        "Below is an instruction that describes a task{paired}. Write a response that \
         appropriately completes the request.\n\n### Instruction:\n{instruction}\n\n{input}\
         ### Response:\n"
    )
}

fn from_completion(fields: &Fields, tokenizer: &Tokenizer) -> Result<Sequence> {
    // After a prompt in words, text that looks like messages is what the model should write.
    let is_list =
        |name| fields.has_list(name) || fields.has_messages("prompt") && fields.has_messages(name);
    if !tokenizer.has_chat_template() && !COMPLETION.into_iter().any(is_list) {
        let (prompt, completion) = (required(fields, "prompt")?, required(fields, "completion")?);
        return from_plain(&prompt, &completion, fields, tokenizer);
    }
    let turns = |name, role| match is_list(name) {
        true => messages(fields, name),
        false => Ok(vec![Message::new(role, required(fields, name)?)]),
    };
    let mut messages = turns("prompt", Role::User)?;
    messages.iter_mut().for_each(|message| message.is_trained = false);
    messages.extend(turns("completion", Role::Assistant)?);
    from_chat(messages, fields, tokenizer)
}

/// For a model without a template: the two texts joined, between the start and end tokens.
fn from_plain(
    prompt: &str,
    answer: &str,
    fields: &Fields,
    tokenizer: &Tokenizer,
) -> Result<Sequence> {
    let system = optional(fields, "system")?.map_or(String::new(), |system| system + "\n\n");
    let text = [&system, prompt, answer].concat();
    let answer = text.len() - answer.len()..text.len();
    let Sequence { mut ids, labels } = labelled(&text, &[answer], tokenizer)?;
    let mut labels = labels.unwrap_or_default();
    if !ids.starts_with(tokenizer.start()) {
        ids.splice(..0, tokenizer.start().iter().copied());
        labels.splice(..0, tokenizer.start().iter().map(|_| None));
    }
    if let Some(end) = tokenizer.end().filter(|&end| labels.last() != Some(&Some(end))) {
        ids.push(end);
        labels.push(Some(end));
    }
    Ok(Sequence { ids, labels: Some(labels) })
}

/// Tokenizes the text whole, as a prompt will be, and trains each token that reaches into an answer.
fn labelled(text: &str, answers: &[Range<usize>], tokenizer: &Tokenizer) -> Result<Sequence> {
    if text.len() > MAX_CHAT_BYTES {
        let limit = MAX_CHAT_BYTES >> 20;
        return Err(Error::input(format!(
            "this chat is larger than the limit of {limit} MiB; split it into several"
        )));
    }
    let label = |(id, bytes): (u32, Range<usize>)| {
        let next = answers.get(answers.partition_point(|answer| answer.end <= bytes.start));
        let is_trained = next.is_some_and(|answer| answer.start < bytes.end && !answer.is_empty());
        (id, is_trained.then_some(id))
    };
    let (ids, labels) = tokenizer.encode_with_bytes(text)?.into_iter().map(label).unzip();
    Ok(Sequence { ids, labels: Some(labels) })
}
