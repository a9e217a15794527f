//! Turns one row into tokens and labels, according to its form.

use std::ops::Range;

use serde_json::{Map, Value};

use super::chat::{Chat, ChatMessage, ChatRole, Rendered};
use super::columns::{REASONING, is_named};
use super::field_names::FieldName;
use super::fields::Fields;
use super::form::DataForm;
use super::notes::RowNotes;
use super::options::ReadOptions;
use super::row_form::{ALPACA, CHAT_FIELDS, COMPLETION, FORMS, PAIR, PAIR_IDS, RowForm};
use super::sequence::Sequence;
use super::tokenizer::Tokenizer;
use super::unused_fields::{self, RefusedField, TrainedContent, is_reasoning_switch};
use super::words::holds;
use super::{chunks, id_row};
use crate::error::{Error, Result};
use crate::setting::{COLUMNS, IGNORE_COLUMNS};

/// The largest rendered chat, which is about two million tokens. A chat is tokenized whole, which
/// takes a hundred times its size in memory.
const MAX_CHAT_BYTES: usize = 8 << 20;

/// A row's tokens, not yet cut to a length.
pub struct Row {
    pub kind: DataForm,
    /// The row's one sequence, several if the row is packed, or the two of a preference pair.
    pub sequences: Vec<Sequence>,
    pub notes: RowNotes,
    /// Set if an unread field could change what is trained. This stops the run even when bad rows
    /// are skipped.
    pub field_error: Option<Error>,
}

pub fn tokenize(json: &str, tokenizer: &Tokenizer, options: &ReadOptions) -> Result<Row> {
    let fields = Fields::parse(json, &options.columns)?;
    let mut reader = RowReader {
        fields: &fields,
        tokenizer,
        options,
        notes: RowNotes::default(),
        refused_fields: Vec::new(),
    };
    fields.ignored.iter().for_each(|name| reader.notes.note_unused(name));
    reader.notes.renamed_fields.extend(fields.renamed().map(String::from));
    let (kind, sequences) = reader.read()?;
    let field_error = unused_fields::refusal(&reader.refused_fields);
    Ok(Row { kind, sequences, notes: reader.notes, field_error })
}

/// Chooses the form in which to read a row. A pair comes first if it is preferred, and then a form
/// whose fields the user has named.
fn form_of(fields: &Fields, prefers_pairs: bool) -> Option<RowForm> {
    let fits = |form: &RowForm| {
        let has_a_value = form.fields().iter().any(|name| fields.has(name));
        // A `text` beside a `role` is one message of a chat, and not a document.
        let is_lone_message = *form == RowForm::Text && fields.has("role");
        has_a_value && form.is_complete(|name| fields.mentions(name)) && !is_lone_message
    };
    let is_asked_for = |form: &RowForm| form.fields().iter().any(|name| fields.is_asked_for(name));
    let mut fitting = RowForm::ALL.into_iter().filter(fits);
    // A chat beside two single messages is only their prompt.
    let is_preferred =
        |form: &RowForm| form.is_pair() && (prefers_pairs || fields.has_object("chosen"));
    let preferred = fitting.clone().find(is_preferred);
    preferred.or(fitting.clone().find(is_asked_for)).or(fitting.next())
}

/// Reads one row, and collects what has to be said about the fields that it does not use.
pub(super) struct RowReader<'a> {
    pub fields: &'a Fields<'a>,
    pub tokenizer: &'a Tokenizer,
    pub options: &'a ReadOptions,
    notes: RowNotes,
    refused_fields: Vec<RefusedField>,
}

/// A sequence, and the text that it was made from.
struct Tokenized {
    sequence: Sequence,
    text: String,
}

impl RowReader<'_> {
    fn read(&mut self) -> Result<(DataForm, Vec<Sequence>)> {
        let fields = self.fields;
        let form = form_of(fields, self.options.prefers_pairs).ok_or_else(|| no_form(fields))?;
        let (kind, mut sequence) = match form {
            RowForm::IdPair => return Ok((DataForm::IdPairs, self.id_pair()?)),
            RowForm::Pair => return self.pair(),
            RowForm::Ids => {
                let row = id_row::read(fields, self.options.vocab_size)?;
                self.check_unread(TrainedContent::Ids {
                    sequence: &row.padded,
                    is_masked: row.is_masked,
                });
                return Ok((DataForm::IdRows, row.unpack()));
            }
            RowForm::Chat => {
                let name = self.chat_field()?;
                let messages = self.messages(name)?;
                let last = messages.last().filter(|last| last.role == ChatRole::Assistant);
                let answer = last.map(|last| last.content.clone());
                let Tokenized { sequence, text } = self.chat(messages)?;
                self.check_unread(TrainedContent::Chat { text: &text, answer: answer.as_deref() });
                (if name == "messages" { DataForm::Messages } else { DataForm::ShareGpt }, sequence)
            }
            RowForm::Alpaca => (DataForm::Alpaca, self.alpaca()?),
            RowForm::Completion => (DataForm::Completions, self.completion()?),
            RowForm::Text => {
                let text = self.required("text")?;
                self.check_unread(TrainedContent::Document {
                    text: &text,
                    field: fields.name_in_file("text"),
                });
                (DataForm::TextRows, Sequence { ids: self.document(&text)?, labels: None })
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
                format!("this row has both `{a}` and `{b}`; name one with {IGNORE_COLUMNS}"),
            )),
            (name, _) => Ok(name),
        }
    }

    pub(super) fn required(&self, name: &str) -> Result<String> {
        self.fields.text(name)?.ok_or_else(|| {
            Error::input(format!("`{name}` has no value; fill it in, or remove the row"))
        })
    }

    fn optional(&self, name: &str) -> Result<Option<String>> {
        Ok(self.fields.text(name)?.filter(|text| !text.trim().is_empty()))
    }

    fn messages(&self, name: &str) -> Result<Vec<ChatMessage>> {
        let list = self.fields.list(name, "list of messages")?.unwrap_or_default();
        ChatMessage::list(name, list, &self.options.columns)
    }

    /// Tokenizes a document between the start and end tokens. Neither is added if the text has it
    /// already.
    fn document(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = chunks::encode_whole(text, self.tokenizer)?;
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

    fn chat(&mut self, messages: Vec<ChatMessage>) -> Result<Tokenized> {
        self.tokenizer.template()?;
        if messages.is_empty() {
            return Ok(Tokenized { sequence: Sequence::default(), text: String::new() });
        }
        let mut chat = self.complete(messages)?;
        for message in chat.messages.iter_mut().filter(|message| message.is_empty_answer()) {
            message.is_trained = false;
            self.notes.empty_answers += 1;
        }
        let rendered = self.render(&chat)?;
        let mut sequence = labelled(&rendered.text, &rendered.answers, self.tokenizer)?;
        // Some templates end a turn only by starting the next, or with plain text.
        let closings = rendered.closings.iter().filter_map(|text| self.tokenizer.added_id(text));
        sequence.end_with_one_of(&closings.chain(self.tokenizer.end()).collect::<Vec<_>>());
        Ok(Tokenized { sequence, text: rendered.text })
    }

    /// Puts a chat through the template, and checks the fields that have not reached its text.
    pub(super) fn render(&mut self, chat: &Chat) -> Result<Rendered> {
        let template = self.tokenizer.template()?;
        let rendered = template.render(chat, &self.options.columns)?;
        self.notes.dropped_reasoning += rendered.dropped_reasoning;
        for message in &chat.messages {
            message.ignored_fields.iter().for_each(|name| self.notes.note_unused(name));
            for (name, value) in message.extra_fields() {
                self.notes.note_unused(name);
                let trained = TrainedContent::Message { text: &rendered.text };
                self.refuse_field(name, unused_fields::check(name, value, None, trained));
            }
        }
        for (name, value) in chat.variables.iter().filter(|(name, _)| !template.mentions(name)) {
            self.notes.note_unused(name);
            let trained = TrainedContent::Message { text: &rendered.text };
            self.refuse_field(name, unused_fields::check_text(name, value, trained));
        }
        Ok(rendered)
    }

    /// Makes a chat of the messages and of what the row gives beside them: a system prompt,
    /// reasoning, tools and template variables.
    pub(super) fn complete(&mut self, mut messages: Vec<ChatMessage>) -> Result<Chat> {
        if messages[0].role != ChatRole::System {
            let system = self.optional("system")?;
            messages.splice(..0, system.map(|text| ChatMessage::new(ChatRole::System, text)));
        }
        let has_reasoning = |name: &&str| {
            self.fields.peek_text(name).is_some_and(|text| !is_reasoning_switch(&text))
        };
        let last = messages.last_mut().filter(|last| last.role == ChatRole::Assistant);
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
                [
                    ChatMessage::new(ChatRole::User, question),
                    ChatMessage::new(ChatRole::Assistant, answer),
                ]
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
        let turns = |name, role| {
            if is_list(name) {
                self.messages(name)
            } else {
                Ok(vec![ChatMessage::new(role, self.required(name)?)])
            }
        };
        let mut messages = turns("prompt", ChatRole::User)?;
        let question = messages.last().map(|last| last.content.clone()).unwrap_or_default();
        let completion = turns("completion", ChatRole::Assistant)?;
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

    /// Joins a prompt and its answer between the start and end tokens, for a model without a chat
    /// template.
    fn plain(&mut self, prompt: &str, answer: &str) -> Result<Tokenized> {
        let text = [&self.plain_system()?, prompt, answer].concat();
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

    /// What the row's system prompt puts before a text that gets no chat template.
    pub(super) fn plain_system(&self) -> Result<String> {
        Ok(self.optional("system")?.map_or(String::new(), |system| system + "\n\n"))
    }

    /// If the row ends in a marker that will not stop the trained model, appends a token that will.
    fn end_with_fixed_stop(&self, sequence: &mut Sequence) {
        let is_stop = |at: usize| self.tokenizer.is_added_or_end(sequence.ids[at]);
        if sequence.last_trained().is_some_and(is_stop) {
            sequence.end_with_one_of(&self.options.fixed_stops);
        }
    }

    fn check_beside_pair(&mut self, names: [&str; 2], question: &str, answer: &str, text: &str) {
        let fields = self.fields;
        let fields = names.map(|name| fields.name_in_file(name));
        self.check_unread(TrainedContent::Pair { question, answer, text, fields });
    }

    /// [`check_unread`](Self::check_unread) for a preference pair, whose data sets also have fields
    /// such as `chosen_model` and `rejected_response`, or the chosen chat once more.
    pub(super) fn check_beside_preference(&mut self, trained: TrainedContent) {
        let fields = self.fields;
        let chosen = fields.peek("chosen");
        for (name, json) in fields.unread() {
            let field = FieldName::new(name);
            if field.is_half_of_a_pair() && !field.is_setting() || Some(json) == chosen {
                self.notes.note_unused(fields.name_in_file(name));
                fields.mark_as_read(name);
            } else if let TrainedContent::Pair { text, .. } = trained
                && field.is_question()
                && !fields.has("prompt")
                && fields.peek_text(name).is_some_and(|question| !holds(text, &question))
            {
                let in_file = fields.name_in_file(name);
                let reason = format!(
                    "holds a prompt that the model would not see. Read it with {COLUMNS} prompt={in_file}"
                );
                self.refuse_field(in_file, Some(reason));
                fields.mark_as_read(name);
            }
        }
        self.check_unread(trained);
    }

    /// Notes each field that the row's form has not read, and refuses those that could change what
    /// is trained.
    fn check_unread(&mut self, trained: TrainedContent) {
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
            self.refuse_field(
                in_file,
                by_own_name.or_else(|| fields.is_asked_for(name).then(by_given_name)?),
            );
        }
    }

    fn refuse_field(&mut self, field: &str, reason: Option<String>) {
        if let Some(reason) = reason {
            self.refused_fields.push(RefusedField { field: field.into(), reason });
        }
    }
}

fn no_form(fields: &Fields) -> Error {
    let names: Vec<_> = fields.names().take(12).collect();
    let mut pairs =
        [PAIR, PAIR_IDS, ALPACA, COMPLETION].into_iter().flat_map(|[a, b]| [(a, b), (b, a)]);
    Error::input(if let Some((given, missing)) = pairs.find(|(given, _)| fields.has(given)) {
        format!(
            "this row has `{given}` but no `{missing}` (its fields are {names:?}); name that field \
             with {COLUMNS} {missing}=NAME, or remove the row"
        )
    } else if fields.has("role") || fields.has("from") {
        "this row is one message of a chat; give each whole chat as {\"messages\": [...]}".into()
    } else {
        format!(
            "this row has no value for {FORMS} (its fields are {names:?}); say which to read, as \
             in {COLUMNS} prompt=question,completion=answer, or remove the row"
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
