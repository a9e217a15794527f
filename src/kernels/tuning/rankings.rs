//! A device's rankings, from which launchers take their variants.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use super::{Case, Choice, Demand, Operation, Variant, WorkShape, WorkSize};
use crate::error::{Error, Result};
use crate::events::{self, Warning};
use crate::gpu::{Dtype, Gpu, Launch, QUAD};
use crate::kernels::variants::{
    AttentionForm, AttentionPass, AttentionVariant, DeltaVariant, MatmulOrder, MatmulVariant,
    Product, Team,
};
use crate::kernels::{Attention, Packed};
use crate::setting::DEVICES;
use crate::threads::lock;

/// A device with its choices for one precision. Workers on the same adapter share it.
pub struct Tuning {
    gpu: Arc<Gpu>,
    operands: Dtype,
    pub(in crate::kernels) choices: Vec<Choice>,
    /// None where variants are used without a check, because they are what is being checked or timed.
    checks: Option<CaseChecks>,
    /// The operations for which the user has been warned that tensor cores go unused.
    warned: Mutex<HashSet<Operation>>,
    /// In a dry run, the work that has been asked for.
    demand: Option<Mutex<Demand>>,
}

/// Runs a case on a device, and tells what is wrong with it. An error means that the device is gone.
pub type CaseCheck = fn(Case, &Arc<Gpu>, Dtype) -> Result<Option<Error>>;

/// Checks each case once, before its first use.
struct CaseChecks {
    /// The check runs launchers, and those depend on this module, so it is passed in.
    check: CaseCheck,
    /// What is wrong with each case that has been used, if anything.
    defects: Mutex<FxHashMap<Case, Option<Error>>>,
}

impl Tuning {
    /// The plain variant for every operation, unchecked.
    pub(in crate::kernels) fn plain(gpu: &Arc<Gpu>, operands: Dtype) -> Self {
        let choices =
            Operation::all().map(|operation| Choice::always(operation, vec![operation.plain()]));
        Self::unchecked(gpu, operands, choices.collect())
    }

    pub(in crate::kernels) fn unchecked(
        gpu: &Arc<Gpu>,
        operands: Dtype,
        choices: Vec<Choice>,
    ) -> Self {
        Self {
            gpu: gpu.clone(),
            operands,
            choices,
            checks: None,
            warned: Mutex::default(),
            demand: None,
        }
    }

    /// The same choices, except that `variant` is the only one for `operation`. Nothing is checked.
    pub(in crate::kernels) fn with_only(&self, operation: Operation, variant: Variant) -> Self {
        let others = self.choices.iter().filter(|choice| choice.operation != operation).cloned();
        let choices = others.chain([Choice::always(operation, vec![variant])]).collect();
        Self::unchecked(&self.gpu, self.operands, choices)
    }

    /// Passes over every variant that fails `check` in the form in which it is needed.
    pub(in crate::kernels) fn checked_by(self, check: CaseCheck) -> Self {
        Self { checks: Some(CaseChecks { check, defects: Mutex::default() }), ..self }
    }

    /// Keeps the shapes of all work that it is asked for, for [`demand`](Self::demand).
    pub(in crate::kernels) fn recording_demand(self) -> Self {
        Self { demand: Some(Mutex::default()), ..self }
    }

    pub(in crate::kernels) fn demand(&self) -> Demand {
        lock(self.demand.as_ref().expect("a tuning that records demand")).clone()
    }

    pub fn gpu(&self) -> &Arc<Gpu> {
        &self.gpu
    }

    pub fn operands(&self) -> Dtype {
        self.operands
    }

    pub fn choices(&self) -> &[Choice] {
        &self.choices
    }

    /// The variant for a product, and the blocks that it is launched in.
    pub(in crate::kernels) fn product(
        &self,
        product: &Product,
    ) -> Result<(MatmulVariant, Vec<Product>)> {
        let operation = Operation::Product(product.order);
        let size = WorkSize::Product(product.tuned_sizes());
        self.note(operation, WorkShape::Product(product.tuned_sizes()));
        let wanted_groups = match self.ranking(Operation::Split, size) {
            &[Variant::Split(groups), ..] => groups,
            _ => 0,
        };
        self.first_right(operation, size, |variant| {
            let Variant::Product(variant) = variant else { return None };
            let blocks = product.blocks(variant, &self.gpu.limits, wanted_groups);
            let cases = blocks.iter().map(|block| Case::Product(variant, block.form(variant)));
            Some((cases.collect(), (variant, blocks)))
        })
    }

    /// The variant for a pass. The ranking may be that of narrower heads, so one that would spill
    /// its registers is taken only if no other works.
    pub(in crate::kernels) fn attention(&self, form: AttentionForm) -> Result<AttentionVariant> {
        let AttentionForm { pass, head_cols, .. } = form;
        let best = |may_spill: bool| {
            self.first_right(Operation::Attention(pass), WorkSize::HeadCols(head_cols), |variant| {
                let Variant::Attention(variant) = variant else { return None };
                let suits = variant.suits(pass, head_cols, &self.gpu.limits)
                    && (may_spill || !variant.spills(head_cols, self.gpu.info.kind));
                suits.then(|| (vec![Case::Attention(variant, form)], variant))
            })
        };
        best(false).or_else(|_| best(true))
    }

    /// The variant for the delta rule's products, which follows that of a product of `sizes`.
    pub(in crate::kernels) fn delta_products(&self, sizes: [usize; 3]) -> Result<DeltaVariant> {
        self.first_right(Operation::Product(MatmulOrder::Nt), WorkSize::Product(sizes), |variant| {
            let Variant::Product(variant) = variant else { return None };
            let variant = DeltaVariant::beside(variant, self.gpu.info.kind);
            Some((vec![Case::Delta(variant)], variant))
        })
    }

    /// The team that reduces `rows` rows of `quads`.
    pub(in crate::kernels) fn team(&self, rows: usize, quads: usize) -> Result<Team> {
        let width = quads * QUAD;
        self.note(Operation::Rows, WorkShape::Rows { rows, width });
        self.first_right(Operation::Rows, WorkSize::RowWidth(width), |variant| {
            let Variant::Rows(team) = variant else { return None };
            team.suits(quads).then(|| (vec![Case::Rows(team)], team))
        })
    }

    /// Whether the driver refuses this shader, so that the launcher should take another. An
    /// unchecked tuning avoids nothing, so that the launch shows the refusal.
    pub(in crate::kernels) fn must_avoid(&self, launch: &Launch) -> bool {
        self.checks.is_some() && self.gpu.compile_only(launch).is_err()
    }

    /// Tells a dry run the whole shape of attention. The passes ask for their variants by the head
    /// size alone.
    pub(in crate::kernels) fn note_attention(&self, packed: &Packed, attention: Attention) {
        let heads = attention.heads;
        let length = packed.examples().first().map_or(1, |example| example.len());
        let shape = WorkShape::Attention {
            tokens: packed.ids().len(),
            // In an example of two windows, a query sees one window of keys on average.
            length: attention.window.map_or(length, |window| length.min(window.saturating_mul(2))),
            heads: heads.queries,
            key_heads: heads.keys,
            head_size: heads.dim,
        };
        for pass in AttentionPass::ALL {
            self.note(Operation::Attention(pass), shape);
        }
    }

    fn note(&self, operation: Operation, shape: WorkShape) {
        if let Some(demand) = &self.demand {
            lock(demand).add(operation, shape);
        }
    }

    /// The ranking of the nearest shape that was timed.
    pub(in crate::kernels) fn ranking(&self, operation: Operation, size: WorkSize) -> &[Variant] {
        let distance = |choice: &Choice| choice.shape.map_or(0.0, |shape| shape.distance(size));
        let own = self.choices.iter().rev().filter(|choice| choice.operation == operation);
        let nearest = own.min_by(|a, b| distance(a).total_cmp(&distance(b)));
        &nearest.expect("a choice for every operation").ranking
    }

    /// Goes down the ranking until a variant suits the work and passes its checks. For a variant
    /// that suits, `apply` returns the cases to check and the result to return.
    fn first_right<T>(
        &self,
        operation: Operation,
        size: WorkSize,
        apply: impl Fn(Variant) -> Option<(Vec<Case>, T)>,
    ) -> Result<T> {
        let mut first_failure = None;
        'ranking: for &variant in self.ranking(operation, size) {
            let Some((cases, applied)) = apply(variant) else { continue };
            for case in cases {
                if let Some(why) = self.defect(case)? {
                    first_failure.get_or_insert((variant, why));
                    continue 'ranking;
                }
            }
            if let Some((failed, why)) = first_failure.filter(|(own, _)| own.is_cooperative()) {
                let device = &self.gpu.info;
                self.warn(
                    operation,
                    format!(
                        "{operation} on {device} takes `{variant}`, as `{failed}` failed: {why}"
                    ),
                );
            }
            return Ok(applied);
        }
        Err(self.nothing_works(operation))
    }

    /// What is wrong with a case, if anything. An error means that the device is gone.
    pub(in crate::kernels) fn defect(&self, case: Case) -> Result<Option<Error>> {
        let Some(checks) = &self.checks else { return Ok(None) };
        let mut defects = lock(&checks.defects);
        if let Some(known) = defects.get(&case) {
            return Ok(known.clone());
        }
        let defect = (checks.check)(case, &self.gpu, self.operands)?;
        defects.insert(case, defect.clone());
        Ok(defect)
    }

    /// Warns that a tensor-core variant goes unused, at most once for each operation.
    pub(in crate::kernels) fn warn(&self, operation: Operation, description: String) {
        if lock(&self.warned).insert(operation) {
            events::warn(Warning::KernelReplaced { description });
        }
    }

    pub(in crate::kernels) fn nothing_works(&self, operation: Operation) -> Error {
        let info = &self.gpu.info;
        Error::other(format!(
            "device {} ({}, {}) gives wrong answers for every variant of {operation}. Update its driver, \
             or leave it out with {DEVICES}. `motley doctor` prints a report for a bug tracker",
            info.index, info.name, info.driver
        ))
    }
}
