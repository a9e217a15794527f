//! Timing the variants of one job against each other, on work of one shape.

use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::{Case, Job, KernelMode, Shape, Size, Tuning, Variant, Workload};
use crate::error::{Error, Result};
use crate::gpu::{QUAD, is_compiler_crash};
use crate::kernels::Kernels;
use crate::kernels::matmul::Order;

/// Timed in every contest, however late it is.
const FEWEST_TIMED: usize = 2;
const LATER_ROUNDS: usize = 4;
/// Variants this many times slower than the best sit the later rounds out.
const HOPELESS: f64 = 2.0;

pub struct Contest<'a> {
    pub job: Job,
    pub shape: Shape,
    pub mode: KernelMode,
    /// The likeliest winners first.
    pub candidates: Vec<Variant>,
    /// Checks the variants, and keeps its verdicts.
    pub judge: &'a Tuning,
    /// The choices for other jobs.
    pub others: &'a Tuning,
}

/// What the cache keeps of a contest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    /// The fastest first, and then those that were not timed.
    pub ranking: Vec<Variant>,
    /// Those that are wrong or do not compile, each with why.
    pub failures: Vec<(Variant, Error)>,
}

impl Contest<'_> {
    /// After the `deadline` no more variants are compiled. `starting` hears the number of each.
    pub fn hold(&self, deadline: Instant, starting: &mut dyn FnMut(usize)) -> Result<Outcome> {
        let (job, gpu) = (self.job, self.judge.gpu());
        let set_up = || {
            let mut kernels = Kernels::isolated(self.others.trying(job, job.plain()));
            let workload = Workload::new(&mut kernels, job, self.shape.bounded(gpu.info.kind));
            (kernels, workload)
        };
        let (mut kernels, mut workload) = set_up();
        let mut time = |variant, stretches| {
            kernels.tuning = Arc::new(self.others.trying(job, variant));
            let seconds = workload.seconds(&mut kernels, stretches);
            // A stream that has failed stays failed.
            seconds.inspect_err(|_| (kernels, workload) = set_up())
        };

        let mut times: Vec<(f64, Variant)> = Vec::new();
        let (mut untimed, mut failures) = (Vec::new(), Vec::new());
        for (tried, &variant) in self.candidates.iter().enumerate() {
            starting(tried);
            let in_time = times.len() < FEWEST_TIMED || Instant::now() < deadline;
            let cannot_win = self.mode == KernelMode::Cooperative
                && !variant.is_cooperative()
                && times.iter().any(|(_, timed)| timed.is_cooperative());
            let Some(case) = self.case(variant).filter(|_| in_time && !cannot_win) else {
                untimed.push(variant);
                continue;
            };
            match self.judge.fault(case)?.map_or_else(|| time(variant, 2), Err) {
                Ok(seconds) => times.push((seconds, variant)),
                // The product is at fault, so none is timed, and the one that never splits wins.
                Err(_) if job == Job::Split => untimed.push(variant),
                Err(fault) => failures.push((variant, fault)),
            }
            gpu.check()?;
        }
        // In turns, so that a busy moment of the machine cannot decide against one of them.
        for _ in 0..LATER_ROUNDS {
            let best = times.iter().map(|(seconds, _)| *seconds).fold(f64::INFINITY, f64::min);
            for (seconds, variant) in times.iter_mut().filter(|(own, _)| *own < HOPELESS * best) {
                *seconds = seconds.min(time(*variant, 1)?);
            }
        }
        times.sort_by(|a, b| a.0.total_cmp(&b.0));
        let timed = times.into_iter().map(|(_, variant)| variant);
        let mut ranking: Vec<_> = timed.chain(untimed).collect();
        self.mode.put_in_order(&mut ranking);
        match ranking.is_empty() {
            true => Err(self.judge.nothing_works(job)),
            false => Ok(Outcome { ranking, failures }),
        }
    }

    /// All that decides the outcome, but for the order of the candidates.
    pub fn cache_key(&self) -> String {
        let Self { job, shape, mode, .. } = self;
        let split_product = (*job == Job::Split).then(|| self.case(job.plain()));
        // What a wary start does without must not be missing from a later one's ranking.
        let is_wary = self.judge.gpu().avoids_untried_shaders();
        format!("{} {:?}", self.judge.fingerprint(), (job, shape, mode, split_product, is_wary))
    }

    /// Under `--kernels cooperative`: the tensor-core variants that have lost by failing. One for
    /// another subgroup size than the winner's was never meant for this device.
    pub fn lost_tensor_cores(&self, outcome: &Outcome) -> Option<String> {
        let winner = outcome.ranking[0];
        let was_meant = |variant: Variant| {
            variant.subgroup().zip(winner.subgroup()).is_none_or(|(own, winners)| own == winners)
        };
        let mut lost = outcome.failures.iter().filter(|(variant, why)| {
            variant.is_cooperative() && (was_meant(*variant) || is_compiler_crash(why))
        });
        let (first, why) = lost.next().filter(|_| self.mode == KernelMode::Cooperative)?;
        let more = match lost.count() {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        let (job, device) = (self.job, &self.judge.gpu().info);
        Some(format!("{job} on {device} takes `{winner}`, as `{first}`{more} failed: {why}"))
    }

    /// What must be right for `variant` to be timed. None if it does not suit the shape.
    fn case(&self, variant: Variant) -> Option<Case> {
        let (limits, operands) = (&self.others.gpu.limits, self.others.operands);
        match (self.job, variant, self.shape.size()) {
            (Job::Split, _, size) => match self.others.ranking(Job::Product(Order::Tn), size) {
                &[Variant::Product(product), ..] => Some(Case::split(product, operands)),
                _ => None,
            },
            (_, Variant::Rows(team), Size::RowWidth(width)) => {
                team.suits(width / QUAD).then_some(Case::Rows(team))
            }
            (job, _, Size::HeadCols(cols)) => Case::usual(job, variant, (limits, operands), cols),
            (job, ..) => Case::usual(job, variant, (limits, operands), 0),
        }
    }
}
