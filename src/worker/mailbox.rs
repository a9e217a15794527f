//! A worker's one inbox. Commands, the results of transfers and the request to stop all come through
//! it, so any of them ends any wait.
//!
//! Transfers run as async tasks. The worker's thread therefore never touches the network, and a
//! worker that waits does not hold up its own sends.

use std::sync::{Arc, mpsc};

use bytes::Bytes;
use motley_transport::Reduced;
use tokio::task::JoinHandle;

use super::protocol::{Command, Reply};
use super::transfer::{Attempt, TransferId};
use super::weight_server::StartingValues;
use crate::error::{Error, Result};
use crate::threads::runtime;

/// Whatever can arrive in a mailbox.
pub(super) enum Incoming {
    Command(Command),
    /// An activation, or its gradient, from a neighbouring stage.
    Activation {
        id: TransferId,
        attempt: Attempt,
        rows: Bytes,
    },
    /// The sum of the other replicas' gradients, for this worker's shard of a bucket.
    Reduced {
        bucket: usize,
        others: Reduced,
    },
    /// Every member's shard of a bucket's weights, in ring order.
    Gathered {
        bucket: usize,
        round: u64,
        shards: Vec<Bytes>,
    },
    StartingValues {
        serial: u64,
        values: StartingValues,
    },
    /// The scores of a microbatch's pairs are ready. It only ends a wait for them.
    PairsScored,
    Stop,
}

/// The worker's end of its mailbox.
pub(super) struct Mailbox {
    sender: mpsc::Sender<Incoming>,
    receiver: mpsc::Receiver<Incoming>,
}

impl Mailbox {
    pub fn new() -> (Self, CommandSender) {
        let (sender, receiver) = mpsc::channel();
        let commands = CommandSender(sender.clone());
        (Self { sender, receiver }, commands)
    }

    /// Makes a spawner whose tasks deliver their results to this mailbox.
    pub fn spawner(&self, replies: ReplySender) -> Spawner {
        Spawner { mailbox: self.sender.clone(), replies }
    }

    pub fn recv(&self) -> Incoming {
        self.receiver.recv().unwrap_or(Incoming::Stop)
    }

    pub fn try_recv(&self) -> Option<Incoming> {
        self.receiver.try_recv().ok()
    }
}

/// The coordinator's end of a mailbox. Dropping it stops the worker, wherever it waits.
pub(super) struct CommandSender(mpsc::Sender<Incoming>);

impl CommandSender {
    /// A command for a worker that has ended is dropped: that worker has already reported why.
    pub fn send(&self, command: Command) {
        _ = self.0.send(Incoming::Command(command));
    }
}

impl Drop for CommandSender {
    fn drop(&mut self) {
        _ = self.0.send(Incoming::Stop);
    }
}

/// Takes a reply to the coordinator, with the rank that gave it.
pub type ReplySink = Arc<dyn Fn(usize, Reply) + Send + Sync>;

/// Sends the replies of one worker.
#[derive(Clone)]
pub(super) struct ReplySender {
    pub rank: usize,
    pub sink: ReplySink,
}

impl ReplySender {
    pub fn send(&self, reply: Reply) {
        (self.sink)(self.rank, reply);
    }
}

/// Runs a worker's background tasks.
pub(super) struct Spawner {
    mailbox: mpsc::Sender<Incoming>,
    replies: ReplySender,
}

impl Spawner {
    /// Starts `task`. If it has a result, that goes into the worker's mailbox. Its failure or its
    /// panic goes to the coordinator, which then stops all workers.
    pub fn spawn(
        &self,
        task: impl Future<Output = Result<Option<Incoming>>> + Send + 'static,
    ) -> JoinHandle<()> {
        let task = runtime().spawn(task);
        let mailbox = self.mailbox.clone();
        let replies = self.replies.clone();
        runtime().spawn(async move {
            match task.await.unwrap_or_else(|panic| Err(Error::other(panic.to_string()))) {
                Ok(Some(incoming)) => _ = mailbox.send(incoming),
                Ok(None) => {}
                Err(error) => replies.send(Reply::Failed(error)),
            }
        })
    }
}
