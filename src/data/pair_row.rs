//! A row that holds a preference pair, tokenized as TRL's `DPOTrainer` does it.

use serde_json::Value;

use super::chat::{Chat, ChatMessage, ChatRole};
use super::fields::Fields;
use super::form::DataForm;
use super::id_row::ids_in;
use super::row::RowReader;
use super::row_form::{CHAT_FIELDS, PAIR, PAIR_IDS};
use super::sequence::Sequence;
use super::unused_fields::TrainedContent;
use super::words::holds;
use crate::error::{Error, Result};
use crate::setting::{COLUMNS, IGNORE_COLUMNS};

/// A prompt and its two completions, the chosen one first. They are ids, characters or messages.
struct Pair<T> {
    prompt: Vec<T>,
    completions: [Vec<T>; 2],
}

impl<T: Clone + PartialEq> Pair<T> {
    /// Takes the first `length` items of two `wholes` as their prompt.
    fn split_at(length: usize, wholes: [Vec<T>; 2]) -> Self {
        let prompt = wholes[0][..length].to_vec();
        Self { prompt, completions: wholes.map(|whole| whole[length..].to_vec()) }
    }

    /// For a row without a prompt: that is all that the two share at their start. Each keeps at
    /// least its last item, and a `space` just before they part.
    fn with_implicit_prompt(wholes: [Vec<T>; 2], space: Option<T>) -> Self {
        let [chosen, rejected] = &wholes;
        let shared = shared_start(chosen, rejected);
        let is_all_shared = shared == chosen.len().min(rejected.len());
        let gives_one_back = is_all_shared || chosen[..shared].last() == space.as_ref();
        Self::split_at(shared.saturating_sub(gives_one_back.into()), wholes)
    }
}

impl Pair<u32> {
    /// From the ids of the prompt alone, and of the prompt with each completion. Tokens may merge
    /// across the prompt's end, so the completions start where either first differs from it.
    fn from_tokenized(prompt: &[u32], wholes: [Vec<u32>; 2]) -> Self {
        let [chosen, rejected] = wholes.each_ref().map(|whole| shared_start(prompt, whole));
        Self::split_at(chosen.min(rejected), wholes)
    }

    fn into_sequences(self) -> Vec<Sequence> {
        let sequence = |completion: &Vec<u32>| {
            let labels =
                self.prompt.iter().map(|_| None).chain(completion.iter().copied().map(Some));
            Sequence {
                ids: [&self.prompt[..], completion].concat(),
                labels: Some(labels.collect()),
            }
        };
        self.completions.iter().map(sequence).collect()
    }
}

fn shared_start<T: PartialEq>(a: &[T], b: &[T]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

/// `read` for the chosen side, and then for the rejected one.
fn both<S, T>(sides: [S; 2], mut read: impl FnMut(S) -> Result<T>) -> Result<[T; 2]> {
    let [chosen, rejected] = sides;
    Ok([read(chosen)?, read(rejected)?])
}

/// The field that holds the prompt. LLaMA-Factory has a chat there, and one message on each side.
fn prompt_field(fields: &Fields) -> Option<&'static str> {
    let chats = CHAT_FIELDS.into_iter().filter(|_| fields.has_object("chosen"));
    ["prompt"].into_iter().chain(chats).find(|name| fields.has(name))
}

impl RowReader<'_> {
    /// The chosen sequence and the rejected one, from text or from messages.
    pub(super) fn pair(&mut self) -> Result<(DataForm, Vec<Sequence>)> {
        let mut names = PAIR.into_iter().chain(prompt_field(self.fields));
        let (kind, pair) = if names.any(|name| self.fields.has_messages(name)) {
            (DataForm::ChatPairs, self.chat_pair()?)
        } else {
            (DataForm::TextPairs, self.text_pair()?)
        };
        let sequences = pair.into_sequences();
        for Sequence { ids, .. } in &sequences {
            self.tokenizer.check_vocabulary(ids, self.options.vocab_size)?;
        }
        Ok((kind, sequences))
    }

    pub(super) fn id_pair(&mut self) -> Result<Vec<Sequence>> {
        let ids = |name| ids_in(self.fields, name, self.options.vocab_size);
        let completions = both(PAIR_IDS, |name| ids(name)?.ok_or_else(|| no_value(name)))?;
        let sequences = match ids("prompt_ids")? {
            Some(prompt) => Pair { prompt, completions }.into_sequences(),
            None => Pair::with_implicit_prompt(completions, None).into_sequences(),
        };
        self.check_beside_preference(TrainedContent::Ids {
            sequence: &sequences[0],
            is_masked: true,
        });
        Ok(sequences)
    }

    /// Text gets no chat template, whether or not the model has one.
    fn text_pair(&mut self) -> Result<Pair<u32>> {
        let sides = both(PAIR, |name| Ok(self.required(name)?.chars().collect::<Vec<_>>()))?;
        let Pair { prompt, completions } = match self.fields.text("prompt")? {
            Some(prompt) => Pair { prompt: prompt.chars().collect(), completions: sides },
            None => Pair::with_implicit_prompt(sides, Some(' ')),
        };
        let question = String::from_iter(prompt);
        let answers = completions.map(String::from_iter);
        let prompt = self.plain_system()? + &question;
        let wholes =
            both(answers.each_ref(), |answer| self.ended_ids(&format!("{prompt}{answer}")))?;

        let text = &[&*prompt, &answers[0], "\n", &answers[1]].concat();
        let fields = ["prompt", "chosen"];
        self.check_beside_preference(TrainedContent::Pair {
            question: &question,
            answer: &answers[0],
            text,
            fields,
        });
        Ok(Pair::from_tokenized(&self.opened_ids(&prompt)?, wholes))
    }

    /// The ids of `text`, after the start token unless it spells that out.
    fn opened_ids(&self, text: &str) -> Result<Vec<u32>> {
        let start = self.tokenizer.decode(self.tokenizer.start())?;
        if !start.is_empty() && text.starts_with(&start) {
            self.tokenizer.encode(text)
        } else {
            self.tokenizer.encode_prompt(text)
        }
    }

    /// The same, and then the end token unless the text ends in it.
    fn ended_ids(&self, text: &str) -> Result<Vec<u32>> {
        let Some(end) = self.tokenizer.end() else { return self.opened_ids(text) };
        let spelled = self.tokenizer.decode(&[end])?;
        if self.tokenizer.added_id(&spelled) != Some(end) {
            return Ok([self.opened_ids(text)?, vec![end]].concat());
        }
        // It goes through the tokenizer, since it may swallow the space before it.
        self.opened_ids(&[text.strip_suffix(&spelled).unwrap_or(text), &spelled].concat())
    }

    /// A completion is all that the template writes after the prompt and its opening of an answer.
    fn chat_pair(&mut self) -> Result<Pair<u32>> {
        let Pair { prompt, completions } = self.messages_of_pair()?;
        let parse = |name, list| ChatMessage::list(name, Value::Array(list), &self.options.columns);
        let mut prompt = parse("prompt", prompt)?;
        let [chosen, rejected] = completions;
        let completions = [parse("chosen", chosen)?, parse("rejected", rejected)?];
        let mut of_completions = completions.iter().flatten();
        if of_completions.any(|message| message.role == ChatRole::Assistant && !message.is_trained)
        {
            return Err(Error::input(
                "an answer of this pair is marked as not trained, but all of a completion counts; \
                 move it into the prompt",
            ));
        }
        let answer = completions[0].last().map(|last| last.content.clone());
        prompt.iter_mut().for_each(|message| message.is_trained = false);
        let prompt = self.complete(prompt)?;

        let texts = both(completions, |completion| {
            let mut chat = prompt.followed_by(completion);
            // An empty answer counts in a pair, but the template's text need not show where it is.
            chat.messages
                .iter_mut()
                .for_each(|message| message.is_trained &= !message.is_empty_answer());
            Ok(self.render(&chat)?.text)
        })?;
        let text = &texts.concat();
        self.check_beside_preference(TrainedContent::Chat { text, answer: answer.as_deref() });
        let wholes = both(texts, |text| self.tokenizer.encode(&text))?;
        Ok(Pair::from_tokenized(&self.prompt_ids(&prompt)?, wholes))
    }

    fn prompt_ids(&self, prompt: &Chat) -> Result<Vec<u32>> {
        self.tokenizer.encode(&self.tokenizer.template()?.render_prompt(prompt)?)
    }

    fn messages_of_pair(&self) -> Result<Pair<Value>> {
        let sides = both(PAIR, |name| self.unparsed_messages(name, ChatRole::Assistant))?;
        let pair = match prompt_field(self.fields) {
            None => Pair::with_implicit_prompt(sides, None),
            Some(name) => {
                let prompt = self.unparsed_messages(name, ChatRole::User)?;
                let shared = shared_start(&sides[0], &sides[1]);
                let first =
                    ChatMessage::list("chosen", sides[0].clone().into(), &self.options.columns)?;
                // UltraFeedback and others give the prompt, and then repeat it in both chats.
                if shared > 0 && first[0].role != ChatRole::Assistant {
                    self.check_repeated(name, prompt, &first[..shared])?;
                    Pair::with_implicit_prompt(sides, None)
                } else {
                    Pair { prompt, completions: sides }
                }
            }
        };
        if pair.prompt.is_empty() {
            return Err(Error::input(format!(
                "this pair has no `prompt`, and its chats share no first message; name the prompt's \
                 field with {COLUMNS} prompt=NAME"
            )));
        }
        Ok(pair)
    }

    /// Refuses a `prompt`, from the field `name`, of which something is not among the `shared` messages.
    fn check_repeated(&self, name: &str, prompt: Vec<Value>, shared: &[ChatMessage]) -> Result<()> {
        let prompt = ChatMessage::list(name, prompt.into(), &self.options.columns)?;
        let is_repeated =
            |own: &ChatMessage| shared.iter().any(|other| holds(&other.content, &own.content));
        if prompt.iter().all(is_repeated) {
            return Ok(());
        }
        Err(Error::input(format!(
            "`chosen` and `rejected` open with a prompt of their own, which differs from `{name}`; \
             give only their answers, or use {IGNORE_COLUMNS} {}",
            self.fields.name_in_file(name)
        )))
    }

    /// The messages in the field `name`. Plain text there is one message by `role`.
    fn unparsed_messages(&self, name: &str, role: ChatRole) -> Result<Vec<Value>> {
        if !self.fields.has_messages(name) {
            return Ok(vec![
                serde_json::json!({"role": role.name(), "content": self.required(name)?}),
            ]);
        }
        match self.fields.list(name, "list of messages")?.ok_or_else(|| no_value(name))? {
            Value::Array(messages) if messages.is_empty() => Err(no_value(name)),
            Value::Array(messages) => Ok(messages),
            message => Ok(vec![message]),
        }
    }
}

fn no_value(name: &str) -> Error {
    Error::input(format!("`{name}` has no value; fill it in, or remove the row"))
}
