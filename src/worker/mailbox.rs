//! A worker's one inbox. Commands, arrivals and failures all come through it, so any of them ends
//! any wait. Transfers run as async tasks: the worker's thread never touches the network, and a
//! worker that waits does not hold up its own sends.

use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use bytes::Bytes;
use motley_transport::{Mesh, Reduced, Tag};
use tokio::runtime::Handle;
use tokio::task::JoinHandle;

use super::timeline::Spans;
use super::weight_server::Supplied;
use super::{Command, Reply};
use crate::autograd::Parameter;
use crate::error::{Error, Result};
use crate::events::Activity;
use crate::gpu::Download;
use crate::ids::{Microbatch, Stage};

/// The kinds of traffic in a mesh.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Channel {
    Activations,
    Gradients,
    Reduce,
    Gather,
    Requests,
    Supplies,
    Copies,
}

/// An activation or its gradient, named by the stage that it is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Parcel {
    pub serial: u64,
    pub channel: Channel,
    pub stage: Stage,
    pub microbatch: Microbatch,
}

impl Parcel {
    fn tag(self) -> Tag {
        let index = (self.stage.0 as u64) << 32 | self.microbatch.0 as u64;
        Tag { channel: self.channel as u32, round: self.serial, index }
    }
}

/// Forward passes on provisional weights may have to be done again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Attempt {
    First,
    Redo,
}

pub(super) enum Event {
    Command(Command),
    Arrived(Parcel, Attempt, Bytes),
    Reduced { bucket: usize, others: Reduced },
    Gathered { bucket: usize, round: u64, shards: Vec<Bytes> },
    Supplied(Parameter, Supplied),
    Stop,
}

/// The coordinator's end of a mailbox. Dropping it stops the worker, wherever it waits.
pub struct Address(mpsc::Sender<Event>);

impl Address {
    /// A worker that has gone has said why.
    pub fn send(&self, command: Command) {
        _ = self.0.send(Event::Command(command));
    }
}

impl Drop for Address {
    fn drop(&mut self) {
        _ = self.0.send(Event::Stop);
    }
}

/// Takes a reply to the coordinator, with the rank that gave it.
pub type ReplySink = Arc<dyn Fn(usize, Reply) + Send + Sync>;

#[derive(Clone)]
pub struct Replies {
    rank: usize,
    sink: ReplySink,
}

impl Replies {
    pub fn send(&self, reply: Reply) {
        (self.sink)(self.rank, reply);
    }
}

pub struct Mailbox {
    pub(super) mesh: Mesh,
    pub(super) runtime: Handle,
    pub(super) replies: Replies,
    events: (mpsc::Sender<Event>, mpsc::Receiver<Event>),
    /// This order's sends, so that a redone parcel never overtakes the stale one.
    sent: HashMap<Parcel, JoinHandle<()>>,
}

impl Mailbox {
    pub fn new(mesh: Mesh, runtime: Handle, sink: ReplySink) -> (Self, Address) {
        let (events, replies) = (mpsc::channel(), Replies { rank: mesh.rank(), sink });
        let address = Address(events.0.clone());
        (Self { mesh, runtime, replies, events, sent: HashMap::new() }, address)
    }

    pub(super) fn next(&self) -> Event {
        self.events.1.recv().unwrap_or(Event::Stop)
    }

    pub(super) fn try_next(&self) -> Option<Event> {
        self.events.1.try_recv().ok()
    }

    /// Runs `task` in the background. Its event comes back here; its failure, or its panic, goes
    /// to the coordinator, which stops everyone.
    pub(super) fn spawn(
        &self,
        task: impl Future<Output = Result<Option<Event>>> + Send + 'static,
    ) -> JoinHandle<()> {
        let (task, events, replies) =
            (self.runtime.spawn(task), self.events.0.clone(), self.replies.clone());
        self.runtime.spawn(async move {
            match task.await.unwrap_or_else(|panic| Err(Error::other(panic.to_string()))) {
                Ok(event) => event.into_iter().for_each(|event| _ = events.send(event)),
                Err(error) => replies.send(Reply::Failed(error)),
            }
        })
    }

    pub(super) fn send(
        &mut self,
        to: usize,
        parcel: Parcel,
        attempt: Attempt,
        rows: Download,
        spans: Spans,
    ) {
        self.sent.retain(|sent, _| sent.serial == parcel.serial);
        let (link, earlier) = (self.mesh.link(to), self.sent.remove(&parcel));
        let task = self.spawn(async move {
            let (rows, start) = (rows.await?, Instant::now());
            if let Some(earlier) = earlier {
                _ = earlier.await;
            }
            let payload = [&rows[..], &[attempt as u8]].concat();
            link.send(parcel.tag(), payload.into()).await?;
            let name =
                format!("{:?} {} to stage {}", parcel.channel, parcel.microbatch, parcel.stage);
            spans.end(Activity::Send, name, start);
            Ok(None)
        });
        self.sent.insert(parcel, task);
    }

    /// Asks for one copy of a parcel, which comes as an event.
    pub(super) fn expect(&self, from: usize, parcel: Parcel) {
        let link = self.mesh.link(from);
        self.spawn(async move {
            let mut rows = link.recv(parcel.tag()).await?;
            let attempt = match rows.split_off(rows.len().saturating_sub(1))[..] {
                [0] => Attempt::First,
                [1] => Attempt::Redo,
                _ => return Err(Error::other(format!("worker {from} sent an unreadable parcel"))),
            };
            Ok(Some(Event::Arrived(parcel, attempt, rows)))
        });
    }
}
