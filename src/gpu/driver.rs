//! A device as its driver opens it, and the call into the driver's shader compiler. The process
//! that only compiles shaders needs no more than this.

use std::borrow::Cow;
use std::sync::Arc;

use super::failure::FirstFailure;
use super::program::{ShaderCode, ShaderProgram};
use super::{Adapter, Limits};
use crate::error::{Error, ErrorKind, Result};
use crate::faults;
use crate::setting::{MICRO_BATCH_SIZE, PP, SEQ_LEN};

const ENTRY_POINT: &str = "main";

/// wgpu's handles on an open device, and the first failure that wgpu has reported for it.
#[derive(Clone)]
pub(super) struct DriverDevice {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub failure: FirstFailure,
}

impl DriverDevice {
    /// Opens `adapter` with the features that shaders need under `limits`.
    #[allow(unsafe_code)]
    pub fn open(adapter: &Adapter, limits: &Limits) -> Result<Self> {
        use wgpu::Features;
        let optional = Features::TIMESTAMP_QUERY | Features::COMPUTE_PIPELINE_SUBGROUP_SIZE;
        let features = limits.features() | (adapter.raw.features() & optional);
        let descriptor = wgpu::DeviceDescriptor {
            required_features: features,
            required_limits: adapter.raw.limits(),
            // With this hint the allocator takes blocks of at most 64 MiB instead of 256. The
            // unused parts of blocks are memory that no plan counts.
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            // SAFETY: only cooperative matrices are used, on tiles that lie wholly in their array.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            ..Default::default()
        };
        let name = adapter.info.to_string();
        let (device, queue) =
            pollster::block_on(adapter.raw.request_device(&descriptor)).map_err(|cause| {
                Error::fault(format!("cannot open {name}: {cause}")).with_source(cause)
            })?;

        let failure = FirstFailure::default();
        device.on_uncaptured_error(Arc::new({
            let failure = failure.clone();
            let name = name.clone();
            move |error| _ = failure.set(uncaptured_error(&name, &error))
        }));
        device.set_device_lost_callback({
            let failure = failure.clone();
            move |_, cause| _ = failure.set(Error::fault(format!("{name} was lost: {cause}")))
        });
        Ok(Self { device, queue, failure })
    }

    /// Hands `program` to the driver's compiler, in this process. The error is the driver's
    /// message.
    pub fn build(
        &self,
        program: &ShaderProgram,
    ) -> Result<(wgpu::ComputePipeline, wgpu::BindGroupLayout), String> {
        faults::in_compiler(&program.name);
        let device = &self.device;
        let label = Some(program.name.as_str());
        // A driver may refuse a variant that it advertises, which must not end the run.
        let scopes = [wgpu::ErrorFilter::Validation, wgpu::ErrorFilter::Internal]
            .map(|filter| device.push_error_scope(filter));
        let module = self.load(program);
        let entries: Vec<_> =
            (0..).zip(program.writable.iter().copied()).map(storage_entry).collect();
        let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
            label,
            entries: &entries,
        });
        let raw = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                label,
                bind_group_layouts: &[Some(&layout)],
                immediate_size: program.argument_bytes,
            })),
            module: &module,
            entry_point: Some(ENTRY_POINT),
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: None,
        });
        let errors: Vec<_> =
            scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop())).collect();
        let Some(first) = errors.first() else { return Ok((raw, layout)) };
        // Only the compiler's messages say where in the source a fault is.
        let messages = pollster::block_on(module.get_compilation_info()).messages;
        Err(messages.first().map_or(first.to_string(), |first| first.message.clone()))
    }

    #[allow(unsafe_code)]
    fn load(&self, program: &ShaderProgram) -> wgpu::ShaderModule {
        let label = Some(program.name.as_str());
        match &program.code {
            ShaderCode::SpirV(words) => {
                let entry_point = wgpu::PassthroughShaderEntryPoint {
                    name: ENTRY_POINT.into(),
                    // wgpu reads this only for Metal.
                    workgroup_size: (0, 0, 0),
                };
                let descriptor = wgpu::ShaderModuleDescriptorPassthrough {
                    label,
                    entry_points: Cow::Owned(vec![entry_point]),
                    spirv: Some(words.into()),
                    ..Default::default()
                };
                // SAFETY: naga has validated the module against the device's features, and its
                // bindings and their layout come from one signature. `compile::is_checked` explains
                // when it may go without checks of its indices.
                unsafe { self.device.create_shader_module_passthrough(descriptor) }
            }
            ShaderCode::Wgsl(text) => {
                let source = wgpu::ShaderSource::Wgsl(text.into());
                let descriptor = wgpu::ShaderModuleDescriptor { label, source };
                let checks = if program.is_checked {
                    wgpu::ShaderRuntimeChecks::checked()
                } else {
                    wgpu::ShaderRuntimeChecks::unchecked()
                };
                // SAFETY: `compile::is_checked` explains when a shader may go without checks.
                unsafe { self.device.create_shader_module_trusted(descriptor, checks) }
            }
        }
    }
}

/// Explains an error that wgpu reports for `device` outside any error scope.
fn uncaptured_error(device: &str, error: &wgpu::Error) -> Error {
    match error {
        wgpu::Error::OutOfMemory { .. } => Error::new(
            ErrorKind::OutOfMemory,
            format!(
                "{device} is out of memory. Lower {MICRO_BATCH_SIZE} or {SEQ_LEN}, or spread the \
                 model over more devices with {PP}"
            ),
        ),
        _ if is_about_an_invalid_object(error) => Error::fault(format!("{device} was lost")),
        _ => Error::other(format!("{device} refused a command: {error}")),
    }
}

/// An object is invalid only if creating it failed. Every such failure has been reported already,
/// except the loss of the device, whose callback may come later. wgpu wraps this error
/// transparently, so its type cannot be found among the sources and only its text identifies it.
fn is_about_an_invalid_object(error: &wgpu::Error) -> bool {
    error.to_string().contains("label is invalid")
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

    /// The failure of a device that is asked to clear a buffer of this usage.
    fn failure_of(usage: wgpu::BufferUsages, meanwhile: impl Fn(&wgpu::Device)) -> Error {
        let adapter = Adapter::numbered(0).unwrap();
        let gpu = DriverDevice::open(adapter, &Limits::of(adapter)).unwrap();
        let mut encoder = gpu.device.create_command_encoder(&Default::default());
        meanwhile(&gpu.device);
        let buffer =
            wgpu::BufferDescriptor { label: None, size: 16, usage, mapped_at_creation: false };
        encoder.clear_buffer(&gpu.device.create_buffer(&buffer), 0, None);
        encoder.finish();
        gpu.failure.check().unwrap_err()
    }

    #[test]
    fn a_loss_is_a_fault_and_its_message_says_so_even_before_the_callback() {
        let error = failure_of(wgpu::BufferUsages::COPY_DST, wgpu::Device::destroy);
        assert!(error.kind() == ErrorKind::Fault && error.to_string().contains("lost"), "{error}");
    }

    #[test]
    fn the_message_for_a_refused_buffer_does_not_speak_of_a_loss() {
        let error = failure_of(wgpu::BufferUsages::empty(), |_| {});
        assert_eq!(error.kind(), ErrorKind::Other);
        assert!(error.to_string().contains("refused a command"), "{error}");
    }

    #[test]
    fn a_lack_of_memory_has_its_own_kind() {
        let error = wgpu::Error::OutOfMemory { source: "no room".into() };
        assert_eq!(uncaptured_error("a device", &error).kind(), ErrorKind::OutOfMemory);
    }
}
