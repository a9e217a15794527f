//! The cache of a stream's bind groups. Once training has settled, every step uses the same buffers
//! in the same places, so it finds all its bind groups here.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rustc_hash::FxHashMap;

use super::compile::ComputePipeline;
use super::storage::Extent;
use super::{DeviceKind, Gpu, Tensor};

/// The most bind groups that all streams of a device keep together.
const MOST_ON_A_GPU: usize = 1 << 17;
/// The same on a CPU driver. Lavapipe maps memory for each bind group, and Linux allows a process
/// 65,530 mappings.
const MOST_ON_A_CPU: usize = 1 << 14;

pub(super) struct BindGroups {
    /// The key is the pipeline's id, followed by each binding's buffer and range.
    known: FxHashMap<Box<[u64]>, wgpu::BindGroup>,
    /// The last key, whose memory is reused so that a look-up allocates nothing.
    key: Vec<u64>,
    gpu: Arc<Gpu>,
}

impl BindGroups {
    pub fn new(gpu: &Arc<Gpu>) -> Self {
        Self { known: FxHashMap::default(), key: Vec::new(), gpu: gpu.clone() }
    }

    pub fn bind<'a>(
        &mut self,
        pass: &mut wgpu::ComputePass,
        pipeline: &ComputePipeline,
        tensors: impl Iterator<Item = &'a Tensor> + Clone,
    ) {
        self.key.clear();
        self.key.push(pipeline.id as u64);
        for tensor in tensors.clone() {
            let extent = tensor.extent();
            let window = window(&self.gpu, &extent);
            self.key.extend([extent.buffer.id, window.start, window.end]);
        }
        if let Some(group) = self.known.get(self.key.as_slice()) {
            return pass.set_bind_group(0, group, &[]);
        }
        let is_cpu = self.gpu.info.kind == DeviceKind::Software;
        let most = if is_cpu { MOST_ON_A_CPU } else { MOST_ON_A_GPU };
        if self.gpu.cached_bind_groups.fetch_add(1, Ordering::Relaxed) >= most {
            self.clear();
        }
        let group = self.create(pipeline, tensors);
        pass.set_bind_group(0, &group, &[]);
        self.known.insert(self.key.as_slice().into(), group);
    }

    pub fn clear(&mut self) {
        self.gpu.cached_bind_groups.fetch_sub(self.known.len(), Ordering::Relaxed);
        self.known.clear();
    }

    fn create<'a>(
        &self,
        pipeline: &ComputePipeline,
        tensors: impl Iterator<Item = &'a Tensor>,
    ) -> wgpu::BindGroup {
        let entry = |(binding, tensor): (u32, &'a Tensor)| {
            let extent = tensor.extent();
            let window = window(&self.gpu, &extent);
            let resource = wgpu::BindingResource::Buffer(wgpu::BufferBinding {
                buffer: &extent.buffer.raw,
                offset: window.start,
                size: wgpu::BufferSize::new(window.end - window.start),
            });
            wgpu::BindGroupEntry { binding, resource }
        };
        let entries: Vec<_> = (0..).zip(tensors).map(entry).collect();
        let layout = &pipeline.layout;
        let descriptor = wgpu::BindGroupDescriptor { label: None, layout, entries: &entries };
        self.gpu.device.create_bind_group(&descriptor)
    }
}

impl Drop for BindGroups {
    fn drop(&mut self) {
        self.clear();
    }
}

/// The bytes of `extent`'s buffer to bind. That is the whole buffer where the limits allow it,
/// because one bind group then serves all its views.
pub(super) fn window(gpu: &Gpu, extent: &Extent) -> Range<u64> {
    let size = extent.buffer.size;
    if size <= gpu.limits.binding_bytes as u64 {
        return 0..size;
    }
    let alignment = u64::from(gpu.device.limits().min_storage_buffer_offset_alignment);
    let span = &extent.bytes;
    span.start - span.start % alignment.max(16)..span.end
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::{Adapter, Dtype, QUAD};
    use crate::kernels::{Kernels, Tuning};

    #[test]
    fn a_cpu_driver_never_keeps_enough_to_run_out_of_mappings() {
        let mut gpu = Gpu::open(Adapter::numbered(0).unwrap()).unwrap();
        Arc::get_mut(&mut gpu).unwrap().info.kind = DeviceKind::Software;
        let mut kernels = Kernels::new(&Tuning::untuned(&gpu, Dtype::F32));
        let tensors: Vec<_> = (0..260).map(|_| kernels.stream.zeros(Dtype::F32, 1, QUAD)).collect();
        let (sources, targets) = tensors.split_at(130);
        assert!(sources.len() * targets.len() > MOST_ON_A_CPU);
        for source in sources {
            for target in targets {
                kernels.combine(source, None, target);
            }
        }
        kernels.stream.finish().unwrap();
        assert!((1..=MOST_ON_A_CPU).contains(&gpu.cached_bind_groups.load(Ordering::Relaxed)));
        drop(kernels);
        assert_eq!(gpu.cached_bind_groups.load(Ordering::Relaxed), 0);
    }
}
