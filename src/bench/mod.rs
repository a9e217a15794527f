//! Benchmarks that need workers or links.

mod experts;
mod generate;
mod quantized;
mod rebalance;
mod stand_in;
mod step;
mod waiting;

pub use experts::experts;
pub use generate::generate;
use motley_transport::NodeSettings;
use motley_transport::bench::{self, AllReduceFigures};
pub use quantized::quantized;
pub use rebalance::{RebalanceCase, rebalance};
pub use step::train;
pub use waiting::{overlap, pipeline};

use crate::error::Result;

/// What IPv4 and UDP add to a datagram.
const HEADER_BYTES: u16 = 28;

/// With an `mtu`, packets are no larger than on such a link.
pub fn all_reduce(ranks: usize, bytes: usize, mtu: Option<u16>) -> Result<AllReduceFigures> {
    let mut settings = NodeSettings::default();
    let largest = mtu.map_or(u16::MAX, |mtu| mtu - HEADER_BYTES);
    settings.max_datagram_bytes = settings.max_datagram_bytes.min(largest);
    Ok(bench::all_reduce(ranks, bytes, &settings)?)
}
