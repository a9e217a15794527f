//! Moves frames between one connection and its port.
//!
//! All keys share one stream of messages, which is always read, so neither QUIC's limit on streams
//! nor its windows can make one key wait for another. Credits have a stream of their own, to
//! overtake the messages that are queued in the other direction.

use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use quinn::{ConnectionError, ReadError, RecvStream, SendStream, WriteError};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::frame::{self, Decoder, Encoder, Malformed};
use super::handshake::Line;
use crate::message::Message;
use crate::port::{Port, Sink};
use crate::tag::Key;

/// Packets taken from quinn for each time its lock is taken.
const CHUNKS_PER_READ: usize = 64;

/// The way to a peer's port. The ports' windows bound these queues. Dropping it ends the streams
/// after all that is queued, which is how the peer learns that this rank has left.
pub(super) struct Outbox {
    messages: UnboundedSender<(Key, Bytes)>,
    credits: UnboundedSender<Bytes>,
}

pub(super) struct Pump {
    messages: UnboundedReceiver<(Key, Bytes)>,
    credits: UnboundedReceiver<Bytes>,
}

/// Why a pump stopped, if not because the peer left.
#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error(transparent)]
    Connection(ConnectionError),
    #[error(transparent)]
    Stream(ReadError),
    #[error(transparent)]
    Malformed(#[from] Malformed),
}

pub(super) fn channel() -> (Outbox, Pump) {
    let (messages, credits) = (unbounded_channel(), unbounded_channel());
    let outbox = Outbox { messages: messages.0, credits: credits.0 };
    (outbox, Pump { messages: messages.1, credits: credits.1 })
}

// A queue closes only when the connection has ended, and the port reports that.
impl Sink for Outbox {
    fn deliver(&self, key: Key, payload: Message) {
        let _ = self.messages.send((key, payload.join()));
    }

    fn credit(&self, key: Key, bytes: u32) {
        let _ = self.credits.send(frame::credit(key, bytes));
    }
}

impl Pump {
    /// Runs until the peer has left and all its messages are in `port`, or until a fault.
    pub async fn run(self, line: &mut Line, port: &Port, count: &AtomicU64) -> Result<(), Fault> {
        // A failed write is not reported: the reader meets the same fault, after the last message.
        let write = async {
            let _ = tokio::join!(
                write_messages(self.messages, &mut line.messages.0),
                write_credits(self.credits, &mut line.credits.0),
            );
            std::future::pending().await
        };
        tokio::select! {
            outcome = read(&mut line.messages.1, port, count) => outcome,
            Err(fault @ Fault::Malformed(_)) = read(&mut line.credits.1, port, count) => Err(fault),
            never = write => never,
        }
    }
}

async fn write_messages(
    mut queue: UnboundedReceiver<(Key, Bytes)>,
    stream: &mut SendStream,
) -> Result<(), WriteError> {
    let mut encoder = Encoder::default();
    while let Some((key, payload)) = queue.recv().await {
        encoder.push(key, payload);
        while let Some(mut frame) = encoder.next_frame() {
            stream.write_all_chunks(&mut frame).await?;
            while let Ok((key, payload)) = queue.try_recv() {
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

/// `received` counts the bytes.
async fn read(stream: &mut RecvStream, port: &Port, received: &AtomicU64) -> Result<(), Fault> {
    let mut decoder = Decoder::default();
    let mut chunks = vec![Bytes::new(); CHUNKS_PER_READ];
    loop {
        match stream.read_chunks(&mut chunks).await {
            Ok(Some(count)) => {
                let bytes: usize = chunks[..count].iter().map(Bytes::len).sum();
                received.fetch_add(bytes as u64, Ordering::Relaxed);
                for chunk in &mut chunks[..count] {
                    decoder.feed(std::mem::take(chunk), port)?;
                }
            }
            Ok(None) => return Ok(decoder.finish()?),
            Err(ReadError::ConnectionLost(cause)) => return Err(Fault::Connection(cause)),
            Err(other) => return Err(Fault::Stream(other)),
        }
    }
}
