//! Every variant of every kernel against the CPU, on one device.

use std::sync::Arc;

use serde::Serialize;

use super::label::KernelLabel;
use super::tuning::{Case, Operation, Tuning, Variant};
use super::variants::{DeltaVariant, MatmulForm, MatmulOrder, MatmulVariant};
use super::{Attention, Heads, KernelMode, Kernels, checks};
use crate::error::{Error, Result};
use crate::gpu::{Dtype, Gpu, is_compiler_crash};

type Procedure = fn(&mut Kernels) -> Result<()>;

/// The checks of kernels that have one variant, and of whole operations.
const PLAIN_CHECKS: &[(&str, Procedure)] = &[
    ("rounding", checks::elementwise::rounding),
    ("widening", checks::elementwise::widening),
    ("sum", checks::elementwise::combine),
    ("swiglu", checks::elementwise::swiglu),
    ("geglu", checks::elementwise::geglu),
    ("gains of norms", checks::norm::other_gains),
    ("gelu", checks::elementwise::gelu),
    ("dropout", checks::dropout::masks),
    ("rotary", checks::rotary::rotate),
    ("partial rotary", checks::rotary::rotate_partly_and_scale),
    ("embedding", checks::embedding::repeated_ids),
    ("quantised matrices", checks::encoded::all_formats),
    ("quantised embedding", checks::encoded::look_up),
    ("matrix-vector product", checks::sampling::all_formats),
    ("padded matrix-vector", checks::sampling::odd_shapes),
    ("bias and residual", |kernels| {
        checks::matmul::with_addends(kernels, MatmulOrder::Nt, [77, 44, 36])
    }),
    ("packed attention", |kernels| {
        checks::attention::whole(kernels, &[33, 1, 70], Heads::new(6, 2, 10))
    }),
    ("cached attention", |kernels| checks::attention::in_pieces(kernels, Heads::new(6, 2, 10))),
    ("sliding window", |kernels| {
        let attention = Attention::from(Heads::new(6, 2, 10)).with_window(Some(9));
        checks::attention::whole(kernels, &[33, 1, 70], attention)?;
        checks::attention::in_pieces(kernels, attention)
    }),
    ("gates", checks::gate::both_functions),
    ("query gates", checks::gate::split_and_join),
    ("convolution", |kernels| checks::convolution::whole(kernels, &[33, 1, 2, 70], 4)),
    ("cached delta net", checks::delta::in_pieces),
    ("cross-entropy", |kernels| checks::head::cross_entropy(kernels, 37, 22, 211)),
    ("capped logits", checks::head::capped_cross_entropy),
    ("routing", checks::routing::whole),
    ("experts", |kernels| checks::grouped::all_orders(kernels, &[7, 0, 70], [20, 36])),
    ("experts' adapters", checks::grouped::interleaved),
    ("quantised experts", checks::grouped::quantised),
    ("summed loss", checks::head::sum_loss),
    ("divide", checks::optimizer::divide),
    ("update", checks::optimizer::update),
];

/// The checks that run with each way to reduce rows.
const ROW_CHECKS: [(&str, Procedure); 11] = [
    ("overflow flags", Kernels::prove_overflow_is_seen),
    ("squared norm", checks::optimizer::squared_norm),
    ("f16 cuts", checks::cut::round_trip),
    ("softmax", checks::head::softmax),
    ("weighted swiglu", checks::routing::weighted_swiglu),
    ("rms norm", |kernels| checks::norm::NormCheck::new(70, 2, 38, false).run(kernels)),
    ("delta rule", checks::delta::packed_examples),
    ("experts' matrix-vector", checks::sampling::experts),
    ("fused matrix-vector", checks::sampling::fused),
    ("one query", checks::sampling::one_query),
    ("layer norm", |kernels| checks::norm::NormCheck::new(3, 1, 270, true).run(kernels)),
];

/// One comparison with the CPU.
pub struct Check {
    label: KernelLabel,
    body: CheckBody,
    /// The shaders of the same operation for other subgroup sizes. A working device may
    /// fail this check only if one of those passes.
    alternatives: Vec<Case>,
}

enum CheckBody {
    Case(Case),
    /// A check with the variant for rows that it runs with, if it reduces any.
    Procedure(Procedure, Option<Variant>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    /// The variant is wrong on this device, but a shader for another of the driver's subgroup sizes
    /// is right.
    Unusable,
    Failed,
}

/// What became of a check.
#[derive(Debug, Serialize)]
pub struct Finding {
    #[serde(flatten)]
    pub label: KernelLabel,
    pub status: Status,
    /// The first number that disagreed, or the driver's message.
    pub detail: Option<String>,
}

impl Check {
    /// All checks that apply to this device, and whose label holds all of `words`.
    pub fn all(gpu: &Gpu, mode: KernelMode, words: &[String]) -> Vec<Self> {
        let mut all = Vec::new();
        for operands in [Dtype::F32, Dtype::F16] {
            let plain_checks =
                PLAIN_CHECKS.iter().copied().filter(|_| mode != KernelMode::Cooperative);
            all.extend(plain_checks.map(|(kernel, procedure)| Self {
                label: KernelLabel::new(kernel, operands, ""),
                body: CheckBody::Procedure(procedure, None),
                alternatives: Vec::new(),
            }));
            for operation in Operation::all() {
                for variant in
                    operation.candidates(gpu, operands).into_iter().filter(|&own| mode.lists(own))
                {
                    let check = |(kernel, body)| Self {
                        label: KernelLabel::new(kernel, operands, variant),
                        body,
                        alternatives: alternatives(gpu, operands, operation, variant),
                    };
                    all.extend(subjects(gpu, operands, operation, variant).into_iter().map(check));
                }
            }
        }
        all.retain(|check| check.label.holds_all(words));
        all
    }

    /// Runs the check. If it loses the device, it fails with the driver's message, as will all
    /// later checks on that device.
    pub fn run(&self, gpu: &Arc<Gpu>) -> Finding {
        let operands = self.label.precision;
        let defect: Option<Error> = match self.body {
            CheckBody::Case(case) => case.defect(gpu, operands).unwrap_or_else(Some),
            CheckBody::Procedure(procedure, team) => {
                let tuning = Tuning::plain(gpu, operands)
                    .with_only(Operation::Rows, team.unwrap_or(Operation::Rows.plain()));
                procedure(&mut Kernels::isolated(tuning)).err()
            }
        };
        let works = |case: &Case| matches!(case.defect(gpu, operands), Ok(None));
        let status = match &defect {
            None => Status::Ok,
            Some(defect) if is_compiler_crash(defect) => Status::Failed,
            Some(_) if self.alternatives.iter().any(works) => Status::Unusable,
            Some(_) => Status::Failed,
        };
        Finding {
            label: self.label.clone(),
            status,
            detail: defect.map(|defect| defect.to_string()),
        }
    }
}

fn usual_case(gpu: &Gpu, operands: Dtype, operation: Operation, variant: Variant) -> Option<Case> {
    let head_cols = variant.usual_head_cols(operation, gpu);
    Case::usual(operation, variant, &gpu.limits, operands, head_cols)
}

fn alternatives(gpu: &Gpu, operands: Dtype, operation: Operation, variant: Variant) -> Vec<Case> {
    let smallest = gpu.limits.subgroup_sizes.as_ref().map_or(0, |sizes| *sizes.start() as usize);
    let differs = |other: &Variant| match [variant, *other].map(Variant::lanes_for_a_head) {
        [Some(own), Some(fewer)] => own > smallest && fewer < own,
        _ => variant.subgroup().zip(other.subgroup()).is_some_and(|(a, b)| a != b),
    };
    let others = operation.candidates(gpu, operands).into_iter().filter(differs);
    others.filter_map(|other| usual_case(gpu, operands, operation, other)).collect()
}

/// What there is to check of one variant, by name.
fn subjects(
    gpu: &Gpu,
    operands: Dtype,
    operation: Operation,
    variant: Variant,
) -> Vec<(String, CheckBody)> {
    if operation == Operation::Rows {
        let body = |(kernel, procedure): (&str, _)| {
            (kernel.into(), CheckBody::Procedure(procedure, Some(variant)))
        };
        return ROW_CHECKS.map(body).into();
    }
    let usual = usual_case(gpu, operands, operation, variant);
    let mut cases: Vec<_> = usual.map(|case| (operation.to_string(), case)).into_iter().collect();
    if let Some(Case::Product(variant, form)) = usual {
        let grouped = MatmulForm { grouped: true, ..form };
        cases.push((format!("{operation}, grouped"), Case::Product(variant, grouped)));
        if form.order == MatmulOrder::Tn {
            cases.push((format!("{operation}, split"), Case::split(variant, operands)));
        } else if form.paired {
            let unpaired = MatmulForm { paired: false, ..form };
            cases.push((format!("{operation}, unaligned"), Case::Product(variant, unpaired)));
        }
    }
    if let (Operation::Product(MatmulOrder::Nt), Variant::Product(variant)) = (operation, variant) {
        // Many products' variants share one of the delta rule's, which is listed with the first.
        let beside = |variant| DeltaVariant::beside(variant, gpu.info.kind);
        let all = MatmulVariant::candidates(gpu.info.kind, &gpu.limits, operands, MatmulOrder::Nt);
        if all.into_iter().find(|&other| beside(other) == beside(variant)) == Some(variant) {
            cases.push(("delta products".into(), Case::Delta(beside(variant))));
        }
    }
    cases.into_iter().map(|(kernel, case)| (kernel, CheckBody::Case(case))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::testing::gpu;

    fn assert_none_fails(is_chosen: impl Fn(&KernelLabel) -> bool) {
        let mut checks = Check::all(gpu(), KernelMode::Auto, &[]);
        checks.retain(|check| is_chosen(&check.label));
        assert!(!checks.is_empty());
        let findings = checks.iter().map(|check| check.run(gpu()));
        let failed: Vec<_> = findings.filter(|finding| finding.status == Status::Failed).collect();
        assert!(failed.is_empty(), "{failed:#?}");
    }

    #[test]
    fn every_product_that_this_device_offers_is_exact_in_every_order() {
        assert_none_fails(|label| {
            label.kernel.starts_with("matmul") && !label.kernel.ends_with("grouped")
        });
    }

    /// Groups are found by code that all variants share, so a few of those are enough.
    #[test]
    fn grouped_products_are_exact_in_every_family() {
        let chosen = [
            ["nt, grouped", "f32", "register 16x4 "],
            ["nn, grouped", "f16", "staged 64x64"],
            ["tn, grouped", "f32", "staged 64x64"],
            ["grouped", "f16", "cooperative 8, 32x32"],
        ];
        assert_none_fails(|label| {
            chosen.iter().any(|words| label.holds_all(&words.map(String::from)))
        });
    }

    #[test]
    fn every_other_check_passes_on_this_device() {
        assert_none_fails(|label| !label.kernel.starts_with("matmul"));
    }

    #[test]
    fn a_wrong_or_refused_variant_gets_a_message_and_leaves_the_device_working() {
        let case = |variant| {
            Case::Product(variant, MatmulForm::usual(MatmulOrder::Tn, variant, Dtype::F32))
        };
        let finding = |variant, alternatives: &[MatmulVariant]| {
            Check {
                label: KernelLabel::new("", Dtype::F32, variant),
                body: CheckBody::Case(case(variant)),
                alternatives: alternatives.iter().copied().map(case).collect(),
            }
            .run(gpu())
        };
        // Rows come four at a time, so two of these six stay zero.
        let wrong = MatmulVariant::Register { rows: 6, quads: 1, width: 8, height: 8 };
        let refused = MatmulVariant::Register { rows: 4, quads: 1, width: 4096, height: 4096 };
        for (variant, words) in [(wrong, "at [4, 0], not"), (refused, "cannot compile")] {
            let Finding { status, detail, .. } = finding(variant, &[]);
            assert_eq!(status, Status::Failed);
            assert!(detail.as_ref().unwrap().contains(words), "{detail:?}");
        }
        assert_eq!(finding(wrong, &[refused, MatmulVariant::PLAIN]).status, Status::Unusable);
        assert_eq!(finding(wrong, &[refused]).status, Status::Failed);
        assert_eq!(finding(MatmulVariant::PLAIN, &[]).status, Status::Ok);
    }
}
