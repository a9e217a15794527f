//! Motley.
mod error;
mod folders;
mod ids;
