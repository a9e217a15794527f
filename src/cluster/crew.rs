//! The workers of a job: starting them, talking to them, and noticing when they stop moving.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use motley_transport::Mesh;
use tokio::runtime::Runtime;

use super::Transport;
use crate::error::{Error, Result};
use crate::kernels::Kernels;
use crate::kernels::matmul::Matmuls;
use crate::pipeline::{Address, Command, Mailbox, Pulse, Reply, Report, Setup, Worker};

/// How often a wait looks for signs of life.
const GLANCE: Duration = Duration::from_millis(250);
/// How long workers get to notice that they have been stopped.
const FAREWELL: Duration = Duration::from_secs(5);

pub fn runtime() -> Result<Runtime> {
    let threads = thread::available_parallelism().map_or(1, usize::from).min(8);
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build();
    runtime.map_err(|cause| Error::other(format!("cannot start threads: {cause}")))
}

pub fn connect(runtime: &Runtime, ranks: usize, transport: Transport) -> Result<Vec<Mesh>> {
    match transport {
        Transport::Quic if ranks > 1 => Ok(runtime.block_on(Mesh::quic_loopback(ranks))?),
        _ => Ok(Mesh::in_memory(ranks)),
    }
}

struct Member {
    address: Address,
    pulse: Pulse,
    device: Arc<Matmuls>,
    thread: JoinHandle<()>,
}

pub struct Crew {
    members: Vec<Member>,
    replies: mpsc::Receiver<(usize, Reply)>,
    patience: Duration,
    /// After one, no two workers need agree on where they are, so nothing more is asked of them.
    failure: Option<Error>,
    runtime: Option<Runtime>,
}

impl Crew {
    /// Starts a worker for each mesh and device. Each answers `Ready` once it holds its layers.
    pub fn start(
        setup: &Arc<Setup>,
        devices: &[Arc<Matmuls>],
        (runtime, meshes): (Runtime, Vec<Mesh>),
        patience: Duration,
    ) -> Result<Self> {
        let (sender, replies) = mpsc::channel();
        let handle = runtime.handle().clone();
        let mut crew =
            Self { members: Vec::new(), replies, patience, failure: None, runtime: Some(runtime) };
        for (mesh, device) in meshes.into_iter().zip(devices) {
            let builder = thread::Builder::new().name(format!("worker {}", mesh.rank()));
            let (mailbox, address) = Mailbox::new(mesh, handle.clone(), sender.clone());
            let pulse = Pulse::default();
            let own = (setup.clone(), device.clone(), pulse.clone());
            let thread = builder
                .spawn(move || Worker::run(own.0, Kernels::new(&own.1), mailbox, own.2))
                .map_err(|cause| Error::other(format!("cannot start a worker: {cause}")))?;
            crew.members.push(Member { address, pulse, device: device.clone(), thread });
        }
        Ok(crew)
    }

    pub fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Ends the job for good.
    pub fn fail(&mut self, error: Error) -> Error {
        self.failure.get_or_insert(error).clone()
    }

    /// Sends each rank its own command.
    pub fn tell(&self, command: impl Fn(usize) -> Command) -> Result<()> {
        self.check()?;
        self.members
            .iter()
            .enumerate()
            .for_each(|(rank, member)| member.address.send(command(rank)));
        Ok(())
    }

    pub fn reports(&mut self) -> Result<Vec<Report>> {
        self.answers(|reply| if let Reply::Report(report) = reply { Some(report) } else { None })
    }

    /// One answer from each worker, in the order of their ranks, or the first failure.
    pub fn answers<T>(&mut self, expected: impl Fn(Reply) -> Option<T>) -> Result<Vec<T>> {
        self.check()?;
        let mut answers: Vec<_> = self.members.iter().map(|_| None).collect();
        while answers.iter().any(Option::is_none) {
            match self.next_reply() {
                Err(error) | Ok((_, Reply::Failed(error))) => return Err(self.fail(error)),
                Ok((rank, reply)) => {
                    assert!(answers[rank].is_none(), "worker {rank} answered twice");
                    answers[rank] = Some(expected(reply).expect("the answer to the last command"));
                }
            }
        }
        Ok(answers.into_iter().flatten().collect())
    }

    /// Waits for as long as any worker or device moves, however long a healthy step takes.
    fn next_reply(&self) -> Result<(usize, Reply)> {
        let (mut seen, mut quiet) = (self.signs_of_life(), Duration::ZERO);
        loop {
            match self.replies.recv_timeout(GLANCE) {
                Ok(reply) => return Ok(reply),
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Error::other("all workers have ended"));
                }
                Err(RecvTimeoutError::Timeout) => {}
            }
            // Counted in glances, so that a laptop that slept is not taken for stalled.
            let now = self.signs_of_life();
            quiet = if std::mem::replace(&mut seen, now) == now {
                quiet + GLANCE
            } else {
                Duration::ZERO
            };
            if quiet >= self.patience {
                return Err(self.stalled());
            }
        }
    }

    fn signs_of_life(&self) -> u64 {
        self.members
            .iter()
            .map(|member| member.pulse.read().0 + member.device.gpu().finished())
            .sum()
    }

    fn stalled(&self) -> Error {
        let phase = |(rank, member): (usize, &Member)| {
            format!(
                "\n  worker {rank} on {}: {}",
                member.device.gpu().info.name,
                member.pulse.read().1
            )
        };
        let phases: String = self.members.iter().enumerate().map(phase).collect();
        Error::fault(format!(
            "nothing has moved for {} s (--stall-timeout):{phases}",
            self.patience.as_secs()
        ))
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        let threads: Vec<_> = self.members.drain(..).map(|member| member.thread).collect();
        // A worker that hangs inside a driver or a model is left behind rather than waited for.
        let start = Instant::now();
        while !threads.iter().all(JoinHandle::is_finished) && start.elapsed() < FAREWELL {
            thread::sleep(Duration::from_millis(2));
        }
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
