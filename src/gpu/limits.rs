//! What a device offers to shaders, and how much one dispatch may ask of it.

use std::fmt;
use std::ops::RangeInclusive;

use bytesize::ByteSize;
use serde::Serialize;

use super::{Adapter, CooperativeShape, DeviceKind, Dtype, SpirvTarget, adapter};

/// What one dispatch may take. Launchers split their work to stay inside.
#[derive(Clone, Debug, Serialize)]
pub struct Limits {
    /// The most bytes from the start to the end of one bound tensor. It fits one buffer.
    pub binding_bytes: usize,
    /// The size of the largest buffer. A larger tensor lies in several.
    pub buffer_bytes: u64,
    /// The most workgroups along one axis.
    pub groups: usize,
    pub workgroup_memory_bytes: usize,
    /// The most arithmetic in one dispatch. That takes well under a second on the slowest device of
    /// its class, where a driver's watchdog allows two. It decides the order of sums, so it never
    /// follows a measurement.
    pub flops: usize,
    /// The most terms that one dispatch of a product may sum.
    pub longest_sum: usize,
    /// How many quads each invocation of an elementwise shader handles. A GPU wants many
    /// invocations, but on a CPU starting one costs as much as its loads.
    pub quads_per_invocation: usize,
    /// The subgroup sizes that the driver picks from, or None without subgroup operations.
    pub subgroup_sizes: Option<RangeInclusive<u32>>,
    #[serde(skip)]
    pub cooperative: Vec<CooperativeShape>,
    /// The SPIR-V that the driver takes, or None unless it is a Vulkan driver.
    #[serde(skip)]
    pub spirv: Option<SpirvTarget>,
    /// Whether shaders move 64 bits at a time, as `shaders/prelude.wgsl` explains.
    pub long_words: bool,
    /// Runs cooperative shaders as plain code, in subgroups of this size.
    #[cfg(test)]
    pub emulated_subgroup: Option<u32>,
}

impl Limits {
    pub fn of(adapter: &Adapter) -> Self {
        let limits = adapter.raw.limits();
        let about = adapter.raw.get_info();
        let has = |feature| adapter.raw.features().contains(feature);
        // A binding starts at an aligned offset, up to this far before its tensor.
        let slack = u64::from(limits.min_storage_buffer_offset_alignment).max(16);
        // Shaders index quads with 32 bits. Some drivers' limit is one less than a power of two,
        // which is no whole number of quads.
        let buffer_bytes = limits.max_buffer_size.min(1 << 34) / 16 * 16;
        let binding_bytes = limits.max_storage_buffer_binding_size.min(buffer_bytes).min(1 << 31);
        Self {
            binding_bytes: (binding_bytes - slack) as usize,
            buffer_bytes,
            groups: limits.max_compute_workgroups_per_dimension as usize,
            workgroup_memory_bytes: limits.max_compute_workgroup_storage_size as usize,
            quads_per_invocation: if adapter.info.kind == DeviceKind::Software { 8 } else { 1 },
            flops: match (adapter.info.kind, !adapter.info.cooperative_tiles.is_empty()) {
                // With tensor cores a card makes several TFLOP/s, and without as few as 0.1.
                (DeviceKind::Discrete, true) => 200_000_000_000,
                (DeviceKind::Discrete, false) | (DeviceKind::Integrated, true) => 50_000_000_000,
                (DeviceKind::Integrated, false) => 10_000_000_000,
                (DeviceKind::Software, _) => 2_000_000_000,
            },
            // Mesa 22's CPU driver silently ends an invocation's loops after 65,535 rounds in all.
            longest_sum: if adapter.info.kind == DeviceKind::Software { 8192 } else { 65_536 },
            subgroup_sizes: has(wgpu::Features::SUBGROUP)
                .then_some(about.subgroup_min_size..=about.subgroup_max_size),
            cooperative: adapter::cooperative(&adapter.raw),
            spirv: SpirvTarget::of(adapter),
            #[cfg(test)]
            emulated_subgroup: None,
            long_words: adapter.info.kind == DeviceKind::Software
                && has(wgpu::Features::SHADER_INT64),
        }
    }

    /// Limits under which every kernel variant is offered, including those for hardware that is not
    /// at hand.
    pub fn of_any_gpu() -> Self {
        let tiles = |operands| [8, 16].map(|tile| CooperativeShape { tile, operands });
        Self {
            binding_bytes: 1 << 30,
            buffer_bytes: 1 << 34,
            groups: 65_535,
            workgroup_memory_bytes: usize::MAX,
            flops: 200_000_000_000,
            longest_sum: 65_536,
            quads_per_invocation: 1,
            subgroup_sizes: Some(8..=64),
            cooperative: [Dtype::F16, Dtype::F32].map(tiles).concat(),
            spirv: Some(SpirvTarget::NEWEST),
            long_words: false,
            #[cfg(test)]
            emulated_subgroup: None,
        }
    }

    /// The features that a device must be opened with, for its shaders to use all that these limits
    /// offer.
    pub(super) fn features(&self) -> wgpu::Features {
        use wgpu::Features;
        // Only a buffer that could be mapped is placed in the host's memory.
        let mut features = Features::IMMEDIATES | Features::MAPPABLE_PRIMARY_BUFFERS;
        features.set(Features::PASSTHROUGH_SHADERS, self.spirv.is_some());
        features.set(Features::SUBGROUP, self.subgroup_sizes.is_some());
        features.set(Features::SHADER_INT64, self.long_words);
        for shape in &self.cooperative {
            features |= Features::EXPERIMENTAL_COOPERATIVE_MATRIX;
            features |= Features::SUBGROUP | Features::SUBGROUP_BARRIER;
            if shape.operands == Dtype::F16 {
                features |= Features::SHADER_F16;
            }
        }
        #[cfg(test)]
        if self.emulated_subgroup.is_some() {
            features |= Features::SHADER_F16;
        }
        features
    }

    /// Whether the driver has only one subgroup size, so that no shader needs to ask for it.
    pub fn has_one_subgroup_size(&self) -> bool {
        self.subgroup_sizes.as_ref().is_some_and(|sizes| sizes.start() == sizes.end())
    }

    /// Every pair of a tile size for `operands` and a subgroup size that the tile's shader may run
    /// in.
    pub fn tiles_and_subgroups(&self, operands: Dtype) -> Vec<(usize, usize)> {
        let mut all = Vec::new();
        for subgroup in self.likely_subgroups() {
            let shapes = self.cooperative.iter().filter(|shape| shape.operands == operands);
            let tiles = shapes.map(|shape| shape.tile as usize).filter(|&tile| tile <= subgroup);
            all.extend(tiles.map(|tile| (tile, subgroup)));
        }
        all
    }

    /// Whether cooperative shaders can transpose `operands` on their way into workgroup memory.
    pub fn can_transpose_tiles(&self, operands: Dtype) -> bool {
        self.spirv.is_some() && operands == Dtype::F16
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
        self.cooperative.iter().try_for_each(|CooperativeShape { tile, operands }| {
            write!(f, ", cooperative {} {tile}×{tile}", operands.name())
        })
    }
}
