//! A ranking of variants, as plans and checkpoints store it.

use serde::{Deserialize, Serialize};

use super::{Operation, Variant, WorkShape};
use crate::gpu::{DeviceKind, Dtype, Limits};

/// The variants for one kind of work, fastest first.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Choice {
    #[serde(rename = "job")]
    pub(in crate::kernels) operation: Operation,
    /// The shape that the variants were timed on. Work takes the choice with the nearest shape, or
    /// the last of several that are equally near.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(in crate::kernels) shape: Option<WorkShape>,
    pub(in crate::kernels) ranking: Vec<Variant>,
}

impl Choice {
    /// A choice for work of every shape.
    pub(in crate::kernels) fn always(operation: Operation, ranking: Vec<Variant>) -> Self {
        Self { operation, shape: None, ranking }
    }

    /// The workgroups towards which it splits long sums. It is 0 if it splits none.
    pub fn split_groups(&self) -> usize {
        match self.ranking[..] {
            [Variant::Split(groups), ..] => groups,
            _ => 0,
        }
    }

    /// Whether stored choices cover every operation, and this version offers their variants on some
    /// device.
    pub fn are_offered(choices: &[Self], operands: Dtype) -> bool {
        let limits = Limits::of_any_gpu();
        let kinds = [DeviceKind::Discrete, DeviceKind::Integrated, DeviceKind::Software];
        Self::are_among(choices, |operation| {
            kinds.map(|kind| operation.candidates_within(kind, &limits, operands)).concat()
        })
    }

    /// Whether `choices` cover every operation, and name only its `candidates`.
    pub(in crate::kernels) fn are_among(
        choices: &[Self],
        candidates: impl Fn(Operation) -> Vec<Variant>,
    ) -> bool {
        let is_offered = |Self { operation, ranking, .. }: &Self| {
            let candidates = candidates(*operation);
            !ranking.is_empty() && ranking.iter().all(|variant| candidates.contains(variant))
        };
        let is_served = |operation| choices.iter().any(|choice| choice.operation == operation);
        choices.iter().all(is_offered) && Operation::all().all(is_served)
    }
}
