//! Chats: their messages, the model's template, and where in its text the answers stand.

mod answers;
mod jinja;
mod message;
mod template;

pub use message::{Chat, Message, Role};
pub use template::Template;
