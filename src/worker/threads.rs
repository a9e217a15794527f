//! The worker threads of this process.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use motley_transport::Mesh;
use serde::{Deserialize, Serialize};

use super::{Address, Command, Heartbeat, Mailbox, ReplySink, Setup, WeightCache, Worker};
use crate::error::{Error, Result};
use crate::events;
use crate::kernels::Kernels;
use crate::kernels::Tuning;
use crate::threads::runtime;

/// How long workers that have stopped moving get to notice that they are to end.
const FAREWELL: Duration = Duration::from_secs(5);
const GLANCE: Duration = Duration::from_millis(2);

/// A process's signs of life.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Liveness {
    /// The group that its workers belong to, if it is an agent.
    pub group: u64,
    /// Grows whenever anything computes, moves on or arrives.
    pub progress: u64,
    pub workers: Vec<WorkerLiveness>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorkerLiveness {
    pub rank: usize,
    pub phase: String,
    pub device_silence: Duration,
}

struct Member {
    /// None once it has been told to end.
    address: Option<Address>,
    /// A worker that fails stays in the mesh, or its peers would report its leaving as the cause.
    mesh: Mesh,
    heartbeat: Heartbeat,
    device: Arc<Tuning>,
    thread: JoinHandle<()>,
}

#[derive(Default)]
pub struct WorkerThreads(BTreeMap<usize, Member>);

impl WorkerThreads {
    /// Starts one for each mesh and device. Each answers `Ready` once it holds its layers.
    pub fn start(
        setup: &Arc<Setup>,
        seats: impl IntoIterator<Item = (Mesh, Arc<Tuning>)>,
        replies: &ReplySink,
        cache: Option<&Arc<WeightCache>>,
    ) -> Result<Self> {
        let mut workers = Self::default();
        for (mesh, device) in seats {
            let (rank, heartbeat) = (mesh.rank(), Heartbeat::default());
            let (mailbox, address) =
                Mailbox::new(mesh.clone(), runtime().handle().clone(), replies.clone());
            let own = (setup.clone(), device.clone(), heartbeat.clone(), cache.cloned());
            heartbeat.beat("starting".into());
            let thread = thread::Builder::new()
                .name(format!("worker {rank}"))
                .spawn(events::inherit_sink(move || {
                    Worker::run(own.0, Kernels::new(&own.1), mailbox, own.2, own.3)
                }))
                .map_err(|cause| Error::other(format!("cannot start a worker: {cause}")))?;
            workers
                .0
                .insert(rank, Member { address: Some(address), mesh, heartbeat, device, thread });
        }
        Ok(workers)
    }

    pub fn send(&self, rank: usize, command: Command) {
        if let Some(address) = self.0.get(&rank).and_then(|member| member.address.as_ref()) {
            address.send(command);
        }
    }

    pub fn liveness(&self) -> Liveness {
        let mut vitals = Liveness::default();
        for (&rank, Member { heartbeat, device, mesh, .. }) in &self.0 {
            let (beats, phase) = heartbeat.read();
            vitals.progress += beats + device.gpu().finished() + mesh.received_bytes();
            vitals.workers.push(WorkerLiveness {
                rank,
                phase,
                device_silence: device.gpu().quiet(),
            });
        }
        vitals
    }

    /// Ends them, so that their devices are free for others. The device of one that hangs is given up.
    pub fn stop(mut self, patience: Duration) {
        for Member { device, heartbeat, .. } in self.end(patience.max(6 * FAREWELL)) {
            let (info, (_, phase)) = (&device.gpu().info, heartbeat.read());
            device.gpu().give_up(Error::fault(format!("{info} hung while {phase}")));
        }
    }

    /// Returns those that hang inside a driver or a model, which are left behind.
    fn end(&mut self, patience: Duration) -> Vec<Member> {
        for member in self.0.values_mut() {
            member.address = None;
            member.mesh.close("the job's workers were stopped");
        }
        let (mut moves, mut quiet) = (0, Duration::ZERO);
        while quiet < patience && !self.0.values().all(|member| member.thread.is_finished()) {
            thread::sleep(GLANCE);
            let now = self.liveness().progress;
            quiet = if std::mem::replace(&mut moves, now) == now { quiet + GLANCE } else { GLANCE };
        }
        let members = std::mem::take(&mut self.0).into_values();
        members.filter(|member| !member.thread.is_finished()).collect()
    }
}

impl Drop for WorkerThreads {
    fn drop(&mut self) {
        self.end(FAREWELL);
    }
}
