//! The threads that wait for a device and copy its results, so that no worker and no async task
//! has to.

use std::collections::VecDeque;
use std::fmt::Display;
use std::future::Future;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, ready};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use bytes::Bytes;
use tokio::sync::oneshot;

use super::failure::{FirstFailure, SubmissionError};
use super::pool::PooledBuffer;
use super::stall::{POLL_INTERVAL, StallDetector};
use super::submission_budget::SubmissionBudget;
use crate::error::{Error, ErrorKind, Result};
use crate::faults::{self, DeviceFault};

/// A readback up to this size is copied in less time than it takes to wake another thread.
const SMALL_READBACK_BYTES: usize = 64 << 10;
/// The most staging buffers that may wait to be copied.
const QUEUED_COPIES: usize = 2;

/// The bytes of some tensors, once the device gets to them. Await it, or [`wait`](Self::wait).
pub struct Download {
    /// The parts that are still to come, in order. There are several only beyond the largest buffer.
    parts: VecDeque<oneshot::Receiver<Result<Bytes>>>,
    /// The parts that have come, end to end.
    received: Vec<u8>,
}

impl Download {
    pub fn wait(self) -> Result<Bytes> {
        pollster::block_on(self)
    }

    fn from_receiver(receiver: oneshot::Receiver<Result<Bytes>>) -> Self {
        Self { parts: [receiver].into(), received: Vec::new() }
    }

    /// The bytes of downloads that have not been awaited, end to end.
    pub(super) fn joined(downloads: Vec<Self>) -> Self {
        let parts = downloads.into_iter().flat_map(|download| download.parts).collect();
        Self { parts, received: Vec::new() }
    }

    pub(super) fn failed(error: Error) -> Self {
        let (sender, receiver) = oneshot::channel();
        _ = sender.send(Err(error));
        Self::from_receiver(receiver)
    }
}

impl Future for Download {
    type Output = Result<Bytes>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let closed = |_| Err(Error::fault("the device was closed before it finished"));
        while let Some(part) = self.parts.front_mut() {
            let bytes = ready!(Pin::new(part).poll(context)).unwrap_or_else(closed)?;
            self.parts.pop_front();
            if self.parts.is_empty() && self.received.is_empty() {
                return Poll::Ready(Ok(bytes));
            }
            self.received.reserve_exact(bytes.len());
            self.received.extend_from_slice(&bytes);
        }
        Poll::Ready(Ok(std::mem::take(&mut self.received).into()))
    }
}

/// A staging buffer that holds `bytes` bytes and then the device's count of submissions.
pub(super) struct Readback {
    pub staging: PooledBuffer,
    pub bytes: usize,
    /// The count that the device must have reached. A lower one means that it dropped work.
    pub submissions: u32,
    pub mapped: mpsc::Receiver<Result<(), wgpu::BufferAsyncError>>,
}

/// Commands that the device has been given.
pub(super) struct Submission {
    pub index: wgpu::SubmissionIndex,
    /// The time just before the device got it.
    pub submitted: Instant,
    /// Its work, as [`SubmissionBudget`] counts it.
    pub work: usize,
    pub readback: Readback,
    /// Gets a message when the submission has finished or failed.
    pub done: mpsc::Sender<()>,
}

/// The sending end of a [`Download`].
type DownloadSender = oneshot::Sender<Result<Bytes>>;

/// A readback that the device has filled, and the download that waits for it.
struct Delivery {
    readback: Readback,
    answer: DownloadSender,
}

/// Makes calls to a device, and records what goes wrong in one as the device's failure.
#[derive(Clone)]
struct CheckedCalls {
    device_name: String,
    failure: FirstFailure,
}

impl CheckedCalls {
    fn run<T>(&self, call: impl FnOnce() -> Result<T, SubmissionError>) -> Result<T> {
        self.failure.check()?;
        // wgpu panics when it polls a lost device.
        let result = catch_unwind(AssertUnwindSafe(call)).unwrap_or(Err(SubmissionError::Lost));
        let result = result.map_err(|cause| {
            let kind = if cause == SubmissionError::OutOfMemory {
                ErrorKind::OutOfMemory
            } else {
                ErrorKind::Fault
            };
            let error = Error::new(kind, format!("{} {cause}", self.device_name));
            self.failure.set(error.with_source(cause))
        });
        self.failure.check().and(result)
    }

    fn deliver(&self, Delivery { readback, answer }: Delivery) {
        _ = answer.send(self.run(|| copy_out(readback)));
    }
}

/// A submission that the device has yet to finish, and the download that waits for it.
struct PendingSubmission {
    submission: Submission,
    answer: DownloadSender,
}

/// One thread waits for a device's submissions in order, and another copies large results out.
pub(super) struct CompletionWatcher {
    /// None once the watcher is being dropped.
    submissions: Option<mpsc::Sender<PendingSubmission>>,
    threads: Vec<JoinHandle<()>>,
    finished: Arc<AtomicU64>,
    pub stall_detector: Arc<StallDetector>,
    pub budget: Arc<SubmissionBudget>,
}

impl CompletionWatcher {
    pub fn start(
        device: &wgpu::Device,
        device_name: String,
        failure: &FirstFailure,
        is_software: bool,
        dispatch_flops: usize,
    ) -> Self {
        let calls = CheckedCalls { device_name, failure: failure.clone() };
        let (copies, deliveries) = mpsc::sync_channel(QUEUED_COPIES);
        let copier = thread::spawn({
            let calls = calls.clone();
            move || deliveries.into_iter().for_each(|delivery| calls.deliver(delivery))
        });

        let (sender, submissions) = mpsc::channel();
        let finished = Arc::new(AtomicU64::new(0));
        let stall_detector = Arc::new(StallDetector::new(is_software));
        let budget = Arc::new(SubmissionBudget::new(dispatch_flops));
        let waiter = thread::spawn({
            let device = device.clone();
            let finished = finished.clone();
            let stall_detector = stall_detector.clone();
            let budget = budget.clone();
            move || {
                let mut free_since = Instant::now();
                for PendingSubmission { submission, answer } in submissions {
                    let Submission { index, submitted, work, readback, done } = submission;
                    let waited = calls.run(|| wait_for(&device, index, &readback, &stall_detector));
                    let started = submitted.max(free_since);
                    free_since = Instant::now();
                    budget.observe(work, free_since - started);
                    // This comes before any copy, so that the device gets its next submission
                    // meanwhile.
                    _ = done.send(());
                    finished.fetch_add(1, Ordering::Relaxed);
                    match waited {
                        Err(error) => _ = answer.send(Err(error)),
                        Ok(()) if readback.bytes <= SMALL_READBACK_BYTES => {
                            calls.deliver(Delivery { readback, answer });
                        }
                        Ok(()) => _ = copies.send(Delivery { readback, answer }),
                    }
                }
            }
        });
        Self {
            submissions: Some(sender),
            threads: vec![waiter, copier],
            finished,
            stall_detector,
            budget,
        }
    }

    /// How many submissions have finished or failed.
    pub fn finished(&self) -> u64 {
        self.finished.load(Ordering::Relaxed)
    }

    pub fn watch(&self, submission: Submission) -> Download {
        let (answer, download) = oneshot::channel();
        if let Some(submissions) = &self.submissions {
            _ = submissions.send(PendingSubmission { submission, answer });
        }
        Download::from_receiver(download)
    }
}

impl Drop for CompletionWatcher {
    fn drop(&mut self) {
        // Drivers crash if the process exits while a thread is still inside them.
        self.submissions = None;
        for thread in self.threads.drain(..) {
            _ = thread.join();
        }
    }
}

/// Any call may be the first to find that the device is lost, before the driver's callback says so.
fn lost(cause: impl Display) -> SubmissionError {
    SubmissionError::LostBecause(cause.to_string())
}

/// Returns once the submission is done and its readback is mapped.
fn wait_for(
    device: &wgpu::Device,
    index: wgpu::SubmissionIndex,
    readback: &Readback,
    stall_detector: &StallDetector,
) -> Result<(), SubmissionError> {
    match faults::take_device_fault() {
        Some(DeviceFault::Lost) => device.destroy(),
        Some(DeviceFault::Stalled) => stall_detector.wait(|| {
            thread::sleep(POLL_INTERVAL);
            None::<()>
        })?,
        Some(DeviceFault::OutOfMemory) => return Err(SubmissionError::OutOfMemory),
        None => {}
    }
    let wait = wgpu::PollType::Wait { submission_index: Some(index), timeout: Some(POLL_INTERVAL) };
    let polled = stall_detector.wait(|| match device.poll(wait.clone()) {
        Err(wgpu::PollError::Timeout) => None,
        polled => Some(polled),
    });
    polled?.map_err(lost)?;
    // Another thread's submit may be the one that runs the callback, a moment later.
    let mapped = stall_detector.wait(|| match readback.mapped.recv_timeout(POLL_INTERVAL) {
        Err(RecvTimeoutError::Timeout) => None,
        mapped => Some(mapped),
    });
    mapped?.map_err(|_| SubmissionError::Lost)?.map_err(lost)
}

fn copy_out(readback: Readback) -> Result<Bytes, SubmissionError> {
    let staging = &readback.staging.raw;
    let view = staging.get_mapped_range(..).map_err(lost)?;
    let bytes = Bytes::copy_from_slice(&view[..readback.bytes]);
    let counted: u32 = bytemuck::pod_read_unaligned(&view[readback.bytes..][..4]);
    drop(view);
    staging.unmap();
    if counted == readback.submissions { Ok(bytes) } else { Err(SubmissionError::DroppedWork) }
}
