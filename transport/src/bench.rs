//! Benchmarks of the collectives. It is public only for `motley bench`.

use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Barrier;

use crate::{Dtype, Error, Node, NodeSettings, Reduced, Result, Secret, Tag, quic};

/// These rounds are not timed, while MTU discovery and the congestion window settle.
const WARM_UP_ROUNDS: usize = 2;
/// The number is odd, so that the median is a round that happened.
const TIMED_ROUNDS: usize = 15;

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
/// Each rank stands for a host, with a node and one thread of its own.
pub fn all_reduce(ranks: usize, bytes: usize, settings: &NodeSettings) -> Result<AllReduceFigures> {
    if ranks < 2 || bytes == 0 || !bytes.is_multiple_of(Dtype::F32.bytes()) {
        return Err(Error::InvalidInput(format!(
            "an all-reduce needs at least 2 ranks and a positive multiple of 4 bytes, \
             not {ranks} and {bytes}"
        )));
    }
    let secret = Secret::generate();
    let host = |_| -> Result<(Runtime, Node)> {
        let runtime = Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|cause| Error::setup("start a runtime", cause))?;
        let node = runtime.block_on(async { Node::bind(quic::LOOPBACK, &secret, settings) })?;
        Ok((runtime, node))
    };
    let (runtimes, nodes): (Vec<_>, Vec<_>) = (0..ranks).map(host).collect::<Result<_>>()?;
    let expected = ramp(bytes, ranks * (ranks + 1) / 2);
    let barrier = Barrier::new(ranks);
    let rounds = thread::scope(|scope| {
        let mut threads = Vec::new();
        for (rank, runtime) in runtimes.into_iter().enumerate() {
            let rounds = time_rounds(rank, &nodes, &expected, &barrier);
            threads.push(scope.spawn(move || runtime.block_on(rounds)));
        }
        threads
            .into_iter()
            .map(|thread| thread.join().expect("no rank panics"))
            .collect::<Result<Vec<_>>>()
    })?;

    let time = |round: usize| {
        let first_start = rounds.iter().map(|of_rank| of_rank[round].start).min()?;
        let last_end = rounds.iter().map(|of_rank| of_rank[round].end).max()?;
        Some(last_end - first_start)
    };
    let mut times: Vec<Duration> = (WARM_UP_ROUNDS..rounds[0].len()).filter_map(time).collect();
    times.sort();
    let seconds = times[times.len() / 2].as_secs_f64();
    let bus_bytes = bytes as f64 * 2.0 * (ranks - 1) as f64 / ranks as f64;
    Ok(AllReduceFigures { ranks, bytes, seconds, bus_gb_per_second: bus_bytes / seconds / 1e9 })
}

/// Returns when each round starts and ends on one rank.
async fn time_rounds(
    rank: usize,
    nodes: &[Node],
    expected: &Bytes,
    barrier: &Barrier,
) -> Result<Vec<Range<Instant>>> {
    let mesh = quic::mesh_with_one_rank_per_node(nodes, rank).await?;
    let ring = mesh.ring(&Vec::from_iter(0..nodes.len()));
    // A rank that fails closes the mesh and never reaches the barrier. So the others also wait on a tag
    // that nobody sends, because that wait fails when the mesh is closed.
    let link = mesh.link(rank);
    let unused_tag = Tag { channel: 1, round: 0, index: 0 };
    let wait_for_all = async || {
        tokio::select! {
            _ = barrier.wait() => Ok(()),
            failure = link.recv(unused_tag) => failure.map(drop),
        }
    };
    let addend = ramp(expected.len(), rank + 1);
    let mut tensor = BytesMut::new();
    let mut rounds = Vec::new();
    for round in 0..WARM_UP_ROUNDS + TIMED_ROUNDS {
        // Each rank gives its tensor up, as with the in-place all-reduce of NCCL or Gloo.
        tensor.clear();
        tensor.extend_from_slice(&addend);
        wait_for_all().await?;
        let tag = Tag { channel: 0, round: round as u64, index: 0 };
        let start = Instant::now();
        let Reduced { sum, overflow } = ring.all_reduce(tag, Dtype::F32, tensor.freeze()).await?;
        rounds.push(start..Instant::now());
        // Until all are done, this thread is needed to send what the others still lack.
        wait_for_all().await?;
        if overflow || sum != expected {
            mesh.close("a sum is wrong");
            return Err(Error::WrongSum { rank });
        }
        tensor = sum.into();
    }
    Ok(rounds)
}

/// Makes small whole numbers in f32, which sum exactly. The period is prime, so a misplaced slice shows.
fn ramp(bytes: usize, slope: usize) -> Bytes {
    let period: Vec<u8> =
        (0..251).flat_map(|index| ((index * slope) as f32).to_le_bytes()).collect();
    Bytes::from(period.repeat(bytes.div_ceil(period.len()))).slice(..bytes)
}
