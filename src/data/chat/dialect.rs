//! The shape in which a template wants a message's reasoning and its calls' arguments.

use serde_json::{Map, Value};

use super::jinja::Jinja;
use super::message::{Chat, ChatMessage};
use super::samples::{ARGUMENT, PARAMETER, Samples, THOUGHT};
use crate::data::columns::REASONING;
use crate::error::Result;

#[derive(Clone, Copy)]
pub struct Dialect {
    reasoning_field: &'static str,
    /// Whether arguments are passed as a string of JSON, as in OpenAI's API. Most templates want an
    /// object, and would quote a string.
    arguments_as_text: bool,
}

impl Dialect {
    pub const USUAL: Self = Self { reasoning_field: REASONING[0], arguments_as_text: false };

    pub fn discover(jinja: &Jinja, samples: &Samples) -> Self {
        let text =
            |dialect: Self, chat: &Chat| dialect.render(jinja, chat, false).unwrap_or_default();
        let writes_arguments = |arguments_as_text| {
            let text = text(Self { arguments_as_text, ..Self::USUAL }, &samples.with_call(2));
            // The arguments must not come out as a Python dict, or as JSON escaped within JSON.
            let mangled = [format!("{{'{PARAMETER}': '{ARGUMENT}"), format!("\\\"{ARGUMENT}")];
            text.contains(ARGUMENT) && !mangled.iter().any(|mangled| text.contains(mangled))
        };
        let arguments_as_text = !writes_arguments(false) && writes_arguments(true);
        let dialects = REASONING.map(|reasoning_field| Self { reasoning_field, arguments_as_text });
        let writes_reasoning = |dialect: &Self| {
            samples.with_reasoning().iter().any(|chat| text(*dialect, chat).contains(THOUGHT))
        };
        dialects.into_iter().find(writes_reasoning).unwrap_or(dialects[0])
    }

    pub fn render(self, jinja: &Jinja, chat: &Chat, add_generation_prompt: bool) -> Result<String> {
        let mut variables = chat.variables.clone();
        let messages = chat.messages.iter().map(|message| self.spell(message));
        let tools = chat.tools.iter().map(|tool| tool.0.clone());
        let tools = if chat.tools.is_empty() { Value::Null } else { tools.collect() };
        variables.insert("messages".into(), messages.collect());
        variables.insert("tools".into(), tools);
        variables.insert("add_generation_prompt".into(), add_generation_prompt.into());
        variables.entry("documents").or_insert(Value::Null);
        jinja.render(&variables)
    }

    fn spell(self, message: &ChatMessage) -> Value {
        let mut fields = Map::new();
        fields.insert("role".into(), message.role.name().into());
        fields.insert("content".into(), message.content.as_str().into());
        if let Some(reasoning) = &message.reasoning {
            fields.insert(self.reasoning_field.into(), reasoning.as_str().into());
        }
        if !message.calls.is_empty() {
            let calls = message.calls.iter().map(|call| call.to_json(self.arguments_as_text));
            fields.insert("tool_calls".into(), calls.collect());
        }
        fields.extend(message.other_fields.clone());
        fields.into()
    }
}
