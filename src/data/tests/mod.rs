//! The module as its callers see it: files in, examples or errors out.

mod caching;
mod forms;
mod rows;
mod text;
mod tokenizers;
