//! Running all the comparisons that a model needs, within a budget, unless the cache has their
//! results.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::comparison::{Comparison, RankedVariants};
use crate::error::Result;
use crate::folders::remembered;
use crate::gpu::{DeviceKind, Dtype, Gpu};
use crate::kernels::tuning::{Demand, Operation, Variant, WorkShape};
use crate::kernels::{Choice, KernelMode, Kernels, Tuning};

/// An operation's first comparison has to compile the variants, so it gets the time of this many
/// later ones.
const FIRST_COMPARISON_SHARES: usize = 4;

/// Finds the fastest variants of a device in one precision.
pub struct Tuner<'a> {
    pub gpu: &'a Arc<Gpu>,
    pub operands: Dtype,
    pub mode: KernelMode,
    /// The folder in which each comparison has a file of its own, so models with some equal shapes
    /// share those.
    pub cache: &'a Path,
    /// After this long no more variants are compiled. Those that are left keep their order, the
    /// likeliest winners first.
    pub budget: Duration,
}

impl<'a> Tuner<'a> {
    pub fn new(gpu: &'a Arc<Gpu>, operands: Dtype, mode: KernelMode, cache: &'a Path) -> Self {
        // On a CPU the shaders for GPUs are the slowest to compile, and have never won.
        let seconds = if gpu.info.kind == DeviceKind::Software { 20 } else { 90 };
        Self { gpu, operands, mode, cache, budget: Duration::from_secs(seconds) }
    }

    /// Tunes for the work that `passes` launches. `progress` is told how many of how many trials
    /// are done, unless the cache has them all.
    pub fn tune(
        &self,
        passes: impl FnOnce(&mut Kernels) -> Result<()>,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Arc<Tuning>> {
        let kind = self.gpu.info.kind;
        let demand = match kind {
            // Timing is slow on a CPU, so all models share one ranking.
            DeviceKind::Software => Demand::default(),
            _ => demand_of(self.gpu, self.operands, passes)?,
        };
        let shapes: Vec<_> =
            Operation::all().map(|operation| (operation, demand.shapes(operation, kind))).collect();
        self.tune_on(&shapes, progress)
    }

    pub(super) fn tune_on(
        &self,
        shapes: &[(Operation, Vec<WorkShape>)],
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Arc<Tuning>> {
        let Self { gpu, operands, mode, .. } = *self;
        mode.check(gpu, operands)?;
        let end = Instant::now() + self.budget;
        let mut trials = 0;
        let mut shares_left = 0;
        for (operation, shapes) in shapes {
            let candidates = mode.candidates(*operation, gpu, operands).len();
            trials += candidates * shapes.len();
            shares_left += candidates * (FIRST_COMPARISON_SHARES + shapes.len() - 1);
        }

        let mut checker = Tuning::checked(gpu, operands, Vec::new());
        let mut others = Tuning::plain(gpu, operands);
        let mut done = 0;
        let mut has_timed = false;
        for (operation, shapes) in shapes {
            let operation = *operation;
            let mut choices = Vec::new();
            let offered = mode.candidates(operation, gpu, operands);
            for &shape in shapes {
                // What one comparison leaves of its share goes to the later ones.
                let shares =
                    offered.len() * if choices.is_empty() { FIRST_COMPARISON_SHARES } else { 1 };
                let now = Instant::now();
                let share = shares as f64 / shares_left as f64;
                let deadline = now + end.saturating_duration_since(now).mul_f64(share);
                let candidates = in_order_of(choices.first(), &offered, mode);
                let comparison = Comparison {
                    operation,
                    shape,
                    mode,
                    candidates,
                    checker: &checker,
                    others: &others,
                };
                let is_valid = |RankedVariants { ranking, failures }: &RankedVariants| {
                    // A variant whose trial was killed must get another at the next start.
                    let is_final = failures.is_empty() || !gpu.had_inconclusive_trial();
                    let is_offered = ranking.iter().all(|variant| offered.contains(variant));
                    is_final && is_offered && !ranking.is_empty()
                };
                let outcome = remembered(self.cache, &comparison.cache_key(), is_valid, || {
                    has_timed = true;
                    comparison.run(deadline, &mut |tried| progress(done + tried, trials))
                })?;
                if let Some(warning) = comparison.lost_tensor_cores(&outcome) {
                    checker.warn(operation, warning);
                }
                choices.push(Choice { operation, shape: Some(shape), ranking: outcome.ranking });
                done += offered.len();
                shares_left -= shares;
            }
            others.choices.retain(|choice| choice.operation != operation);
            others.choices.extend(choices);
        }
        if has_timed {
            progress(trials, trials);
        }
        checker.choices = others.choices;
        Ok(Arc::new(checker))
    }
}

/// The work that `passes` asks of the kernels. None of it is done.
pub(super) fn demand_of(
    gpu: &Arc<Gpu>,
    operands: Dtype,
    passes: impl FnOnce(&mut Kernels) -> Result<()>,
) -> Result<Demand> {
    let mut kernels = Kernels::dry(Tuning::plain(gpu, operands).recording_demand());
    passes(&mut kernels)?;
    Ok(kernels.tuning.demand())
}

/// The offered variants in the order of an earlier ranking of the same operation. Its winners are
/// the likeliest, and are compiled already.
fn in_order_of(earlier: Option<&Choice>, offered: &[Variant], mode: KernelMode) -> Vec<Variant> {
    let ranking = earlier.map_or(&[][..], |choice| &choice.ranking);
    let mut candidates = offered.to_vec();
    let place = |variant: &Variant| ranking.iter().position(|own| own == variant);
    candidates.sort_by_key(|variant| place(variant).unwrap_or(usize::MAX));
    mode.put_in_order(&mut candidates);
    candidates
}
