//! What an agent does for its coordinator, one task at a time, on a thread that may wait for devices.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use motley_transport::{Contact, Node, NodeId, Place};
use tokio::sync::watch;

use super::message::{
    Outbox, Profiles, Question, RankLocation, Route, StartWorkers, ToAgent, ToCoordinator,
};
use crate::error::{Error, Result};
use crate::events::{self, Event, EventSink};
use crate::profile::DevicePool;
use crate::threads::{block_on, lock};
use crate::worker::{Heartbeat, Reply, ReplySink, WeightCache, WorkerThreads};
use crate::{folders, wire};

/// How long another host gets to answer at any of its addresses.
const DIAL_TIMEOUT: Duration = Duration::from_secs(5);
/// How long the thread gets to return from a driver before the agent ends without it.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);
/// A group number that comes after all others, so that stopping it stops everything.
const EVERY_GROUP: u64 = u64::MAX;
const IDLE: &str = "waiting for the coordinator";

/// The handle on the thread. Dropping it ends the thread and the agent's workers.
pub(super) struct AgentTasks {
    /// None once the thread is to end.
    queue: Option<mpsc::Sender<ToAgent>>,
    thread: JoinHandle<()>,
    runner: Arc<TaskRunner>,
}

/// What the thread works with.
struct TaskRunner {
    node: Node,
    coordinator_node: NodeId,
    coordinator_address: SocketAddr,
    outbox: Outbox<ToCoordinator>,
    host_timeout: Duration,
    cache_bytes: u64,
    devices: DevicePool,
    /// What the thread is doing, for heartbeats.
    activity: Heartbeat,
    workers: Mutex<GroupWorkers>,
    /// The newest group that has been told to stop. That cuts its start short.
    stopped_group: watch::Sender<u64>,
}

/// This host's part of a worker group.
#[derive(Default)]
struct GroupWorkers {
    group: u64,
    threads: WorkerThreads,
}

impl AgentTasks {
    pub fn start(
        node: &Node,
        coordinator: &Contact,
        outbox: Outbox<ToCoordinator>,
        host_timeout: Duration,
        cache_bytes: u64,
    ) -> Self {
        let runner = Arc::new(TaskRunner {
            node: node.clone(),
            coordinator_node: coordinator.node(),
            coordinator_address: coordinator.address(),
            outbox,
            host_timeout,
            cache_bytes,
            devices: DevicePool::new(host_timeout),
            activity: Heartbeat::default(),
            workers: Mutex::default(),
            stopped_group: watch::Sender::new(0),
        });
        runner.activity.beat(IDLE.into());
        let (queue, queued) = mpsc::channel();
        let shared = runner.clone();
        let thread = thread::spawn(events::inherit_sink(move || shared.run(queued)));
        Self { queue: Some(queue), thread, runner }
    }

    /// Takes a message from the coordinator. It never waits.
    pub fn submit(&self, message: ToAgent) {
        if let ToAgent::StopWorkers { group } = message {
            self.runner.stopped_group.send_replace(group);
        }
        if let ToAgent::Command { rank, command } = message {
            lock(&self.runner.workers).threads.send(rank, command);
        } else if let Some(queue) = &self.queue {
            _ = queue.send(message);
        }
    }

    pub fn heartbeat(&self) -> ToCoordinator {
        let workers = lock(&self.runner.workers);
        let (beats, activity) = self.runner.activity.read();
        let mut liveness = workers.threads.liveness();
        liveness.group = workers.group;
        liveness.progress += beats + self.runner.devices.finished_submissions();
        ToCoordinator::Heartbeat { liveness, activity }
    }
}

impl Drop for AgentTasks {
    fn drop(&mut self) {
        self.queue = None;
        self.runner.stopped_group.send_replace(EVERY_GROUP);
        self.runner.devices.abandon();
        let start = Instant::now();
        while !self.thread.is_finished() && start.elapsed() < SHUTDOWN_TIMEOUT {
            thread::sleep(Duration::from_millis(2));
        }
    }
}

impl TaskRunner {
    fn run(&self, tasks: mpsc::Receiver<ToAgent>) {
        for task in tasks {
            match task {
                ToAgent::Ask(question) => {
                    self.outbox.send(ToCoordinator::Answer(self.answer(question)));
                }
                ToAgent::StartWorkers(start) => self.start_workers(*start),
                ToAgent::StopWorkers { .. } => {
                    self.activity.beat("stopping its workers".into());
                    self.take_workers().stop(self.host_timeout);
                }
                // These never reach the queue of a healthy run.
                ToAgent::Welcome { .. }
                | ToAgent::Progress(_)
                | ToAgent::StandBy
                | ToAgent::Copy(_)
                | ToAgent::Command { .. }
                | ToAgent::Dismiss(_) => {}
            }
            self.activity.beat(IDLE.into());
        }
        drop(self.take_workers());
    }

    fn take_workers(&self) -> WorkerThreads {
        std::mem::take(&mut lock(&self.workers).threads)
    }

    fn answer(&self, question: Question) -> Vec<u8> {
        let answer = match question {
            Question::Profile { request, adapters } => {
                self.activity.beat("measuring its devices".into());
                let profile = |adapter| (adapter, self.devices.profile(adapter, &request));
                wire::encode(&adapters.into_iter().map(profile).collect::<Profiles>())
            }
            Question::FindRoute { node, addresses } => {
                wire::encode(&self.find_route(NodeId(node), addresses))
            }
            Question::LostDevices { reopen_full } => {
                wire::encode(&self.devices.lost_devices(reopen_full))
            }
        };
        answer.into()
    }

    fn find_route(&self, node: NodeId, mut addresses: Vec<SocketAddr>) -> Result<Route> {
        self.activity.beat("measuring its links".into());
        let mut timeout = DIAL_TIMEOUT;
        if node == self.coordinator_node {
            // The coordinator is known to be reachable, so an outage is waited out as usual.
            addresses = vec![self.coordinator_address];
            timeout += 2 * self.host_timeout;
        }
        let path =
            self.unless_stopped(EVERY_GROUP, self.node.measure(node, &addresses, timeout))?;
        Ok(Route {
            address: path.address,
            round_trip: path.round_trip,
            bytes_per_second: path.bytes_per_second,
        })
    }

    /// A failure goes to the coordinator as that of this host's first worker.
    fn start_workers(&self, start: StartWorkers) {
        self.activity.beat("connecting to the other workers".into());
        let is_local = |location: &RankLocation| matches!(location, RankLocation::Local { .. });
        let first_rank = start.ranks.iter().position(is_local).unwrap_or_default();
        let workers = start.ranks.iter().filter(|location| is_local(location)).count();
        let cache = Arc::new(WeightCache::new(folders::cache().join("weights"), self.cache_bytes));
        let replies = self.reply_sink(start.group, workers, cache.clone());
        if let Err(error) = self.connect_and_spawn(start, &replies, &cache) {
            replies(first_rank, Reply::Failed(error));
        }
    }

    /// Forwards replies to the coordinator, and tells the user when the last of `workers` is ready.
    fn reply_sink(&self, group: u64, workers: usize, cache: Arc<WeightCache>) -> ReplySink {
        let still_loading = AtomicUsize::new(workers);
        let outbox = self.outbox.clone();
        let events = EventSink::current();
        Arc::new(move |rank, reply| {
            if matches!(reply, Reply::Ready { .. })
                && still_loading.fetch_sub(1, Ordering::Relaxed) == 1
            {
                events.emit(Event::WeightsLoaded { cached_bytes: cache.found_bytes() });
            }
            outbox.send(ToCoordinator::Reply { group, rank, reply });
        })
    }

    fn connect_and_spawn(
        &self,
        start: StartWorkers,
        replies: &ReplySink,
        cache: &Arc<WeightCache>,
    ) -> Result<()> {
        let StartWorkers { group, setup, operands, ranks, always_uses_quic } = start;
        let mut places = Vec::new();
        let mut devices = Vec::new();
        for location in ranks {
            places.push(match location {
                RankLocation::Local { adapter, choices, description } => {
                    events::emit(Event::WorkerAssigned { description });
                    devices.push(self.devices.with_kernels(adapter, operands, &choices)?);
                    if always_uses_quic { Place::Apart } else { Place::Here }
                }
                RankLocation::Dialled { node, address } => Place::Dialled(NodeId(node), address),
                RankLocation::Awaited => Place::Awaited,
            });
        }
        let meshes = self.unless_stopped(group, self.node.mesh(group, &places))?;
        // The lock is held from before they are ready, so that their first command finds them.
        let mut workers = lock(&self.workers);
        let meshes_and_devices = meshes.into_iter().zip(devices);
        let threads =
            WorkerThreads::start(&Arc::new(setup), meshes_and_devices, replies, Some(cache))?;
        *workers = GroupWorkers { group, threads };
        Ok(())
    }

    /// Waits for `task`, or until `group` is told to stop.
    fn unless_stopped<T>(
        &self,
        group: u64,
        task: impl Future<Output = motley_transport::Result<T>>,
    ) -> Result<T> {
        let mut stopped_group = self.stopped_group.subscribe();
        block_on(async {
            tokio::select! {
                outcome = task => outcome.map_err(|cause| Error::fault(cause.to_string()).with_source(cause)),
                _ = stopped_group.wait_for(|&stopped| stopped >= group) => {
                    Err(Error::fault("it was stopped"))
                }
            }
        })
    }
}
