//! One end of a link: ordering and flow control for each key, whatever carries the bytes.
//!
//! Whatever arrives is taken off the wire at once, so no key can block another. Memory is bounded
//! at the sender instead, which stops when a key has a window's worth of unclaimed messages.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::{Buf, Bytes};

use crate::lanes::Lanes;
use crate::message::Message;
use crate::tag::Key;
use crate::throttle::Throttle;
use crate::{Error, Result};

/// A message may start while its key has less than this unclaimed. It holds four slices of a
/// ring, and fills a gigabit link up to a round trip of 33 ms.
pub(crate) const WINDOW_BYTES: u32 = 4 << 20;

/// Added to each message's length, so that the window also bounds a flood of empty ones.
const BOOKKEEPING_BYTES: usize = 128;

/// The far end of a link, or the way to it. Calls never wait, because the window bounds them.
pub(crate) trait Sink: Send + Sync {
    /// Hands over a whole message.
    fn deliver(&self, key: Key, payload: Message);
    /// Reopens a key's window after a message has been claimed.
    fn credit(&self, key: Key, bytes: u32);
}

/// A rank's own port, and where that port's messages and credits go.
#[derive(Clone)]
pub(crate) struct Route {
    pub near: Arc<Port>,
    pub far: Arc<dyn Sink>,
}

#[derive(Default)]
pub(crate) struct Port {
    inbox: Lanes<VecDeque<Message>>,
    unclaimed_bytes: Lanes<u32>,
}

impl Port {
    /// The peer is gone. What it sent can still be claimed; all else fails.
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

impl Sink for Port {
    fn deliver(&self, key: Key, payload: Message) {
        self.inbox.update(key, |messages| messages.push_back(payload));
    }

    fn credit(&self, key: Key, bytes: u32) {
        self.unclaimed_bytes.update(key, |unclaimed| *unclaimed = unclaimed.saturating_sub(bytes));
    }
}

impl Route {
    pub async fn send(&self, key: Key, payload: Bytes, throttle: Option<&Throttle>) -> Result<()> {
        let place = self.near.unclaimed_bytes.queue(key);
        if let Some(throttle) = throttle {
            place.until(|unclaimed| (*unclaimed < WINDOW_BYTES).then_some(())).await?;
            tokio::select! {
                () = throttle.pass(payload.len()) => {}
                failure = place.until(|_| None) => return failure,
            }
        }
        let cost = cost(payload.len());
        place.until(|unclaimed| (*unclaimed < WINDOW_BYTES).then(|| *unclaimed += cost)).await?;
        // The place is still held, so a later send of this key cannot overtake.
        self.far.deliver(key, payload.into());
        Ok(())
    }

    pub async fn recv(&self, key: Key) -> Result<Message> {
        let payload = self.near.inbox.queue(key).until(VecDeque::pop_front).await?;
        self.far.credit(key, cost(payload.remaining()));
        Ok(payload)
    }
}

fn cost(bytes: usize) -> u32 {
    (bytes + BOOKKEEPING_BYTES).min(WINDOW_BYTES as usize) as u32
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn pair() -> (Route, Route) {
        let (a, b) = (Arc::<Port>::default(), Arc::<Port>::default());
        (Route { near: a.clone(), far: b.clone() }, Route { near: b, far: a })
    }

    fn try_send(route: &Route, index: u64, payload: &Bytes) -> bool {
        let sent = route.send(Key::numbered(index), payload.clone(), None).now_or_never();
        sent.transpose().unwrap().is_some()
    }

    fn try_recv(route: &Route, index: u64) -> Option<Message> {
        route.recv(Key::numbered(index)).now_or_never().transpose().unwrap()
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
        for port in [sender.near, receiver.near] {
            assert_eq!((port.inbox.stored_keys(), port.unclaimed_bytes.stored_keys()), (0, 0));
        }
    }
}
