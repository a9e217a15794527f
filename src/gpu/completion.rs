//! The threads that wait for a device and copy its results, so that no worker and no async task
//! has to.

use std::fmt::Display;
use std::future::Future;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use bytes::Bytes;
use tokio::sync::oneshot;

use super::device::Failure;
use super::pace::Pace;
use super::patience::{GLANCE, Patience};
use super::pool::Buffer;
use crate::error::{Error, Result};
use crate::faults::{self, Ailment};

/// A readback up to this size is copied in less time than it takes to wake another thread.
const SMALL_READBACK_BYTES: usize = 64 << 10;
/// Bounds the staging buffers that wait for their copy.
const QUEUED_COPIES: usize = 2;

/// The bytes of some tensors, once the device gets to them. Await it, or [`wait`](Self::wait).
pub struct Download(oneshot::Receiver<Result<Bytes>>);

impl Download {
    pub fn wait(self) -> Result<Bytes> {
        pollster::block_on(self)
    }

    pub(super) fn failed(error: Error) -> Self {
        let (sender, receiver) = oneshot::channel();
        _ = sender.send(Err(error));
        Self(receiver)
    }
}

impl Future for Download {
    type Output = Result<Bytes>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let closed = |_| Err(Error::fault("the device was closed before it finished"));
        Pin::new(&mut self.0).poll(context).map(|answer| answer.unwrap_or_else(closed))
    }
}

/// A staging buffer that holds `bytes` bytes and then the device's count of submissions.
pub(super) struct Readback {
    pub staging: Buffer,
    pub bytes: usize,
    pub submissions: u32,
    pub mapped: mpsc::Receiver<Result<(), wgpu::BufferAsyncError>>,
}

pub(super) struct Submission {
    pub index: wgpu::SubmissionIndex,
    /// Just before the device got it.
    pub submitted: Instant,
    /// As [`Pace`] counts it.
    pub work: usize,
    pub readback: Readback,
    /// Hears when it has finished or failed.
    pub done: mpsc::Sender<()>,
}

type Answer = oneshot::Sender<Result<Bytes>>;

/// A readback that the device has filled, and who wants it.
struct Delivery {
    readback: Readback,
    answer: Answer,
}

/// Turns what goes wrong in a call to a device into its failure.
#[derive(Clone)]
struct Guard {
    name: String,
    failure: Failure,
}

impl Guard {
    fn run<T>(&self, call: impl FnOnce() -> Result<T, String>) -> Result<T> {
        self.failure.check()?;
        // wgpu panics when it polls a lost device.
        let result = catch_unwind(AssertUnwindSafe(call))
            .unwrap_or_else(|_| Err("was lost".into()))
            .map_err(|cause| self.failure.set(Error::fault(format!("{} {cause}", self.name))));
        self.failure.check().and(result)
    }

    fn deliver(&self, Delivery { readback, answer }: Delivery) {
        _ = answer.send(self.run(|| copy_out(readback)));
    }
}

pub(super) struct Watcher {
    submissions: Option<mpsc::Sender<(Submission, Answer)>>,
    threads: Vec<JoinHandle<()>>,
    finished: Arc<AtomicU64>,
    pub patience: Arc<Patience>,
    pub pace: Arc<Pace>,
}

impl Watcher {
    pub fn start(
        device: &wgpu::Device,
        name: String,
        failure: &Failure,
        is_software: bool,
        dispatch_flops: usize,
    ) -> Self {
        let guard = Guard { name, failure: failure.clone() };
        let (copies, deliveries) = mpsc::sync_channel(QUEUED_COPIES);
        let copier = thread::spawn({
            let guard = guard.clone();
            move || deliveries.into_iter().for_each(|delivery| guard.deliver(delivery))
        });

        let (sender, submissions) = mpsc::channel::<(Submission, Answer)>();
        let finished = Arc::new(AtomicU64::new(0));
        let patience = Arc::new(Patience::new(is_software));
        let pace = Arc::new(Pace::new(dispatch_flops));
        let waiter = thread::spawn({
            let device = device.clone();
            let finished = finished.clone();
            let patience = patience.clone();
            let pace = pace.clone();
            move || {
                let mut free_since = Instant::now();
                for (Submission { index, submitted, work, readback, done }, answer) in submissions {
                    let waited = guard.run(|| wait_for(&device, index, &readback, &patience));
                    let started = submitted.max(free_since);
                    free_since = Instant::now();
                    pace.observe(work, free_since - started);
                    // Before any copy, so that the device gets its next submission meanwhile.
                    _ = done.send(());
                    finished.fetch_add(1, Ordering::Relaxed);
                    match waited {
                        Err(error) => _ = answer.send(Err(error)),
                        Ok(()) if readback.bytes <= SMALL_READBACK_BYTES => {
                            guard.deliver(Delivery { readback, answer });
                        }
                        Ok(()) => _ = copies.send(Delivery { readback, answer }),
                    }
                }
            }
        });
        Self { submissions: Some(sender), threads: vec![waiter, copier], finished, patience, pace }
    }

    pub fn finished(&self) -> u64 {
        self.finished.load(Ordering::Relaxed)
    }

    pub fn watch(&self, submission: Submission) -> Download {
        let (answer, download) = oneshot::channel();
        if let Some(submissions) = &self.submissions {
            _ = submissions.send((submission, answer));
        }
        Download(download)
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        // Drivers crash if the process exits while a thread is still inside them.
        self.submissions = None;
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}

/// Any call may be the first to meet a loss, before the driver's own notice of it.
fn lost(cause: impl Display) -> String {
    format!("was lost: {cause}")
}

/// Returns once the submission is done and its readback is mapped.
fn wait_for(
    device: &wgpu::Device,
    index: wgpu::SubmissionIndex,
    readback: &Readback,
    patience: &Patience,
) -> Result<(), String> {
    match faults::take_ailment() {
        Some(Ailment::Lost) => device.destroy(),
        Some(Ailment::Stalled) => patience.wait(|| {
            thread::sleep(GLANCE);
            None::<()>
        })?,
        None => {}
    }
    let wait = wgpu::PollType::Wait { submission_index: Some(index), timeout: Some(GLANCE) };
    let polled = patience.wait(|| match device.poll(wait.clone()) {
        Err(wgpu::PollError::Timeout) => None,
        polled => Some(polled),
    });
    polled?.map_err(lost)?;
    // Another thread's submit may be the one that runs the callback, a moment later.
    let mapped = patience.wait(|| match readback.mapped.recv_timeout(GLANCE) {
        Err(RecvTimeoutError::Timeout) => None,
        mapped => Some(mapped),
    });
    mapped?.map_err(|_| "was lost")?.map_err(lost)
}

fn copy_out(readback: Readback) -> Result<Bytes, String> {
    let staging = &readback.staging.raw;
    let view = staging.get_mapped_range(..).map_err(lost)?;
    let bytes = Bytes::copy_from_slice(&view[..readback.bytes]);
    let counted: u32 = bytemuck::pod_read_unaligned(&view[readback.bytes..][..4]);
    drop(view);
    staging.unmap();
    match counted == readback.submissions {
        true => Ok(bytes),
        false => Err("dropped work, most likely because its driver was reset".into()),
    }
}
