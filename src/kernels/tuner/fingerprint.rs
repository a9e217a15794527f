//! What makes cached timings out of date.

use crate::kernels::tuning::Operation;
use crate::kernels::variants::{ATTENTION_SHADERS, MATMUL_SHADERS};
use crate::kernels::{Tuning, head, norm};

impl Tuning {
    /// A key for caches, which changes with the device, its driver, the candidates or their
    /// shaders' text.
    pub fn fingerprint(&self) -> String {
        let gpu = self.gpu();
        let info = &gpu.info;
        let candidates: Vec<_> =
            Operation::all().map(|operation| operation.candidates(gpu, self.operands())).collect();
        let about = (&info.name, &info.backend, &info.driver, self.operands(), candidates);
        let shaders = MATMUL_SHADERS.iter().chain(&ATTENTION_SHADERS);
        let texts = shaders.chain(&[norm::NORM, head::CROSS_ENTROPY]).map(|shader| shader.texts());
        format!("{about:?} {}", texts.flatten().collect::<String>())
    }
}
