//! Devices to test kernels on.

use std::sync::{Arc, LazyLock, Mutex};

use super::Kernels;
use super::tuning::{Operation, Tuning, Variant};
use crate::error::Result;
use crate::gpu::{Adapter, Dtype, Gpu, Limits};

pub const PRECISIONS: [Dtype; 2] = [Dtype::F32, Dtype::F16];

/// The first adapter. Without one, tests fail with the message that says what to install.
pub fn gpu() -> &'static Arc<Gpu> {
    static GPU: LazyLock<Arc<Gpu>> =
        LazyLock::new(|| Gpu::open(Adapter::numbered(0).unwrap()).unwrap());
    &GPU
}

/// The same adapter without optional features, and with limits that make every launcher split its
/// work, and all but small tensors lie in several buffers.
pub fn cramped_gpu() -> &'static Arc<Gpu> {
    static GPU: LazyLock<Arc<Gpu>> = LazyLock::new(|| {
        let adapter = Adapter::numbered(0).unwrap();
        let cramped = Limits {
            binding_bytes: 40_000,
            buffer_bytes: 40_000,
            groups: 11,
            quads_per_invocation: 1,
            cooperative: Vec::new(),
            subgroup_sizes: None,
            long_words: false,
            ..Limits::of(adapter)
        };
        Gpu::open_within(adapter, cramped).unwrap()
    });
    &GPU
}

/// A tuning that all tests share, so that each form of a product is checked only once.
pub fn shared_tuning(gpu: &Arc<Gpu>, operands: Dtype) -> Arc<Tuning> {
    static ALL: Mutex<Vec<Arc<Tuning>>> = Mutex::new(Vec::new());
    let mut all = ALL.lock().unwrap();
    let known =
        all.iter().find(|known| Arc::ptr_eq(known.gpu(), gpu) && known.operands() == operands);
    known.cloned().unwrap_or_else(|| all.push_mut(Tuning::untuned(gpu, operands)).clone())
}

pub fn plain_kernels(operands: Dtype) -> Kernels {
    Kernels::new(&shared_tuning(gpu(), operands))
}

/// Runs `test` in both precisions, on [`gpu`] and on [`cramped_gpu`].
pub fn each_setup(test: impl Fn(&mut Kernels) -> Result<()>) {
    for gpu in [gpu(), cramped_gpu()] {
        for operands in PRECISIONS {
            println!("{operands:?}, bindings of {} bytes", gpu.limits.binding_bytes);
            test(&mut Kernels::new(&shared_tuning(gpu, operands))).unwrap();
        }
    }
}

/// Runs `test` in both precisions with each variant of `operations`, which must share their
/// variants, and with no other to fall back on.
pub fn each_variant(operations: &[Operation], test: impl Fn(&mut Kernels, Variant) -> Result<()>) {
    for operands in PRECISIONS {
        for variant in operations[0].candidates(gpu(), operands) {
            println!("{operands:?}, {variant}");
            let plain = Tuning::plain(gpu(), operands);
            let tuning = operations
                .iter()
                .fold(plain, |tuning, &operation| tuning.with_only(operation, variant));
            let result = test(&mut Kernels::isolated(tuning), variant);
            if !variant.may_get_wrong_subgroups(&gpu().limits) {
                result.unwrap();
            }
        }
    }
}
