//! Holding all the contests that a job needs, within a budget, unless the cache knows them.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::contest::{Contest, Outcome};
use super::{Choice, Demand, Job, KernelMode, Shape, Tuning, Variant};
use crate::error::Result;
use crate::folders::remembered;
use crate::gpu::{DeviceKind, Dtype, Gpu};
use crate::kernels::Kernels;

/// A job's first contest has to compile the variants, so it gets the time of this many later ones.
const FIRST_CONTEST_SHARES: usize = 4;

pub struct Tuner<'a> {
    pub gpu: &'a Arc<Gpu>,
    pub operands: Dtype,
    pub mode: KernelMode,
    /// Each contest has a file of its own there, so jobs with some equal shapes share those.
    pub cache: &'a Path,
    /// After this long no more variants are compiled. Those left keep their order of promise.
    pub budget: Duration,
}

impl<'a> Tuner<'a> {
    pub fn new(gpu: &'a Arc<Gpu>, operands: Dtype, mode: KernelMode, cache: &'a Path) -> Self {
        // On a CPU the shaders for GPUs are the slowest to compile, and have never won.
        let seconds = if gpu.info.kind == DeviceKind::Software { 20 } else { 90 };
        Self { gpu, operands, mode, cache, budget: Duration::from_secs(seconds) }
    }

    /// For the work that `passes` launch. `progress` hears how many of how many trials are done,
    /// unless the cache has them all.
    pub fn tune(
        &self,
        passes: impl FnOnce(&mut Kernels) -> Result<()>,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Arc<Tuning>> {
        let kind = self.gpu.info.kind;
        let demand = match kind {
            // Timing is slow there, so all jobs share one ranking.
            DeviceKind::Software => Demand::default(),
            _ => Tuning::demand_of(self.gpu, self.operands, passes)?,
        };
        let shapes: Vec<_> = Job::all().map(|job| (job, demand.shapes(job, kind))).collect();
        self.tune_on(&shapes, progress)
    }

    pub(super) fn tune_on(
        &self,
        shapes: &[(Job, Vec<Shape>)],
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Arc<Tuning>> {
        let Self { gpu, operands, mode, .. } = *self;
        mode.check(gpu, operands)?;
        let end = Instant::now() + self.budget;
        let (mut trials, mut shares_left) = (0, 0);
        for (job, shapes) in shapes {
            let candidates = mode.candidates(*job, gpu, operands).len();
            trials += candidates * shapes.len();
            shares_left += candidates * (FIRST_CONTEST_SHARES + shapes.len() - 1);
        }

        let mut judge = Tuning::with(gpu, operands, Vec::new());
        let mut others = Tuning::plain(gpu, operands);
        let (mut done, mut has_timed) = (0, false);
        for (job, shapes) in shapes {
            let (job, mut choices) = (*job, Vec::new());
            let offered = mode.candidates(job, gpu, operands);
            for &shape in shapes {
                // What one contest leaves of its share goes to the later ones.
                let shares =
                    offered.len() * if choices.is_empty() { FIRST_CONTEST_SHARES } else { 1 };
                let (now, share) = (Instant::now(), shares as f64 / shares_left as f64);
                let deadline = now + end.saturating_duration_since(now).mul_f64(share);
                let candidates = in_order_of(choices.first(), &offered, mode);
                let contest =
                    Contest { job, shape, mode, candidates, judge: &judge, others: &others };
                let is_sound = |Outcome { ranking, failures }: &Outcome| {
                    // A variant whose trial was killed must get another at the next start.
                    let is_final = failures.is_empty() || !gpu.had_inconclusive_trial();
                    let is_offered = ranking.iter().all(|variant| offered.contains(variant));
                    is_final && is_offered && !ranking.is_empty()
                };
                let outcome = remembered(self.cache, &contest.cache_key(), is_sound, || {
                    has_timed = true;
                    contest.hold(deadline, &mut |tried| progress(done + tried, trials))
                })?;
                contest
                    .lost_tensor_cores(&outcome)
                    .into_iter()
                    .for_each(|lost| judge.warn(job, lost));
                choices.push(Choice { job, shape: Some(shape), ranking: outcome.ranking });
                done += offered.len();
                shares_left -= shares;
            }
            others.choices.retain(|choice| choice.job != job);
            others.choices.extend(choices);
        }
        if has_timed {
            progress(trials, trials);
        }
        judge.choices = others.choices;
        Ok(Arc::new(judge))
    }
}

/// The winners of an earlier contest of the same job are the likeliest, and are compiled already.
fn in_order_of(earlier: Option<&Choice>, offered: &[Variant], mode: KernelMode) -> Vec<Variant> {
    let ranking = earlier.map_or(&[][..], |choice| &choice.ranking);
    let mut candidates = offered.to_vec();
    let place = |variant: &Variant| ranking.iter().position(|own| own == variant);
    candidates.sort_by_key(|variant| place(variant).unwrap_or(usize::MAX));
    mode.put_in_order(&mut candidates);
    candidates
}
