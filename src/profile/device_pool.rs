//! This process's open devices. They stay open, with their compiled shaders, while layouts change.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::request::{Measurements, ProfileRequest};
use crate::error::{Error, ErrorKind, Result};
use crate::events::{LongTask, TaskProgress};
use crate::folders;
use crate::gpu::{Adapter, Dtype, Gpu};
use crate::kernels::{Choice, KernelMode, Kernels, Tuner, Tuning};
use crate::threads::lock;

pub struct DevicePool {
    /// A device that finishes no work for this long is lost.
    timeout: Duration,
    /// By the adapter's number. However many workers an adapter gets, it is opened once.
    gpus: Mutex<BTreeMap<usize, Arc<Gpu>>>,
    /// Each device with each set of kernels that has been asked for.
    tunings: Mutex<Vec<Arc<Tuning>>>,
    /// The submissions of the devices that have been closed.
    finished_by_closed: AtomicU64,
}

/// A device that has failed, by its number on its host.
#[derive(Serialize, Deserialize)]
pub struct LostDevice {
    pub adapter: usize,
    pub cause: Error,
}

impl DevicePool {
    pub fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            gpus: Mutex::default(),
            tunings: Mutex::default(),
            finished_by_closed: AtomicU64::new(0),
        }
    }

    /// Tunes a device and measures it, unless the cache knows it.
    pub fn profile(&self, adapter: usize, request: &ProfileRequest) -> Result<Measurements> {
        let gpu = self.open(adapter)?;
        // Rounded, so that nearly equal jobs share their tuning.
        let tokens = request.tokens.next_power_of_two();
        let length = request.length.next_power_of_two().min(request.model.most_positions());
        let passes = |kernels: &mut Kernels| request.model.dry_run(kernels, tokens, length);
        let tuned = tune(&gpu, request.operands, request.kernels, passes)?;
        let device = self.with_kernels(adapter, request.operands, tuned.choices())?;
        Kernels::new(&device).prove_overflow_is_seen()?;
        request.measure(&device)
    }

    /// A device with the kernel variants that a profile or a stored plan has chosen.
    pub fn with_kernels(
        &self,
        adapter: usize,
        operands: Dtype,
        choices: &[Choice],
    ) -> Result<Arc<Tuning>> {
        let gpu = self.open(adapter)?;
        let mut tunings = lock(&self.tunings);
        let is_wanted = |known: &&Arc<Tuning>| {
            Arc::ptr_eq(known.gpu(), &gpu)
                && known.operands() == operands
                && known.choices() == choices
        };
        if let Some(known) = tunings.iter().find(is_wanted) {
            return Ok(known.clone());
        }
        let tuning = Tuning::pinned(&gpu, operands, choices)?;
        tunings.push(tuning.clone());
        Ok(tuning)
    }

    /// The devices that have failed. They are never closed, since closing one waits for it.
    /// Under `reopen_full`, those that have only run out of memory are closed instead, and opened anew
    /// when they are next needed.
    pub fn lost_devices(&self, reopen_full: bool) -> Vec<LostDevice> {
        if reopen_full {
            self.close_full_devices();
        }
        let mut lost = Vec::new();
        for (&adapter, gpu) in lock(&self.gpus).iter() {
            if let Err(cause) = gpu.check() {
                std::mem::forget(gpu.clone());
                lost.push(LostDevice { adapter, cause });
            }
        }
        lost
    }

    /// Ends every wait for any of the devices.
    pub fn abandon(&self) {
        // Called for its effect: those that have failed already must not be closed.
        self.lost_devices(false);
        for gpu in lock(&self.gpus).values() {
            gpu.give_up(Error::fault("the job has ended"));
        }
    }

    /// The submissions that all devices have finished, as a sign of life.
    pub fn finished_submissions(&self) -> u64 {
        lock(&self.gpus).values().map(|gpu| gpu.finished()).sum::<u64>()
            + self.finished_by_closed.load(Ordering::Relaxed)
    }

    fn close_full_devices(&self) {
        let is_full =
            |gpu: &Gpu| gpu.check().is_err_and(|cause| cause.kind() == ErrorKind::OutOfMemory);
        let full: Vec<_> = lock(&self.gpus).extract_if(.., |_, gpu| is_full(gpu)).collect();
        lock(&self.tunings).retain(|tuning| !is_full(tuning.gpu()));
        let finished = full.iter().map(|(_, gpu)| gpu.finished()).sum();
        self.finished_by_closed.fetch_add(finished, Ordering::Relaxed);
    }

    fn open(&self, adapter: usize) -> Result<Arc<Gpu>> {
        if let Some(gpu) = lock(&self.gpus).get(&adapter) {
            gpu.check()?;
            return Ok(gpu.clone());
        }
        // Opened outside the lock, which heartbeats need meanwhile.
        let gpu = Gpu::open(Adapter::numbered(adapter)?)?;
        gpu.set_stall_timeout(self.timeout);
        lock(&self.gpus).insert(adapter, gpu.clone());
        Ok(gpu)
    }
}

/// Tunes a device for the work that `passes` launch, and for usual sizes where they launch none.
pub fn tune(
    gpu: &Arc<Gpu>,
    operands: Dtype,
    mode: KernelMode,
    passes: impl FnOnce(&mut Kernels) -> Result<()>,
) -> Result<Arc<Tuning>> {
    let cache = folders::cache().join("tuning");
    // It starts with the first report, so that a device which the cache knows shows no task.
    let mut progress = None;
    Tuner::new(gpu, operands, mode, &cache).tune(passes, &mut |done, total| {
        let start = || {
            let device = gpu.info.name.clone();
            let task = LongTask::Tune { device, precision: operands.name().into() };
            TaskProgress::start(task, 0, total as u64)
        };
        progress.get_or_insert_with(start).set_done(done as u64);
    })
}
