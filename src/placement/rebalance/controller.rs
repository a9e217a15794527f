//! Decides when a plan changes, and to what.
//!
//! Gains and losses are logarithms of ratios, so 0.03 is about 3%.

use super::evidence::{WINDOW, is_clearly_above, recent};
use super::problem::Problem;
use super::samples::{Sample, SampleLog};
use super::speeds::Speeds;
use super::timing::ProfiledPasses;
use crate::events::{ChangeCause, PlanChange, StepRecord};
use crate::schedule::Plan;
use crate::statistics::median_high;

/// A step that the profile puts below this is mostly the host's work, which says nothing of a device.
const SHORTEST_STEP_SECONDS: f64 = 0.1;
/// What a change must gain.
const LEAST_GAIN: f64 = 0.03;
/// Over the steps that are left, moving layers must save this many times what it costs.
const LEAST_RETURN: f64 = 2.0;
/// The share of a run's time that searching for plans may take, and that trials may lose.
const OVERHEAD_SHARE: f64 = 0.02;
/// A change that is replaced within this many samples was not worth making.
const SHORT_LIFE_SAMPLES: usize = 3 * WINDOW;
/// Patience halves after this many samples without a change.
const CALM_SAMPLES: usize = 16 * WINDOW;
const MOST_PATIENCE: u32 = 64;
/// The samples before an idle device's first trial. Each trial that it fails doubles the wait.
const FIRST_TRIAL_WAIT: usize = 2 * WINDOW;
const MOST_TRIAL_DOUBLINGS: u32 = 5;

/// A new plan, which holds from the next step on.
pub struct Decision {
    pub plan: Plan,
    pub change: PlanChange,
}

/// A change that followed from measurements, to be judged by what it brings.
struct PastChange {
    /// How much longer than predicted the steps before it took.
    overrun: f64,
    /// The seconds of training that it takes to win its cost back.
    unpaid_seconds: f64,
    is_judged: bool,
}

/// How long devices that lost all their work have gone without any.
#[derive(Default)]
struct Idleness {
    samples: usize,
    seconds: f64,
    /// The idle time of which a trial's loss is a small enough share, once that is known.
    seconds_for_trial: f64,
    failed_trials: u32,
}

/// What the controller has to decide.
#[derive(Clone, Copy, PartialEq)]
enum Question {
    /// The speeds have changed. Is there a better plan?
    Replan,
    /// Has the last change paid?
    Judge,
    BeginTrial,
    EndTrial,
}

/// Call [`observe`](Self::observe) after each step, and [`decide`](Self::decide) between two steps
/// whenever it [`is_due`](Self::is_due).
pub struct Controller {
    problem: Problem,
    plan: Plan,
    previous_plan: Plan,
    profiled: ProfiledPasses,
    /// The speeds under which the plan was last found good.
    speeds: Speeds,
    /// Whether the plan is to be compared with others even if no speed changes.
    needs_review: bool,
    samples: SampleLog,
    /// The factor on the length of a sample, and so on the time for which a difference must last.
    patience: u32,
    /// The samples that must pass before the next question.
    resting_samples: usize,
    /// The seconds of training that must pass too.
    resting_seconds: f64,
    question: Option<Question>,
    last_change: Option<PastChange>,
    idleness: Idleness,
    /// A *trial* is a plan that gives idle devices work for one sample, to learn their speed.
    is_in_trial: bool,
    /// What a move of layers costs.
    move_seconds: f64,
    last_step: u64,
    steps_left: u64,
}

impl Controller {
    /// `plan` was made for `slowdowns`, and the run ends with `last_step`.
    pub fn new(problem: Problem, plan: Plan, slowdowns: Vec<f64>, last_step: u64) -> Self {
        Self {
            profiled: ProfiledPasses::new(&problem, &plan),
            problem,
            previous_plan: plan.clone(),
            plan,
            speeds: Speeds::assumed(slowdowns),
            needs_review: false,
            samples: SampleLog::default(),
            patience: 1,
            resting_samples: WINDOW,
            resting_seconds: 0.0,
            question: None,
            last_change: None,
            idleness: Idleness::default(),
            is_in_trial: false,
            move_seconds: 0.0,
            last_step,
            steps_left: last_step,
        }
    }

    /// Whether a run with so many steps left could come to a change.
    pub fn has_time_for_change(steps_left: u64) -> bool {
        steps_left > 2 * WINDOW as u64
    }

    /// Whether this job's steps are long enough, and its devices several, so that a change is possible.
    pub fn has_work(&self) -> bool {
        let unchanged = vec![1.0; self.speeds.slowdowns.len()];
        self.problem.adapters.iter().any(|&adapter| adapter != 0)
            && self.problem.step_seconds(&self.plan, &unchanged) >= SHORTEST_STEP_SECONDS
    }

    /// Has the plan compared with others after one window, even if no speed seems to have changed.
    pub fn review_plan(&mut self) {
        self.needs_review = true;
    }

    /// Says for each device whether the slowdown that it began with comes from its own steps.
    pub fn set_measured(&mut self, is_measured: Vec<bool>) {
        self.speeds.is_measured = is_measured;
    }

    /// Keeps the back-offs of the controller that ran before the hosts changed.
    pub fn inherit_patience(&mut self, earlier: &Self) {
        self.patience = earlier.patience;
        self.idleness.failed_trials = earlier.idleness.failed_trials;
    }

    /// What it costs to move layers: a save, and a start under another layout.
    pub fn set_move_seconds(&mut self, seconds: f64) {
        self.move_seconds = seconds;
    }

    /// Training has stood still for `seconds` during the last decision, which puts off the next.
    pub fn note_deciding_time(&mut self, seconds: f64) {
        self.resting_seconds = seconds / OVERHEAD_SHARE;
    }

    pub fn problem(&self) -> &Problem {
        &self.problem
    }

    /// For each device, the last slowdown that has been confirmed.
    pub fn slowdowns(&self) -> &[f64] {
        &self.speeds.slowdowns
    }

    /// The same for only those devices whose steps have shown it, each with its index.
    pub fn measured_slowdowns(&self) -> impl Iterator<Item = (usize, f64)> {
        self.speeds.measured()
    }

    pub fn observe(&mut self, step: &StepRecord) {
        self.steps_left = self.last_step.saturating_sub(step.step.0);
        // A step that was redone, or that no worker reports on, says nothing of speeds.
        if step.redone > 0 || step.workers.is_empty() {
            return;
        }
        let devices = self.profiled.compare(&self.problem, &self.plan, step);
        let step = Sample { steps: 1, seconds: step.seconds, tokens: step.tokens, devices };
        let patience = if self.is_in_trial { 1 } else { self.patience };
        let Some(seconds) = self.samples.add(&step, patience).map(|sample| sample.seconds) else {
            return;
        };

        self.resting_samples = self.resting_samples.saturating_sub(1);
        self.resting_seconds -= seconds;
        if let Some(change) = &mut self.last_change {
            change.unpaid_seconds -= seconds;
        }
        if self.samples.count_under_plan().is_multiple_of(CALM_SAMPLES) {
            self.patience = self.patience.div_ceil(2);
        }
        if self.speeds.hoped(&self.problem, &self.plan) != self.speeds.slowdowns {
            self.idleness.samples += 1;
            self.idleness.seconds += seconds;
        }
        self.question = self.next_question();
    }

    /// Whether training should pause for a decision.
    pub fn is_due(&self) -> bool {
        self.question.is_some()
    }

    /// It may take as long as planning does. The caller must follow the decision, or [`abandon`](Self::abandon) it.
    pub fn decide(&mut self) -> Option<Decision> {
        let question = self.question.take()?;
        self.resting_samples = WINDOW;
        match question {
            Question::Replan => self.replan(),
            Question::Judge => self.judge(),
            Question::BeginTrial => self.begin_trial(),
            Question::EndTrial => self.end_trial(),
        }
    }

    /// The last decision could not be carried out, so the plan before it goes on.
    pub fn abandon(&mut self) {
        self.switch_to(self.previous_plan.clone());
        self.last_change = None;
        if std::mem::take(&mut self.is_in_trial) {
            self.note_failed_trial();
        }
        self.needs_review = true;
        self.back_off();
    }

    fn next_question(&self) -> Option<Question> {
        let Idleness { samples, seconds, seconds_for_trial, failed_trials } = self.idleness;
        if self.is_in_trial {
            Some(Question::EndTrial)
        } else if self.resting_samples > 0
            || self.resting_seconds > 0.0
            || self.steps_left < WINDOW as u64
        {
            None
        } else if self.needs_review || self.speeds.have_drifted(&self.samples) {
            Some(Question::Replan)
        } else if self.last_change.as_ref().is_some_and(|change| !change.is_judged) {
            Some(Question::Judge)
        } else {
            let wait = FIRST_TRIAL_WAIT << failed_trials.min(MOST_TRIAL_DOUBLINGS);
            (samples >= wait && seconds >= seconds_for_trial).then_some(Question::BeginTrial)
        }
    }

    /// Takes new shares if they are clearly faster, and a new layout if that is clearly faster still.
    fn replan(&mut self) -> Option<Decision> {
        let speeds = self.speeds.updated(&self.samples);
        let slowdowns = &speeds.slowdowns;
        let mut best = self.plan.clone();
        let mut is_in_doubt = false;
        for other in self.alternatives(slowdowns) {
            if self.problem.gain(&best, &other, slowdowns) > LEAST_GAIN
                && self.pays(&best, &other, slowdowns)
            {
                let gain_in =
                    |own: &Sample| self.problem.gain(&best, &other, &own.slowdowns(slowdowns));
                let gains: Vec<_> = self.samples.all().iter().map(gain_in).collect();
                is_in_doubt = !is_clearly_above(&gains, LEAST_GAIN);
                if !is_in_doubt {
                    best = other;
                }
            }
        }
        if best == self.plan && is_in_doubt {
            // The speeds are not taken as settled, so the question comes again.
            return None;
        }
        self.speeds = speeds;
        self.needs_review = is_in_doubt;
        if best == self.plan {
            return None;
        }

        let was_in_vain = |last: &PastChange| {
            self.samples.count_under_plan() < SHORT_LIFE_SAMPLES || last.unpaid_seconds > 0.0
        };
        if self.last_change.as_ref().is_some_and(was_in_vain) {
            self.back_off();
        }
        let overruns = recent(self.samples.all()).iter().map(|own| self.overrun(&self.plan, own));
        self.last_change = Some(PastChange {
            overrun: median_high(overruns).unwrap_or(0.0),
            unpaid_seconds: self.cost_of(&best)
                / self.problem.gain(&self.plan, &best, self.slowdowns()).exp_m1(),
            is_judged: false,
        });
        Some(self.change_to(best, ChangeCause::Measured))
    }

    /// The best plan that needs no reload, and then the best of all.
    fn alternatives(&self, slowdowns: &[f64]) -> impl Iterator<Item = Plan> + use<> {
        let reshared = self.problem.best_shares(&self.plan, slowdowns);
        std::iter::once(reshared).chain(self.problem.best_plan(slowdowns))
    }

    /// Backs off if the last change has gained nothing, and takes it back if it has clearly lost.
    fn judge(&mut self) -> Option<Decision> {
        let last = self.last_change.as_mut()?;
        last.is_judged = true;
        let overrun_before = last.overrun;
        // The old plan would overrun its predictions as it did before.
        let loss_in = |own: &Sample| self.overrun(&self.previous_plan, own) - overrun_before;
        let losses: Vec<_> = recent(self.samples.all()).iter().map(loss_in).collect();
        let loss = median_high(losses.iter().copied())?;
        if loss < 0.0 {
            self.resting_samples = 0;
            return None;
        }
        self.back_off();
        let lost_seconds =
            loss.exp_m1() * self.problem.step_seconds(&self.previous_plan, self.slowdowns());
        let is_worth_undoing = is_clearly_above(&losses, LEAST_GAIN)
            && self.repays(lost_seconds, self.cost_of(&self.previous_plan));
        is_worth_undoing.then(|| {
            self.last_change = None;
            self.change_to(self.previous_plan.clone(), ChangeCause::Undone)
        })
    }

    /// How much longer the steps of `sample` took than `plan` should at the speeds of that time.
    fn overrun(&self, plan: &Plan, sample: &Sample) -> f64 {
        let workload = &self.problem.workload;
        let steps = sample.tokens as f64 / (workload.batch_size as f64 * workload.mean_tokens);
        let predicted =
            steps * self.problem.step_seconds(plan, &sample.slowdowns(self.slowdowns()));
        (sample.seconds / predicted).ln()
    }

    /// Only work shows a device's speed. So an idle one gets some, if its recovery would be worth a
    /// change, and as seldom as keeps the loss small if it has not recovered.
    fn begin_trial(&mut self) -> Option<Decision> {
        let Some(trial) = self.trial_plan() else {
            self.note_failed_trial();
            return None;
        };
        let [now, then] =
            [&self.plan, &trial].map(|plan| self.problem.step_seconds(plan, self.slowdowns()));
        // A step to warm up, a sample, and the step that has begun by the time that it is known.
        let steps = self.samples.all().last()?.steps / self.patience + 2;
        let loss = f64::from(steps) * (then - now) + 2.0 * self.cost_of(&trial);
        self.idleness.seconds_for_trial = loss / OVERHEAD_SHARE;
        if self.idleness.seconds < self.idleness.seconds_for_trial {
            return None;
        }
        self.last_change = None;
        self.is_in_trial = true;
        Some(self.change_to(trial, ChangeCause::Trial))
    }

    /// An example for each idle replica, or a layout with devices that were left out. If there are
    /// both, they take turns.
    fn trial_plan(&self) -> Option<Plan> {
        let hoped = self.speeds.hoped(&self.problem, &self.plan);
        let worked = self.problem.working(&self.plan);
        let is_promising = |plan: &Plan| {
            let mut works = self.problem.working(plan).into_iter().zip(&worked);
            works.any(|(works, worked)| works && !worked)
                && self.problem.gain(&self.plan, plan, &hoped) > LEAST_GAIN
                && self.pays(&self.plan, plan, &hoped)
        };
        let reshared = || {
            is_promising(&self.problem.best_shares(&self.plan, &hoped))
                .then(|| self.problem.with_every_replica(&self.plan, self.slowdowns()))
                .filter(|plan| *plan != self.plan)
        };
        let has_left_out = (0..hoped.len()).any(|own| {
            hoped[own] != self.speeds.slowdowns[own] && !self.plan.devices.contains(&own)
        });
        let moved = || has_left_out.then(|| self.problem.best_plan(&hoped))?.filter(is_promising);
        match self.idleness.failed_trials % 2 {
            0 => reshared().or_else(moved),
            _ => moved().or_else(reshared),
        }
    }

    /// A trial may be costly, so its one sample decides.
    fn end_trial(&mut self) -> Option<Decision> {
        self.is_in_trial = false;
        let worked = self.problem.working(&self.previous_plan);
        let sampled = &self.samples.all().last()?.devices;
        for device in (0..worked.len()).filter(|&device| !worked[device]) {
            if let Some(slowdown) = sampled[device].slowdown() {
                self.speeds.set_measured(device, slowdown);
            }
        }
        let mut best = self.plan.clone();
        let way_back = std::iter::once(self.previous_plan.clone());
        for other in way_back.chain(self.alternatives(self.slowdowns())) {
            let is_free_way_back = other == self.previous_plan && other.keeps_layers_of(&self.plan);
            let least_gain = if is_free_way_back { 0.0 } else { LEAST_GAIN };
            if self.problem.gain(&best, &other, self.slowdowns()) > least_gain
                && self.pays(&best, &other, self.slowdowns())
            {
                best = other;
            }
        }
        if self.problem.working(&best) == worked {
            self.note_failed_trial();
        } else {
            self.idleness = Idleness::default();
        }
        (best != self.plan).then(|| self.change_to(best, ChangeCause::Measured))
    }

    fn note_failed_trial(&mut self) {
        let failed_trials = self.idleness.failed_trials + 1;
        self.idleness = Idleness { failed_trials, ..Idleness::default() };
    }

    /// The seconds that it takes to change from the running plan to `plan`.
    fn cost_of(&self, plan: &Plan) -> f64 {
        if plan.keeps_layers_of(&self.plan) { 0.0 } else { self.move_seconds }
    }

    /// Whether changing to `new` rather than to `old` is worth what it costs more.
    fn pays(&self, old: &Plan, new: &Plan, slowdowns: &[f64]) -> bool {
        let [old_seconds, new_seconds] =
            [old, new].map(|plan| self.problem.step_seconds(plan, slowdowns));
        self.repays(old_seconds - new_seconds, self.cost_of(new) - self.cost_of(old))
    }

    fn repays(&self, seconds_a_step: f64, cost_seconds: f64) -> bool {
        seconds_a_step * self.steps_left as f64 >= LEAST_RETURN * cost_seconds
    }

    /// Makes the next change wait for twice as much evidence.
    fn back_off(&mut self) {
        self.patience = (2 * self.patience).min(MOST_PATIENCE);
    }

    fn change_to(&mut self, plan: Plan, cause: ChangeCause) -> Decision {
        let speedup = self.problem.gain(&self.plan, &plan, self.slowdowns()).exp();
        let change = PlanChange {
            cause,
            moves_layers: !plan.keeps_layers_of(&self.plan),
            examples: plan.full_shares(),
            speedup: (cause == ChangeCause::Measured).then_some(speedup),
            speeds: self.speeds.unusual(&self.problem),
        };
        self.switch_to(plan.clone());
        Decision { plan, change }
    }

    fn switch_to(&mut self, plan: Plan) {
        self.profiled = ProfiledPasses::new(&self.problem, &plan);
        self.previous_plan = std::mem::replace(&mut self.plan, plan);
        self.samples.begin_plan();
        self.resting_samples = WINDOW;
    }
}
