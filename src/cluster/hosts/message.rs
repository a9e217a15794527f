//! All that the coordinator and its guests tell each other. Tensors go through the mesh instead.

use std::marker::PhantomData;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use motley_transport::{Contact, Tag};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::Offer;
use crate::cluster::profile::Survey;
use crate::cluster::signals;
use crate::error::Result;
use crate::gpu::Dtype;
use crate::kernels::Choice;
use crate::threads::runtime;
use crate::wire;
use crate::worker::Liveness;
use crate::worker::{Command, Reply, Setup};

const TAG: Tag = Tag { channel: 0, round: 0, index: 0 };
const LAUNCHED_GRACE: Duration = Duration::from_secs(5);

/// How often a guest gives its vitals, and each side looks at the other's silence.
pub const HEARTBEAT: Duration = Duration::from_millis(500);

/// A guest's first message.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub offer: Offer,
    pub addresses: Vec<SocketAddr>,
    /// Under a launcher.
    pub rank: Option<usize>,
}

#[derive(Serialize, Deserialize)]
pub enum ToGuest {
    /// Always the first.
    Welcome {
        name: String,
        coordinator: String,
        host_timeout: Duration,
    },
    /// Answered in order, each with the type that its comment gives.
    Ask(Question),
    Start(Box<Start>),
    Command(usize, Command),
    /// Ends the crew with this number.
    Stop(u64),
    /// The last.
    Dismiss(Result<()>),
}

#[derive(Serialize, Deserialize)]
pub enum Question {
    /// [`Surveyed`], for these adapters.
    Survey(Box<Survey>, Vec<usize>),
    /// `Result<Way>`, to the node with this id.
    Measure(u64, Vec<SocketAddr>),
    /// [`Lost`], once its workers have ended.
    RollCall,
}

/// By adapter.
pub type Surveyed = Vec<(usize, Result<crate::cluster::profile::Figures>)>;
pub type Lost = Vec<(usize, crate::error::Error)>;

/// From one host to another.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Way {
    pub address: SocketAddr,
    pub round_trip: Duration,
    pub bytes_per_second: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Start {
    pub crew: u64,
    pub setup: Setup,
    pub operands: Dtype,
    /// For each rank, the coordinator's own last.
    pub places: Vec<Whereabouts>,
    /// Whether the guest's own workers talk over QUIC.
    pub are_apart: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Whereabouts {
    Here { adapter: usize, choices: Vec<Choice>, description: String },
    Dialled(u64, SocketAddr),
    Awaited,
}

#[derive(Serialize, Deserialize)]
pub enum ToCoordinator {
    /// With what the guest is doing besides its workers.
    Heartbeat(Liveness, String),
    Answer(Vec<u8>),
    Reply {
        crew: u64,
        rank: usize,
        reply: Reply,
    },
    /// It has had a Ctrl-C or the like, and stays until it is dismissed.
    Signalled,
}

/// Sends in order, from any thread, without waiting. A contact that ends is noticed by its reader.
pub struct Outbox<T>(mpsc::UnboundedSender<Bytes>, PhantomData<fn(T)>);

impl<T: Serialize> Outbox<T> {
    pub fn new(contact: &Contact) -> Self {
        let ((sender, mut queue), link) = (mpsc::unbounded_channel(), contact.link().clone());
        runtime().spawn(async move {
            while let Some(message) = queue.recv().await {
                _ = link.send(TAG, message).await;
            }
        });
        Self(sender, PhantomData)
    }

    pub fn send(&self, message: T) {
        _ = self.0.send(wire::encode(&message));
    }
}

impl<T> Clone for Outbox<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

pub async fn greet(contact: &Contact, hello: &Hello) -> Result<()> {
    Ok(contact.link().send(TAG, wire::encode(hello)).await?)
}

/// It is safe to cancel. A failure is in words that follow the other side's name.
pub async fn hear<T: DeserializeOwned>(contact: &Contact) -> Result<T, String> {
    match contact.link().recv(TAG).await {
        Ok(bytes) => wire::decode(&bytes).map_err(|error| format!("is not understood: {error}")),
        Err(motley_transport::Error::Lost { was_reset: true, .. }) => {
            Err("has forgotten this host, as after a restart".into())
        }
        Err(motley_transport::Error::Lost { cause, .. }) => Err(format!("is cut off: {cause}")),
        Err(_) => Err("has hung up".into()),
    }
}

/// Whether the other side has been silent for too long, in words that follow its name. A launcher
/// signals its tasks when one has died, and soon kills them, so then there is little time to wait.
pub fn check_silence(
    silence: Duration,
    host_timeout: Duration,
    is_launched: bool,
) -> Result<(), String> {
    if silence >= host_timeout {
        Err(format!("has been silent for {silence:?} (--host-timeout)"))
    } else if is_launched && signals::asked() && silence >= LAUNCHED_GRACE {
        Err(format!("has been silent for {silence:?} while the job is being stopped"))
    } else {
        Ok(())
    }
}

/// For meshes, which must outlast the verdict on a host, and QUIC's doubling of an outage.
pub fn silence_limit(host_timeout: Duration) -> Duration {
    2 * host_timeout + Duration::from_secs(10)
}
