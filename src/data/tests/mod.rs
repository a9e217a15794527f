//! The module as its callers see it: files in, examples or errors out.

mod caching;
mod chats;
mod columns;
mod compressed;
mod forms;
mod instructions;
mod lengths;
mod new_templates;
mod omissions;
mod pairs;
mod parquet;
mod rows;
mod skipping;
mod splitting;
mod tables;
mod templates;
mod text;
mod token_files;
mod tokenizers;
