//! State for each key, with a queue of the tasks that wait on it.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::future::poll_fn;
use std::sync::{Mutex, MutexGuard};
use std::task::{Poll, Waker};

use crate::tag::Key;
use crate::{Error, Result};

/// A value of `S` for every key. A lane is stored only while its value differs from the default
/// or a task waits on it, so finished keys leave nothing behind.
#[derive(Default)]
pub(crate) struct Lanes<S>(Mutex<Table<S>>);

#[derive(Default)]
struct Table<S> {
    lanes: HashMap<Key, Lane<S>>,
    next_ticket: u64,
    failure: Option<Error>,
    /// Whether the failure also turns away the waits that could succeed.
    aborted: bool,
}

#[derive(Default)]
struct Lane<S> {
    state: S,
    waiters: VecDeque<Waiter>,
}

struct Waiter {
    ticket: u64,
    waker: Waker,
}

impl<S: Default + PartialEq> Lanes<S> {
    /// Changes a key's value and wakes the first task in its queue. Does nothing after a failure.
    pub fn update(&self, key: Key, change: impl FnOnce(&mut S)) {
        let mut table = self.lock();
        if table.failure.is_none() {
            change(&mut table.lanes.entry(key).or_default().state);
            table.settle(key);
        }
    }

    /// Joins the back of a key's queue.
    pub fn queue(&self, key: Key) -> Place<'_, S> {
        let mut table = self.lock();
        let ticket = table.next_ticket;
        table.next_ticket += 1;
        if !table.aborted {
            let waiter = Waiter { ticket, waker: Waker::noop().clone() };
            table.lanes.entry(key).or_default().waiters.push_back(waiter);
        }
        Place { lanes: self, key, ticket }
    }

    /// Ends updates. Waits that the stored values can satisfy still succeed; the others fail.
    pub fn seal(&self, error: &Error) {
        let mut table = self.lock();
        table.failure.get_or_insert_with(|| error.clone());
        table.lanes.values().for_each(Lane::wake_first);
    }

    /// Drops every value and fails every wait, now and later.
    pub fn abort(&self, error: &Error) {
        let mut table = self.lock();
        table.failure = Some(error.clone());
        table.aborted = true;
        let waiters = table.lanes.drain().flat_map(|(_, lane)| lane.waiters);
        waiters.for_each(|waiter| waiter.waker.wake());
    }

    #[cfg(test)]
    pub fn stored_keys(&self) -> usize {
        self.lock().lanes.len()
    }

    fn lock(&self) -> MutexGuard<'_, Table<S>> {
        crate::lock(&self.0)
    }
}

impl<S: Default + PartialEq> Table<S> {
    fn settle(&mut self, key: Key) {
        let Entry::Occupied(entry) = self.lanes.entry(key) else { return };
        let lane = entry.get();
        if lane.waiters.is_empty() && lane.state == S::default() {
            entry.remove();
        } else {
            lane.wake_first();
        }
    }
}

impl<S> Lane<S> {
    fn wake_first(&self) {
        if let Some(first) = self.waiters.front() {
            first.waker.wake_by_ref();
        }
    }
}

/// A place in a key's queue. Dropping it passes the turn on, which makes waits safe to cancel.
pub(crate) struct Place<'a, S: Default + PartialEq> {
    lanes: &'a Lanes<S>,
    key: Key,
    ticket: u64,
}

impl<S: Default + PartialEq> Place<'_, S> {
    /// Waits until this place is first in its queue and `attempt` gives a result.
    pub async fn until<T>(&self, mut attempt: impl FnMut(&mut S) -> Option<T>) -> Result<T> {
        poll_fn(|context| {
            let table = &mut *self.lanes.lock();
            if let Some(lane) = table.lanes.get_mut(&self.key)
                && let Ok(position) = lane.waiters.binary_search_by_key(&self.ticket, |w| w.ticket)
            {
                if position == 0
                    && let Some(result) = attempt(&mut lane.state)
                {
                    return Poll::Ready(Ok(result));
                }
                if position > 0 || table.failure.is_none() {
                    lane.waiters[position].waker.clone_from(context.waker());
                    return Poll::Pending;
                }
            }
            Poll::Ready(Err(table.failure.clone().expect("only a failure takes a place away")))
        })
        .await
    }
}

impl<S: Default + PartialEq> Drop for Place<'_, S> {
    fn drop(&mut self) {
        let mut table = self.lanes.lock();
        if let Some(lane) = table.lanes.get_mut(&self.key)
            && let Ok(position) = lane.waiters.binary_search_by_key(&self.ticket, |w| w.ticket)
        {
            lane.waiters.remove(position);
            table.settle(self.key);
        }
    }
}
