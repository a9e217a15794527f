//! How much of four unequal devices a job gets, and how soon its plan follows their speeds. The
//! planner, the controller, the workers and QUIC are the real ones, and the layers only wait.

use std::fmt;
use std::sync::Arc;

use itertools::Itertools;
use serde::Serialize;

use super::stand_in::StandIn;
use super::waiting::device;
use crate::config::{Settings, Switch};
use crate::error::{Error, Result};
use crate::gpu::Dtype;
use crate::kernels::Tuning;
use crate::model::{Lora, Model};
use crate::placement::{Controller, Lengths, PlanRequest, Problem, TIMING_UNCERTAINTY};
use crate::planner::{self, Hardware};
use crate::profile::DescribedCluster;
use crate::schedule::Plan;
use crate::statistics::median_high;

/// The shapes of Llama 3 8B.
const MODEL: &str = r#"{"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096,
    "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": 8, "max_position_embeddings": 8192}"#;
const LORA_RANK: usize = 16;
const BATCH_SIZE: usize = 64;
const TOKENS: usize = 2048;
/// The steps of the job that is stood in for, over which a move must repay its cost.
const JOB_STEPS: u64 = 1000;

const TFLOPS: [u32; 4] = [35, 28, 14, 7];
/// In GiB. No device can run the job alone, and together they need not recompute.
const MEMORY: [u32; 4] = [20; 4];
/// With this much they must.
const TIGHT_MEMORY: [u32; 4] = [16, 16, 12, 8];
/// With this much each is a replica.
const LARGE_MEMORY: [u32; 4] = [48; 4];
/// The speeds in the wrong profile, over the true ones.
const WRONG_SPEEDS: [f64; 4] = [1.3, 0.7, 1.3, 0.7];
/// The slowdowns once the fastest device has halved its speed.
const HALVED: [f64; 4] = [2.0, 1.0, 1.0, 1.0];

/// How many times as fast as the job's the clock runs. The workers' own time does not shrink with
/// it, so the figures that this would spoil get the slowest clocks.
const SHARE_TIME_SCALE: f64 = 2.0;
const WRONG_PROFILE_TIME_SCALE: f64 = 5.0;
const TIGHT_TIME_SCALE: f64 = 20.0;
const CHANGE_TIME_SCALE: f64 = 20.0;
const STEADY_TIME_SCALE: f64 = 100.0;

/// A plan is timed by the median of this many steps, after one to warm up.
const TIMED_STEPS: u64 = 3;
const STEPS_BEFORE_HALVING: u64 = 10;
/// The steps that are watched once the plan is wrong.
const WATCHED_STEPS: u64 = 23;
const STEADY_STEPS: u64 = 200;
/// A step counts as near the best plan's up to this factor.
const NEAR_BEST: f64 = 1.05;

/// One part of the benchmark.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RebalanceCase {
    Share,
    TightMemory,
    WrongProfile,
    Halved,
    Replicas,
    Steady,
}

impl RebalanceCase {
    pub const ALL: [Self; 6] = [
        Self::Share,
        Self::TightMemory,
        Self::WrongProfile,
        Self::Halved,
        Self::Replicas,
        Self::Steady,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Share => "share",
            Self::TightMemory => "tight-memory",
            Self::WrongProfile => "wrong-profile",
            Self::Halved => "halved",
            Self::Replicas => "replicas",
            Self::Steady => "steady",
        }
    }

    fn title(self) -> &'static str {
        match self {
            Self::Share => "a true profile",
            Self::TightMemory => "a true profile, and 16, 16, 12 and 8 GiB",
            Self::WrongProfile => "a profile that is 30% wrong",
            Self::Halved => "the fastest device halves its speed",
            Self::Replicas => "the fastest of four replicas halves its speed",
            Self::Steady => "steady devices",
        }
    }
}

/// All times are those of the job that is stood in for.
#[derive(Serialize)]
pub struct RebalanceFigures {
    case: &'static str,
    #[serde(skip)]
    title: &'static str,
    time_scale: f64,
    #[serde(flatten)]
    outcome: CaseOutcome,
}

#[derive(Serialize)]
#[serde(untagged)]
enum CaseOutcome {
    Share {
        step_seconds: f64,
        predicted_seconds: f64,
        /// Of the speed that the devices would have if none ever waited or recomputed.
        share_of_summed_speed: f64,
    },
    Correction {
        /// The step under the plan that had become wrong, under the last plan, and under the one that
        /// the planner makes from the true speeds.
        first_seconds: f64,
        last_seconds: f64,
        best_seconds: f64,
        /// The steps until one is within 5% of the best, and stays so.
        steps_to_near_best: Option<u64>,
        changes_of_shares: usize,
        moves_of_layers: usize,
    },
    Steady {
        steps: u64,
        changes: usize,
    },
}

/// Runs one case. Its clock runs `slower` times more slowly than usual, which suits a busy machine.
pub fn rebalance(case: RebalanceCase, slower: f64) -> Result<RebalanceFigures> {
    let (memory, time_scale) = match case {
        RebalanceCase::Share => (MEMORY, SHARE_TIME_SCALE),
        RebalanceCase::TightMemory => (TIGHT_MEMORY, TIGHT_TIME_SCALE),
        RebalanceCase::WrongProfile => (MEMORY, WRONG_PROFILE_TIME_SCALE),
        RebalanceCase::Halved => (MEMORY, CHANGE_TIME_SCALE),
        RebalanceCase::Replicas => (LARGE_MEMORY, CHANGE_TIME_SCALE),
        RebalanceCase::Steady => (MEMORY, STEADY_TIME_SCALE),
    };
    let time_scale = time_scale / slower;
    let pp = (case == RebalanceCase::Replicas).then_some(1);
    let bench = Bench { problem: problem(memory, pp)?, time_scale, tuning: device()? };
    let outcome = match case {
        RebalanceCase::Share | RebalanceCase::TightMemory => bench.share()?,
        RebalanceCase::WrongProfile => bench.wrong_profile()?,
        RebalanceCase::Halved | RebalanceCase::Replicas => bench.halved()?,
        RebalanceCase::Steady => bench.steady()?,
    };
    Ok(RebalanceFigures { case: case.name(), title: case.title(), time_scale, outcome })
}

/// The job on its devices, each on a host of its own, with their true speeds.
fn problem(memory: [u32; 4], pp: Option<usize>) -> Result<Problem> {
    let unwritable = |cause| Error::writing(&std::env::temp_dir(), cause);
    let folder = tempfile::tempdir().map_err(unwritable)?;
    std::fs::write(folder.path().join("config.json"), MODEL).map_err(unwritable)?;
    let model = Model::open(folder.path())?.with_lora(&Lora::new(LORA_RANK))?;
    // With offload, a device could run the model alone.
    let settings =
        Settings { batch_size: BATCH_SIZE, pp, offload: Switch::Off, ..Settings::default() };

    let described = TFLOPS.iter().zip(memory).map(|(tflops, gibibytes)| {
        format!(
            "[[device]]\nname = '{tflops} TFLOP/s'\ntflops = {tflops}\nmemory = '{gibibytes}GiB'\n"
        )
    });
    let cluster =
        DescribedCluster::parse(&format!("[network]\ngigabits = 1\n{}", described.format("")))?;
    let estimate = cluster.estimate(&model, settings.wire_dtype(Dtype::F16), TOKENS as f64);
    let request = PlanRequest::new(&model, &settings, Lengths::uniform(TOKENS));
    Ok(Problem {
        workload: request.with_operands(Dtype::F16).workload()?,
        hardware: Hardware {
            devices: estimate.devices,
            links: estimate.links,
            margin_exponent: TIMING_UNCERTAINTY,
        },
        adapters: (0..TFLOPS.len()).collect(),
        pins: settings.pins()?,
    })
}

/// The plan that a run starts with.
fn first_plan(profiled: &Problem) -> Result<Plan> {
    Ok(planner::plan(&profiled.workload, &profiled.hardware, &profiled.pins)?.0)
}

struct Bench {
    problem: Problem,
    time_scale: f64,
    tuning: Arc<Tuning>,
}

impl Bench {
    fn share(&self) -> Result<CaseOutcome> {
        let Problem { workload, hardware, .. } = &self.problem;
        let plan = first_plan(&self.problem)?;
        let step_seconds = self.time(&plan, hardware)?;
        let tokens_per_second = hardware.devices.iter().map(|device| {
            device.layers.iter().flatten().map(|pass| pass.token_seconds).sum::<f64>().recip()
        });
        let ideal_seconds = (BATCH_SIZE * TOKENS) as f64 / tokens_per_second.sum::<f64>();
        Ok(CaseOutcome::Share {
            step_seconds,
            predicted_seconds: planner::step_seconds(workload, hardware, &plan),
            share_of_summed_speed: ideal_seconds / step_seconds,
        })
    }

    fn wrong_profile(&self) -> Result<CaseOutcome> {
        let hardware = self.problem.hardware.slowed(&WRONG_SPEEDS.map(f64::recip));
        let mut run = self.start(Problem { hardware, ..self.problem.clone() })?;
        let stretches = run.train(WATCHED_STEPS)?;
        drop(run);
        self.correction(&stretches, &[1.0; 4])
    }

    fn halved(&self) -> Result<CaseOutcome> {
        let mut run = self.start(self.problem.clone())?;
        run.train(STEPS_BEFORE_HALVING)?;
        run.job.set_hardware(&self.problem.hardware.slowed(&HALVED));
        let stretches = run.train(WATCHED_STEPS)?;
        drop(run);
        self.correction(&stretches, &HALVED)
    }

    fn steady(&self) -> Result<CaseOutcome> {
        let stretches = self.start(self.problem.clone())?.train(STEADY_STEPS)?;
        Ok(CaseOutcome::Steady { steps: STEADY_STEPS, changes: stretches.len() - 1 })
    }

    /// Sets a run's steps against those of the best plan for the true `slowdowns`.
    fn correction(&self, stretches: &[Stretch], slowdowns: &[f64]) -> Result<CaseOutcome> {
        let best = self.problem.best_plan(slowdowns).expect("the job fitted at other speeds");
        let best_seconds = self.time(&best, &self.problem.hardware.slowed(slowdowns))?;
        let is_far = |stretch: &Stretch| stretch.step_seconds() > NEAR_BEST * best_seconds;
        let far = stretches.iter().rposition(is_far).map_or(0, |last| last + 1);
        let steps_in = |stretch: &Stretch| stretch.seconds.len() as u64;
        let moves_of_layers = stretches.iter().filter(|stretch| stretch.has_moved_layers).count();
        Ok(CaseOutcome::Correction {
            first_seconds: stretches[0].step_seconds(),
            last_seconds: stretches[stretches.len() - 1].step_seconds(),
            best_seconds,
            steps_to_near_best: (far < stretches.len())
                .then(|| stretches[..far].iter().map(steps_in).sum::<u64>() + 1),
            changes_of_shares: stretches.len() - 1 - moves_of_layers,
            moves_of_layers,
        })
    }

    /// The time of a step under a plan that stays.
    fn time(&self, plan: &Plan, hardware: &Hardware) -> Result<f64> {
        let mut stretch = Stretch::default();
        StandIn::start(&self.problem.workload, hardware, plan, self.time_scale, &self.tuning)?
            .train(1 + TIMED_STEPS, |record| {
                stretch.seconds.push(record.seconds);
                false
            })?;
        Ok(stretch.step_seconds())
    }

    /// Starts the job on its true devices, with a planner and a controller that believe `profiled`.
    fn start(&self, profiled: Problem) -> Result<ControlledRun> {
        let Problem { workload, hardware, .. } = &self.problem;
        let plan = first_plan(&profiled)?;
        let job = StandIn::start(workload, hardware, &plan, self.time_scale, &self.tuning)?;
        let mut controller = Controller::new(profiled, plan, vec![1.0; TFLOPS.len()], JOB_STEPS);
        // The stand-in has hardly any weights. At worst, the job's would all cross one link.
        let weight_bytes =
            workload.parameters.iter().map(|own| own.numbers as f64 * own.working_bytes);
        controller
            .set_move_seconds(weight_bytes.sum::<f64>() / hardware.links[0][1].bytes_per_second);
        Ok(ControlledRun { job, controller })
    }
}

/// Steps in a row under one plan.
#[derive(Default)]
struct Stretch {
    has_moved_layers: bool,
    seconds: Vec<f64>,
}

impl Stretch {
    /// The median, without the first step if there are others.
    fn step_seconds(&self) -> f64 {
        let timed = &self.seconds[usize::from(self.seconds.len() > 1)..];
        median_high(timed.iter().copied()).expect("a step")
    }
}

struct ControlledRun {
    job: StandIn,
    controller: Controller,
}

impl ControlledRun {
    /// Takes so many more steps, and makes the changes that the controller asks for between them.
    fn train(&mut self, steps: u64) -> Result<Vec<Stretch>> {
        let Self { job, controller } = self;
        let last_step = job.steps_done() + steps;
        let mut stretches = vec![Stretch::default()];
        while job.steps_done() < last_step {
            if let Some(decision) = controller.decide() {
                job.change_plan(decision.plan)?;
                let has_moved_layers = decision.change.moves_layers;
                stretches.retain(|stretch| !stretch.seconds.is_empty());
                stretches.push(Stretch { has_moved_layers, seconds: Vec::new() });
            }
            let stretch = stretches.last_mut().expect("a stretch");
            job.train(last_step, |record| {
                stretch.seconds.push(record.seconds);
                controller.observe(record);
                controller.is_due()
            })?;
        }
        Ok(stretches)
    }
}

impl fmt::Display for RebalanceFigures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}, on a clock {:.0} times as fast", self.title, self.time_scale)?;
        match self.outcome {
            CaseOutcome::Share { step_seconds, predicted_seconds, share_of_summed_speed } => {
                writeln!(
                    f,
                    "  {:.1}% of the summed speed: a step takes {step_seconds:.1} s, and \
                 {predicted_seconds:.1} s are predicted",
                    100.0 * share_of_summed_speed
                )
            }
            CaseOutcome::Correction {
                first_seconds,
                last_seconds,
                best_seconds,
                steps_to_near_best,
                changes_of_shares,
                moves_of_layers,
            } => {
                match steps_to_near_best {
                    Some(steps) => write!(f, "  within 5% of the best plan in {steps} steps")?,
                    None => write!(f, "  not within 5% of the best plan in {WATCHED_STEPS} steps")?,
                }
                writeln!(
                    f,
                    ": from {first_seconds:.1} s to {last_seconds:.1} s, against {best_seconds:.1} s"
                )?;
                writeln!(
                    f,
                    "  changes of shares: {changes_of_shares}, moves of layers: {moves_of_layers}"
                )
            }
            CaseOutcome::Steady { steps, changes } => {
                writeln!(f, "  changes of plan in {steps} steps: {changes}")
            }
        }
    }
}
