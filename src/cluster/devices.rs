//! This host's devices, opened and tuned for a job.

use std::sync::Arc;

use crate::error::Result;
use crate::folders;
use crate::gpu::{Adapter, Dtype, Gpu};
use crate::kernels::Kernels;
use crate::kernels::Tuning;
use crate::report::Task;

pub fn tune(gpu: &Arc<Gpu>, operands: Dtype) -> Result<Arc<Tuning>> {
    let mut task = None;
    Tuning::tuned(gpu, operands, &folders::cache().join("tuning"), &mut |done, total| {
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
