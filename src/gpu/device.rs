//! An open device: its limits, its compiled shaders and its first failure.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::compile::Pipeline;
use super::completion::Watcher;
use super::guard::Guard;
use super::launch::Signature;
use super::usage::Meter;
use super::{Adapter, DeviceInfo, DeviceKind, Limits, Profile, Usage, lock};
use crate::error::{Error, Result};

/// The first thing that went wrong on a device. Recording goes on without effect, and the next
/// wait returns this, so that launchers need no error paths.
#[derive(Clone, Default)]
pub(super) struct Failure(Arc<OnceLock<Error>>);

impl Failure {
    /// Returns the first failure, which is the cause of any later one.
    pub fn set(&self, error: Error) -> Error {
        self.0.get_or_init(|| error).clone()
    }

    pub fn check(&self) -> Result<()> {
        self.0.get().cloned().map_or(Ok(()), Err)
    }
}

pub struct Gpu {
    pub info: DeviceInfo,
    pub limits: Limits,
    pub(super) device: wgpu::Device,
    pub(super) queue: wgpu::Queue,
    pub(super) failure: Failure,
    pub(super) watcher: Watcher,
    pub(super) meter: Meter,
    /// Some while launches are timed.
    pub(super) profile: Mutex<Option<Profile>>,
    pub(super) guard: Guard,
    /// Of all its streams.
    pub(super) cached_bind_groups: AtomicUsize,
    pipelines: Mutex<FxHashMap<Signature, Result<Arc<Pipeline>>>>,
}

impl Gpu {
    pub fn open(adapter: &Adapter) -> Result<Arc<Self>> {
        Self::open_within(adapter, Limits::of(adapter))
    }

    /// Opens the device as if it had only `limits`.
    #[allow(unsafe_code)]
    pub fn open_within(adapter: &Adapter, limits: Limits) -> Result<Arc<Self>> {
        use wgpu::Features;
        let optional = Features::TIMESTAMP_QUERY | Features::COMPUTE_PIPELINE_SUBGROUP_SIZE;
        let features = limits.features() | (adapter.raw.features() & optional);
        let descriptor = wgpu::DeviceDescriptor {
            required_features: features,
            required_limits: adapter.raw.limits(),
            // The allocator then takes blocks of at most 64 MiB, not 256, whose gaps no plan counts.
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            // SAFETY: only cooperative matrices are used, on tiles that lie wholly in their array.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            ..Default::default()
        };
        let name = adapter.info.to_string();
        let (device, queue) = pollster::block_on(adapter.raw.request_device(&descriptor))
            .map_err(|cause| Error::fault(format!("cannot open {name}: {cause}")))?;

        let failure = Failure::default();
        let (on_error, named) = (failure.clone(), name.clone());
        device.on_uncaptured_error(Arc::new(move |error| {
            on_error.set(match error {
                wgpu::Error::OutOfMemory { .. } => Error::input(format!(
                    "{named} is out of memory. Lower --micro-batch-size or --seq-len, or spread \
                     the model over more devices with --pp"
                )),
                // An object is invalid only if making it failed, and a loss is the one failure that
                // has not come here before. Its own notice may still be on its way.
                other if other.to_string().contains("label is invalid") => {
                    Error::fault(format!("{named} was lost"))
                }
                other => Error::other(format!("{named} refused a command: {other}")),
            });
        }));
        let (on_loss, named) = (failure.clone(), name.clone());
        device.set_device_lost_callback(move |_, cause| {
            on_loss.set(Error::fault(format!("{named} was lost: {cause}")));
        });
        let is_software = adapter.info.kind == DeviceKind::Software;
        let watcher = Watcher::start(&device, name, &failure, is_software, limits.flops);
        let (info, (meter, pipelines, profile)) = (adapter.info.clone(), Default::default());
        Ok(Arc::new(Self {
            info,
            limits,
            device,
            queue,
            failure,
            watcher,
            meter,
            profile,
            guard: Guard::new(&adapter.info),
            cached_bind_groups: AtomicUsize::new(0),
            pipelines,
        }))
    }

    /// Whether the device still works.
    pub fn check(&self) -> Result<()> {
        self.failure.check()
    }

    /// Makes every wait on it fail from now on, with `error` unless it has failed already.
    pub fn give_up(&self, error: Error) {
        self.failure.set(error);
    }

    /// How long it may finish no work before it counts as lost.
    pub fn set_patience(&self, limit: Duration) {
        self.watcher.patience.set_limit(limit);
    }

    /// For how long it has had work and shown no sign of life.
    pub fn quiet(&self) -> Duration {
        self.watcher.patience.quiet()
    }

    /// Times every launch from now on, if the device has timestamps. That slows it down.
    pub fn start_profile(&self) {
        *lock(&self.profile) =
            self.device.features().contains(wgpu::Features::TIMESTAMP_QUERY).then(Profile::new);
    }

    pub fn end_profile(&self) -> Profile {
        lock(&self.profile).take().unwrap_or_default()
    }

    /// How many submissions and trials of shaders it has finished: a sign of life.
    pub fn finished(&self) -> u64 {
        self.watcher.finished() + self.guard.trials()
    }

    /// Whether this process does without tensor-core shaders that are not known to be safe.
    pub fn is_wary_of_shaders(&self) -> bool {
        self.guard.is_wary()
    }

    /// Whether this process does without a shader that the next one may well compile.
    pub fn had_inconclusive_trial(&self) -> bool {
        self.guard.had_inconclusive_trial()
    }

    pub fn usage(&self) -> Usage {
        self.meter.read()
    }

    /// Counts the peak of memory from now on.
    pub fn forget_peak(&self) {
        self.meter.forget_peak();
    }

    /// How many shaders have been compiled.
    pub fn compiled(&self) -> usize {
        lock(&self.pipelines).len()
    }

    pub(super) fn pipeline(&self, signature: &Signature) -> Result<Arc<Pipeline>> {
        let mut pipelines = lock(&self.pipelines);
        if let Some(known) = pipelines.get(signature) {
            return known.clone();
        }
        let compiled = self.compile(signature, pipelines.len()).map(Arc::new);
        pipelines.insert(signature.clone(), compiled.clone());
        compiled
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;

    /// What a device says after it is asked to clear a buffer of this usage.
    fn failure_of(usage: wgpu::BufferUsages, meanwhile: impl Fn(&wgpu::Device)) -> Error {
        let gpu = Gpu::open(Adapter::numbered(0).unwrap()).unwrap();
        let mut encoder = gpu.device.create_command_encoder(&Default::default());
        meanwhile(&gpu.device);
        let buffer =
            wgpu::BufferDescriptor { label: None, size: 16, usage, mapped_at_creation: false };
        encoder.clear_buffer(&gpu.device.create_buffer(&buffer), 0, None);
        encoder.finish();
        gpu.check().unwrap_err()
    }

    #[test]
    fn a_loss_is_a_fault_even_before_its_notice() {
        let error = failure_of(wgpu::BufferUsages::COPY_DST, wgpu::Device::destroy);
        assert!(error.kind() == ErrorKind::Fault && error.to_string().contains("lost"), "{error}");
    }

    #[test]
    fn a_refused_buffer_is_no_loss() {
        let error = failure_of(wgpu::BufferUsages::empty(), |_| {});
        assert!(error.to_string().contains("refused a command"), "{error}");
    }
}
