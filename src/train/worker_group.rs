//! The workers of one layout, on all hosts: starting them, talking to them, and noticing when they
//! stop making progress.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use motley_transport::Mesh;
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use crate::checkpoint::{FragmentSource, SavedFragment, Selection};
use crate::cluster::membership::{SilenceAlarm, SilenceChange};
use crate::cluster::{Device, Peer, RemoteStart};
use crate::config::{Settings, Transport};
use crate::error::{Error, Result};
use crate::events::{self, Event, Warning};
use crate::placement::Layout;
use crate::setting::STALL_TIMEOUT;
use crate::stop::StopToken;
use crate::threads::runtime;
use crate::worker::{
    Command, Liveness, Reply, ReplySink, Report, Setup, Wanted, WeightServer, WorkerThreads,
    receive_copy,
};

/// How often a wait checks that the workers are alive.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Numbers the groups of this process, so that no message of an earlier one reaches a later one.
static NEXT_GROUP: AtomicU64 = AtomicU64::new(1);

/// A copy of what the workers own, on its way to the coordinator.
pub struct PendingCopy(oneshot::Receiver<Result<Vec<SavedFragment>>>);

impl PendingCopy {
    /// Any thread may wait. The wait ends when the group does, at the latest.
    pub fn wait(self) -> Result<Vec<SavedFragment>> {
        pollster::block_on(self.0).expect("its task always answers")
    }
}

/// What wakes a waiting coordinator.
enum Wakeup {
    Reply(RankedReply),
    /// A background task has ended, so what is waited for may have come.
    TaskEnded,
}

struct RankedReply {
    rank: usize,
    reply: Reply,
}

/// The progress that one wait has seen so far.
#[derive(Default)]
struct StallTimer {
    progress: u64,
    /// Summed from the polls, so that a laptop that has slept is not taken for stalled.
    stalled_for: Duration,
}

pub struct WorkerGroup {
    number: u64,
    /// This and `device_alarms` have an entry for each rank.
    devices: Vec<Device>,
    device_alarms: Vec<SilenceAlarm>,
    local_workers: WorkerThreads,
    peers: Vec<Arc<Peer>>,
    /// The coordinator's own rank in the mesh, which comes after those of the workers.
    mesh: Option<Mesh>,
    waker: mpsc::Sender<Wakeup>,
    wakeups: mpsc::Receiver<Wakeup>,
    replies: VecDeque<RankedReply>,
    copies_begun: u64,
    copies_under_way: Arc<AtomicUsize>,
    stall_timeout: Duration,
    /// Some while the workers load. A stop may cut that short, as they hold nothing to save yet.
    stop_while_loading: Option<StopToken>,
    /// The first error within a step. The workers may then disagree on where they are, so nothing
    /// more is asked of them.
    failure: Option<Error>,
    /// The failure of a worker or a host, after which even a copy that is under way may never come.
    breakdown: Option<Error>,
}

impl WorkerGroup {
    /// A group whose workers have yet to be [started](Self::start).
    pub fn new(layout: &Layout, settings: &Settings, stop: StopToken) -> Self {
        let (waker, wakeups) = mpsc::channel();
        Self {
            number: NEXT_GROUP.fetch_add(1, Ordering::Relaxed),
            devices: layout.devices.clone(),
            device_alarms: layout.devices.iter().map(|_| SilenceAlarm::default()).collect(),
            local_workers: WorkerThreads::default(),
            peers: layout.peers(),
            mesh: None,
            waker,
            wakeups,
            replies: VecDeque::new(),
            copies_begun: 0,
            copies_under_way: Arc::default(),
            stall_timeout: settings.stall_timeout(),
            stop_while_loading: Some(stop),
            failure: None,
            breakdown: None,
        }
    }

    /// Returns once every worker holds its layers, with the bytes of each one's optimizer state.
    /// A `link_rate` in bytes a second slows this host's links down, for a benchmark.
    pub fn start(
        &mut self,
        setup: &Arc<Setup>,
        weights: WeightServer,
        layout: &Layout,
        transport: Transport,
        link_rate: Option<f64>,
    ) -> Result<Vec<u64>> {
        let waker = self.waker.clone();
        let replies: ReplySink =
            Arc::new(move |rank, reply| _ = waker.send(Wakeup::Reply(RankedReply { rank, reply })));

        let mut meshes = if self.peers.is_empty() {
            self.wait_for_task(transport.local_meshes(layout.devices.len() + 1))?
        } else {
            let start = RemoteStart {
                group: self.number,
                setup,
                operands: layout.operands,
                devices: &layout.devices,
                descriptions: layout.assignments(&setup.model),
                transport,
            };
            self.wait_for_task(start.send_to(&self.peers, &replies))?
        };
        let own_mesh = self.mesh.insert(meshes.pop().expect("the coordinator has a rank"));
        // The weights are served until this is dropped.
        let _serving = {
            let _inside = runtime().enter();
            weights.serve(own_mesh)
        };

        let meshes = meshes.into_iter().map(|mesh| match link_rate {
            Some(rate) => mesh.throttled(rate),
            None => mesh,
        });
        let local_devices = layout.devices.iter().filter_map(Device::local).cloned();
        self.local_workers =
            WorkerThreads::start(setup, meshes.zip(local_devices), &replies, None)?;
        let state_bytes = self.collect(|reply| match reply {
            Reply::Ready { state_bytes } => Some(state_bytes),
            _ => None,
        })?;
        self.stop_while_loading = None;
        Ok(state_bytes)
    }

    /// Returns the error that has ended the group's work, if there was one.
    pub fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Ends the group's work for good. Returns the first error that did so.
    pub fn fail(&mut self, error: Error) -> Error {
        self.failure.get_or_insert(error).clone()
    }

    /// Sends every worker the same command.
    pub fn broadcast(&self, command: Command) -> Result<()> {
        self.send_each(|_| command.clone())
    }

    /// Sends every worker the command for its rank.
    pub fn send_each(&self, command_for: impl Fn(usize) -> Command) -> Result<()> {
        self.check()?;
        for (rank, device) in self.devices.iter().enumerate() {
            match device.peer() {
                Some(peer) => peer.send_command(rank, command_for(rank)),
                None => self.local_workers.send(rank, command_for(rank)),
            }
        }
        Ok(())
    }

    pub fn collect_reports(&mut self) -> Result<Vec<Report>> {
        self.collect(|reply| match reply {
            Reply::Report(report) => Some(report),
            _ => None,
        })
    }

    /// Waits for one reply from each worker, and returns what `unpack` makes of them, in the order
    /// of their ranks.
    pub fn collect<T>(&mut self, unpack: impl Fn(Reply) -> Option<T>) -> Result<Vec<T>> {
        self.check()?;
        let mut answers: Vec<_> = self.devices.iter().map(|_| None).collect();
        while answers.iter().any(Option::is_none) {
            self.wait_until(|group| !group.replies.is_empty())?;
            let RankedReply { rank, reply } = self.replies.pop_front().expect("a reply");
            assert!(answers[rank].is_none(), "worker {rank} answered twice");
            answers[rank] = Some(unpack(reply).expect("the answer to the last command"));
        }
        Ok(answers.into_iter().flatten().collect())
    }

    /// Has the workers copy what they own now. Later commands need not wait for it.
    pub fn begin_copy(&mut self, wanted: Wanted) -> Result<PendingCopy> {
        self.copies_begun += 1;
        self.broadcast(Command::Copy(self.copies_begun, wanted))?;
        let _inside = runtime().enter();
        let mesh = self.mesh.as_ref().expect("a started group");
        let receive_from = |rank| receive_copy(mesh.link(rank), self.copies_begun);
        let transfers: JoinSet<_> = (0..mesh.rank()).map(receive_from).collect();

        let (sender, copy) = oneshot::channel();
        let under_way = self.copies_under_way.clone();
        let waker = self.waker.clone();
        under_way.fetch_add(1, Ordering::Relaxed);
        tokio::spawn(async move {
            let fragments: Result<Vec<_>> = transfers.join_all().await.into_iter().collect();
            _ = sender.send(fragments.map(|fragments| fragments.into_iter().flatten().collect()));
            under_way.fetch_sub(1, Ordering::Relaxed);
            _ = waker.send(Wakeup::TaskEnded);
        });
        Ok(PendingCopy(copy))
    }

    /// Waits until no copy is under way. It works even after a failed step, unless a worker or a
    /// host has broken down.
    pub fn finish_copies(&mut self) -> Result<()> {
        self.wait_until(|group| group.copies_under_way.load(Ordering::Relaxed) == 0)
    }

    /// Frees the devices for another group. One whose worker hangs for `timeout` is given up.
    pub fn stop(mut self, timeout: Duration) {
        self.stop_remote_workers();
        std::mem::take(&mut self.local_workers).stop(timeout);
    }

    /// Runs `task` in the background, and watches the workers meanwhile.
    fn wait_for_task<T: Send + 'static>(
        &mut self,
        task: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (sender, mut outcome) = oneshot::channel();
        let waker = self.waker.clone();
        let task = runtime().spawn(async move {
            _ = sender.send(task.await);
            _ = waker.send(Wakeup::TaskEnded);
        });
        self.wait_until(|_| !outcome.is_empty()).inspect_err(|_| task.abort())?;
        outcome.try_recv().expect("the task has ended")
    }

    /// The only place where the coordinator waits for workers. It waits for as long as any worker,
    /// device or link makes progress, however long a healthy step takes.
    fn wait_until(&mut self, is_done: impl Fn(&Self) -> bool) -> Result<()> {
        let mut timer = StallTimer::default();
        while self.breakdown.is_none() && !is_done(self) {
            match self.wakeups.recv_timeout(POLL_INTERVAL) {
                Ok(Wakeup::Reply(RankedReply { rank, reply: Reply::Failed(error) })) => {
                    self.breakdown = Some(self.root_cause(rank, error));
                }
                Ok(Wakeup::Reply(reply)) => self.replies.push_back(reply),
                Ok(Wakeup::TaskEnded) => {}
                Err(_) => self.breakdown = self.check_health(&mut timer).err(),
            }
        }
        match self.breakdown.clone() {
            Some(error) => Err(self.fail(error)),
            None => Ok(()),
        }
    }

    /// What to report for the `error` of one worker.
    fn root_cause(&self, rank: usize, error: Error) -> Error {
        // A host that is gone takes its links down, and the others' errors only echo that.
        let lost_host = self.peers.iter().find_map(|peer| peer.check().err());
        match (lost_host, self.devices[rank].peer()) {
            (Some(cause), _) => cause,
            (None, Some(peer)) => error.within(&peer.name),
            (None, None) => error,
        }
    }

    /// Fails if a host has been lost, or if nothing has made progress for the stall timeout.
    fn check_health(&mut self, timer: &mut StallTimer) -> Result<()> {
        if let Some(stop) = &self.stop_while_loading {
            stop.check()?;
        }
        self.peers.iter().try_for_each(|peer| peer.check())?;
        let liveness = self.liveness();
        self.warn_of_silent_devices(&liveness);

        // A silent host has a deadline of its own, so its silence is no stall.
        if liveness.progress != timer.progress || self.peers.iter().any(|peer| peer.is_silent()) {
            *timer = StallTimer { progress: liveness.progress, stalled_for: Duration::ZERO };
        } else {
            timer.stalled_for += POLL_INTERVAL;
        }
        if timer.stalled_for < self.stall_timeout {
            return Ok(());
        }
        let seconds = self.stall_timeout.as_secs();
        let mut message = format!("nothing has moved for {seconds} s ({STALL_TIMEOUT}):");
        for worker in &liveness.workers {
            let device = &self.devices[worker.rank];
            message += &format!("\n  worker {} on {device}: {}", worker.rank, worker.phase);
        }
        Err(Error::fault(message))
    }

    /// That of all hosts together.
    fn liveness(&self) -> Liveness {
        let mut all = self.local_workers.liveness();
        all.progress += self.mesh.as_ref().map_or(0, Mesh::received_bytes);
        for remote in self.peers.iter().map(|peer| peer.liveness()) {
            all.progress += remote.progress;
            all.workers.extend(remote.workers);
        }
        all
    }

    fn warn_of_silent_devices(&mut self, liveness: &Liveness) {
        for worker in &liveness.workers {
            let rank = worker.rank;
            let Some(change) = self.device_alarms[rank].update(worker.device_silence) else {
                continue;
            };
            let device = self.devices[rank].to_string();
            match change {
                SilenceChange::Began => {
                    events::warn(Warning::DeviceSilent {
                        device,
                        rank,
                        phase: worker.phase.clone(),
                    });
                }
                SilenceChange::Ended => events::emit(Event::DeviceResumed { device }),
            }
        }
    }

    fn stop_remote_workers(&mut self) {
        for peer in self.peers.drain(..) {
            peer.stop_workers(self.number);
        }
        if let Some(mesh) = self.mesh.take() {
            mesh.close("the job's workers were stopped");
        }
    }
}

/// Pulls ranges from their owners. Nothing may change them meanwhile, which the borrow ensures.
impl FragmentSource for &mut WorkerGroup {
    type Pending = PendingCopy;

    fn request(&mut self, selection: Selection) -> Result<PendingCopy> {
        self.begin_copy(Wanted::Only(selection))
    }

    /// Only this wait counts towards the stall timeout, and not the time that the disk takes.
    fn receive(&mut self, copy: PendingCopy) -> Result<Vec<SavedFragment>> {
        self.wait_until(|_| !copy.0.is_empty())?;
        copy.wait().map_err(|error| self.fail(error))
    }
}

impl Drop for WorkerGroup {
    fn drop(&mut self) {
        self.stop_remote_workers();
    }
}
