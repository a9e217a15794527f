//! Benchmarks that need workers or links.

mod step;
mod waiting;

use motley_transport::bench::AllReduceFigures;
pub use step::train;
pub use waiting::{overlap, pipeline};

use crate::error::Result;

pub fn all_reduce(ranks: usize, bytes: usize) -> Result<AllReduceFigures> {
    Ok(super::crew::runtime()?.block_on(motley_transport::bench::all_reduce(ranks, bytes))?)
}
