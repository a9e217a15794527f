//! From the signature of a launch to a pipeline.

use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use super::driver::DriverDevice;
use super::guard::{CompileError, CompileGuard};
use super::launch::Signature;
use super::program::{ShaderCode, ShaderProgram};
use super::spirv::{self, WgslModule};
use super::{DeviceInfo, Launch, Limits, SpirvTarget};
use crate::error::{Error, Result};
use crate::threads::lock;

/// A compiled shader.
pub(super) struct ComputePipeline {
    /// Tells it from the other pipelines of its device.
    pub id: usize,
    pub raw: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

/// Compiles each signature once for a device, and remembers refusals too.
pub(super) struct PipelineCache {
    driver: DriverDevice,
    device_name: String,
    pub guard: CompileGuard,
    known: Mutex<FxHashMap<Signature, Result<Arc<ComputePipeline>>>>,
}

impl ShaderCode {
    /// The code that a Vulkan driver with every optional feature would get for `launch`.
    pub fn for_any_gpu(launch: &Launch) -> Result<Self> {
        let limits = Limits::of_any_gpu();
        let source = launch.signature.source(&limits)?;
        WgslModule::parse(&source, spirv::capabilities(limits.features()))
            .and_then(|module| module.to_spirv(SpirvTarget::NEWEST, is_checked(&launch.signature)))
            .map(Self::SpirV)
            .map_err(Error::other)
    }
}

impl PipelineCache {
    pub fn new(driver: &DriverDevice, info: &DeviceInfo) -> Self {
        Self {
            driver: driver.clone(),
            device_name: info.name.clone(),
            guard: CompileGuard::new(info),
            known: Mutex::default(),
        }
    }

    /// How many signatures have been compiled or refused.
    pub fn count(&self) -> usize {
        lock(&self.known).len()
    }

    pub fn get(&self, signature: &Signature, limits: &Limits) -> Result<Arc<ComputePipeline>> {
        let mut known = lock(&self.known);
        if let Some(pipeline) = known.get(signature) {
            return pipeline.clone();
        }
        let compiled = self.compile(signature, limits, known.len()).map(Arc::new);
        known.insert(signature.clone(), compiled.clone());
        compiled
    }

    /// Expands the shader's template, and on Vulkan translates the result to SPIR-V.
    pub fn translate(&self, signature: &Signature, limits: &Limits) -> Result<ShaderCode> {
        let source = signature.source(limits)?;
        #[cfg(test)]
        super::translate_for_all_backends(&source);
        #[cfg(test)]
        let source = match limits.emulated_subgroup {
            Some(size) => super::emulate::in_plain_code(&source, size),
            None => source,
        };
        let Some(target) = limits.spirv else { return Ok(ShaderCode::Wgsl(source)) };
        WgslModule::parse(&source, spirv::capabilities(self.driver.device.features()))
            .and_then(|module| {
                self.check_workgroup(&module)?;
                module.to_spirv(target, is_checked(signature))
            })
            .map(ShaderCode::SpirV)
            .map_err(|cause| self.refusal(signature, CompileError::Rejected(cause)))
    }

    /// Checks that the device allows the shader's workgroup. wgpu does that only for the shaders
    /// that it translates itself.
    fn check_workgroup(&self, module: &WgslModule) -> Result<(), String> {
        let limits = self.driver.device.limits();
        let invocations: u32 = module.workgroup_size().iter().product();
        let bytes = module.workgroup_bytes();
        let fits = invocations <= limits.max_compute_invocations_per_workgroup
            && bytes <= limits.max_compute_workgroup_storage_size as usize;
        if fits {
            Ok(())
        } else {
            Err(format!("it takes no workgroup of {invocations} with {bytes} bytes"))
        }
    }

    fn compile(
        &self,
        signature: &Signature,
        limits: &Limits,
        id: usize,
    ) -> Result<ComputePipeline> {
        let program = ShaderProgram {
            name: signature.full_name(),
            code: self.translate(signature, limits)?,
            writable: signature.writable().collect(),
            argument_bytes: signature.argument_bytes(),
            is_checked: is_checked(signature),
        };
        let (raw, layout) = self
            .guard
            .compile(&program, self.guard.risk(signature), || self.driver.build(&program))
            .map_err(|cause| self.refusal(signature, cause))?;
        // Only Metal tells a pipeline's subgroup size. Elsewhere the shader finds out when it runs.
        match raw.get_subgroup_size().zip(signature.subgroup_size()) {
            Some((given, needed)) if given as usize != needed => Err(self.refusal(
                signature,
                CompileError::Rejected(format!(
                    "it is written for subgroups of {needed}, and would get {given}"
                )),
            )),
            _ => Ok(ComputePipeline { id, raw, layout }),
        }
    }

    /// The error for a shader that cannot be used. Its source is `cause`.
    fn refusal(&self, signature: &Signature, cause: CompileError) -> Error {
        let error = if signature.has_user_code {
            Error::input(format!("the WGSL of a Function does not compile: {cause}"))
        } else {
            Error::other(format!(
                "{} cannot compile the shader {}: {cause}",
                self.device_name, signature.shader.name
            ))
        };
        error.with_source(cause)
    }
}

/// Whether a shader keeps naga's checks of indices and loops, which slow real GPUs down a lot.
/// Motley's own can do without: launchers assert the shapes that bound both, and tests run them
/// with the checks on.
fn is_checked(signature: &Signature) -> bool {
    signature.has_user_code || cfg!(debug_assertions)
}
