//! Chats: their messages, the model's template, and where in its text the answers stand.
//!
//! A template is a program that may drop or reshape anything, so its behaviour is found by running
//! it:
//!
//! 1. Rendering small `samples` shows the template's `dialect`, and the `frame` of text that it
//!    writes around an answer.
//! 2. The real chat is rendered again with `marks`, which show where each of its elements went.
//! 3. `answers` finds the trained text from the frame and the marks.
//! 4. `omissions` refuses a chat of which some element did not reach the text.

mod answers;
mod dialect;
mod frame;
mod jinja;
mod marks;
mod message;
mod omissions;
mod samples;
mod sources;
mod template;
mod tools;

pub use message::{Chat, ChatMessage, ChatRole};
pub use sources::{DEFAULT as DEFAULT_TEMPLATE, TemplateSource, find as find_templates};
pub use template::{Rendered, Template};
