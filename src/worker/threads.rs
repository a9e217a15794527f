//! The worker threads of this process.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use motley_transport::Mesh;
use serde::{Deserialize, Serialize};

use super::command_loop::Worker;
use super::context::WorkerContext;
use super::heartbeat::Heartbeat;
use super::mailbox::{CommandSender, Mailbox, ReplySender, ReplySink};
use super::protocol::Command;
use super::setup::{Assignment, Setup};
use super::span_recorder::SpanRecorder;
use super::weight_cache::WeightCache;
use crate::error::{Error, Result};
use crate::events;
use crate::kernels::{Kernels, Tuning};

/// How long dropping the workers waits for them to end while none of them makes progress.
const DROP_TIMEOUT: Duration = Duration::from_secs(5);
/// The least that [`WorkerThreads::stop`] waits in the same way, before it gives up a device.
const MIN_STOP_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// The signs of life of the workers in one process.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Liveness {
    /// The number of the worker group that they belong to. Only an agent sets it.
    pub group: u64,
    /// Grows whenever a worker starts a phase, a device finishes work or bytes arrive.
    pub progress: u64,
    pub workers: Vec<WorkerLiveness>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorkerLiveness {
    pub rank: usize,
    /// What the worker is doing, in words.
    pub phase: String,
    /// For how long its device has had work and shown no sign of life.
    pub device_silence: Duration,
}

struct WorkerHandle {
    /// `None` once the worker has been told to end.
    commands: Option<CommandSender>,
    /// Keeps a worker that fails in the mesh. Its peers would otherwise report that it has left, and
    /// hide the real cause.
    mesh: Mesh,
    heartbeat: Heartbeat,
    device: Arc<Tuning>,
    thread: JoinHandle<()>,
}

/// The workers of this process, by rank.
#[derive(Default)]
pub struct WorkerThreads(BTreeMap<usize, WorkerHandle>);

impl WorkerThreads {
    /// Starts a worker for each mesh and device. Each replies `Ready` once it holds its layers.
    /// There is a `cache` if and only if the coordinator is on another host.
    pub fn start(
        setup: &Arc<Setup>,
        meshes_and_devices: impl IntoIterator<Item = (Mesh, Arc<Tuning>)>,
        replies: &ReplySink,
        cache: Option<&Arc<WeightCache>>,
    ) -> Result<Self> {
        let mut workers = Self::default();
        for (mesh, device) in meshes_and_devices {
            let rank = mesh.rank();
            let replies = ReplySender { rank, sink: replies.clone() };
            let worker = WorkerHandle::spawn(setup.clone(), mesh, device, replies, cache.cloned())?;
            workers.0.insert(rank, worker);
        }
        Ok(workers)
    }

    /// Does nothing if this process has no such worker.
    pub fn send(&self, rank: usize, command: Command) {
        if let Some(commands) = self.0.get(&rank).and_then(|worker| worker.commands.as_ref()) {
            commands.send(command);
        }
    }

    pub fn liveness(&self) -> Liveness {
        let mut liveness = Liveness::default();
        for (&rank, worker) in &self.0 {
            let (beats, phase) = worker.heartbeat.read();
            let gpu = worker.device.gpu();
            liveness.progress += beats + gpu.finished() + worker.mesh.received_bytes();
            liveness.workers.push(WorkerLiveness { rank, phase, device_silence: gpu.quiet() });
        }
        liveness
    }

    /// Ends the workers, so that others can use their devices. If they make no progress for
    /// `timeout`, the devices of those that are still running are given up as lost.
    pub fn stop(mut self, timeout: Duration) {
        for hung in self.end(timeout.max(MIN_STOP_TIMEOUT)) {
            let gpu = hung.device.gpu();
            let (_, phase) = hung.heartbeat.read();
            gpu.give_up(Error::fault(format!("{} hung while {phase}", gpu.info)));
        }
    }

    /// Tells the workers to end, and waits until they have, or have made no progress for `timeout`.
    /// Returns those that hang inside a driver or a model, whose threads are left behind.
    fn end(&mut self, timeout: Duration) -> Vec<WorkerHandle> {
        for worker in self.0.values_mut() {
            worker.commands = None;
            worker.mesh.close("the job's workers were stopped");
        }
        let mut last_progress = 0;
        let mut stalled = Duration::ZERO;
        while stalled < timeout && !self.0.values().all(|worker| worker.thread.is_finished()) {
            thread::sleep(POLL_INTERVAL);
            let progress = self.liveness().progress;
            if progress != last_progress {
                last_progress = progress;
                stalled = Duration::ZERO;
            }
            stalled += POLL_INTERVAL;
        }
        let workers = std::mem::take(&mut self.0).into_values();
        workers.filter(|worker| !worker.thread.is_finished()).collect()
    }
}

impl Drop for WorkerThreads {
    fn drop(&mut self) {
        self.end(DROP_TIMEOUT);
    }
}

impl WorkerHandle {
    fn spawn(
        setup: Arc<Setup>,
        mesh: Mesh,
        device: Arc<Tuning>,
        replies: ReplySender,
        cache: Option<Arc<WeightCache>>,
    ) -> Result<Self> {
        let (mailbox, commands) = Mailbox::new();
        let heartbeat = Heartbeat::default();
        heartbeat.beat("starting".into());
        let work = {
            let mesh = mesh.clone();
            let device = device.clone();
            let heartbeat = heartbeat.clone();
            move || {
                let context = WorkerContext {
                    assignment: Assignment::new(setup, mesh.rank()),
                    kernels: Kernels::new(&device),
                    mesh,
                    spawner: mailbox.spawner(replies.clone()),
                    replies,
                    heartbeat,
                    spans: SpanRecorder::default(),
                };
                Worker::new(context, mailbox, cache).run();
            }
        };
        let thread = thread::Builder::new()
            .name(format!("worker {}", mesh.rank()))
            .spawn(events::inherit_sink(work))
            .map_err(|cause| {
                Error::other(format!("cannot start a worker: {cause}")).with_source(cause)
            })?;
        Ok(Self { commands: Some(commands), mesh, heartbeat, device, thread })
    }
}
