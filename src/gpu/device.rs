//! An open device: its limits, its compiled shaders and its first failure.

use std::collections::HashMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use bytesize::ByteSize;
use serde::Serialize;

use super::completion::Watcher;
use super::launch::Signature;
use super::usage::Meter;
use super::{Adapter, Cooperative, DeviceInfo, DeviceKind, Profile, Usage, adapter, lock};
use crate::error::{Error, Result};

/// What one dispatch may take. Launchers split their work to stay inside.
#[derive(Clone, Debug, Serialize)]
pub struct Limits {
    /// The span of one bound tensor.
    pub binding_bytes: usize,
    pub buffer_bytes: u64,
    /// Workgroups along one axis.
    pub groups: usize,
    pub workgroup_memory_bytes: usize,
    /// About a tenth of a second on a slow device of its kind, far from the 2 s of a watchdog.
    pub flops: usize,
    /// Of elementwise work. A GPU wants many invocations; on a CPU, starting one costs as much as
    /// its loads.
    pub quads_per_invocation: usize,
    /// Those that the driver picks from. None without subgroup operations.
    pub subgroup_sizes: Option<RangeInclusive<u32>>,
    #[serde(skip)]
    pub cooperative: Vec<Cooperative>,
    /// Whether shaders move 64 bits at a time, as `shaders/prelude.wgsl` explains.
    pub long_words: bool,
    /// Runs cooperative shaders as plain code, in subgroups of this size.
    #[cfg(test)]
    pub emulated_subgroup: Option<u32>,
}

impl Limits {
    pub fn of(adapter: &Adapter) -> Self {
        let (limits, about) = (adapter.raw.limits(), adapter.raw.get_info());
        let has = |feature| adapter.raw.features().contains(feature);
        // A binding starts at an aligned offset, up to this far before its tensor.
        let slack = u64::from(limits.min_storage_buffer_offset_alignment).max(16);
        Self {
            binding_bytes: (limits.max_storage_buffer_binding_size.min(1 << 31) - slack) as usize,
            // Shaders index quads with 32 bits.
            buffer_bytes: limits.max_buffer_size.min(1 << 34),
            groups: limits.max_compute_workgroups_per_dimension as usize,
            workgroup_memory_bytes: limits.max_compute_workgroup_storage_size as usize,
            quads_per_invocation: if adapter.info.kind == DeviceKind::Software { 8 } else { 1 },
            flops: match adapter.info.kind {
                DeviceKind::Discrete => 200_000_000_000,
                DeviceKind::Integrated => 20_000_000_000,
                DeviceKind::Software => 2_000_000_000,
            },
            subgroup_sizes: has(wgpu::Features::SUBGROUP)
                .then_some(about.subgroup_min_size..=about.subgroup_max_size),
            cooperative: adapter::cooperative(&adapter.raw),
            #[cfg(test)]
            emulated_subgroup: None,
            long_words: adapter.info.kind == DeviceKind::Software
                && has(wgpu::Features::SHADER_INT64),
        }
    }

    /// The subgroup sizes for which a shader that must know its own is worth compiling, the most
    /// common first.
    pub fn likely_subgroups(&self) -> Vec<usize> {
        let possible =
            |size: &u32| self.subgroup_sizes.as_ref().is_some_and(|all| all.contains(size));
        [32, 64, 16, 8].into_iter().filter(possible).map(|size| size as usize).collect()
    }
}

impl fmt::Display for Limits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [binding, shared] =
            [self.binding_bytes, self.workgroup_memory_bytes].map(|bytes| ByteSize(bytes as u64));
        write!(f, "bindings of {binding}, buffers of {}, ", ByteSize(self.buffer_bytes))?;
        write!(f, "workgroup memory of {shared}, ")?;
        match &self.subgroup_sizes {
            Some(sizes) => write!(f, "subgroups of {} to {}", sizes.start(), sizes.end())?,
            None => write!(f, "no subgroups")?,
        }
        self.cooperative.iter().try_for_each(|Cooperative { tile, operands }| {
            write!(f, ", cooperative {} {tile}×{tile}", operands.name())
        })
    }
}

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

pub(super) struct Pipeline {
    pub id: usize,
    pub raw: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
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
    pipelines: Mutex<HashMap<Signature, Result<Arc<Pipeline>>>>,
}

impl Gpu {
    pub fn open(adapter: &Adapter) -> Result<Arc<Self>> {
        Self::open_within(adapter, Limits::of(adapter))
    }

    /// Opens the device as if it had only `limits`.
    #[allow(unsafe_code)]
    pub fn open_within(adapter: &Adapter, limits: Limits) -> Result<Arc<Self>> {
        use wgpu::Features;
        let mut features =
            Features::IMMEDIATES | (adapter.raw.features() & Features::TIMESTAMP_QUERY);
        features.set(Features::SUBGROUP, limits.subgroup_sizes.is_some());
        features.set(Features::SHADER_INT64, limits.long_words);
        if !limits.cooperative.is_empty() {
            features |= Features::EXPERIMENTAL_COOPERATIVE_MATRIX | Features::SUBGROUP;
            features |= adapter.raw.features() & Features::SHADER_F16;
        }
        #[cfg(test)]
        if limits.emulated_subgroup.is_some() {
            features |= Features::SHADER_F16;
        }
        let descriptor = wgpu::DeviceDescriptor {
            required_features: features,
            required_limits: adapter.raw.limits(),
            // SAFETY: only cooperative matrices are used, on whole tiles in workgroup memory.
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
        let watcher = Watcher::start(&device, name, &failure, is_software);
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

    /// How many submissions it has finished: a sign of life.
    pub fn finished(&self) -> u64 {
        self.watcher.finished()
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

    #[allow(unsafe_code)]
    fn compile(&self, signature: &Signature, id: usize) -> Result<Pipeline> {
        let (device, label) = (&self.device, Some(signature.shader.name));
        let source = signature.source(self.limits.long_words)?;
        #[cfg(test)]
        super::translate_for_all_backends(&source);
        #[cfg(test)]
        let source = match self.limits.emulated_subgroup {
            Some(size) => super::emulate::without_cooperative_matrices(&source, size),
            None => source,
        };

        // A driver may refuse a variant that it advertises, which must not end the run.
        let scopes = [wgpu::ErrorFilter::Validation, wgpu::ErrorFilter::Internal]
            .map(|filter| device.push_error_scope(filter));
        let checks = match signature.is_users || cfg!(debug_assertions) {
            true => wgpu::ShaderRuntimeChecks::checked(),
            false => wgpu::ShaderRuntimeChecks::unchecked(),
        };
        let source = wgpu::ShaderSource::Wgsl(source.into());
        // SAFETY: an unchecked shader is ours, launchers assert the shapes that bound its loops
        // and indices, and tests run it with the checks on. Checks slow real GPUs down a lot.
        let module = unsafe {
            device.create_shader_module_trusted(
                wgpu::ShaderModuleDescriptor { label, source },
                checks,
            )
        };
        let entries: Vec<_> = (0..).zip(signature.writable()).map(storage_entry).collect();
        let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
            label,
            entries: &entries,
        });
        let raw = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                label,
                bind_group_layouts: &[Some(&layout)],
                immediate_size: signature.argument_bytes(),
            })),
            module: &module,
            entry_point: Some("main"),
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: None,
        });
        let errors: Vec<_> =
            scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop())).collect();
        let Some(first) = errors.first() else { return Ok(Pipeline { id, raw, layout }) };
        // Only these say where in the text a fault is.
        let messages = pollster::block_on(module.get_compilation_info()).messages;
        let cause = messages.first().map_or(first.to_string(), |first| first.message.clone());
        Err(match signature.is_users {
            true => Error::input(format!("the WGSL of a Function does not compile: {cause}")),
            false => Error::other(format!(
                "{} cannot compile the shader {}: {cause}",
                self.info.name, signature.shader.name
            )),
        })
    }
}

fn storage_entry((binding, writable): (u32, bool)) -> wgpu::BindGroupLayoutEntry {
    wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer {
            ty: wgpu::BufferBindingType::Storage { read_only: !writable },
            has_dynamic_offset: false,
            min_binding_size: None,
        },
        count: None,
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
