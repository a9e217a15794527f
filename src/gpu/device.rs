//! An open device: its limits, its compiled shaders and its first failure.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use super::compile::{ComputePipeline, PipelineCache};
use super::completion::CompletionWatcher;
use super::driver::DriverDevice;
use super::failure::FirstFailure;
use super::usage::UsageMeter;
use super::{Adapter, DeviceInfo, DeviceKind, Launch, Limits, Profile, ShaderCode, Usage};
use crate::error::{Error, Result};
use crate::threads::lock;

/// An open device, which all the workers on it share.
pub struct Gpu {
    pub info: DeviceInfo,
    pub limits: Limits,
    pub(super) device: wgpu::Device,
    pub(super) queue: wgpu::Queue,
    pub(super) failure: FirstFailure,
    pub(super) watcher: CompletionWatcher,
    pub(super) meter: UsageMeter,
    /// Counts the tensors that lie in the host's memory.
    pub(super) host_meter: UsageMeter,
    /// The time by kernel so far, or None unless launches are being timed.
    pub(super) profile: Mutex<Option<Profile>>,

    /// How many bind groups all its streams hold together.
    pub(super) cached_bind_groups: AtomicUsize,
    pipelines: PipelineCache,
}

impl Gpu {
    pub fn open(adapter: &Adapter) -> Result<Arc<Self>> {
        Self::open_within(adapter, Limits::of(adapter))
    }

    /// Opens the device as if it had only `limits`.
    pub fn open_within(adapter: &Adapter, limits: Limits) -> Result<Arc<Self>> {
        let info = adapter.info.clone();
        let driver = DriverDevice::open(adapter, &limits)?;
        let pipelines = PipelineCache::new(&driver, &info);
        let DriverDevice { device, queue, failure } = driver;
        let is_software = info.kind == DeviceKind::Software;
        let watcher = CompletionWatcher::start(
            &device,
            info.to_string(),
            &failure,
            is_software,
            limits.flops,
        );
        Ok(Arc::new(Self {
            info,
            limits,
            device,
            queue,
            failure,
            watcher,
            meter: UsageMeter::default(),
            host_meter: UsageMeter::default(),
            profile: Mutex::default(),
            cached_bind_groups: AtomicUsize::new(0),
            pipelines,
        }))
    }

    /// A card that does not exist, on which the memory of some work can be counted.
    pub fn imaginary() -> &'static Arc<Self> {
        static GPU: LazyLock<Arc<Gpu>> = LazyLock::new(|| {
            let limits = Limits {
                cooperative: Vec::new(),
                spirv: None,
                subgroup_sizes: None,
                ..Limits::of_any_gpu()
            };
            Gpu::open_within(&Adapter::imaginary(), limits).expect("it has no driver to fail")
        });
        &GPU
    }

    /// Returns the device's first failure, if it has had one.
    pub fn check(&self) -> Result<()> {
        self.failure.check()
    }

    /// Makes every wait on it fail from now on, with `error` unless it has failed already.
    pub fn give_up(&self, error: Error) {
        self.failure.set(error);
    }

    /// Sets how long the device may finish no work before it counts as lost.
    pub fn set_stall_timeout(&self, timeout: Duration) {
        self.watcher.stall_detector.set_timeout(timeout);
    }

    /// For how long it has had work and shown no sign of life.
    pub fn quiet(&self) -> Duration {
        self.watcher.stall_detector.quiet()
    }

    /// Times every launch from now on, if the device has timestamps. That slows it down.
    pub fn start_profile(&self) {
        *lock(&self.profile) =
            self.device.features().contains(wgpu::Features::TIMESTAMP_QUERY).then(Profile::new);
    }

    pub fn end_profile(&self) -> Profile {
        lock(&self.profile).take().unwrap_or_default()
    }

    /// How many submissions and trial compilations it has finished. While this grows, the device is
    /// alive.
    pub fn finished(&self) -> u64 {
        self.watcher.finished() + self.pipelines.guard.trials()
    }

    /// Whether this process refuses the tensor-core shaders that are not known to be safe to
    /// compile.
    pub fn avoids_untried_shaders(&self) -> bool {
        self.pipelines.guard.avoids_untried_shaders()
    }

    /// Whether this process has refused a shader that the next start will try again.
    pub fn had_inconclusive_trial(&self) -> bool {
        self.pipelines.guard.had_inconclusive_trial()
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
        self.pipelines.count()
    }

    /// The code that the driver gets for `launch`.
    pub fn shader_code(&self, launch: &Launch) -> Result<ShaderCode> {
        self.pipelines.translate(&launch.signature, &self.limits)
    }

    /// Has the driver compile the shader of `launch`, and runs nothing.
    pub fn compile_only(&self, launch: &Launch) -> Result<()> {
        self.pipeline(launch).map(drop)
    }

    pub(super) fn pipeline(&self, launch: &Launch) -> Result<Arc<ComputePipeline>> {
        self.pipelines.get(&launch.signature, &self.limits)
    }
}
