//! A conversation in the shape that templates expect, however it was spelled.

use serde_json::{Map, Value};

use super::tools::{Tool, ToolCall, unquoted};
use crate::data::columns::{Columns, REASONING};
use crate::data::field_names::TRAINING_SWITCHES;
use crate::data::unused_fields::truth;
use crate::error::{Error, Result};
use crate::setting::COLUMNS;

/// The tags that end the reasoning at the start of a message's content.
const REASONING_ENDS: [&str; 4] = ["</think>", "[/THINK]", "<channel|>", "</seed:think>"];

const PART_FIELDS: [&str; 5] = ["type", "text", REASONING[0], REASONING[1], REASONING[2]];
/// The variables that Motley itself gives the template, which no row may replace.
const RESERVED_VARIABLES: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

#[derive(Clone)]
pub struct Chat {
    pub messages: Vec<ChatMessage>,
    /// The functions that the assistant may call.
    pub tools: Vec<Tool>,
    /// Further variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
}

impl Chat {
    pub fn of(messages: Vec<ChatMessage>) -> Self {
        Self { messages, tools: Vec::new(), variables: Map::new() }
    }

    pub fn new(
        mut messages: Vec<ChatMessage>,
        tools: Vec<Value>,
        mut variables: Map<String, Value>,
    ) -> Result<Self> {
        variables.retain(|_, value| !value.is_null());
        if let Some(name) = RESERVED_VARIABLES.iter().find(|&&name| variables.contains_key(name)) {
            return Err(Error::input(format!(
                "`chat_template_kwargs` sets `{name}`; remove it there"
            )));
        }
        let mut tools: Vec<_> = tools.into_iter().map(Tool::parse).collect();
        // LLaMA-Factory stores bare functions, and wraps them for the model.
        if messages.iter().any(|message| message.is_of_llama_factory) {
            tools.iter_mut().for_each(Tool::wrap);
        }
        let calls = messages.iter_mut().flat_map(|message| &mut message.calls);
        calls.for_each(|call| call.remove_padding(&tools));
        Ok(Self { messages, tools, variables })
    }

    /// The same chat, with further messages at its end.
    pub fn followed_by(&self, mut messages: Vec<ChatMessage>) -> Self {
        let calls = messages.iter_mut().flat_map(|message| &mut message.calls);
        calls.for_each(|call| call.remove_padding(&self.tools));
        let mut chat = self.clone();
        chat.messages.extend(messages);
        chat
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChatRole {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

impl ChatRole {
    fn parse(name: &str) -> Result<Self> {
        Ok(match name.trim().to_lowercase().as_str() {
            "system" => Self::System,
            "developer" => Self::Developer,
            "user" | "human" => Self::User,
            "assistant" | "gpt" | "chatgpt" | "bot" | "model" => Self::Assistant,
            "tool" | "function" | "ipython" | "observation" => Self::Tool,
            // A template would print it, and a misspelt assistant would go untrained.
            _ => {
                return Err(Error::input(format!(
                    "the role `{name:.40}` is unknown; use system, user, assistant or tool"
                )));
            }
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::Developer => "developer",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }
}

#[derive(Clone)]
pub struct ChatMessage {
    pub role: ChatRole,
    pub content: String,
    /// Reasoning that was given in a field of its own. The content may start with reasoning too.
    pub reasoning: Option<String>,
    pub calls: Vec<ToolCall>,
    /// Whether the message enters the loss. Only the assistant's messages can.
    pub is_trained: bool,
    /// Further fields, such as `tool_call_id`, which are passed to the template as they are.
    pub other_fields: Map<String, Value>,
    /// The fields that the parts of its content have beside their text. No template gets them.
    fields_of_parts: Vec<(String, Value)>,
    /// The names of the fields that the user left out.
    pub ignored_fields: Vec<String>,
    /// Whether it was spelled as in LLaMA-Factory's files: with `from`, or as a `function_call`.
    is_of_llama_factory: bool,
}

impl ChatMessage {
    pub fn new(role: ChatRole, content: impl Into<String>) -> Self {
        Self {
            role,
            content: content.into(),
            reasoning: None,
            calls: Vec::new(),
            is_trained: role == ChatRole::Assistant,
            other_fields: Map::new(),
            fields_of_parts: Vec::new(),
            ignored_fields: Vec::new(),
            is_of_llama_factory: false,
        }
    }

    /// Parses `list`, which is the value of the row's field `name`.
    pub fn list(name: &str, list: Value, columns: &Columns) -> Result<Vec<Self>> {
        let messages = match list {
            Value::Array(messages) => messages,
            Value::Object(_) => vec![list],
            _ => {
                return Err(Error::input(format!(
                    "`{name}` must be a list such as [{{\"role\": \"user\", \"content\": \"...\"}}]"
                )));
            }
        };
        let parse = |(at, message)| {
            let parsed = Self::parse(unquoted(message), columns);
            parsed.map_err(|error| error.within(format_args!("`{name}[{at}]`")))
        };
        messages.into_iter().enumerate().map(parse).collect()
    }

    fn parse(message: Value, columns: &Columns) -> Result<Self> {
        let Value::Object(given) = message else {
            return Err(Error::input("a message must be an object with `role` and `content`"));
        };
        let keys: Vec<_> = given.keys().map(String::as_str).collect();
        let mut fields = Map::new();
        let mut ignored_fields = Vec::new();
        for (key, value) in &given {
            let Some(name) = columns.in_message(key, &keys) else {
                ignored_fields.push(key.clone());
                continue;
            };
            let name = usual_name(name);
            // A file that was once a table gives every message the fields of all.
            if value.is_null() || (name == REASONING[0] && value == "") {
                continue;
            }
            if fields.insert(name.clone(), value.clone()).is_some_and(|other| other != *value) {
                return Err(Error::input(format!("`{name}` is given twice; remove one of them")));
            }
        }
        if fields.contains_key("function_call") {
            return Err(Error::input("templates ignore `function_call`; give it in `tool_calls`"));
        }

        let Some(Value::String(role)) = fields.shift_remove("role") else {
            return Err(Error::input(format!(
                "this message has no `role`; say who speaks, or name that field with {COLUMNS} role=NAME"
            )));
        };
        // LLaMA-Factory writes an assistant's calls as the content of a message with this role.
        let is_call = role.trim().eq_ignore_ascii_case("function_call");
        let role = if is_call { ChatRole::Assistant } else { ChatRole::parse(&role)? };
        let is_of_llama_factory =
            is_call || keys.iter().any(|key| key.eq_ignore_ascii_case("from"));
        let mut message = Self { ignored_fields, is_of_llama_factory, ..Self::new(role, "") };
        if let Some(calls) = fields.shift_remove("tool_calls") {
            message.calls = ToolCall::list(calls)?;
        }
        if let Some(reasoning) = fields.shift_remove(REASONING[0]) {
            message.reasoning = Some(text_of(&reasoning)?);
        }
        match fields.shift_remove("content") {
            Some(calls) if is_call => message.read_calls(&calls)?,
            Some(content) => message.read_content(&content, columns)?,
            None if !message.calls.is_empty() => {}
            None => {
                return Err(Error::input(format!(
                    "this message has no `content`; add its text, or name that field with {COLUMNS} \
                     content=NAME"
                )));
            }
        }
        message.reasoning.take_if(|reasoning| reasoning.trim().is_empty());
        message.is_trained &= take_switches(&mut fields)?;
        Ok(Self { other_fields: fields, ..message })
    }

    /// Reads the content of a `function_call` turn, in which reasoning may precede the calls.
    fn read_calls(&mut self, content: &Value) -> Result<()> {
        let text = content.as_str().map_or_else(|| content.to_string(), String::from);
        let thought = text.trim_start().strip_prefix("<think>");
        let (thought, calls) = thought.and_then(|rest| rest.split_once("</think>")).unzip();
        if let Some(thought) = thought {
            self.reasoning.get_or_insert_default().push_str(thought.trim());
        }
        self.calls.extend(ToolCall::in_text(calls.unwrap_or(&text))?);
        Ok(())
    }

    fn read_content(&mut self, content: &Value, columns: &Columns) -> Result<()> {
        let parts = content.as_array().map_or(std::slice::from_ref(content), Vec::as_slice);
        for part in parts {
            let own_fields = part.as_object().into_iter().flatten();
            for (name, value) in own_fields.filter(|(name, _)| !PART_FIELDS.contains(&&***name)) {
                // Only answers are trained, so a switch means nothing in any other message.
                let is_idle_switch =
                    self.role != ChatRole::Assistant && TRAINING_SWITCHES.contains(&name.as_str());
                if columns.ignores(name) {
                    self.ignored_fields.push(name.clone());
                } else if !is_idle_switch {
                    self.fields_of_parts.push((name.clone(), value.clone()));
                }
            }
            let Some(kind) = REASONING.into_iter().find(|&kind| part["type"] == kind) else {
                self.content += &text_of(part)?;
                continue;
            };
            if !columns.ignores(kind) {
                let reasoning = text_of(part.get(kind).unwrap_or(part))?;
                self.reasoning.get_or_insert_default().push_str(&reasoning);
            }
        }
        Ok(())
    }

    /// The content before and after the tag that ends its reasoning. The first is empty without one.
    pub fn split_content(&self) -> (&str, &str) {
        let split = REASONING_ENDS.iter().find_map(|end| self.content.rsplit_once(end));
        split.filter(|_| self.role == ChatRole::Assistant).unwrap_or(("", &self.content))
    }

    /// The reasoning that the content starts with, unless that is only its opening tag.
    pub fn inline_reasoning(&self) -> Option<&str> {
        let thought = self.split_content().0.trim();
        let is_tag = !thought.contains(char::is_whitespace) && thought.ends_with(['>', ']']);
        Some(thought).filter(|thought| !thought.is_empty() && !is_tag)
    }

    pub fn reasoning_text(&self) -> Option<&str> {
        self.reasoning.as_deref().or(self.inline_reasoning())
    }

    /// Whether this is a trained answer without text or calls, which would teach the model to say
    /// nothing.
    pub fn is_empty_answer(&self) -> bool {
        self.is_trained && self.calls.is_empty() && self.split_content().1.trim().is_empty()
    }

    /// The fields that Motley does not read, except those that tie a tool's result to its call.
    pub fn extra_fields(&self) -> impl Iterator<Item = (&String, &Value)> {
        let is_link =
            |name: &str| self.role == ChatRole::Tool && ["tool_call_id", "name"].contains(&name);
        let of_parts = self.fields_of_parts.iter().filter(|(_, value)| !value.is_null());
        let own = self.other_fields.iter().filter(move |(name, _)| !is_link(name));
        own.chain(of_parts.map(|(name, value)| (name, value)))
    }
}

fn usual_name(name: &str) -> String {
    match name.trim().to_lowercase().as_str() {
        "from" => "role".into(),
        "value" => "content".into(),
        name if REASONING.contains(&name) => REASONING[0].into(),
        name => name.into(),
    }
}

fn text_of(part: &Value) -> Result<String> {
    match part {
        Value::String(text) => Ok(text.clone()),
        Value::Number(number) => Ok(number.to_string()),
        Value::Array(parts) => parts.iter().map(text_of).collect(),
        _ => part["text"].as_str().map(String::from).ok_or_else(|| {
            Error::input("`content` must be text; images and other parts are not read")
        }),
    }
}

/// Removes the fields that say whether the message is trained, and returns what they say.
fn take_switches(fields: &mut Map<String, Value>) -> Result<bool> {
    let mut is_on = true;
    for name in TRAINING_SWITCHES {
        let Some(value) = fields.shift_remove(name) else { continue };
        is_on &= truth(&value).ok_or_else(|| {
            Error::input(format!(
                "`{name}` is {:.40}, but an answer is either trained or not; write 1 or 0",
                value.to_string()
            ))
        })?;
    }
    Ok(is_on)
}
