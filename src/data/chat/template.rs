//! A model's chat template: from messages to the text that the model reads.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};

use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use super::answers::Finder;
use super::dialect::Dialect;
use super::frame::Frame;
use super::jinja::Jinja;
use super::losses::Audit;
use super::marks::Marks;
use super::message::{Chat, Message, Role};
use super::samples::Samples;
use super::sources::{self, DEFAULT, Source, TOOL_USE};
use super::tools::Tool;
use crate::data::columns::Columns;
use crate::data::tokenizer_settings::TokenizerSettings;
use crate::error::{Error, Result};
use crate::threads::lock;

/// Rows may each have variables of their own.
const MOST_STYLES: usize = 64;

/// Nothing of it is compiled or run until a chat needs it.
pub struct Template {
    programs: BTreeMap<&'static str, Program>,
    named_tokens: Vec<(String, String)>,
    added_tokens: Vec<String>,
    styles: Mutex<HashMap<StyleKey, Result<Arc<Style>>>>,
}

struct Program {
    source: Source,
    jinja: OnceLock<Result<Jinja>>,
}

/// All of a chat that can change its style.
#[derive(PartialEq, Eq, Hash)]
struct StyleKey {
    has_tools: bool,
    variables: Map<String, Value>,
}

struct Style {
    dialect: Dialect,
    frame: Frame,
}

/// A chat as text, of which no piece is missing.
pub struct Rendered {
    pub text: String,
    /// The bytes that are trained, in order.
    pub answers: Vec<Range<usize>>,
    /// What may end the last of those, the likeliest first.
    pub closings: Vec<String>,
    /// The answers whose reasoning the template has dropped.
    pub dropped_reasoning: u64,
}

impl Template {
    /// The template in a model's folder, if it has one. `added_tokens` are the tokenizer's.
    pub fn open(
        folder: &Path,
        settings: &TokenizerSettings,
        added_tokens: Vec<String>,
    ) -> Result<Option<Self>> {
        let sources = sources::find(folder, settings)?.into_iter();
        let programs: BTreeMap<_, _> = sources
            .map(|(name, source)| (name, Program { source, jinja: OnceLock::new() }))
            .collect();
        let named_tokens = settings.named_tokens();
        let has_any = !programs.is_empty();
        Ok(has_any.then(|| Self { programs, named_tokens, added_tokens, styles: Mutex::default() }))
    }

    /// `columns` tell what the user is content to lose.
    pub fn render(&self, chat: &Chat, columns: &Columns) -> Result<Rendered> {
        let (jinja, style) = (self.jinja_for(chat)?, self.style_for(chat)?);
        let render = |chat: &Chat, prompts| style.dialect.render(jinja, chat, prompts);
        let text = render(chat, false).map_err(|error| with_contents(error, chat))?;
        let marks = Marks::locate(&render, chat, &text);
        let audit = Audit { chat, text: &text, marks: marks.as_ref(), columns };
        // First, because an answer that was dropped cannot be found either.
        (0..chat.messages.len()).try_for_each(|at| audit.check_call_names(at))?;
        audit.check_context()?;
        let finder = Finder { frame: &style.frame, chat, text: &text, marks: marks.as_ref() };
        let answers = finder.answers()?;
        let dropped_reasoning = audit.check_answers(&answers)?;

        let trained = chat.messages.iter().zip(answers).filter(|(message, _)| message.is_trained);
        let answers = trained.filter_map(|(_, bytes)| bytes).collect();
        let last = chat.messages.iter().rfind(|message| message.is_trained);
        let closings = last.iter().flat_map(|last| style.frame.closings(last)).cloned().collect();
        Ok(Rendered { text, answers, closings, dropped_reasoning })
    }

    /// The text after which the model writes the next answer.
    pub fn render_prompt(&self, chat: &Chat) -> Result<String> {
        self.style_for(chat)?.dialect.render(self.jinja_for(chat)?, chat, true)
    }

    /// What a model writes when its answer is over, with tools or without.
    pub fn stops(&self) -> Vec<String> {
        let plain = Chat::of(Vec::new());
        let with_tools = Chat { tools: vec![Tool(Value::Null)], ..plain.clone() };
        let styles = [plain, with_tools].into_iter().filter_map(|chat| self.style_for(&chat).ok());
        styles.flat_map(|style| style.frame.stops().cloned().collect::<Vec<_>>()).collect()
    }

    /// False if it cannot read a variable of this name.
    pub fn mentions(&self, variable: &str) -> bool {
        self.programs.values().any(|program| program.source.text.contains(variable))
    }

    pub fn digest(&self) -> [u8; 32] {
        let texts = self.programs.iter().map(|(name, program)| (name, &program.source.text));
        Sha256::digest(format!("{:?} {:?}", self.named_tokens, texts.collect::<Vec<_>>())).into()
    }

    fn program_for(&self, chat: &Chat) -> Result<&Program> {
        let for_tools = self.programs.get(TOOL_USE).filter(|_| !chat.tools.is_empty());
        for_tools.or(self.programs.get(DEFAULT)).ok_or_else(|| {
            Error::input(
                "the model's only chat template is for chats with `tools`; put a \
                 chat_template.jinja in its folder",
            )
        })
    }

    fn jinja_for(&self, chat: &Chat) -> Result<&Jinja> {
        let Program { source, jinja } = self.program_for(chat)?;
        let compiled = jinja.get_or_init(|| Jinja::compile(&source.text, &self.named_tokens));
        compiled.as_ref().map_err(|cause| unusable(source, cause))
    }

    fn style_for(&self, chat: &Chat) -> Result<Arc<Style>> {
        let key = StyleKey { has_tools: !chat.tools.is_empty(), variables: chat.variables.clone() };
        let mut styles = lock(&self.styles);
        if styles.len() >= MOST_STYLES {
            styles.clear();
        }
        styles.entry(key).or_insert_with(|| self.discover(chat)).clone()
    }

    fn discover(&self, chat: &Chat) -> Result<Arc<Style>> {
        let (jinja, samples) = (self.jinja_for(chat)?, Samples(chat));
        let source = &self.program_for(chat)?.source;
        // One that never ends should use up its fuel only once.
        let trial = Dialect::USUAL.render(jinja, &samples.plain(4), false);
        trial.map_err(|cause| unusable(source, &cause))?;
        let dialect = Dialect::discover(jinja, &samples);
        let render = |chat: &Chat, prompts| dialect.render(jinja, chat, prompts);
        let frame = Frame::discover(&render, &samples, &self.added_tokens);
        Ok(Arc::new(Style { dialect, frame: frame.map_err(|cause| unusable(source, &cause))? }))
    }
}

fn unusable(source: &Source, cause: &Error) -> Error {
    Error::input(format!(
        "the chat template in {} cannot be used: {cause}; mend it, or give `text` or `input_ids` rows",
        source.file.display()
    ))
}

/// A template that takes plain chats and fails on this one objects to something that this has more.
fn with_contents(error: Error, chat: &Chat) -> Error {
    let has = |is_it: fn(&Message) -> bool| chat.messages.iter().any(is_it);
    let kinds = [
        ("a system message", has(|message| message.role == Role::System)),
        ("reasoning", has(|message| message.reasoning.is_some())),
        ("`tool_calls`", has(|message| !message.calls.is_empty())),
        ("a tool's result", has(|message| message.role == Role::Tool)),
        ("`tools`", !chat.tools.is_empty()),
    ];
    let present: Vec<_> =
        kinds.iter().filter(|(_, is_there)| *is_there).map(|kind| kind.0).collect();
    match present.is_empty() {
        true => error,
        false => Error::input(format!("{error}; the chat has {}", present.join(", "))),
    }
}
