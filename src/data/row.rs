//! What one row asks to be trained on.

use std::ops::Range;

use serde_json::{Map, Value};

use super::chat::{Chat, Message, Role};
use super::columns::{ALPACA, CHAT_FIELDS, COMPLETION, FORMS, REASONING, is_named};
use super::fields::Fields;
use super::notes::Notes;
use super::options::ReadOptions;
use super::store::{Kind, Sequence};
use super::tokenizer::Tokenizer;
use super::unused_fields::{self, ADVICE_FOR_PAIRS, Objection, Trained, is_reasoning_switch};
use super::{id_row, pieces};
use crate::error::{Error, Result};

/// About two million tokens. A chat is tokenized whole, in a hundred times its size of memory.
const MAX_CHAT_BYTES: usize = 8 << 20;

/// A row's tokens, not yet cut to a length.
pub struct Row {
    pub kind: Kind,
    /// One, unless the row is packed from several.
    pub sequences: Vec<Sequence>,
    pub notes: Notes,
    /// Why one of its fields cannot be passed over. Leaving the row out does not settle that.
    pub unsettled: Option<Error>,
}

pub fn tokenize(json: &str, tokenizer: &Tokenizer, options: &ReadOptions) -> Result<Row> {
    let fields = Fields::parse(json, &options.columns)?;
    let mut reader = RowReader {
        fields: &fields,
        tokenizer,
        options,
        notes: Notes::default(),
        objections: Vec::new(),
    };
    fields.ignored.iter().for_each(|name| reader.notes.note_unused(name));
    reader.notes.renamed_fields.extend(fields.renamed().map(String::from));
    let (kind, sequences) = reader.read()?;
    let unsettled = unused_fields::refusal(&reader.objections);
    Ok(Row { kind, sequences, notes: reader.notes, unsettled })
}

/// The ways in which a row can hold an example. The first that it fits is taken.
#[derive(Clone, Copy)]
enum RowForm {
    Ids,
    Chat,
    Alpaca,
    Completion,
    Text,
}

impl RowForm {
    /// One whose fields the user has named comes before all others.
    fn of(fields: &Fields) -> Option<Self> {
        let all = [Self::Ids, Self::Chat, Self::Alpaca, Self::Completion, Self::Text];
        let mut fitting = all.into_iter().filter(|form| form.fits(fields));
        let is_asked_for = |form: &Self| form.fields().iter().any(|name| fields.is_asked_for(name));
        fitting.clone().find(is_asked_for).or(fitting.next())
    }

    fn fields(self) -> &'static [&'static str] {
        match self {
            Self::Ids => &["input_ids"],
            Self::Chat => &CHAT_FIELDS,
            Self::Alpaca => &ALPACA,
            Self::Completion => &COMPLETION,
            Self::Text => &["text"],
        }
    }

    fn fits(self, fields: &Fields) -> bool {
        let has_any = self.fields().iter().any(|name| fields.has(name));
        match self {
            Self::Ids | Self::Chat => has_any,
            Self::Alpaca | Self::Completion => {
                has_any && self.fields().iter().all(|name| fields.mentions(name))
            }
            Self::Text => has_any && !fields.has("role"),
        }
    }
}

struct RowReader<'a> {
    fields: &'a Fields<'a>,
    tokenizer: &'a Tokenizer,
    options: &'a ReadOptions,
    notes: Notes,
    objections: Vec<Objection>,
}

/// A sequence, and the text that it was made from.
struct Tokenized {
    sequence: Sequence,
    text: String,
}

impl RowReader<'_> {
    fn read(&mut self) -> Result<(Kind, Vec<Sequence>)> {
        let fields = self.fields;
        let (kind, mut sequence) = match RowForm::of(fields).ok_or_else(|| no_form(fields))? {
            RowForm::Ids => {
                let row = id_row::read(fields, self.options.vocab_size)?;
                self.check_unread(Trained::Ids { sequence: &row.padded, is_masked: row.is_masked });
                return Ok((Kind::IdRows, row.unpack()));
            }
            RowForm::Chat => {
                let name = self.chat_field()?;
                let messages = self.messages(name)?;
                let last = messages.last().filter(|last| last.role == Role::Assistant);
                let answer = last.map(|last| last.content.clone());
                let Tokenized { sequence, text } = self.chat(messages)?;
                self.check_unread(Trained::Chat { text: &text, answer: answer.as_deref() });
                (if name == "messages" { Kind::Messages } else { Kind::ShareGpt }, sequence)
            }
            RowForm::Alpaca => (Kind::Alpaca, self.alpaca()?),
            RowForm::Completion => (Kind::Completions, self.completion()?),
            RowForm::Text => {
                let text = self.required("text")?;
                self.check_unread(Trained::Document {
                    text: &text,
                    field: fields.name_in_file("text"),
                });
                (Kind::TextRows, Sequence { ids: self.document(&text)?, labels: None })
            }
        };
        self.end_with_fixed_stop(&mut sequence);
        self.tokenizer.check_vocabulary(&sequence.ids, self.options.vocab_size)?;
        Ok((kind, vec![sequence]))
    }

    fn chat_field(&self) -> Result<&'static str> {
        let mut names = CHAT_FIELDS.into_iter().filter(|name| self.fields.has(name));
        match (names.next().expect("the row is a chat"), names.next()) {
            (a, Some(b)) if self.fields.get(a)? != self.fields.get(b)? => Err(Error::input(
                format!("this row has both `{a}` and `{b}`; name one with --ignore-columns"),
            )),
            (name, _) => Ok(name),
        }
    }

    fn required(&self, name: &str) -> Result<String> {
        self.fields.text(name)?.ok_or_else(|| {
            Error::input(format!("`{name}` has no value; fill it in, or remove the row"))
        })
    }

    fn optional(&self, name: &str) -> Result<Option<String>> {
        Ok(self.fields.text(name)?.filter(|text| !text.trim().is_empty()))
    }

    fn messages(&self, name: &str) -> Result<Vec<Message>> {
        let list = self.fields.list(name, "list of messages")?.unwrap_or_default();
        Message::list(name, list, &self.options.columns)
    }

    /// A whole document: between the start and end tokens, unless it spells them out itself.
    fn document(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = pieces::encode_whole(text, self.tokenizer)?;
        // Framing an empty row would teach the model to stop before it has said anything.
        if ids.is_empty() {
            return Ok(ids);
        }
        if !ids.starts_with(self.tokenizer.start()) {
            ids.splice(..0, self.tokenizer.start().iter().copied());
        }
        let last = ids.last().copied();
        ids.extend(self.tokenizer.end().filter(|&end| Some(end) != last));
        Ok(ids)
    }

    fn chat(&mut self, messages: Vec<Message>) -> Result<Tokenized> {
        let template = self.tokenizer.template()?;
        if messages.is_empty() {
            return Ok(Tokenized { sequence: Sequence::default(), text: String::new() });
        }
        let mut chat = self.complete(messages)?;
        for message in chat.messages.iter_mut().filter(|message| message.is_empty_answer()) {
            message.is_trained = false;
            self.notes.empty_answers += 1;
        }
        let rendered = template.render(&chat, &self.options.columns)?;
        self.notes.dropped_reasoning += rendered.dropped_reasoning;
        for message in &chat.messages {
            message.ignored_fields.iter().for_each(|name| self.notes.note_unused(name));
            for (name, value) in message.extra_fields() {
                self.notes.note_unused(name);
                let trained = Trained::Message { text: &rendered.text };
                self.object(name, unused_fields::check(name, value, None, trained));
            }
        }
        for (name, value) in chat.variables.iter().filter(|(name, _)| !template.mentions(name)) {
            self.notes.note_unused(name);
            let trained = Trained::Message { text: &rendered.text };
            self.object(name, unused_fields::check_text(name, value, trained));
        }
        let mut sequence = labelled(&rendered.text, &rendered.answers, self.tokenizer)?;
        // Some templates end a turn only by starting the next, or with plain text.
        let closings = rendered.closings.iter().filter_map(|text| self.tokenizer.added_id(text));
        sequence.end_with_one_of(&closings.chain(self.tokenizer.end()).collect::<Vec<_>>());
        Ok(Tokenized { sequence, text: rendered.text })
    }

    /// Adds what the row gives beside its messages.
    fn complete(&mut self, mut messages: Vec<Message>) -> Result<Chat> {
        if messages[0].role != Role::System {
            let system = self.optional("system")?;
            messages.splice(..0, system.map(|text| Message::new(Role::System, text)));
        }
        let has_reasoning = |name: &&str| {
            self.fields.peek_text(name).is_some_and(|text| !is_reasoning_switch(&text))
        };
        let last = messages.last_mut().filter(|last| last.role == Role::Assistant);
        if let Some(last) = last.filter(|last| last.reasoning_text().is_none())
            && let Some(name) = REASONING.into_iter().find(has_reasoning)
        {
            last.reasoning = self.optional(name)?;
        }
        let tools = self.fields.list("tools", "list of functions")?.unwrap_or_default();
        let variables: Option<Map<_, _>> =
            self.fields.list("chat_template_kwargs", "JSON object")?;
        let (ignored, variables): (Map<_, _>, _) = variables
            .into_iter()
            .flatten()
            .partition(|(name, _)| self.options.columns.ignores(name));
        ignored.keys().for_each(|name| self.notes.note_unused(name));
        Chat::new(messages, tools, variables)
    }

    fn alpaca(&mut self) -> Result<Sequence> {
        let instruction = self.required("instruction")?;
        let output = self.required("output")?;
        let input = self.optional("input")?;
        let history = self.fields.list("history", "list of pairs of strings")?;
        let mut turns: Vec<(String, String)> = history.unwrap_or_default();
        let tokenized = if !self.tokenizer.has_chat_template() && turns.is_empty() {
            self.plain(&alpaca_prompt(&instruction, input.as_deref()), &output)?
        } else {
            let question: Vec<_> = [instruction.clone()].into_iter().chain(input).collect();
            turns.push((question.join("\n\n"), output.clone()));
            let messages = turns.into_iter().flat_map(|(question, answer)| {
                [Message::new(Role::User, question), Message::new(Role::Assistant, answer)]
            });
            self.chat(messages.collect())?
        };
        self.check_beside_pair(ALPACA, &instruction, &output, &tokenized.text);
        Ok(tokenized.sequence)
    }

    fn completion(&mut self) -> Result<Sequence> {
        let fields = self.fields;
        // After a prompt in words, text that looks like messages is what the model should write.
        let is_list = |name| {
            fields.has_list(name) || fields.has_messages("prompt") && fields.has_messages(name)
        };
        let turns = |name, role| match is_list(name) {
            true => self.messages(name),
            false => Ok(vec![Message::new(role, self.required(name)?)]),
        };
        let mut messages = turns("prompt", Role::User)?;
        let question = messages.last().map(|last| last.content.clone()).unwrap_or_default();
        let completion = turns("completion", Role::Assistant)?;
        let answer = completion.last().map(|last| last.content.clone()).unwrap_or_default();
        let tokenized = if self.tokenizer.has_chat_template() || COMPLETION.into_iter().any(is_list)
        {
            messages.iter_mut().for_each(|message| message.is_trained = false);
            messages.extend(completion);
            self.chat(messages)?
        } else {
            self.plain(&question, &answer)?
        };
        self.check_beside_pair(COMPLETION, &question, &answer, &tokenized.text);
        Ok(tokenized.sequence)
    }

    /// For a model without a template: the two texts joined, between the start and end tokens.
    fn plain(&mut self, prompt: &str, answer: &str) -> Result<Tokenized> {
        let system = self.optional("system")?.map_or(String::new(), |system| system + "\n\n");
        let text = [&system, prompt, answer].concat();
        let answer_bytes = text.len() - answer.len()..text.len();
        let is_empty = answer.trim().is_empty();
        self.notes.empty_answers += u64::from(is_empty);
        let answers = (!is_empty).then_some(answer_bytes);
        let mut sequence = labelled(&text, answers.as_slice(), self.tokenizer)?;
        let start = self.tokenizer.start();
        if !sequence.ids.starts_with(start) {
            sequence.ids.splice(..0, start.iter().copied());
            if let Some(labels) = &mut sequence.labels {
                labels.splice(..0, start.iter().map(|_| None));
            }
        }
        sequence.end_with_one_of(self.tokenizer.end().as_slice());
        Ok(Tokenized { sequence, text })
    }

    /// Where the token that ends the row will not stop the model, one that will must follow it.
    fn end_with_fixed_stop(&self, sequence: &mut Sequence) {
        let is_stop = |at: usize| self.tokenizer.is_added_or_end(sequence.ids[at]);
        if sequence.last_trained().is_some_and(is_stop) {
            sequence.end_with_one_of(&self.options.fixed_stops);
        }
    }

    fn check_beside_pair(&mut self, names: [&str; 2], question: &str, answer: &str, text: &str) {
        let fields = self.fields;
        let fields = names.map(|name| fields.name_in_file(name));
        self.check_unread(Trained::Pair { question, answer, text, fields });
    }

    /// Accounts for the row's fields that its form has not read.
    fn check_unread(&mut self, trained: Trained) {
        let fields = self.fields;
        // A number beyond f64 is the only JSON that gets this far and does not parse.
        let parse = |json| serde_json::from_str(json).unwrap_or(Value::Null);
        let chosen = fields.unread().find(|(name, _)| is_named(name, "chosen"));
        let chosen = chosen.map(|(_, json)| parse(json));
        for (name, json) in fields.unread() {
            let in_file = fields.name_in_file(name);
            let by_own_name = unused_fields::check(in_file, &parse(json), chosen.as_ref(), trained);
            let by_given_name = || {
                unused_fields::check(name, &parse(json), None, trained).map(|_| {
                    format!("is to be read as `{name}`, which rows of this form do not have")
                })
            };
            self.notes.note_unused(in_file);
            self.object(
                in_file,
                by_own_name.or_else(|| fields.is_asked_for(name).then(by_given_name)?),
            );
        }
    }

    fn object(&mut self, field: &str, reason: Option<String>) {
        self.objections.extend(reason.map(|reason| Objection { field: field.into(), reason }));
    }
}

fn no_form(fields: &Fields) -> Error {
    let names: Vec<_> = fields.names().take(12).collect();
    let mut pairs = [ALPACA, COMPLETION].into_iter().flat_map(|[a, b]| [(a, b), (b, a)]);
    Error::input(if fields.has("chosen") && fields.has("rejected") {
        format!("this row is a preference pair. {ADVICE_FOR_PAIRS}, and --ignore-columns rejected")
    } else if let Some((given, missing)) = pairs.find(|(given, _)| fields.has(given)) {
        format!(
            "this row has `{given}` but no `{missing}` (its fields are {names:?}); name that field \
             with --columns {missing}=NAME, or remove the row"
        )
    } else if fields.has("role") || fields.has("from") {
        "this row is one message of a chat; give each whole chat as {\"messages\": [...]}".into()
    } else {
        format!(
            "this row has no value for {FORMS} (its fields are {names:?}); say which to read, as \
             in --columns prompt=question,completion=answer, or remove the row"
        )
    })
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
