//! A value for each message key, with a first-in, first-out queue of the tasks that wait on it.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::future::poll_fn;
use std::sync::Mutex;
use std::task::{Poll, Waker};

use crate::tag::MessageKey;
use crate::{Error, Result, lock};

/// Holds a value of `S` for every key. A key is stored only while its value differs from the default
/// or a task waits on it, so keys that are finished leave nothing behind.
#[derive(Default)]
pub(crate) struct KeyedQueues<S>(Mutex<QueueTable<S>>);

#[derive(Default)]
struct QueueTable<S> {
    queues: HashMap<MessageKey, WaitQueue<S>>,
    next_waiter_id: u64,
    failure: Option<Error>,
    /// Whether the failure also ends the waits that the stored values could satisfy.
    is_aborted: bool,
}

#[derive(Default)]
struct WaitQueue<S> {
    value: S,
    /// These are sorted by id, because ids only grow.
    waiters: VecDeque<Waiter>,
}

struct Waiter {
    id: u64,
    waker: Waker,
}

impl<S: Default + PartialEq> KeyedQueues<S> {
    /// Changes a key's value and wakes the first task in its queue. Does nothing after a failure.
    pub fn update(&self, key: MessageKey, change: impl FnOnce(&mut S)) {
        let mut table = lock(&self.0);
        if table.failure.is_none() {
            change(&mut table.queues.entry(key).or_default().value);
            table.wake_or_remove(key);
        }
    }

    /// Joins the back of a key's queue.
    pub fn enqueue(&self, key: MessageKey) -> WaiterGuard<'_, S> {
        let mut table = lock(&self.0);
        let id = table.next_waiter_id;
        table.next_waiter_id += 1;
        if !table.is_aborted {
            let waiter = Waiter { id, waker: Waker::noop().clone() };
            table.queues.entry(key).or_default().waiters.push_back(waiter);
        }
        WaiterGuard { queues: self, key, id }
    }

    /// Refuses all later updates. Waits that the stored values can satisfy still succeed, and the
    /// others fail.
    pub fn seal(&self, error: &Error) {
        let mut table = lock(&self.0);
        table.failure.get_or_insert_with(|| error.clone());
        table.queues.values().for_each(WaitQueue::wake_first);
    }

    /// Drops every value and fails every wait, now and later.
    pub fn abort(&self, error: &Error) {
        let mut table = lock(&self.0);
        table.failure = Some(error.clone());
        table.is_aborted = true;
        for waiter in table.queues.drain().flat_map(|(_, queue)| queue.waiters) {
            waiter.waker.wake();
        }
    }

    #[cfg(test)]
    pub fn stored_keys(&self) -> usize {
        lock(&self.0).queues.len()
    }
}

impl<S: Default + PartialEq> QueueTable<S> {
    /// Wakes a key's first waiter after a change, or removes the key if nothing is left of it.
    fn wake_or_remove(&mut self, key: MessageKey) {
        let Entry::Occupied(entry) = self.queues.entry(key) else { return };
        let queue = entry.get();
        if queue.waiters.is_empty() && queue.value == S::default() {
            entry.remove();
        } else {
            queue.wake_first();
        }
    }
}

impl<S> WaitQueue<S> {
    fn wake_first(&self) {
        if let Some(first) = self.waiters.front() {
            first.waker.wake_by_ref();
        }
    }

    fn position_of(&self, id: u64) -> Option<usize> {
        self.waiters.binary_search_by_key(&id, |waiter| waiter.id).ok()
    }
}

/// Keeps a task's position in a key's queue. Dropping it lets the next task go first, which makes
/// waits safe to cancel.
pub(crate) struct WaiterGuard<'a, S: Default + PartialEq> {
    queues: &'a KeyedQueues<S>,
    key: MessageKey,
    id: u64,
}

impl<S: Default + PartialEq> WaiterGuard<'_, S> {
    /// Waits until this task is first in its queue, and `attempt` gets a result from the key's value.
    pub async fn until<T>(&self, mut attempt: impl FnMut(&mut S) -> Option<T>) -> Result<T> {
        poll_fn(|context| {
            let table = &mut *lock(&self.queues.0);
            if let Some(queue) = table.queues.get_mut(&self.key)
                && let Some(position) = queue.position_of(self.id)
            {
                if position == 0
                    && let Some(result) = attempt(&mut queue.value)
                {
                    return Poll::Ready(Ok(result));
                }
                if position > 0 || table.failure.is_none() {
                    queue.waiters[position].waker.clone_from(context.waker());
                    return Poll::Pending;
                }
            }
            Poll::Ready(Err(table.failure.clone().expect("only a failure removes a waiter")))
        })
        .await
    }
}

impl<S: Default + PartialEq> Drop for WaiterGuard<'_, S> {
    fn drop(&mut self) {
        let mut table = lock(&self.queues.0);
        if let Some(queue) = table.queues.get_mut(&self.key)
            && let Some(position) = queue.position_of(self.id)
        {
            queue.waiters.remove(position);
            table.wake_or_remove(self.key);
        }
    }
}
