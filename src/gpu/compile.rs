//! From the signature of a launch to a pipeline.

use super::launch::Signature;
use super::{Gpu, Launch};
use crate::error::{Error, Result};

pub(super) struct Pipeline {
    pub id: usize,
    pub raw: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

/// A shader as it leaves Motley.
pub enum ShaderCode {
    /// For a Vulkan driver, which gets exactly these words.
    #[expect(dead_code, reason = "wgpu still translates every shader")]
    SpirV(Vec<u32>),
    /// For Metal and DX12, to which wgpu translates it.
    Wgsl(String),
}

impl Gpu {
    pub fn shader_code(&self, launch: &Launch) -> Result<ShaderCode> {
        launch.signature.source(self.limits.long_words).map(ShaderCode::Wgsl)
    }

    #[allow(unsafe_code)]
    pub(super) fn compile(&self, signature: &Signature, id: usize) -> Result<Pipeline> {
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
