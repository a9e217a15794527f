//! From a model's files to streamed text. `plan` finds room for the model on this host's devices,
//! `writer` turns drawn tokens into text, and `conversation` keeps the history of a chat.

mod conversation;
mod devices;
mod plan;
#[cfg(test)]
mod tests;
mod text_stream;
mod writer;

pub use conversation::Conversation;
pub use devices::{HostDevices, SamplingSettings};
pub use plan::{ContextRange, Plan};
#[cfg(test)]
pub use tests::assert_greedy;
pub use writer::{Ending, TextModel, Writer};
