//! Where events go. A run has a sink of its own, which the threads that it starts inherit. Code
//! outside any run uses the sink of the process, and without one its events are dropped.

use std::cell::RefCell;
use std::sync::{Arc, Mutex};

use super::event::Event;
use super::warning::Warning;
use crate::threads::lock;

type Listener = Arc<dyn Fn(&Event) + Send + Sync>;

static OF_PROCESS: Mutex<Option<Listener>> = Mutex::new(None);

thread_local! {
    static OF_THREAD: RefCell<EventSink> = RefCell::default();
}

/// Sends `sink` the events of every call that has no sink of its own, such as the downloads of
/// `Model::open` and the warnings of `Trainer::new`. It may be called from any thread.
pub fn set_event_sink(sink: impl Fn(&Event) + Send + Sync + 'static) {
    *lock(&OF_PROCESS) = Some(Arc::new(sink));
}

/// A handle on a sink, for async tasks, which move between threads. The default is the process's.
#[derive(Clone, Default)]
pub struct EventSink(Option<Listener>);

impl EventSink {
    pub fn new(listener: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(listener)))
    }

    /// The one that this thread sends to.
    pub fn current() -> Self {
        OF_THREAD.with_borrow(Self::clone)
    }

    /// A sink that shows each event to `observer` before it goes to this one.
    pub fn observed_by(self, observer: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        Self::new(move |event| {
            observer(event);
            self.deliver(event);
        })
    }

    pub fn emit(&self, event: Event) {
        self.deliver(&event);
    }

    fn deliver(&self, event: &Event) {
        if let Some(listener) = self.0.clone().or_else(|| lock(&OF_PROCESS).clone()) {
            listener(event);
        }
    }

    pub fn warn(&self, warning: Warning) {
        self.emit(Event::Warning(warning));
    }

    /// Makes this the thread's sink while `work` runs.
    pub fn scope<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Restore(EventSink);
        impl Drop for Restore {
            fn drop(&mut self) {
                OF_THREAD.set(std::mem::take(&mut self.0));
            }
        }
        let _outer = Restore(OF_THREAD.replace(self.clone()));
        work()
    }
}

pub fn emit(event: Event) {
    EventSink::current().emit(event);
}

pub fn warn(warning: Warning) {
    EventSink::current().warn(warning);
}

/// Wraps the body of a new thread, so that its events go where those of this thread go.
pub fn inherit_sink<T>(work: impl FnOnce() -> T) -> impl FnOnce() -> T {
    let sink = EventSink::current();
    move || sink.scope(work)
}

/// Runs `work`, and also returns the events that it emitted.
#[cfg(test)]
pub fn record<T>(work: impl FnOnce() -> T) -> (T, Vec<Event>) {
    let events = Arc::new(Mutex::new(Vec::new()));
    let heard = events.clone();
    let result = EventSink::new(move |event| lock(&heard).push(event.clone())).scope(work);
    (result, std::mem::take(&mut lock(&events)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sink_hears_the_threads_that_it_starts_and_nothing_of_an_inner_scope() {
        let advance = |done| emit(Event::TaskAdvanced { done });
        let (((), inner), outer) = record(|| {
            let inner = record(|| advance(1));
            std::thread::spawn(inherit_sink(move || advance(2))).join().unwrap();
            inner
        });
        assert!(matches!(inner[..], [Event::TaskAdvanced { done: 1 }]));
        assert!(matches!(outer[..], [Event::TaskAdvanced { done: 2 }]));
    }
}
