//! Chats: their messages, the model's template, and where in its text the answers stand.
//!
//! A template is a program that may drop or reshape anything. So it is asked, never assumed:
//!
//! 1. `samples` show its `dialect`, and the `frame` that it writes around an answer.
//! 2. The real chat, rendered again with `marks`, shows where each of its pieces went.
//! 3. `answers` finds the trained text from those two, and `losses` refuses what did not arrive.

mod answers;
mod dialect;
mod frame;
mod jinja;
mod losses;
mod marks;
mod message;
pub mod python;
mod samples;
mod sources;
mod template;
mod tools;

pub use message::{Chat, Message, Role};
pub use template::Template;
