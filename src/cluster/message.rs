//! All that the coordinator and its agents tell each other. Tensors go through the mesh instead.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use motley_transport::{Contact, Tag};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::copies::{CopyReply, CopyRequest};
use super::membership::Disconnect;
use super::offer::Offer;
use crate::error::Result;
use crate::gpu::Dtype;
use crate::kernels::Choice;
use crate::profile::{Measurements, ProfileRequest};
use crate::status::RunProgress;
use crate::threads::runtime;
use crate::wire;
use crate::worker::{Command, Liveness, Reply, Setup};

const TAG: Tag = Tag { channel: 0, round: 0, index: 0 };

/// How often an agent sends a heartbeat.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);

/// A caller's first message.
#[derive(Serialize, Deserialize)]
pub enum Greeting {
    Join(Hello),
    /// The answer is a [`Status`](crate::status::Status), and the end of the call.
    AskStatus,
}

/// What an agent says of itself as it joins.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub offer: Offer,
    /// Where other hosts can dial it.
    pub addresses: Vec<SocketAddr>,
    /// Its rank among a launcher's tasks, if it is one.
    pub task_rank: Option<usize>,
    /// The nodes of earlier agents on its machine, whose processes have ended.
    pub ended_nodes: Vec<u64>,
}

#[derive(Serialize, Deserialize)]
pub enum ToAgent {
    /// The first message: what the agent is called, and the name of the coordinator's machine.
    Welcome {
        name: String,
        coordinator: String,
        host_timeout: Duration,
    },
    /// Questions are answered in order.
    Ask(Question),
    StartWorkers(Box<StartWorkers>),
    Command {
        rank: usize,
        command: Command,
    },
    StopWorkers {
        group: u64,
    },
    /// Where the run stands. It comes when that changes, at most a few times a second.
    Progress(Box<RunProgress>),
    /// The plan has no worker for the agent.
    StandBy,
    Copy(CopyReply),
    /// The last message, with the outcome that the agent ends with.
    Dismiss(Result<()>),
}

#[derive(Serialize, Deserialize)]
pub enum Question {
    /// Tune and measure these adapters. The answer is a [`Profiles`].
    Profile { request: Box<ProfileRequest>, adapters: Vec<usize> },
    /// Dial the node with this id, and measure the link. The answer is a `Result<Route>`.
    FindRoute { node: u64, addresses: Vec<SocketAddr> },
    /// The answer is a `Vec<LostDevice>`. It comes once the agent's workers have ended. Under
    /// `reopen_full`, a device that has only run out of memory is opened anew instead.
    LostDevices { reopen_full: bool },
}

/// Each adapter's measurements, or why it could not be measured.
pub type Profiles = BTreeMap<usize, Result<Measurements>>;

/// How one host reaches another, and how fast.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Route {
    pub address: SocketAddr,
    pub round_trip: Duration,
    pub bytes_per_second: f64,
}

#[derive(Serialize, Deserialize)]
pub struct StartWorkers {
    /// The number of the worker group, which keeps its messages apart from those of earlier ones.
    pub group: u64,
    pub setup: Setup,
    pub operands: Dtype,
    /// Where each rank of the mesh is, as the agent sees it. The coordinator's own rank comes last.
    pub ranks: Vec<RankLocation>,
    /// Whether even the agent's own workers talk over QUIC.
    pub always_uses_quic: bool,
}

#[derive(Serialize, Deserialize)]
pub enum RankLocation {
    /// It is one of the agent's own workers.
    Local { adapter: usize, choices: Vec<Choice>, description: String },
    /// It is on a host that the agent dials.
    Dialled { node: u64, address: SocketAddr },
    /// It is on a host that dials the agent.
    Awaited,
}

#[derive(Serialize, Deserialize)]
pub enum ToCoordinator {
    /// `activity` says what the agent is doing besides running its workers.
    Heartbeat {
        liveness: Liveness,
        activity: String,
    },
    /// The encoded answer to the oldest open [`Question`].
    Answer(Vec<u8>),
    Reply {
        group: u64,
        rank: usize,
        reply: Reply,
    },
    /// Only from an agent that keeps a copy of the run.
    Copy(CopyRequest),
    /// The agent has been asked to stop. It stays until it is dismissed.
    StopRequested,
}

/// Sends in order, from any thread, without waiting. A connection that ends is noticed by its reader.
pub struct Outbox<T> {
    queue: mpsc::UnboundedSender<Bytes>,
    message_type: PhantomData<fn(T)>,
}

impl<T: Serialize> Outbox<T> {
    pub fn new(contact: &Contact) -> Self {
        let (queue, mut queued) = mpsc::unbounded_channel();
        let link = contact.link().clone();
        runtime().spawn(async move {
            while let Some(message) = queued.recv().await {
                _ = link.send(TAG, message).await;
            }
        });
        Self { queue, message_type: PhantomData }
    }

    pub fn send(&self, message: T) {
        _ = self.queue.send(wire::encode(&message));
    }
}

impl<T> Clone for Outbox<T> {
    fn clone(&self) -> Self {
        Self { queue: self.queue.clone(), message_type: PhantomData }
    }
}

pub async fn greet(contact: &Contact, greeting: &Greeting) -> Result<()> {
    Ok(contact.link().send(TAG, wire::encode(greeting)).await?)
}

/// The next message. It is safe to cancel.
pub async fn receive<T: DeserializeOwned>(contact: &Contact) -> Result<T, Disconnect> {
    use motley_transport::Error::Lost;
    match contact.link().recv(TAG).await {
        Ok(bytes) => wire::decode(&bytes).map_err(Disconnect::Unreadable),
        Err(Lost { was_reset: true, .. }) => Err(Disconnect::Reset),
        Err(Lost { cause, .. }) => Err(Disconnect::CutOff(cause)),
        Err(_) => Err(Disconnect::Closed),
    }
}

/// How long a mesh puts up with a silent link. It outlasts the host timeout, so that only the
/// coordinator ever gives a host up, and allows for QUIC's back-off, which can double an outage.
pub fn mesh_silence_limit(host_timeout: Duration) -> Duration {
    2 * host_timeout + Duration::from_secs(10)
}
