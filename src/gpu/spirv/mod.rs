//! SPIR-V for Vulkan drivers. Motley translates its WGSL itself, because what naga writes needs
//! mending before a driver may see it.

mod mend;
mod target;

use naga::back::spv;
use naga::proc::{BoundsCheckPolicies, BoundsCheckPolicy};
use naga::valid::{Capabilities, ValidationFlags, Validator};
pub use target::SpirvTarget;

/// A parsed and valid WGSL shader with one entry point.
pub struct WgslModule {
    pub ir: naga::Module,
    pub info: naga::valid::ModuleInfo,
}

impl WgslModule {
    /// Fails with naga's message, which says where in `source` the fault is.
    pub fn parse(source: &str, capabilities: Capabilities) -> Result<Self, String> {
        let ir =
            naga::front::wgsl::parse_str(source).map_err(|error| error.emit_to_string(source))?;
        let info = Validator::new(ValidationFlags::all(), capabilities)
            .validate(&ir)
            .map_err(|error| error.emit_to_string(source))?;
        Ok(Self { ir, info })
    }

    /// The invocations of a workgroup, along each axis.
    pub fn workgroup_size(&self) -> [u32; 3] {
        self.ir.entry_points[0].workgroup_size
    }

    pub fn workgroup_bytes(&self) -> usize {
        let variables = self.ir.global_variables.iter().map(|(_, variable)| variable);
        variables
            .filter(|variable| variable.space == naga::AddressSpace::WorkGroup)
            .map(|variable| self.ir.types[variable.ty].inner.size(self.ir.to_ctx()) as usize)
            .sum()
    }

    /// Translates the shader. With `checked`, indices are clamped, loops end and a division by zero
    /// is harmless.
    pub fn to_spirv(&self, target: SpirvTarget, checked: bool) -> Result<Vec<u32>, String> {
        let policy =
            if checked { BoundsCheckPolicy::Restrict } else { BoundsCheckPolicy::Unchecked };
        let options = spv::Options {
            lang_version: target.version,
            flags: spv::WriterFlags::empty(),
            bounds_check_policies: BoundsCheckPolicies {
                index: policy,
                buffer: if target.checks_buffers { BoundsCheckPolicy::Unchecked } else { policy },
                ..Default::default()
            },
            force_loop_bounding: checked,
            emit_int_div_checks: checked,
            zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
            // Compute shaders never need this option's capability, which some drivers lack.
            use_storage_input_output_16: false,
            ..Default::default()
        };
        let words = spv::write_vec(&self.ir, &self.info, &options, None)
            .map_err(|error| error.to_string())?;
        Ok(mend::mend(&words, target))
    }
}

/// What shaders may use on a device that was opened with `features`.
pub fn capabilities(features: wgpu::Features) -> Capabilities {
    use wgpu::Features;
    let optional = [
        (Features::SHADER_INT64, Capabilities::SHADER_INT64),
        (Features::SHADER_F16, Capabilities::SHADER_FLOAT16),
        (Features::SUBGROUP, Capabilities::SUBGROUP),
        (Features::SUBGROUP_BARRIER, Capabilities::SUBGROUP_BARRIER),
        (Features::EXPERIMENTAL_COOPERATIVE_MATRIX, Capabilities::COOPERATIVE_MATRIX),
    ];
    let offered = optional.into_iter().filter(|(feature, _)| features.contains(*feature));

    offered.fold(Capabilities::IMMEDIATES, |all, (_, capability)| all | capability)
}
