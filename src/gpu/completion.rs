//! The thread that waits for a device, so that no worker and no async task has to.

use std::fmt::Display;
use std::future::Future;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll};
use std::thread::{self, JoinHandle};

use bytes::Bytes;
use tokio::sync::oneshot;

use super::device::Failure;
use super::patience::{GLANCE, Patience};
use super::pool::Buffer;
use crate::error::{Error, Result};
use crate::faults::{self, Ailment};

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

struct Submission {
    index: wgpu::SubmissionIndex,
    readback: Readback,
    answer: oneshot::Sender<Result<Bytes>>,
    done: mpsc::Sender<()>,
}

pub(super) struct Watcher {
    submissions: Option<mpsc::Sender<Submission>>,
    thread: Option<JoinHandle<()>>,
    finished: Arc<AtomicU64>,
    pub patience: Arc<Patience>,
}

impl Watcher {
    pub fn start(
        device: &wgpu::Device,
        name: String,
        failure: &Failure,
        is_software: bool,
    ) -> Self {
        let (sender, submissions) = mpsc::channel::<Submission>();
        let (device, failure) = (device.clone(), failure.clone());
        let finished = Arc::new(AtomicU64::new(0));
        let patience = Arc::new(Patience::new(is_software));
        let (count, waiting) = (finished.clone(), patience.clone());
        let thread = thread::spawn(move || {
            for Submission { index, readback, answer, done } in submissions {
                let bytes = failure.check().and_then(|()| {
                    // wgpu panics when it polls a lost device.
                    let finish = AssertUnwindSafe(|| finish(&device, index, readback, &waiting));
                    catch_unwind(finish)
                        .unwrap_or_else(|_| Err("was lost".into()))
                        .map_err(|cause| failure.set(Error::fault(format!("{name} {cause}"))))
                });
                _ = answer.send(failure.check().and(bytes));
                _ = done.send(());
                count.fetch_add(1, Ordering::Relaxed);
            }
        });
        Self { submissions: Some(sender), thread: Some(thread), finished, patience }
    }

    pub fn finished(&self) -> u64 {
        self.finished.load(Ordering::Relaxed)
    }

    /// `done` hears when the submission has finished or failed.
    pub fn watch(
        &self,
        index: wgpu::SubmissionIndex,
        readback: Readback,
        done: mpsc::Sender<()>,
    ) -> Download {
        let (answer, download) = oneshot::channel();
        if let Some(submissions) = &self.submissions {
            _ = submissions.send(Submission { index, readback, answer, done });
        }
        Download(download)
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        // Drivers crash if the process exits while a thread is still inside them.
        self.submissions = None;
        _ = self.thread.take().map(JoinHandle::join);
    }
}

/// Any call may be the first to meet a loss, before the driver's own notice of it.
fn lost(cause: impl Display) -> String {
    format!("was lost: {cause}")
}

fn finish(
    device: &wgpu::Device,
    index: wgpu::SubmissionIndex,
    readback: Readback,
    patience: &Patience,
) -> Result<Bytes, String> {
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
    mapped?.map_err(|_| "was lost")?.map_err(lost)?;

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
