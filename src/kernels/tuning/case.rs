//! A variant in one compiled form: the unit that must prove itself on a device.

use std::sync::Arc;

use super::{Job, Tuning, Variant};
use crate::error::{Error, Result};
use crate::gpu::{Dtype, Gpu, Limits};
use crate::kernels::matmul::Order;
use crate::kernels::rows::Team;
use crate::kernels::{Kernels, attention, checks, matmul};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Case {
    Product(matmul::Variant, matmul::Form),
    Attention(attention::Variant, attention::Form),
    Rows(Team),
}

impl Case {
    /// The form that training uses most, with heads of `head_cols`. None if the variant does not
    /// suit those, or has no shader of its own.
    pub fn usual(
        job: Job,
        variant: Variant,
        (limits, operands): (&Limits, Dtype),
        head_cols: usize,
    ) -> Option<Self> {
        match (job, variant) {
            (Job::Product(order), Variant::Product(variant)) => {
                Some(Self::Product(variant, matmul::Form::usual(order, variant, operands)))
            }
            (Job::Attention(pass), Variant::Attention(variant)) => {
                let form = attention::Form { pass, head_cols, in_blocks: false };
                variant.suits(pass, head_cols, limits).then_some(Self::Attention(variant, form))
            }
            (Job::Rows, Variant::Rows(team)) => Some(Self::Rows(team)),
            _ => None,
        }
    }

    /// The form of a product that is split.
    pub fn split(variant: matmul::Variant, operands: Dtype) -> Self {
        let usual = matmul::Form::usual(Order::Tn, variant, operands);
        Self::Product(variant, matmul::Form { split: true, ..usual })
    }

    /// What is wrong with it, if anything. An error means that the device is gone.
    pub fn fault(self, gpu: &Arc<Gpu>, operands: Dtype) -> Result<Option<Error>> {
        let plain = Tuning::plain(gpu, operands);
        let checked = match self {
            Self::Product(variant, form) => {
                checks::matmul::exact(&mut Kernels::isolated(plain), variant, form)
            }
            Self::Attention(variant, form) => {
                let tuning = plain.trying(Job::Attention(form.pass), Variant::Attention(variant));
                checks::attention::one_pass(&mut Kernels::isolated(tuning), form)
            }
            Self::Rows(team) => {
                let tuning = plain.trying(Job::Rows, Variant::Rows(team));
                checks::head::softmax(&mut Kernels::isolated(tuning))
            }
        };
        gpu.check().map(|()| checked.err())
    }
}
