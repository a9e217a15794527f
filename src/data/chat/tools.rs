//! The functions that an assistant may call, and its calls, however they were stored.

use serde_json::{Value, json};

use crate::data::python;
use crate::error::{Error, Result};

/// The keys of a JSON schema under which null is a value.
const NULLABLE_KEYS: [&str; 3] = ["default", "const", "enum"];

/// A declared function, in OpenAI's form or without its wrapper.
#[derive(Clone)]
pub struct Tool(pub Value);

/// A call of a function, also with or without OpenAI's wrapper. Its arguments are an object.
#[derive(Clone)]
pub struct ToolCall {
    json: Value,
    /// The arguments as they were spelled, if they came as a string.
    pub spelled_arguments: Option<String>,
}

impl Tool {
    pub fn parse(tool: Value) -> Self {
        let mut tool = unquoted(tool);
        if let Some(parameters) = function_mut(&mut tool).get_mut("parameters") {
            *parameters = unquoted(parameters.take());
        }
        remove_padding(&mut tool);
        Self(tool)
    }

    /// Gives it OpenAI's wrapper, unless it has that.
    pub fn wrap(&mut self) {
        wrap(&mut self.0);
    }

    pub fn name(&self) -> Option<&str> {
        function(&self.0)["name"].as_str()
    }

    pub fn name_mut(&mut self) -> Option<&mut String> {
        name_mut(&mut self.0)
    }

    pub fn description(&self) -> &str {
        function(&self.0)["description"].as_str().unwrap_or_default()
    }

    pub fn parameter_names(&self) -> impl Iterator<Item = &String> {
        let properties = function(&self.0)["parameters"]["properties"].as_object();
        properties.into_iter().flat_map(|properties| properties.keys())
    }
}

impl ToolCall {
    /// The calls in a message's `tool_calls`.
    pub fn list(calls: Value) -> Result<Vec<Self>> {
        match unquoted(calls) {
            Value::Array(calls) => calls.into_iter().map(Self::parse).collect(),
            Value::String(text) if text.trim().is_empty() => Ok(Vec::new()),
            call => Ok(vec![Self::parse(call)?]),
        }
    }

    /// The calls in the text of LLaMA-Factory's `function_call` turn: one call or a list of them in
    /// JSON, which may stand in `<tool_call>` tags. They get OpenAI's wrapper, which templates expect.
    pub fn in_text(text: &str) -> Result<Vec<Self>> {
        let mut calls = Vec::new();
        let mut rest = text.trim();
        while !rest.is_empty() {
            let json = rest.strip_prefix("<tool_call>").unwrap_or(rest);
            let mut values = serde_json::Deserializer::from_str(json).into_iter();
            let Some(Ok(value)) = values.next() else { return Err(no_call_in(rest)) };
            calls.extend(Self::list(value).map_err(|error| no_call_in(rest).with_source(error))?);
            rest = json[values.byte_offset()..].trim_start();
            rest = rest.strip_prefix("</tool_call>").unwrap_or(rest).trim_start();
        }
        if calls.is_empty() {
            return Err(no_call_in(text));
        }
        calls.iter_mut().for_each(|call| wrap(&mut call.json));
        Ok(calls)
    }

    pub fn parse(call: Value) -> Result<Self> {
        let mut json = unquoted(call);
        if !function(&json)["name"].is_string() {
            return Err(Error::input(
                "each of `tool_calls` must be like {\"function\": {\"name\": ..., \"arguments\": ...}}",
            ));
        }
        let mut spelled_arguments = None;
        if let Some(arguments) = function_mut(&mut json).get_mut("arguments") {
            // Some writers encode the string of OpenAI's format once more.
            while let Value::String(text) = arguments {
                let text = if text.trim().is_empty() { "{}".into() } else { std::mem::take(text) };
                *arguments = serde_json::from_str(&text).map_err(|cause| {
                    Error::input(format!(
                        "the `arguments` of a call are not JSON ({cause}); mend them"
                    ))
                })?;
                spelled_arguments = Some(text);
            }
        }
        Ok(Self { json, spelled_arguments })
    }

    pub fn name(&self) -> &str {
        function(&self.json)["name"].as_str().expect("checked when parsed")
    }

    pub fn name_mut(&mut self) -> Option<&mut String> {
        name_mut(&mut self.json)
    }

    pub fn arguments(&self) -> &Value {
        let function = function(&self.json);
        function.get("arguments").unwrap_or(&function["parameters"])
    }

    /// Removes the null arguments that the called function does not declare. A file that was once a
    /// table gives each call the arguments of all calls, as nulls.
    pub fn remove_padding(&mut self, tools: &[Tool]) {
        let Some(tool) = tools.iter().find(|tool| tool.name() == Some(self.name())) else { return };
        let arguments = function_mut(&mut self.json).get_mut("arguments");
        if let Some(Value::Object(arguments)) =
            arguments.filter(|_| self.spelled_arguments.is_none())
        {
            let is_declared = |key: &String| tool.parameter_names().any(|name| name == key);
            arguments.retain(|key, value| !value.is_null() || is_declared(key));
        }
    }

    pub fn to_json(&self, arguments_as_text: bool) -> Value {
        let mut json = self.json.clone();
        if arguments_as_text && let Some(arguments) = function_mut(&mut json).get_mut("arguments") {
            let spelled = self.spelled_arguments.clone();
            *arguments = spelled.unwrap_or_else(|| python::dumps(arguments)).into();
        }
        json
    }
}

/// Parses a string that spells a list or an object in JSON, as tables store them. Any other value
/// is returned as it is.
pub fn unquoted(value: Value) -> Value {
    let spelled = value.as_str().filter(|text| text.trim_start().starts_with(['{', '[']));
    spelled.and_then(|text| serde_json::from_str(text).ok()).unwrap_or(value)
}

fn no_call_in(text: &str) -> Error {
    Error::input(format!(
        "a `function_call` turn must hold JSON like {{\"name\": ..., \"arguments\": {{...}}}}, or a \
         list of such, and this has `{text:.60}`"
    ))
}

fn wrap(function: &mut Value) {
    if function["name"].is_string() && !function["function"].is_object() {
        *function = json!({"type": "function", "function": function.take()});
    }
}

fn function(wrapper: &Value) -> &Value {
    wrapper.get("function").filter(|function| function.is_object()).unwrap_or(wrapper)
}

fn function_mut(wrapper: &mut Value) -> &mut Value {
    if wrapper["function"].is_object() { &mut wrapper["function"] } else { wrapper }
}

fn name_mut(wrapper: &mut Value) -> Option<&mut String> {
    match function_mut(wrapper).get_mut("name")? {
        Value::String(name) => Some(name),
        _ => None,
    }
}

fn remove_padding(schema: &mut Value) {
    if let Value::Object(fields) = schema {
        let is_nullable = |key: &String| NULLABLE_KEYS.contains(&key.as_str());
        fields.retain(|key, value| !value.is_null() || is_nullable(key));
        let inner = fields.iter_mut().filter(|(key, _)| !is_nullable(key));
        inner.for_each(|(_, value)| remove_padding(value));
    }
}
