//! From the user's files to examples, and the order in which they are trained.
//!
//! `sources` turns the names of folders, globs and data sets on the hub into files.
//! A file passes through these once, before training starts:
//!
//! 1. `files` decides what it holds, or refuses it by name, and reads it as text, ids or rows.
//! 2. Running text is cut into `chunks`. Each `row` is read by its `fields`, and a `chat` goes
//!    through the model's template. What does not reach the text is refused, unless
//!    `unused_fields` finds it harmless.
//! 3. `ingest` tokenizes those in parallel into a `store`, which `cache` keeps if it is large.
//!
//! The `corpus` cuts the store into examples. A [`Dataset`] is a `selection` of those, from which
//! it reads any [`Example`], and a [`Mixture`] says which is next.
//!
//! `new_template` fits the chat template of a `template_donor` to a model's tokenizer.

mod cache;
mod chat;
mod chunks;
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
mod mixture;
mod new_template;
mod notes;
mod options;
mod order;
mod pair_row;
mod preview;
mod python;
mod row;
mod row_form;
mod selection;
mod sequence;
mod sources;
mod store;
mod summary;
mod template_donor;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;
mod tokenizer;
mod tokenizer_parts;
mod tokenizer_settings;
mod unused_fields;
mod words;

pub use columns::Columns;
pub use dataset::Dataset;
pub use example::Example;
pub use mixture::Mixture;
pub use new_template::NewTemplate;
pub use options::ReadOptions;
pub use preview::Preview;
pub use sources::{
    Commits, Overlap, Source, SourceFinder, check_name, files_of, is_on_disk, listed,
};
pub use template_donor::is_template_file;
pub use tokenizer::Tokenizer;
