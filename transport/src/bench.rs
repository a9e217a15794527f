//! Benchmarks of the collectives.

use std::time::Instant;

use bytes::Bytes;
use tokio::task::JoinSet;

use crate::{Dtype, Error, NodeSettings, Reduced, Result, Ring, Tag, quic};

/// Rounds that are not timed, while MTU discovery and the congestion window settle.
const WARM_UP_ROUNDS: u64 = 2;
/// Odd, so that the median is a round that happened.
const TIMED_ROUNDS: u64 = 15;

/// What [`all_reduce`] measured.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct AllReduceFigures {
    /// The members of the ring.
    pub ranks: usize,
    /// The size of each member's tensor.
    pub bytes: usize,
    /// The median time from the start of a round until the last member has its result.
    pub seconds: f64,
    /// `bytes / seconds × 2(ranks − 1) / ranks`, in units of 10⁹, as nccl-tests defines it.
    pub bus_gb_per_second: f64,
}

/// Times an f32 all-reduce of `bytes` over QUIC on loopback, and checks every round's sum.
///
/// All ranks run on the calling runtime, which should have a thread for each.
pub async fn all_reduce(
    ranks: usize,
    bytes: usize,
    settings: &NodeSettings,
) -> Result<AllReduceFigures> {
    if ranks < 2 || bytes == 0 || !bytes.is_multiple_of(Dtype::F32.bytes()) {
        return Err(Error::InvalidInput(format!(
            "an all-reduce needs at least 2 ranks and a positive multiple of 4 bytes, \
             not {ranks} and {bytes}"
        )));
    }
    let members: Vec<usize> = (0..ranks).collect();
    let meshes = quic::loopback(ranks, settings).await?;
    let rings: Vec<Ring> = meshes.iter().map(|mesh| mesh.ring(&members)).collect();
    let tensors: Vec<Bytes> = (1..=ranks).map(|slope| ramp(bytes, slope)).collect();
    let expected = Reduced { sum: ramp(bytes, ranks * (ranks + 1) / 2), overflow: false };

    let mut times = Vec::new();
    for round in 0..WARM_UP_ROUNDS + TIMED_ROUNDS {
        let tag = Tag { channel: 0, round, index: 0 };
        // Each rank gives its tensor up, as with the in-place all-reduce of NCCL or Gloo.
        let copies: Vec<Bytes> = tensors.iter().map(|t| Bytes::copy_from_slice(t)).collect();
        let start = Instant::now();
        let mut tasks = JoinSet::new();
        for (rank, (ring, values)) in rings.iter().cloned().zip(copies).enumerate() {
            tasks.spawn(async move { (rank, ring.all_reduce(tag, Dtype::F32, values).await) });
        }
        let results = tasks.join_all().await;
        if round >= WARM_UP_ROUNDS {
            times.push(start.elapsed());
        }
        for (rank, result) in results {
            if result? != expected {
                return Err(Error::WrongSum { rank });
            }
        }
    }
    times.sort();
    let seconds = times[times.len() / 2].as_secs_f64();
    let bus_bytes = bytes as f64 * 2.0 * (ranks - 1) as f64 / ranks as f64;
    Ok(AllReduceFigures { ranks, bytes, seconds, bus_gb_per_second: bus_bytes / seconds / 1e9 })
}

/// Small whole numbers, which sum exactly. The period is prime, so a misplaced slice shows.
fn ramp(bytes: usize, slope: usize) -> Bytes {
    let value = |index: usize| (index % 251 * slope) as f32;
    (0..bytes / Dtype::F32.bytes()).flat_map(|index| value(index).to_le_bytes()).collect()
}
