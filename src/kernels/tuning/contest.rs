//! Timing the variants of each job against each other, within a budget.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Case, Choice, Job, Tuning, Variant, Workload};
use crate::error::Result;
use crate::gpu::DeviceKind;
use crate::kernels::Kernels;
use crate::kernels::matmul::Order;

/// Timed in every contest, however late it is.
const FEWEST_TIMED: usize = 2;
const LATER_ROUNDS: usize = 4;
/// Variants this many times slower than the best sit the later rounds out.
const HOPELESS: f64 = 2.0;

/// The time after which no more variants are compiled. Those left keep their order of promise.
pub fn budget(kind: DeviceKind) -> Duration {
    // On a CPU the shaders for GPUs are the slowest to compile, and have never won.
    Duration::from_secs(if kind == DeviceKind::Software { 20 } else { 90 })
}

/// The variants of one job, on work of one size.
#[derive(Clone, Copy, Debug)]
pub struct Contest {
    job: Job,
    from_size: usize,
    /// As [`Workload::new`] takes them.
    sizes: [usize; 3],
}

impl Contest {
    pub fn all(kind: DeviceKind) -> Vec<Self> {
        use DeviceKind::{Discrete, Integrated, Software};
        let classes = |job| match (job, kind) {
            // Small products cannot fill a real GPU with large tiles.
            (Job::Product(_), Discrete) => {
                vec![(0, [512, 512, 1024]), (1 << 20, [2048, 2048, 1024])]
            }
            (Job::Product(_), Integrated) => {
                vec![(0, [256, 256, 512]), (1 << 18, [1024, 1024, 512])]
            }
            (Job::Product(_), Software) => vec![(0, [384, 384, 384])],
            (Job::Split, Software) => vec![(0, [192, 192, 1024])],
            (Job::Split, _) => vec![(0, [512, 512, 4096])],
            // Large heads crowd the registers and the workgroup memory.
            (Job::Attention(_), Discrete) => vec![(0, [1024, 16, 64]), (96, [1024, 16, 128])],
            (Job::Attention(_), Integrated) => vec![(0, [512, 8, 64]), (96, [512, 8, 128])],
            (Job::Attention(_), Software) => vec![(0, [512, 2, 64])],
            (Job::Rows, Software) => vec![(0, [512, 1, 512])],
            (Job::Rows, _) => vec![(0, [4096, 1, 1024])],
        };
        let of = |job| {
            classes(job).into_iter().map(move |(from_size, sizes)| Self { job, from_size, sizes })
        };
        Job::all().flat_map(of).collect()
    }

    /// Ranks `candidates`, with the choices of `so_far` for other jobs. It drops the wrong ones.
    fn hold(
        self,
        judge: &Tuning,
        so_far: &Tuning,
        candidates: &[Variant],
        deadline: Instant,
        starting: &mut dyn FnMut(usize),
    ) -> Result<Choice> {
        let Self { job, from_size, sizes } = self;
        let kernels = &mut Kernels::on_trial(so_far.trying(job, job.plain()));
        let workload = Workload::new(kernels, job, sizes);
        let mut time = |variant, stretches| {
            kernels.tuning = Arc::new(so_far.trying(job, variant));
            workload.seconds(kernels, stretches)
        };
        let (mut times, mut untimed) = (Vec::new(), Vec::new());
        for (tried, &variant) in candidates.iter().enumerate() {
            starting(tried);
            let in_time = times.len() < FEWEST_TIMED || Instant::now() < deadline;
            match self.case(so_far, variant).filter(|_| in_time) {
                Some(case) if judge.is_right(case)? => times.push((time(variant, 2)?, variant)),
                // The product is at fault, so none is timed, and the one that never splits wins.
                Some(_) if job == Job::Split => untimed.push(variant),
                Some(_) => {}
                None => untimed.push(variant),
            }
        }
        // In turns, so that a busy moment of the machine cannot decide against one of them.
        for _ in 0..LATER_ROUNDS {
            let best = times.iter().map(|(seconds, _)| *seconds).fold(f64::INFINITY, f64::min);
            for (seconds, variant) in times.iter_mut().filter(|(own, _)| *own < HOPELESS * best) {
                *seconds = seconds.min(time(*variant, 1)?);
            }
        }
        times.sort_by(|a, b| a.0.total_cmp(&b.0));
        let ranking: Vec<_> =
            times.into_iter().map(|(_, variant)| variant).chain(untimed).collect();
        if ranking.is_empty() {
            return Err(judge.nothing_works(job));
        }
        Ok(Choice { job, from_size, ranking })
    }

    /// What must be right for `variant` to be timed. None if it does not suit these sizes.
    fn case(self, so_far: &Tuning, variant: Variant) -> Option<Case> {
        let [m, n, head_cols] = self.sizes;
        match (self.job, so_far.ranking(Job::Product(Order::Tn), m * n)) {
            (Job::Split, &[Variant::Product(product), ..]) => {
                Some(Case::split(product, so_far.operands))
            }
            (job, _) => Case::usual(job, variant, (&so_far.gpu.limits, so_far.operands), head_cols),
        }
    }
}

/// A choice from every contest. `judge` checks the variants, and keeps its verdicts.
pub fn hold_all(
    judge: &Tuning,
    budget: Duration,
    progress: &mut dyn FnMut(usize, usize),
) -> Result<Vec<Choice>> {
    let (gpu, operands, end) = (&judge.gpu, judge.operands, Instant::now() + budget);
    let contests = Contest::all(gpu.info.kind);
    let fields: Vec<_> =
        contests.iter().map(|contest| contest.job.candidates(gpu, operands)).collect();
    let (trials, mut done) = (fields.iter().map(Vec::len).sum::<usize>(), 0);
    let (mut so_far, mut choices) = (Tuning::plain(gpu, operands), Vec::new());
    for (contest, candidates) in contests.into_iter().zip(fields) {
        // What one contest leaves of its share goes to the later ones.
        let (now, share) = (Instant::now(), candidates.len() as f64 / (trials - done) as f64);
        let deadline = now + end.saturating_duration_since(now).mul_f64(share);
        let starting = &mut |tried| progress(done + tried, trials);
        let choice = contest.hold(judge, &so_far, &candidates, deadline, starting)?;
        so_far.choices.push(choice.clone());
        choices.push(choice);
        done += candidates.len();
    }
    progress(trials, trials);
    Ok(choices)
}
