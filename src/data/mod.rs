//! From the user's files to examples, and the order in which they are trained.
//!
//! A file passes through these once, before training starts:
//!
//! 1. `files` decides what it holds, or refuses it by name, and reads it as text, ids or rows.
//! 2. Running text is cut into `pieces`. Each `row` is read by its `fields`, and a `chat` goes
//!    through the model's template. What does not reach the text is refused, unless
//!    `unused_fields` finds it harmless.
//! 3. `ingest` tokenizes those in parallel into a `store`, which `cache` keeps if it is large.
//!
//! The `corpus` cuts the store into examples. A [`Dataset`] is a `selection` of those, from which
//! it reads any [`Example`], and an [`ExampleOrder`] says which is next.

mod cache;
mod chat;
mod columns;
mod corpus;
mod dataset;
mod example;
mod field_names;
mod fields;
mod files;
mod form;
mod id_row;
mod ingest;
mod notes;
mod options;
mod order;
mod pieces;
mod preview;
mod python;
mod row;
mod row_form;
mod selection;
mod sequence;
mod store;
mod summary;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
mod tokenizer;
mod tokenizer_settings;
mod unused_fields;
mod words;

pub use columns::Columns;
pub use dataset::Dataset;
pub use example::Example;
pub use options::ReadOptions;
pub use order::ExampleOrder;
pub use preview::Preview;
pub use tokenizer::Tokenizer;
