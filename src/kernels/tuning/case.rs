//! A variant in one compiled form: the unit that must prove itself on a device.

use super::{Operation, Variant};
use crate::gpu::{Dtype, Limits};
use crate::kernels::variants::{
    AttentionForm, AttentionVariant, DeltaVariant, MatmulForm, MatmulOrder, MatmulVariant, Team,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Case {
    Product(MatmulVariant, MatmulForm),
    Attention(AttentionVariant, AttentionForm),
    Rows(Team),
    /// The delta rule's products, in all their forms.
    Delta(DeltaVariant),
}

impl Case {
    /// The form that training uses most, with heads of `head_cols`. None if the variant does not
    /// suit those, or has no shader of its own.
    pub fn usual(
        operation: Operation,
        variant: Variant,
        limits: &Limits,
        operands: Dtype,
        head_cols: usize,
    ) -> Option<Self> {
        match (operation, variant) {
            (Operation::Product(order), Variant::Product(variant)) => {
                Some(Self::Product(variant, MatmulForm::usual(order, variant, operands)))
            }
            (Operation::Attention(pass), Variant::Attention(variant)) => {
                let form = AttentionForm { pass, head_cols, in_blocks: false };
                variant.suits(pass, head_cols, limits).then_some(Self::Attention(variant, form))
            }
            (Operation::Rows, Variant::Rows(team)) => Some(Self::Rows(team)),
            _ => None,
        }
    }

    /// The form of a product that is split.
    pub fn split(variant: MatmulVariant, operands: Dtype) -> Self {
        let usual = MatmulForm::usual(MatmulOrder::Tn, variant, operands);
        Self::Product(variant, MatmulForm { split: true, ..usual })
    }
}
