//! Moves frames between one connection's streams and the local end of its link.
//!
//! All keys share one stream of messages, which is always read, so neither QUIC's limit on streams
//! nor its windows can make one key wait for another. Credits have a stream of their own, to
//! overtake the messages that are queued in the other direction.

use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use quinn::{ConnectionError, ReadError, RecvStream, SendStream, WriteError};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::frame::{self, FrameDecoder, FrameEncoder, MalformedFrame};
use super::handshake::NodeConnection;
use crate::link_end::{LinkEnd, MessageSink};
use crate::message::ChunkedMessage;
use crate::tag::MessageKey;

/// How many packets are taken from quinn at a time. Each read takes its lock once.
pub(super) const CHUNKS_PER_READ: usize = 64;

/// Queues the messages and credits for a peer. The link's window bounds what it holds. Dropping it ends
/// the streams after all that is queued, which is how the peer learns that this rank has left.
pub(super) struct SendQueue {
    messages: UnboundedSender<QueuedMessage>,
    credits: UnboundedSender<Bytes>,
}

/// Writes what a [`SendQueue`] is given, and reads what the peer sends.
pub(super) struct StreamDriver {
    messages: UnboundedReceiver<QueuedMessage>,
    credits: UnboundedReceiver<Bytes>,
}

struct QueuedMessage {
    key: MessageKey,
    payload: Bytes,
}

/// Why the streams ended, if not because the peer left.
#[derive(Debug, thiserror::Error)]
pub(super) enum StreamError {
    #[error(transparent)]
    Connection(ConnectionError),
    #[error(transparent)]
    Read(ReadError),
    #[error(transparent)]
    Malformed(#[from] MalformedFrame),
}

pub(super) fn channel() -> (SendQueue, StreamDriver) {
    let (message_sender, messages) = unbounded_channel();
    let (credit_sender, credits) = unbounded_channel();
    let queue = SendQueue { messages: message_sender, credits: credit_sender };
    (queue, StreamDriver { messages, credits })
}

// A queue closes only when the connection has ended, and the link end reports that.
impl MessageSink for SendQueue {
    fn deliver(&self, key: MessageKey, payload: ChunkedMessage) {
        let _ = self.messages.send(QueuedMessage { key, payload: payload.join() });
    }

    fn credit(&self, key: MessageKey, bytes: u32) {
        let _ = self.credits.send(frame::credit(key, bytes));
    }
}

impl StreamDriver {
    /// Runs until the peer has left and all its messages are in `end`, or until an error.
    pub async fn run(
        self,
        connection: &mut NodeConnection,
        end: &LinkEnd,
        received_bytes: &AtomicU64,
    ) -> Result<(), StreamError> {
        let NodeConnection { messages, credits, .. } = connection;
        // A failed write is not reported: the reader meets the same error, after the last message.
        let write = async {
            let _ = tokio::join!(
                write_messages(self.messages, &mut messages.send),
                write_credits(self.credits, &mut credits.send),
            );
            std::future::pending().await
        };
        tokio::select! {
            outcome = read(&mut messages.recv, end, received_bytes) => outcome,
            Err(error @ StreamError::Malformed(_)) = read(&mut credits.recv, end, received_bytes) => {
                Err(error)
            }
            never = write => never,
        }
    }
}

async fn write_messages(
    mut queue: UnboundedReceiver<QueuedMessage>,
    stream: &mut SendStream,
) -> Result<(), WriteError> {
    let mut encoder = FrameEncoder::default();
    while let Some(QueuedMessage { key, payload }) = queue.recv().await {
        encoder.push(key, payload);
        while let Some(mut frame) = encoder.next_frame() {
            stream.write_all_chunks(&mut frame).await?;
            while let Ok(QueuedMessage { key, payload }) = queue.try_recv() {
                encoder.push(key, payload);
            }
        }
    }
    Ok(stream.finish()?)
}

async fn write_credits(
    mut queue: UnboundedReceiver<Bytes>,
    stream: &mut SendStream,
) -> Result<(), WriteError> {
    stream.set_priority(1)?;
    while let Some(frame) = queue.recv().await {
        stream.write_chunk(frame).await?;
    }
    Ok(())
}

/// Reads frames into `end` until the stream ends, and adds their bytes to `received`.
async fn read(
    stream: &mut RecvStream,
    end: &LinkEnd,
    received: &AtomicU64,
) -> Result<(), StreamError> {
    let mut decoder = FrameDecoder::default();
    let mut chunks = vec![Bytes::new(); CHUNKS_PER_READ];
    loop {
        match stream.read_chunks(&mut chunks).await {
            Ok(Some(count)) => {
                let bytes: usize = chunks[..count].iter().map(Bytes::len).sum();
                received.fetch_add(bytes as u64, Ordering::Relaxed);
                for chunk in &mut chunks[..count] {
                    decoder.feed(std::mem::take(chunk), end)?;
                }
            }
            Ok(None) => return Ok(decoder.finish()?),
            Err(ReadError::ConnectionLost(cause)) => return Err(StreamError::Connection(cause)),
            Err(other) => return Err(StreamError::Read(other)),
        }
    }
}
