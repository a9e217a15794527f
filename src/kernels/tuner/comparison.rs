//! Timing the variants of one operation against each other, on work of one shape.

use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::TimedWork;
use crate::error::{Error, Result};
use crate::gpu::{QUAD, is_compiler_crash};
use crate::kernels::tuning::{Case, Operation, Variant, WorkShape, WorkSize};
use crate::kernels::{KernelMode, Kernels, MatmulOrder, Tuning};

/// This many variants are timed even after the deadline.
const FEWEST_TIMED: usize = 2;
/// How many more times the variants that may still win are timed.
const LATER_ROUNDS: usize = 4;
/// Variants that are this many times slower than the best are not timed again.
const TOO_SLOW: f64 = 2.0;

/// The variants of one operation, to be ranked on one shape.
pub struct Comparison<'a> {
    pub operation: Operation,
    pub shape: WorkShape,
    pub mode: KernelMode,
    /// The variants, with the likeliest winners first.
    pub candidates: Vec<Variant>,
    /// The tuning that checks the variants, and remembers what it found.
    pub checker: &'a Tuning,
    /// The choices for the other operations.
    pub others: &'a Tuning,
}

/// The result of a comparison, as the cache keeps it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RankedVariants {
    /// The variants that were timed, fastest first, and then those that were not.
    pub ranking: Vec<Variant>,
    pub failures: Vec<VariantFailure>,
}

/// A variant that gives wrong answers or does not compile.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VariantFailure {
    variant: Variant,
    error: Error,
    /// This is kept apart, because a stored error no longer has the source that tells.
    is_compiler_crash: bool,
}

struct TimedVariant {
    variant: Variant,
    /// Its best time so far.
    seconds: f64,
}

impl Comparison<'_> {
    /// Checks, times and ranks the variants. After the `deadline` no more of them are compiled.
    /// `starting` is called with the index of each variant before its trial.
    pub fn run(
        &self,
        deadline: Instant,
        starting: &mut dyn FnMut(usize),
    ) -> Result<RankedVariants> {
        let operation = self.operation;
        let gpu = self.checker.gpu();
        let set_up = || {
            let mut kernels =
                Kernels::isolated(self.others.with_only(operation, operation.plain()));
            let workload =
                TimedWork::new(&mut kernels, operation, self.shape.bounded(gpu.info.kind));
            (kernels, workload)
        };
        let (mut kernels, mut workload) = set_up();
        let mut time = |variant, samples| {
            kernels.tuning = Arc::new(self.others.with_only(operation, variant));
            let seconds = workload.seconds(&mut kernels, samples);
            // A stream that has failed stays failed.
            seconds.inspect_err(|_| (kernels, workload) = set_up())
        };

        let mut times: Vec<TimedVariant> = Vec::new();
        let mut untimed = Vec::new();
        let mut failures = Vec::new();
        for (tried, &variant) in self.candidates.iter().enumerate() {
            starting(tried);
            let in_time = times.len() < FEWEST_TIMED || Instant::now() < deadline;
            let cannot_win = self.mode == KernelMode::Cooperative
                && !variant.is_cooperative()
                && times.iter().any(|timed| timed.variant.is_cooperative());
            let Some(case) = self.case(variant).filter(|_| in_time && !cannot_win) else {
                untimed.push(variant);
                continue;
            };
            match self.checker.defect(case)?.map_or_else(|| time(variant, 2), Err) {
                Ok(seconds) => times.push(TimedVariant { variant, seconds }),
                // The fault lies with the product, so no split is timed, and the variant that never
                // splits wins.
                Err(_) if operation == Operation::Split => untimed.push(variant),
                Err(error) => {
                    let is_compiler_crash = is_compiler_crash(&error);
                    failures.push(VariantFailure { variant, error, is_compiler_crash });
                }
            }
            gpu.check()?;
        }
        // The variants are timed alternately, so that a busy moment of the machine cannot decide
        // against one of them.
        for _ in 0..LATER_ROUNDS {
            let best = times.iter().map(|timed| timed.seconds).fold(f64::INFINITY, f64::min);
            for timed in times.iter_mut().filter(|timed| timed.seconds < TOO_SLOW * best) {
                timed.seconds = timed.seconds.min(time(timed.variant, 1)?);
            }
        }
        times.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        let timed = times.into_iter().map(|timed| timed.variant);
        let mut ranking: Vec<_> = timed.chain(untimed).collect();
        self.mode.put_in_order(&mut ranking);
        if ranking.is_empty() {
            Err(self.checker.nothing_works(operation))
        } else {
            Ok(RankedVariants { ranking, failures })
        }
    }

    /// All that decides the outcome, but for the order of the candidates.
    pub fn cache_key(&self) -> String {
        let Self { operation, shape, mode, .. } = self;
        let split_product = (*operation == Operation::Split).then(|| self.case(operation.plain()));
        // Variants that this start avoids must not be missing from the ranking of a later start
        // that does not.
        let avoids_untried = self.checker.gpu().avoids_untried_shaders();
        format!(
            "{} {:?}",
            self.checker.fingerprint(),
            (operation, shape, mode, split_product, avoids_untried)
        )
    }

    /// Where tensor cores were asked for, a warning about the tensor-core variants that failed. A
    /// variant for another subgroup size than the winner's does not count, because it was never
    /// meant for this device.
    pub fn lost_tensor_cores(&self, outcome: &RankedVariants) -> Option<String> {
        let winner = outcome.ranking[0];
        let was_meant = |variant: Variant| {
            variant.subgroup().zip(winner.subgroup()).is_none_or(|(own, winners)| own == winners)
        };
        let mut lost = outcome.failures.iter().filter(|failure| {
            failure.variant.is_cooperative()
                && (was_meant(failure.variant) || failure.is_compiler_crash)
        });
        let VariantFailure { variant: first, error: why, .. } =
            lost.next().filter(|_| self.mode == KernelMode::Cooperative)?;
        let more = match lost.count() {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        let operation = self.operation;
        let device = &self.checker.gpu().info;
        Some(format!("{operation} on {device} takes `{winner}`, as `{first}`{more} failed: {why}"))
    }

    /// What must be right for `variant` to be timed. None if it does not suit the shape.
    fn case(&self, variant: Variant) -> Option<Case> {
        let limits = &self.others.gpu().limits;
        let operands = self.others.operands();
        match (self.operation, variant, self.shape.size()) {
            (Operation::Split, _, size) => {
                match self.others.ranking(Operation::Product(MatmulOrder::Tn), size) {
                    &[Variant::Product(product), ..] => Some(Case::split(product, operands)),
                    _ => None,
                }
            }
            (_, Variant::Rows(team), WorkSize::RowWidth(width)) => {
                team.suits(width / QUAD).then_some(Case::Rows(team))
            }
            // Such a variant cannot win, and a launch of it might outlast the driver's watchdog.
            (_, Variant::Attention(own), WorkSize::HeadCols(cols))
                if own.spills(cols, self.others.gpu().info.kind) =>
            {
                None
            }
            (operation, _, WorkSize::HeadCols(cols)) => {
                Case::usual(operation, variant, limits, operands, cols)
            }
            (operation, ..) => Case::usual(operation, variant, limits, operands, 0),
        }
    }
}
