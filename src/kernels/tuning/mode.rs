//! The setting that asks for tensor cores, or forbids them.

use serde::{Deserialize, Serialize};

use super::{Operation, Variant};
use crate::error::{Error, Result};
use crate::gpu::{Dtype, Gpu};
use crate::kernels::MatmulOrder;
use crate::setting::{KERNELS, PRECISION};

/// Whether matrix products and attention run on tensor cores (cooperative matrices).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum KernelMode {
    /// The fastest on each device.
    #[default]
    Auto,
    /// Tensor cores, however slow. A device without them is refused.
    Cooperative,
    /// Never tensor cores.
    Plain,
}

impl KernelMode {
    /// The variants that may be used for `operation`, the likeliest winners first. Under
    /// `Cooperative` the plain ones follow, for work that no tensor-core variant can do.
    pub(crate) fn candidates(
        self,
        operation: Operation,
        gpu: &Gpu,
        operands: Dtype,
    ) -> Vec<Variant> {
        let mut all = operation.candidates(gpu, operands);
        all.retain(|variant| self != Self::Plain || !variant.is_cooperative());
        self.put_in_order(&mut all);
        all
    }

    /// Moves the variants that this mode prefers to the front, and otherwise keeps the order.
    pub(crate) fn put_in_order(self, variants: &mut [Variant]) {
        variants.sort_by_key(|variant| self == Self::Cooperative && !variant.is_cooperative());
    }

    /// Whether a report on variants lists this one.
    pub(crate) fn lists(self, variant: Variant) -> bool {
        self == Self::Auto || variant.is_cooperative() == (self == Self::Cooperative)
    }

    /// Refuses a device that cannot do as asked.
    pub(crate) fn check(self, gpu: &Gpu, operands: Dtype) -> Result<()> {
        let has_tensor_cores = |operands| {
            let products = Operation::Product(MatmulOrder::Nt).candidates(gpu, operands);
            products.into_iter().any(Variant::is_cooperative)
        };
        if self != Self::Cooperative || has_tensor_cores(operands) {
            return Ok(());
        }
        let info = &gpu.info;
        Err(Error::input(if has_tensor_cores(Dtype::F16) {
            format!(
                "{KERNELS} cooperative needs tensor cores, and those of {info} take f16 but not {}. \
                 Give {KERNELS} auto, or train with {PRECISION} f16",
                operands.name()
            )
        } else {
            format!(
                "{KERNELS} cooperative needs tensor cores, and {info} has none that Motley can use \
                 with its driver, {}. Give {KERNELS} auto, or choose another device",
                info.driver
            )
        }))
    }
}
