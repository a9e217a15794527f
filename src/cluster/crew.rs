//! The workers of one layout, on all hosts: starting them, talking to them, and noticing when they
//! stop moving.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use motley_transport::Mesh;
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::alarm::{Alarm, Change};
use super::device::Device;
use super::hosts::{self, Peer};
use super::layout::Layout;
use super::{Settings, Transport, signals};
use crate::checkpoint::SavedPiece;
use crate::console;
use crate::error::{Error, Result};
use crate::threads::runtime;
use crate::worker::{Command, Reply, ReplySink, Report, Setup, Wanted, WeightServer, receive_copy};
use crate::worker::{Liveness, WorkerThreads};

/// How often a wait looks for signs of life.
const GLANCE: Duration = Duration::from_millis(250);

/// Numbers the crews of this process, so that nothing of an earlier one reaches a later one.
static CREWS: AtomicU64 = AtomicU64::new(1);

/// Meshes for `ranks` ranks that are all in this process.
pub async fn local_meshes(ranks: usize, transport: Transport) -> Result<Vec<Mesh>> {
    match transport {
        Transport::Quic => Ok(Mesh::quic_loopback(ranks).await?),
        Transport::Auto => Ok(Mesh::in_memory(ranks)),
    }
}

/// What workers own, on its way here.
pub struct Copy(oneshot::Receiver<Result<Vec<SavedPiece>>>);

impl Copy {
    /// From any thread. It ends when its crew does, at the latest.
    pub fn wait(self) -> Result<Vec<SavedPiece>> {
        pollster::block_on(self.0).expect("its task always answers")
    }
}

/// A worker's reply, or None when a transfer has ended.
type News = Option<(usize, Reply)>;

pub struct Crew {
    number: u64,
    devices: Vec<(Device, Alarm)>,
    local: WorkerThreads,
    peers: Vec<Arc<Peer>>,
    /// The coordinator's own rank, after those of the workers.
    mesh: Option<Mesh>,
    news: (mpsc::Sender<News>, mpsc::Receiver<News>),
    replies: VecDeque<(usize, Reply)>,
    copies: u64,
    copies_under_way: Arc<AtomicUsize>,
    patience: Duration,
    /// Until then there is nothing to save, so a Ctrl-C need not wait.
    is_ready: bool,
    /// After one, no two workers need agree on where they are, so nothing more is asked of them.
    failure: Option<Error>,
    /// The failure of a worker or host, after which nothing more may come from them either.
    breakdown: Option<Error>,
}

impl Crew {
    /// Returns once every worker holds its layers, with the memory of each one's optimizer state.
    /// `adapt` lets a benchmark slow the links down.
    pub fn start(
        (setup, stock): (&Arc<Setup>, WeightServer),
        layout: &Layout,
        settings: &Settings,
        adapt: impl Fn(Mesh) -> Mesh,
    ) -> Result<(Self, Vec<u64>)> {
        let (number, news) = (CREWS.fetch_add(1, Ordering::Relaxed), mpsc::channel());
        let sender = news.0.clone();
        let sink: ReplySink = Arc::new(move |rank, reply| _ = sender.send(Some((rank, reply))));
        let mut crew = Self {
            number,
            devices: layout.devices.iter().map(|own| (own.clone(), Alarm::default())).collect(),
            local: WorkerThreads::default(),
            peers: layout.peers(),
            mesh: None,
            news,
            replies: VecDeque::new(),
            copies: 0,
            copies_under_way: Arc::default(),
            patience: Duration::from_secs(settings.stall_timeout),
            is_ready: false,
            failure: None,
            breakdown: None,
        };

        let (ranks, transport) = (layout.devices.len() + 1, settings.transport);
        let mut meshes = match crew.peers.is_empty() {
            true => crew.run(local_meshes(ranks, transport))?,
            false => crew.run(hosts::start_workers(number, setup, layout, transport, &sink))?,
        };
        let own = crew.mesh.insert(meshes.pop().expect("the coordinator has a rank"));
        let _supplying = {
            let _inside = runtime().enter();
            stock.serve(own)
        };
        let here = layout.devices.iter().filter_map(Device::here).cloned();
        crew.local =
            WorkerThreads::start(setup, meshes.into_iter().map(adapt).zip(here), &sink, None)?;
        let state_bytes = crew.answers(|reply| {
            if let Reply::Ready { state_bytes } = reply { Some(state_bytes) } else { None }
        })?;
        crew.is_ready = true;
        Ok((crew, state_bytes))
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
        for (rank, (device, _)) in self.devices.iter().enumerate() {
            match device.peer() {
                Some(peer) => peer.command(rank, command(rank)),
                None => self.local.send(rank, command(rank)),
            }
        }
        Ok(())
    }

    pub fn reports(&mut self) -> Result<Vec<Report>> {
        self.answers(|reply| if let Reply::Report(report) = reply { Some(report) } else { None })
    }

    /// One answer from each worker, in the order of their ranks, or the first failure.
    pub fn answers<T>(&mut self, expected: impl Fn(Reply) -> Option<T>) -> Result<Vec<T>> {
        self.check()?;
        let mut answers: Vec<_> = self.devices.iter().map(|_| None).collect();
        while answers.iter().any(Option::is_none) {
            self.wait_until(|crew| !crew.replies.is_empty())?;
            let (rank, reply) = self.replies.pop_front().expect("a reply");
            assert!(answers[rank].is_none(), "worker {rank} answered twice");
            answers[rank] = Some(expected(reply).expect("the answer to the last command"));
        }
        Ok(answers.into_iter().flatten().collect())
    }

    /// Has the workers copy what they own now. Later commands need not wait for it.
    pub fn copy(&mut self, wanted: Wanted) -> Result<Copy> {
        self.copies += 1;
        self.tell(|_| Command::Copy(self.copies, wanted))?;
        let (mesh, _inside) = (self.mesh.as_ref().expect("a started crew"), runtime().enter());
        let from = |rank| receive_copy(mesh.link(rank), self.copies);
        let transfers: JoinSet<_> = (0..mesh.rank()).map(from).collect();

        let (under_way, news) = (self.copies_under_way.clone(), self.news.0.clone());
        let (sender, copy) = oneshot::channel();
        under_way.fetch_add(1, Ordering::Relaxed);
        tokio::spawn(async move {
            let pieces: Result<Vec<_>> = transfers.join_all().await.into_iter().collect();
            _ = sender.send(pieces.map(|pieces| pieces.into_iter().flatten().collect()));
            under_way.fetch_sub(1, Ordering::Relaxed);
            _ = news.send(None);
        });
        Ok(Copy(copy))
    }

    /// Watches the workers until no copy is under way. A verdict that has ended the job is no bar.
    pub fn finish_copies(&mut self) -> Result<()> {
        self.wait_until(|crew| crew.copies_under_way.load(Ordering::Relaxed) == 0)
    }

    /// Frees the devices for another crew.
    pub fn stop(mut self, patience: Duration) {
        self.dismiss_others();
        std::mem::take(&mut self.local).stop(patience);
    }

    fn run<T: Send + 'static>(
        &mut self,
        task: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let ((sender, mut outcome), news) = (oneshot::channel(), self.news.0.clone());
        let task = runtime().spawn(async move {
            _ = sender.send(task.await);
            _ = news.send(None);
        });
        self.wait_until(|_| !outcome.is_empty()).inspect_err(|_| task.abort())?;
        outcome.try_recv().expect("it has ended")
    }

    /// Waits for as long as any worker, device or link moves, however long a healthy step takes.
    fn wait_until(&mut self, is_done: impl Fn(&Self) -> bool) -> Result<()> {
        // Counted in glances, so that a laptop that slept is not taken for stalled.
        let (mut moves, mut quiet) = (0, Duration::ZERO);
        while self.breakdown.is_none() && !is_done(self) {
            self.breakdown = match self.news.1.recv_timeout(GLANCE) {
                Ok(Some((rank, Reply::Failed(error)))) => Some(self.blame(rank, error)),
                Ok(reply) => {
                    self.replies.extend(reply);
                    None
                }
                Err(_) => self.glance(&mut moves, &mut quiet).err(),
            };
        }
        self.breakdown.clone().map_or(Ok(()), |error| Err(self.fail(error)))
    }

    fn blame(&self, rank: usize, error: Error) -> Error {
        // A host that is gone takes its links down, and the others' errors only echo that.
        let gone = self.peers.iter().find_map(|peer| peer.check().err());
        match (gone, self.devices[rank].0.peer()) {
            (Some(cause), _) => cause,
            (None, Some(peer)) => error.within(&peer.name),
            (None, None) => error,
        }
    }

    fn glance(&mut self, moves: &mut u64, quiet: &mut Duration) -> Result<()> {
        if !self.is_ready {
            signals::check()?;
        }
        self.peers.iter().try_for_each(|peer| peer.check())?;
        let mut all = self.local.liveness();
        all.progress += self.mesh.as_ref().map_or(0, Mesh::received_bytes);
        for Liveness { progress, workers, .. } in self.peers.iter().map(|peer| peer.vitals()) {
            all.progress += progress;
            all.workers.extend(workers);
        }
        for worker in &all.workers {
            let (device, alarm) = &mut self.devices[worker.rank];
            match alarm.hear(worker.device_silence) {
                Some(Change::Raised) => console::warn(format_args!(
                    "{device} has stopped working, with worker {} {}",
                    worker.rank, worker.phase
                )),
                Some(Change::Cleared) => console::note(format_args!("{device} works again")),
                None => {}
            }
        }
        // A silent host has a deadline of its own.
        let has_moved = std::mem::replace(moves, all.progress) != all.progress
            || self.peers.iter().any(|peer| peer.is_silent());
        *quiet = if has_moved { Duration::ZERO } else { *quiet + GLANCE };
        if *quiet < self.patience {
            return Ok(());
        }
        let phases = all.workers.iter().map(|worker| {
            format!(
                "\n  worker {} on {}: {}",
                worker.rank, self.devices[worker.rank].0, worker.phase
            )
        });
        let (seconds, phases) = (self.patience.as_secs(), phases.collect::<String>());
        Err(Error::fault(format!("nothing has moved for {seconds} s (--stall-timeout):{phases}")))
    }

    fn dismiss_others(&mut self) {
        self.peers.drain(..).for_each(|peer| peer.stop(self.number));
        self.mesh.take().iter().for_each(|mesh| mesh.close("the job's workers were stopped"));
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        self.dismiss_others();
    }
}
