//! This process's open devices. They stay open, with their compiled shaders, while layouts change.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::problem::check_buffers;
use super::profile::{Figures, Survey};
use crate::console::Task;
use crate::error::{Error, Result};
use crate::folders;
use crate::gpu::{Adapter, Dtype, Gpu};
use crate::kernels::{Choice, KernelMode, Kernels, Tuner, Tuning};
use crate::threads::lock;

pub struct Rack {
    patience: Duration,
    /// By adapter. However many workers one gets, it is opened once.
    gpus: Mutex<BTreeMap<usize, Arc<Gpu>>>,
    prepared: Mutex<Vec<Arc<Tuning>>>,
}

impl Rack {
    /// A device that finishes no work for `patience` is lost.
    pub fn new(patience: Duration) -> Self {
        Self { patience, gpus: Mutex::default(), prepared: Mutex::default() }
    }

    /// Tunes a device and measures it, unless the cache knows it.
    pub fn survey(&self, adapter: usize, survey: &Survey) -> Result<Figures> {
        let gpu = self.open(adapter)?;
        check_buffers(&survey.model, survey.operands, gpu.limits.buffer_bytes, &gpu.info.name)?;
        // Nearly equal jobs share their tuning.
        let tokens = survey.tokens.next_power_of_two();
        let length = survey.length.next_power_of_two().min(survey.model.most_positions());
        let passes = |kernels: &mut Kernels| survey.model.dry_run(kernels, tokens, length);
        let tuned = tune(&gpu, survey.operands, survey.kernels, passes)?;
        let device = self.prepared(adapter, survey.operands, tuned.choices())?;
        Kernels::new(&device).prove_overflow_is_seen()?;
        survey.of(&device)
    }

    /// A device with the kernels of a survey or of a stored plan.
    pub fn prepared(
        &self,
        adapter: usize,
        operands: Dtype,
        choices: &[Choice],
    ) -> Result<Arc<Tuning>> {
        let (gpu, mut prepared) = (self.open(adapter)?, lock(&self.prepared));
        let is_it = |known: &&Arc<Tuning>| {
            Arc::ptr_eq(known.gpu(), &gpu)
                && (known.operands(), known.choices()) == (operands, choices)
        };
        if let Some(known) = prepared.iter().find(is_it) {
            return Ok(known.clone());
        }
        Tuning::pinned(&gpu, operands, choices).inspect(|new| prepared.push(new.clone()))
    }

    /// The adapters that have failed, each with why.
    pub fn lost(&self) -> Vec<(usize, Error)> {
        let failure = |(&adapter, gpu): (&usize, &Arc<Gpu>)| {
            let error = gpu.check().err()?;
            // Closing a device waits for it, and this one may never answer.
            std::mem::forget(gpu.clone());
            Some((adapter, error))
        };
        lock(&self.gpus).iter().filter_map(failure).collect()
    }

    /// Ends whatever still waits for any of them.
    pub fn abandon(&self) {
        self.lost();
        lock(&self.gpus).values().for_each(|gpu| gpu.give_up(Error::fault("the job has ended")));
    }

    /// A sign of life.
    pub fn finished(&self) -> u64 {
        lock(&self.gpus).values().map(|gpu| gpu.finished()).sum()
    }

    fn open(&self, adapter: usize) -> Result<Arc<Gpu>> {
        if let Some(gpu) = lock(&self.gpus).get(&adapter) {
            return gpu.check().map(|()| gpu.clone());
        }
        // Outside the lock, which heartbeats need.
        let gpu = Gpu::open(Adapter::numbered(adapter)?)?;
        gpu.set_stall_timeout(self.patience);
        lock(&self.gpus).insert(adapter, gpu.clone());
        Ok(gpu)
    }
}

/// For the work that `passes` launch. Where they launch none, for work of usual sizes.
pub fn tune(
    gpu: &Arc<Gpu>,
    operands: Dtype,
    mode: KernelMode,
    passes: impl FnOnce(&mut Kernels) -> Result<()>,
) -> Result<Arc<Tuning>> {
    let (cache, mut task) = (folders::cache().join("tuning"), None);
    Tuner::new(gpu, operands, mode, &cache).tune(passes, &mut |done, total| {
        let title = || format!("Tuning {} kernels for {}, once", operands.name(), gpu.info.name);
        task.get_or_insert_with(|| Task::start(title(), total)).set_done(done);
    })
}

/// The device with this number, or the first that a job would take.
pub fn open_device(index: Option<usize>) -> Result<Arc<Gpu>> {
    Gpu::open(Adapter::numbered(index.map_or_else(super::default_device, Ok)?)?)
}

/// In f32, where no model overflows.
pub fn inference_kernels(index: Option<usize>, mode: KernelMode) -> Result<Kernels> {
    Ok(Kernels::new(&tune(&open_device(index)?, Dtype::F32, mode, |_| Ok(()))?))
}
