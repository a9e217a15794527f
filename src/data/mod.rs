//! From the user's files to examples, and the order in which they are trained.
//!
//! A file passes through these once, before training starts:
//!
//! 1. `form` decides what it holds, or refuses it by name.
//! 2. `reader` turns its bytes into clean UTF-8.
//! 3. Running text is cut into `pieces`; JSON is split into `records`, and each is read as a `row`.
//! 4. `ingest` tokenizes those in parallel into a `store`, which `cache` keeps if it is large.
//!
//! A [`Dataset`] then reads any [`Example`] from the store, and an [`Order`] says which is next.

mod cache;
mod dataset;
mod example;
mod form;
mod ingest;
mod order;
mod pieces;
mod reader;
mod records;
mod row;
mod store;
mod summary;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
mod tokenizer;

pub use dataset::{Dataset, Limits};
pub use example::Example;
pub use order::Order;
pub use tokenizer::Tokenizer;

/// The most text that is held as one unit. A million ids with their labels take a quarter of it.
const MAX_ROW_BYTES: usize = 64 << 20;
