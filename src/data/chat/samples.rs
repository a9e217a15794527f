//! Small chats whose renderings show how a template works.

use serde_json::json;

use super::message::{Chat, ChatMessage, ChatRole};
use super::tools::{Tool, ToolCall};

pub const QUESTION: &str = "First question";
pub const ANSWER: &str = "First answer";
pub const LAST_QUESTION: &str = "Last question";
pub const LAST_ANSWER: &str = "Last answer";
pub const THOUGHT: &str = "Some thought";
pub const FUNCTION: &str = "look_up";
pub const PARAMETER: &str = "wanted";
pub const ARGUMENT: &str = "Some argument";
pub const RESULT: &str = "Some result";
/// Mistral's templates demand nine letters and digits.
pub const CALL_ID: &str = "a1b2c3d4e";

/// Makes samples with the variables of a real chat, and with a tool if that has any.
pub struct Samples<'a>(pub &'a Chat);

impl Samples<'_> {
    /// The first `count` of two questions and their answers.
    pub fn plain(&self, count: usize) -> Chat {
        self.chat(turns().into_iter().take(count).collect())
    }

    /// A system message, a question and its answer.
    pub fn with_system(&self) -> Chat {
        let mut chat = self.plain(2);
        chat.messages.insert(0, ChatMessage::new(ChatRole::System, "Some rule"));
        chat
    }

    /// The first `count` of a question, a call, its result, an answer, and one more turn.
    pub fn with_call(&self, count: usize) -> Chat {
        let function = json!({"name": FUNCTION, "arguments": {PARAMETER: ARGUMENT}});
        let call =
            ToolCall::parse(json!({"id": CALL_ID, "type": "function", "function": function}));
        let mut calling = ChatMessage::new(ChatRole::Assistant, "");
        calling.calls.push(call.expect("a valid call"));
        let mut result = ChatMessage::new(ChatRole::Tool, RESULT);
        result.other_fields.insert("tool_call_id".into(), CALL_ID.into());
        result.other_fields.insert("name".into(), FUNCTION.into());
        let mut messages = turns();
        messages.splice(1..1, [calling, result]);
        messages.truncate(count);
        self.chat(messages)
    }

    /// A question with an answer, and one with a call, each with reasoning.
    pub fn with_reasoning(&self) -> [Chat; 2] {
        [self.plain(2), self.with_call(2)].map(|mut chat| {
            chat.messages[1].reasoning = Some(THOUGHT.into());
            chat
        })
    }

    fn chat(&self, messages: Vec<ChatMessage>) -> Chat {
        let property = json!({"type": "string", "description": "What is wanted"});
        let parameters =
            json!({"type": "object", "properties": {PARAMETER: property}, "required": [PARAMETER]});
        let function =
            json!({"name": FUNCTION, "description": "Looks up", "parameters": parameters});
        let tool = Tool(json!({"type": "function", "function": function}));
        let tools = if self.0.tools.is_empty() { Vec::new() } else { vec![tool] };
        Chat { messages, tools, variables: self.0.variables.clone() }
    }
}

fn turns() -> Vec<ChatMessage> {
    let roles = [ChatRole::User, ChatRole::Assistant].into_iter().cycle();
    let texts = [QUESTION, ANSWER, LAST_QUESTION, LAST_ANSWER];
    roles.zip(texts).map(|(role, text)| ChatMessage::new(role, text)).collect()
}
