//! Benchmarks of the collectives. It is public only for `motley bench`.

use std::thread;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Barrier;

use crate::quic::{BareNode, BareRing};
use crate::{Dtype, Error, Mesh, Node, NodeSettings, Reduced, Result, Secret, Tag, quic};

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
    /// The same for bare quinn, which moves as many bytes round the ring and drops them.
    pub bare_gb_per_second: f64,
    /// Bare quinn's CPU time over the all-reduce's, on systems that tell a thread's. Other
    /// programs disturb this less than they do the rates.
    pub share_of_bare_by_cpu: Option<f64>,
}

/// One rank's part in one timed transfer.
struct Turn {
    start: Instant,
    end: Instant,
    cpu_time: Option<Duration>,
}

struct Round {
    all_reduce: Turn,
    bare: Turn,
}

/// What the ranks of the benchmark share.
struct Job {
    nodes: Vec<Node>,
    bare_nodes: Vec<BareNode>,
    expected: Bytes,
    barrier: Barrier,
}

/// Times an f32 all-reduce of `bytes` over QUIC on loopback, in turns with bare quinn, and checks
/// every round's sum.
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
    let host = |_| -> Result<(Runtime, (Node, BareNode))> {
        let runtime = Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|cause| Error::setup("start a runtime", cause))?;
        let node = runtime.block_on(async { Node::bind(quic::LOOPBACK, &secret, settings) })?;
        let bare_node = runtime.block_on(async { BareNode::bind(&secret, settings) })?;
        Ok((runtime, (node, bare_node)))
    };
    let (runtimes, (nodes, bare_nodes)): (Vec<_>, _) =
        (0..ranks).map(host).collect::<Result<_>>()?;
    let expected = ramp(bytes, ranks * (ranks + 1) / 2);
    let job = Job { nodes, bare_nodes, expected, barrier: Barrier::new(ranks) };
    let rounds = thread::scope(|scope| {
        let mut threads = Vec::new();
        for (rank, runtime) in runtimes.into_iter().enumerate() {
            let rounds = job.run_rank(rank);
            threads.push(scope.spawn(move || runtime.block_on(rounds)));
        }
        threads
            .into_iter()
            .map(|thread| thread.join().expect("no rank panics"))
            .collect::<Result<Vec<_>>>()
    })?;

    let seconds = median_seconds(&rounds, |round| &round.all_reduce);
    let bare_seconds = median_seconds(&rounds, |round| &round.bare);
    let cpu_seconds = |turn: fn(&Round) -> &Turn| {
        let total: Option<Duration> = rounds.iter().flatten().map(|own| turn(own).cpu_time).sum();
        total.map(|total| total.as_secs_f64()).filter(|&seconds| seconds > 0.0)
    };
    let cpu = cpu_seconds(|round| &round.bare).zip(cpu_seconds(|round| &round.all_reduce));
    let gigabytes = job.bus_bytes() as f64 / 1e9;
    Ok(AllReduceFigures {
        ranks,
        bytes,
        seconds,
        bus_gb_per_second: gigabytes / seconds,
        bare_gb_per_second: gigabytes / bare_seconds,
        share_of_bare_by_cpu: cpu.map(|(bare, all_reduce)| bare / all_reduce),
    })
}

/// The median time from the first rank's start of a turn to the last one's end.
fn median_seconds(rounds_by_rank: &[Vec<Round>], turn: fn(&Round) -> &Turn) -> f64 {
    let time = |round: usize| {
        let turns = || rounds_by_rank.iter().map(|rounds| turn(&rounds[round]));
        Some(turns().map(|own| own.end).max()? - turns().map(|own| own.start).min()?)
    };
    let mut times: Vec<Duration> = (0..TIMED_ROUNDS).filter_map(time).collect();
    times.sort();
    times[times.len() / 2].as_secs_f64()
}

impl Job {
    /// What each rank sends in an all-reduce.
    fn bus_bytes(&self) -> usize {
        let ranks = self.nodes.len();
        2 * self.expected.len() * (ranks - 1) / ranks
    }

    /// Returns the timed rounds of one rank. If it fails, the others fail too.
    async fn run_rank(&self, rank: usize) -> Result<Vec<Round>> {
        let mesh = quic::mesh_with_one_rank_per_node(&self.nodes, rank).await?;
        // Nobody sends this tag, so the wait ends only when the mesh is closed.
        let link = mesh.link(rank);
        let closed = link.recv(Tag { channel: 1, round: 0, index: 0 });
        tokio::select! {
            biased;
            rounds = self.run_rounds(&mesh) => rounds.inspect_err(|error| mesh.close(&error.to_string())),
            Err(error) = closed => Err(error),
        }
    }

    async fn run_rounds(&self, mesh: &Mesh) -> Result<Vec<Round>> {
        let rank = mesh.rank();
        let ring = mesh.ring(&Vec::from_iter(0..self.nodes.len()));
        let mut bare_ring = BareRing::join(&self.bare_nodes, rank).await?;
        let addend = ramp(self.expected.len(), rank + 1);
        let mut tensor = BytesMut::new();
        let mut rounds = Vec::new();
        for round in 0..WARM_UP_ROUNDS + TIMED_ROUNDS {
            let ((), bare) = self.take_turn(bare_ring.exchange(&addend, self.bus_bytes())).await?;

            // Each rank gives its tensor up, as with the in-place all-reduce of NCCL or Gloo.
            tensor.clear();
            tensor.extend_from_slice(&addend);
            let tag = Tag { channel: 0, round: round as u64, index: 0 };
            let (Reduced { sum, overflow }, all_reduce) =
                self.take_turn(ring.all_reduce(tag, Dtype::F32, tensor.freeze())).await?;
            if overflow || sum != self.expected {
                return Err(Error::WrongSum { rank });
            }
            tensor = sum.into();
            rounds.push(Round { all_reduce, bare });
        }
        Ok(rounds.split_off(WARM_UP_ROUNDS))
    }

    /// Times `transfer`, which all ranks start together.
    async fn take_turn<T>(&self, transfer: impl Future<Output = Result<T>>) -> Result<(T, Turn)> {
        self.barrier.wait().await;
        let cpu_before = thread_cpu_time();
        let start = Instant::now();
        let outcome = transfer.await?;
        let end = Instant::now();
        // Until all are done, this thread is needed to send what the others still lack.
        self.barrier.wait().await;
        let cpu_time = thread_cpu_time().zip(cpu_before).map(|(after, before)| after - before);
        Ok((outcome, Turn { start, end, cpu_time }))
    }
}

/// For how long this thread has run, if Linux tells.
fn thread_cpu_time() -> Option<Duration> {
    // The count is brought up to date when the scheduler runs.
    thread::yield_now();
    let counts = std::fs::read_to_string("/proc/thread-self/schedstat").ok()?;
    counts.split(' ').next()?.parse().ok().map(Duration::from_nanos)
}

/// Makes small whole numbers in f32, which sum exactly. The period is prime, so a misplaced slice shows.
fn ramp(bytes: usize, slope: usize) -> Bytes {
    let period: Vec<u8> =
        (0..251).flat_map(|index| ((index * slope) as f32).to_le_bytes()).collect();
    Bytes::from(period.repeat(bytes.div_ceil(period.len()))).slice(..bytes)
}
