//! The check that each compiled form of a variant must pass, and the tunings that apply it.

use std::sync::Arc;

use super::{attention, delta_products, grouped, head, matmul};
use crate::error::{Error, Result};
use crate::gpu::{Dtype, Gpu};
use crate::kernels::tuning::{Case, Operation, Variant};
use crate::kernels::{Choice, Kernels, Tuning};

impl Case {
    /// Runs it, and tells what is wrong with it. An error means that the device is gone.
    pub fn defect(self, gpu: &Arc<Gpu>, operands: Dtype) -> Result<Option<Error>> {
        let plain = Tuning::plain(gpu, operands);
        let checked = match self {
            Self::Product(variant, form) if form.grouped => {
                grouped::exact(&mut Kernels::isolated(plain), variant, form)
            }
            Self::Product(variant, form) => {
                matmul::exact(&mut Kernels::isolated(plain), variant, form)
            }
            Self::Attention(variant, form) => {
                let tuning =
                    plain.with_only(Operation::Attention(form.pass), Variant::Attention(variant));
                attention::one_pass(&mut Kernels::isolated(tuning), form)
            }
            Self::Delta(variant) => delta_products::exact(&mut Kernels::isolated(plain), variant),
            Self::Rows(team) => {
                let tuning = plain.with_only(Operation::Rows, Variant::Rows(team));
                head::softmax(&mut Kernels::isolated(tuning))
            }
        };
        gpu.check().map(|()| checked.err())
    }
}

impl Tuning {
    /// A tuning with the choices of a stored plan, so that a run repeats bit for bit.
    pub fn pinned(gpu: &Arc<Gpu>, operands: Dtype, choices: &[Choice]) -> Result<Arc<Self>> {
        if !Choice::are_among(choices, |operation| operation.candidates(gpu, operands)) {
            return Err(Error::input(format!(
                "it names kernels that {} cannot run",
                gpu.info.name
            )));
        }
        Ok(Arc::new(Self::checked(gpu, operands, choices.to_vec())))
    }

    /// The same choices, but rows go to the first team that works among those that suit the device's
    /// kind. Teams were timed on norms, where near ties say nothing about a product with one token.
    pub fn for_single_tokens(&self) -> Arc<Self> {
        let teams = Operation::Rows.candidates(self.gpu(), self.operands());
        let others = self.choices().iter().filter(|choice| choice.operation != Operation::Rows);
        let choices = others.cloned().chain([Choice::always(Operation::Rows, teams)]).collect();
        Arc::new(Self::checked(self.gpu(), self.operands(), choices))
    }

    /// The plain variant for every operation, checked as in training.
    #[cfg(test)]
    pub fn untuned(gpu: &Arc<Gpu>, operands: Dtype) -> Arc<Self> {
        Arc::new(Self::plain(gpu, operands).checked_by(Case::defect))
    }

    /// A tuning that compares each variant with the CPU before its first use.
    pub(in crate::kernels) fn checked(
        gpu: &Arc<Gpu>,
        operands: Dtype,
        choices: Vec<Choice>,
    ) -> Self {
        Self::unchecked(gpu, operands, choices).checked_by(Case::defect)
    }
}
