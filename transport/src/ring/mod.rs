//! Collectives over a ring of ranks.
//!
//! Every collective first has its members compare a `header`, and then moves its data through
//! `relay`. Each has a file of its own, which adds its methods to the `Ring` of `member`.

mod all_gather;
mod all_reduce;
mod header;
mod lending;
mod member;
mod reduce_scatter;
mod relay;

pub use member::Ring;
pub use reduce_scatter::Reduced;
