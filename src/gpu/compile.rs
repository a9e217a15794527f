//! From the signature of a launch to a pipeline.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::launch::Signature;
use super::program::Program;
use super::spirv::{self, Module};
use super::{Gpu, Launch, Limits, SpirvTarget};
use crate::error::{Error, Result};
use crate::faults;

const ENTRY_POINT: &str = "main";

pub(super) struct Pipeline {
    pub id: usize,
    pub raw: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

/// A shader as it leaves Motley.
#[derive(Serialize, Deserialize)]
pub enum ShaderCode {
    /// For a Vulkan driver, which gets exactly these words.
    SpirV(Vec<u32>),
    /// For Metal and DX12, to which wgpu translates it.
    Wgsl(String),
}

impl ShaderCode {
    /// What a Vulkan driver would get that offers everything.
    pub fn for_any_gpu(launch: &Launch) -> Result<Self> {
        let limits = Limits::of_any_gpu();
        let source = launch.signature.source(&limits)?;
        Module::parse(&source, spirv::capabilities(limits.features()))
            .and_then(|module| module.to_spirv(SpirvTarget::NEWEST, is_checked(&launch.signature)))
            .map(Self::SpirV)
            .map_err(Error::other)
    }
}

impl Gpu {
    pub fn shader_code(&self, launch: &Launch) -> Result<ShaderCode> {
        self.translate(&launch.signature)
    }

    fn translate(&self, signature: &Signature) -> Result<ShaderCode> {
        let source = signature.source(&self.limits)?;
        #[cfg(test)]
        super::translate_for_all_backends(&source);
        #[cfg(test)]
        let source = match self.limits.emulated_subgroup {
            Some(size) => super::emulate::without_cooperative_matrices(&source, size),
            None => source,
        };
        let Some(target) = self.limits.spirv else { return Ok(ShaderCode::Wgsl(source)) };
        Module::parse(&source, spirv::capabilities(self.device.features()))
            .and_then(|module| {
                self.check_workgroup(&module)?;
                module.to_spirv(target, is_checked(signature))
            })
            .map(ShaderCode::SpirV)
            .map_err(|cause| self.refusal(signature, &cause))
    }

    /// wgpu checks this only for the shaders that it translates itself.
    fn check_workgroup(&self, module: &Module) -> Result<(), String> {
        let limits = self.device.limits();
        let invocations: u32 = module.workgroup_size().iter().product();
        let bytes = module.workgroup_bytes();
        let fits = invocations <= limits.max_compute_invocations_per_workgroup
            && bytes <= limits.max_compute_workgroup_storage_size as usize;
        match fits {
            true => Ok(()),
            false => Err(format!("it takes no workgroup of {invocations} with {bytes} bytes")),
        }
    }

    pub(super) fn compile(&self, signature: &Signature, id: usize) -> Result<Pipeline> {
        let program = Program {
            name: signature.full_name(),
            code: self.translate(signature)?,
            writable: signature.writable().collect(),
            argument_bytes: signature.argument_bytes(),
            is_checked: is_checked(signature),
        };
        let (raw, layout) = self
            .guard
            .compile(&program, self.guard.risk(signature), || self.build(&program))
            .map_err(|cause| self.refusal(signature, &cause))?;
        // Only Metal tells. Elsewhere the shader finds out when it runs.
        match raw.get_subgroup_size().zip(signature.subgroup_size()) {
            Some((given, needed)) if given as usize != needed => Err(self.refusal(
                signature,
                &format!("it is written for subgroups of {needed}, and would get {given}"),
            )),
            _ => Ok(Pipeline { id, raw, layout }),
        }
    }

    /// Hands `program` to the driver's compiler, in this process.
    pub(super) fn build(
        &self,
        program: &Program,
    ) -> Result<(wgpu::ComputePipeline, wgpu::BindGroupLayout), String> {
        faults::in_compiler(&program.name);
        let (device, label) = (&self.device, Some(program.name.as_str()));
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
        // Only these say where in the text a fault is.
        let messages = pollster::block_on(module.get_compilation_info()).messages;
        Err(messages.first().map_or(first.to_string(), |first| first.message.clone()))
    }

    #[allow(unsafe_code)]
    fn load(&self, program: &Program) -> wgpu::ShaderModule {
        let label = Some(program.name.as_str());
        match &program.code {
            ShaderCode::SpirV(words) => {
                let entry_point = wgpu::PassthroughShaderEntryPoint {
                    name: ENTRY_POINT.into(),
                    // Read only for Metal.
                    workgroup_size: (0, 0, 0),
                };
                let descriptor = wgpu::ShaderModuleDescriptorPassthrough {
                    label,
                    entry_points: Cow::Owned(vec![entry_point]),
                    spirv: Some(words.into()),
                    ..Default::default()
                };
                // SAFETY: naga has validated it against the device's features, its bindings and
                // their layout come from one signature, and `is_checked` says when it is trusted.
                unsafe { self.device.create_shader_module_passthrough(descriptor) }
            }
            ShaderCode::Wgsl(text) => {
                let source = wgpu::ShaderSource::Wgsl(text.into());
                let descriptor = wgpu::ShaderModuleDescriptor { label, source };
                let checks = match program.is_checked {
                    true => wgpu::ShaderRuntimeChecks::checked(),
                    false => wgpu::ShaderRuntimeChecks::unchecked(),
                };
                // SAFETY: `is_checked` says when it is trusted.
                unsafe { self.device.create_shader_module_trusted(descriptor, checks) }
            }
        }
    }

    fn refusal(&self, signature: &Signature, cause: &str) -> Error {
        match signature.is_users {
            true => Error::input(format!("the WGSL of a Function does not compile: {cause}")),
            false => Error::other(format!(
                "{} cannot compile the shader {}: {cause}",
                self.info.name, signature.shader.name
            )),
        }
    }
}

/// Whether a shader keeps naga's checks of indices and loops, which slow real GPUs down a lot.
/// Motley's own can do without: launchers assert the shapes that bound both, and tests run them
/// with the checks on.
fn is_checked(signature: &Signature) -> bool {
    signature.is_users || cfg!(debug_assertions)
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
