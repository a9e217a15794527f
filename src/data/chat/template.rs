//! A model's chat template: from messages to the text that the model reads.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use super::answers::AnswerFinder;
use super::dialect::Dialect;
use super::frame::AnswerFrame;
use super::jinja::Jinja;
use super::marks::Marks;
use super::message::{Chat, ChatMessage, ChatRole};
use super::omissions::OmissionCheck;
use super::samples::Samples;
use super::sources::{self, DEFAULT, TOOL_USE, TemplateSource};
use super::tools::Tool;
use crate::data::columns::Columns;
use crate::data::tokenizer_settings::TokenizerSettings;
use crate::error::{Error, Result};
use crate::model::hf::ModelFolder;
use crate::threads::lock;

/// The most styles that are remembered. A limit is needed because each row may have variables of
/// its own.
const MAX_STYLES: usize = 64;

/// A model's chat templates. None is compiled or run until a chat needs it.
pub struct Template {
    programs: BTreeMap<&'static str, TemplateProgram>,
    named_tokens: Vec<(String, String)>,
    added_tokens: Vec<String>,
    styles: Mutex<HashMap<StyleKey, Result<Arc<TemplateStyle>>>>,
}

struct TemplateProgram {
    source: TemplateSource,
    jinja: OnceLock<Result<Jinja>>,
}

/// The properties of a chat that can change its [`TemplateStyle`].
#[derive(PartialEq, Eq, Hash)]
struct StyleKey {
    has_tools: bool,
    variables: Map<String, Value>,
}

/// What rendering the samples has shown about how a template works.
struct TemplateStyle {
    dialect: Dialect,
    frame: AnswerFrame,
}

/// A chat as text, of which no element is missing.
pub struct Rendered {
    pub text: String,
    /// The bytes that are trained, in order.
    pub answers: Vec<Range<usize>>,
    /// The markers that may close the last trained answer, the likeliest first.
    pub closings: Vec<String>,
    /// How many answers had their reasoning dropped by the template.
    pub dropped_reasoning: u64,
}

impl Template {
    /// The template in a model's folder, if it has one. `added_tokens` are the tokenizer's.
    pub fn open(
        folder: &ModelFolder,
        settings: &TokenizerSettings,
        added_tokens: Vec<String>,
    ) -> Result<Option<Self>> {
        let sources = sources::find(folder, settings)?;
        Ok((!sources.is_empty()).then(|| Self::new(sources, settings.named_tokens(), added_tokens)))
    }

    pub fn new(
        sources: BTreeMap<&'static str, TemplateSource>,
        named_tokens: Vec<(String, String)>,
        added_tokens: Vec<String>,
    ) -> Self {
        let programs = sources
            .into_iter()
            .map(|(name, source)| (name, TemplateProgram { source, jinja: OnceLock::new() }))
            .collect();
        Self { programs, named_tokens, added_tokens, styles: Mutex::default() }
    }

    /// Renders a chat and finds its answers. An element that the template drops is an error, unless
    /// `columns` ignores it.
    pub fn render(&self, chat: &Chat, columns: &Columns) -> Result<Rendered> {
        let jinja = self.jinja_for(chat)?;
        let style = self.style_for(chat)?;
        let render = |chat: &Chat, prompts| style.dialect.render(jinja, chat, prompts);
        let text = render(chat, false).map_err(|error| with_features_of(error, chat))?;
        let marks = Marks::locate(&render, chat, &text);
        let omissions = OmissionCheck { chat, text: &text, marks: marks.as_ref(), columns };
        // Dropped calls are checked first, because they would otherwise be reported as an answer
        // that cannot be found.
        (0..chat.messages.len()).try_for_each(|at| omissions.check_call_names(at))?;
        omissions.check_context()?;
        let finder = AnswerFinder { frame: &style.frame, chat, text: &text, marks: marks.as_ref() };
        let answers = finder.answers()?;
        let dropped_reasoning = omissions.check_answers(&answers)?;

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

    /// Texts in which the template writes all its markers. The first is that of a plain chat, and the
    /// others have a system message, tools or reasoning, as far as the template takes those.
    pub fn sample_texts(&self) -> Result<Vec<String>> {
        let render = |chat: &Chat, prompts| {
            self.style_for(chat)?.dialect.render(self.jinja_for(chat)?, chat, prompts)
        };
        let plain = Chat::of(Vec::new());
        let with_tools = Chat { tools: vec![Tool(Value::Null)], ..plain.clone() };
        let mut texts = vec![render(&Samples(&plain).plain(4), false)?];
        for samples in [Samples(&plain), Samples(&with_tools)] {
            let whole = [samples.with_system(), samples.with_call(2), samples.with_call(6)];
            let whole = whole.into_iter().chain(samples.with_reasoning());
            texts.extend(whole.filter_map(|chat| render(&chat, false).ok()));
            texts.extend(render(&samples.plain(1), true).ok());
        }
        Ok(texts)
    }

    /// Whether the template's source holds this name. If not, it cannot read such a variable.
    pub fn mentions(&self, variable: &str) -> bool {
        self.programs.values().any(|program| program.source.text.contains(variable))
    }

    pub fn digest(&self) -> [u8; 32] {
        let texts = self.programs.iter().map(|(name, program)| (name, &program.source.text));
        Sha256::digest(format!("{:?} {:?}", self.named_tokens, texts.collect::<Vec<_>>())).into()
    }

    fn program_for(&self, chat: &Chat) -> Result<&TemplateProgram> {
        let for_tools = self.programs.get(TOOL_USE).filter(|_| !chat.tools.is_empty());
        for_tools.or(self.programs.get(DEFAULT)).ok_or_else(|| {
            Error::input(
                "the model's only chat template is for chats with `tools`; put a \
                 chat_template.jinja in its folder",
            )
        })
    }

    fn jinja_for(&self, chat: &Chat) -> Result<&Jinja> {
        let TemplateProgram { source, jinja } = self.program_for(chat)?;
        let compiled = jinja.get_or_init(|| Jinja::compile(&source.text, &self.named_tokens));
        compiled.as_ref().map_err(|cause| unusable(source, cause))
    }

    fn style_for(&self, chat: &Chat) -> Result<Arc<TemplateStyle>> {
        let key = StyleKey { has_tools: !chat.tools.is_empty(), variables: chat.variables.clone() };
        let mut styles = lock(&self.styles);
        if styles.len() >= MAX_STYLES {
            styles.clear();
        }
        styles.entry(key).or_insert_with(|| self.discover(chat)).clone()
    }

    fn discover(&self, chat: &Chat) -> Result<Arc<TemplateStyle>> {
        let jinja = self.jinja_for(chat)?;
        let samples = Samples(chat);
        let source = &self.program_for(chat)?.source;
        // One sample is rendered first, so that a template that never ends uses up its fuel only
        // once.
        let first_rendering = Dialect::USUAL.render(jinja, &samples.plain(4), false);
        first_rendering.map_err(|cause| unusable(source, &cause))?;
        let dialect = Dialect::discover(jinja, &samples);
        let render = |chat: &Chat, prompts| dialect.render(jinja, chat, prompts);
        let frame = AnswerFrame::discover(&render, &samples, &self.added_tokens);
        Ok(Arc::new(TemplateStyle {
            dialect,
            frame: frame.map_err(|cause| unusable(source, &cause))?,
        }))
    }
}

fn unusable(source: &TemplateSource, cause: &Error) -> Error {
    Error::input(format!("the chat template in {} cannot be used: {cause}; mend it, or give `text` or `input_ids` rows", source.file.display())).with_source(cause.clone())
}

/// Adds to a template's error what the chat has beyond plain messages. The template has rendered
/// plain chats, so one of those is the likely cause.
fn with_features_of(error: Error, chat: &Chat) -> Error {
    let has = |is_it: fn(&ChatMessage) -> bool| chat.messages.iter().any(is_it);
    let kinds = [
        ("a system message", has(|message| message.role == ChatRole::System)),
        ("reasoning", has(|message| message.reasoning.is_some())),
        ("`tool_calls`", has(|message| !message.calls.is_empty())),
        ("a tool's result", has(|message| message.role == ChatRole::Tool)),
        ("`tools`", !chat.tools.is_empty()),
    ];
    let present: Vec<_> =
        kinds.iter().filter(|(_, is_there)| *is_there).map(|kind| kind.0).collect();
    if present.is_empty() {
        error
    } else {
        Error::input(format!("{error}; the chat has {}", present.join(", ")))
    }
}
