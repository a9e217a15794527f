//! A conversation in the shape that templates expect, however it was spelled.

use serde_json::{Map, Value};

use crate::error::{Error, Result};

/// Messages in order, and the functions that the assistant may call.
#[derive(Clone)]
pub struct Chat {
    pub messages: Vec<Message>,
    pub tools: Option<Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

impl Role {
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

    fn name(self) -> &'static str {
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
pub struct Message {
    pub role: Role,
    pub content: String,
    /// Only ever true of the assistant's.
    pub is_trained: bool,
    /// Such as `tool_calls` and `reasoning_content`, which are the template's business.
    other_fields: Map<String, Value>,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        let is_trained = role == Role::Assistant;
        Self { role, content: content.into(), is_trained, other_fields: Map::new() }
    }

    /// The messages of the field `name`.
    pub fn list(name: &str, list: Value) -> Result<Vec<Self>> {
        let Value::Array(messages) = list else {
            return Err(Error::input(format!(
                "`{name}` must be a list such as [{{\"role\": \"user\", \"content\": \"...\"}}]"
            )));
        };
        let parse = |(at, message)| {
            Self::parse(message).map_err(|error| error.within(format_args!("`{name}[{at}]`")))
        };
        messages.into_iter().enumerate().map(parse).collect()
    }

    fn parse(message: Value) -> Result<Self> {
        let Value::Object(given) = message else {
            return Err(Error::input("a message must be an object with `role` and `content`"));
        };
        let mut fields = Map::new();
        // Parquet gives every message the fields of all, as nulls.
        for (name, value) in given.into_iter().filter(|(_, value)| !value.is_null()) {
            let name = match name.trim().to_lowercase().as_str() {
                "from" => "role".into(),
                "value" => "content".into(),
                name => name.to_owned(),
            };
            if fields.insert(name.clone(), value.clone()).is_some_and(|other| other != value) {
                return Err(Error::input(format!("`{name}` is given twice; remove one of them")));
            }
        }
        if fields.get("tool_calls").and_then(Value::as_array).is_some_and(Vec::is_empty) {
            fields.shift_remove("tool_calls");
        }
        if fields.contains_key("function_call") {
            return Err(Error::input("templates ignore `function_call`; give it in `tool_calls`"));
        }

        let Some(Value::String(role)) = fields.shift_remove("role") else {
            return Err(Error::input("this message has no `role`; say who speaks, by name"));
        };
        let role = Role::parse(&role)?;
        let content = match fields.shift_remove("content") {
            Some(content) => text_of(content)?,
            None if fields.contains_key("tool_calls") => String::new(),
            None => return Err(Error::input("this message has no `content`; add its text")),
        };
        let is_trained = role == Role::Assistant && is_switched_on(&fields)?;
        Ok(Self { role, content, is_trained, other_fields: fields })
    }

    /// The names of the functions that this message calls.
    pub fn called_functions(&self) -> impl Iterator<Item = &str> {
        let calls = self.other_fields.get("tool_calls").and_then(Value::as_array);
        calls
            .into_iter()
            .flatten()
            .filter_map(|call| call["function"]["name"].as_str().or_else(|| call["name"].as_str()))
    }

    pub fn to_json(&self) -> Value {
        let mut fields = Map::new();
        fields.insert("role".into(), self.role.name().into());
        fields.insert("content".into(), self.content.as_str().into());
        fields.extend(self.other_fields.clone());
        fields.into()
    }
}

fn text_of(content: Value) -> Result<String> {
    let not_text = || Error::input("`content` must be text; images and other parts are not read");
    match content {
        Value::String(text) => Ok(text),
        Value::Number(number) => Ok(number.to_string()),
        Value::Array(parts) => {
            parts.iter().map(|part| part["text"].as_str().ok_or_else(not_text)).collect()
        }
        _ => Err(not_text()),
    }
}

/// OpenAI's `weight` and axolotl's `train` keep an answer as context only.
fn is_switched_on(fields: &Map<String, Value>) -> Result<bool> {
    let Some(name) = ["weight", "train"].into_iter().find(|&name| fields.contains_key(name)) else {
        return Ok(true);
    };
    match (&fields[name], fields[name].as_f64()) {
        (Value::Bool(true), _) | (_, Some(1.0)) => Ok(true),
        (Value::Bool(false), _) | (_, Some(0.0)) => Ok(false),
        (other, _) => Err(Error::input(format!(
            "`{name}` is {other}, but an answer is either trained or not; write 1 or 0"
        ))),
    }
}
