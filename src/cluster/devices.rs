//! This host's devices, opened and tuned for a job.

use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::Arc;

use super::{Precision, Settings};
use crate::error::Result;
use crate::folders;
use crate::gpu::{Adapter, DeviceKind, Dtype, Gpu};
use crate::kernels::Kernels;
use crate::kernels::matmul::Matmuls;
use crate::report::{self, Task};

/// An adapter for each worker that the settings offer.
pub fn offered(settings: &Settings) -> Result<Vec<&'static Adapter>> {
    if !settings.devices.is_empty() {
        return settings.devices.iter().map(|&index| Adapter::numbered(index)).collect();
    }
    let all = Adapter::all()?;
    let real: Vec<_> =
        all.iter().filter(|adapter| adapter.info.kind != DeviceKind::Software).collect();
    if real.is_empty() {
        report::warn(format_args!(
            "no GPU was found, so this runs on the CPU through {}, which is slow. If there is a \
             GPU, install its Vulkan driver",
            all[0].info.name
        ));
        return Ok(vec![&all[0]]);
    }
    Ok(real)
}

/// The type of matrix operands.
pub fn operands(precision: Precision, all_real: bool) -> Dtype {
    match precision {
        Precision::F16 => Dtype::F16,
        // A software driver only pays for the conversions.
        Precision::Auto if all_real => Dtype::F16,
        Precision::Auto | Precision::F32 => Dtype::F32,
    }
}

/// Opens each adapter once, however many workers it gets.
pub fn open_all(
    adapters: &[&Adapter],
    mut prepare: impl FnMut(usize, &Arc<Gpu>) -> Result<Arc<Matmuls>>,
) -> Result<Vec<Arc<Matmuls>>> {
    let mut opened = BTreeMap::new();
    let open = |(worker, adapter): (usize, &&Adapter)| match opened.entry(adapter.info.index) {
        Entry::Occupied(known) => Ok(Arc::clone(known.get())),
        Entry::Vacant(new) => Ok(new.insert(prepare(worker, &Gpu::open(adapter)?)?).clone()),
    };
    adapters.iter().enumerate().map(open).collect()
}

pub fn tune(gpu: &Arc<Gpu>, operands: Dtype) -> Result<Arc<Matmuls>> {
    let mut task = None;
    Matmuls::tuned(gpu, operands, &folders::cache().join("tuning"), &mut |done, total| {
        let title = || format!("Tuning {} kernels for {}, once", operands.name(), gpu.info.name);
        task.get_or_insert_with(|| Task::start(title(), total)).set_done(done);
    })
}

/// The device with this number, or the first, which is a real GPU if there is one.
pub fn open_device(index: Option<usize>) -> Result<Arc<Gpu>> {
    Gpu::open(Adapter::numbered(index.unwrap_or(0))?)
}

/// In f32, where no model overflows.
pub fn inference_kernels(index: Option<usize>) -> Result<Kernels> {
    Ok(Kernels::new(&tune(&open_device(index)?, Dtype::F32)?))
}
