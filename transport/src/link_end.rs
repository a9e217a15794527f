//! One end of a link: ordering and flow control for each key, whatever carries the bytes.
//!
//! Whatever arrives is taken off the wire at once, so no key can block another. Memory is bounded
//! by credits instead. A message is unclaimed until `recv` has returned it, and a sender stops when a
//! key's unclaimed messages fill the window. The receiver sends a credit for each message it claims.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::{Buf, Bytes};

use crate::keyed_queues::KeyedQueues;
use crate::message::ChunkedMessage;
use crate::tag::MessageKey;
use crate::throttle::Throttle;
use crate::{Error, Result};

/// A message may be sent while its key has fewer unclaimed bytes than this. The window holds four
/// slices of a ring, and fills a gigabit link up to a round trip of 33 ms.
pub(crate) const WINDOW_BYTES: u32 = 4 << 20;

/// This is added to each message's length, so that the window also bounds a flood of empty ones.
const BOOKKEEPING_BYTES: usize = 128;

/// The remote end of a link, or the queue that leads to it. Its methods never wait, because the window
/// already bounds what they are given.
pub(crate) trait MessageSink: Send + Sync {
    /// Hands over a whole message.
    fn deliver(&self, key: MessageKey, payload: ChunkedMessage);
    /// Reopens a key's window after a message has been claimed.
    fn credit(&self, key: MessageKey, bytes: u32);
}

/// Both directions of a link: this rank's end, and where its messages and credits go.
#[derive(Clone)]
pub(crate) struct Duplex {
    pub local: Arc<LinkEnd>,
    pub remote: Arc<dyn MessageSink>,
}

#[derive(Default)]
pub(crate) struct LinkEnd {
    /// The messages that have arrived here and have not been claimed.
    inbox: KeyedQueues<VecDeque<ChunkedMessage>>,
    /// The bytes that were sent from here and have not been claimed at the other end.
    unclaimed_bytes: KeyedQueues<u32>,
}

impl LinkEnd {
    /// Notes that the peer is gone. What it sent can still be claimed, and all else fails.
    pub fn disconnect(&self, error: &Error) {
        self.unclaimed_bytes.abort(error);
        self.inbox.seal(error);
    }

    /// Fails everything, and drops the messages that nobody has claimed.
    pub fn abort(&self, error: &Error) {
        self.unclaimed_bytes.abort(error);
        self.inbox.abort(error);
    }
}

impl MessageSink for LinkEnd {
    fn deliver(&self, key: MessageKey, payload: ChunkedMessage) {
        self.inbox.update(key, |messages| messages.push_back(payload));
    }

    fn credit(&self, key: MessageKey, bytes: u32) {
        self.unclaimed_bytes.update(key, |unclaimed| *unclaimed = unclaimed.saturating_sub(bytes));
    }
}

impl Duplex {
    pub async fn send(
        &self,
        key: MessageKey,
        payload: Bytes,
        throttle: Option<&Throttle>,
    ) -> Result<()> {
        let waiter = self.local.unclaimed_bytes.enqueue(key);
        if let Some(throttle) = throttle {
            waiter.until(|unclaimed| (*unclaimed < WINDOW_BYTES).then_some(())).await?;
            tokio::select! {
                () = throttle.delay(payload.len()) => {}
                failure = waiter.until(|_| None) => return failure,
            }
        }
        let cost = cost(payload.len());
        waiter.until(|unclaimed| (*unclaimed < WINDOW_BYTES).then(|| *unclaimed += cost)).await?;
        // This send is still first in its queue, so a later send of this key cannot overtake.
        self.remote.deliver(key, payload.into());
        Ok(())
    }

    pub async fn recv(&self, key: MessageKey) -> Result<ChunkedMessage> {
        let payload = self.local.inbox.enqueue(key).until(VecDeque::pop_front).await?;
        self.remote.credit(key, cost(payload.remaining()));
        Ok(payload)
    }
}

/// How much of the window a message of this length takes.
fn cost(bytes: usize) -> u32 {
    (bytes + BOOKKEEPING_BYTES).min(WINDOW_BYTES as usize) as u32
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn pair() -> (Duplex, Duplex) {
        let a = Arc::<LinkEnd>::default();
        let b = Arc::<LinkEnd>::default();
        (Duplex { local: a.clone(), remote: b.clone() }, Duplex { local: b, remote: a })
    }

    fn try_send(link: &Duplex, index: u64, payload: &Bytes) -> bool {
        let sent = link.send(MessageKey::numbered(index), payload.clone(), None).now_or_never();
        sent.transpose().unwrap().is_some()
    }

    fn try_recv(link: &Duplex, index: u64) -> Option<ChunkedMessage> {
        link.recv(MessageKey::numbered(index)).now_or_never().transpose().unwrap()
    }

    #[test]
    fn a_full_window_holds_back_its_own_key_only() {
        let (sender, receiver) = pair();
        let mebibyte = Bytes::from(vec![0; 1 << 20]);
        assert_eq!((0..100).take_while(|_| try_send(&sender, 0, &mebibyte)).count(), 4);
        assert!(try_send(&sender, 1, &mebibyte));
        assert!(try_recv(&receiver, 0).is_some());
        assert_eq!((0..100).take_while(|_| try_send(&sender, 0, &mebibyte)).count(), 1);
    }

    #[test]
    fn empty_messages_fill_the_window_too() {
        let (sender, _receiver) = pair();
        let sent = (0..100_000).take_while(|_| try_send(&sender, 0, &Bytes::new())).count();
        assert_eq!(sent, WINDOW_BYTES as usize / BOOKKEEPING_BYTES);
    }

    #[test]
    fn finished_and_cancelled_operations_leave_no_state() {
        let (sender, receiver) = pair();
        let whole_window = Bytes::from(vec![0; WINDOW_BYTES as usize]);
        for index in 0..1000 {
            assert!(try_recv(&receiver, index).is_none());
            assert!(try_send(&sender, index, &whole_window));
            assert!(!try_send(&sender, index, &whole_window));
            assert!(try_recv(&receiver, index).is_some());
            assert!(try_recv(&receiver, index).is_none());
        }
        for end in [sender.local, receiver.local] {
            assert_eq!(end.inbox.stored_keys(), 0);
            assert_eq!(end.unclaimed_bytes.stored_keys(), 0);
        }
    }
}
