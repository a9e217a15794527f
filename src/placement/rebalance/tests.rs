//! Runs the controller against simulated devices, whose speeds follow a script and seeded noise.

use std::time::{Duration, Instant};

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;

use super::{Controller, Problem};
use crate::events::{Activity, ChangeCause, PlanChange, Span, StepRecord, WorkerStats};
use crate::ids::Step;
use crate::planner::tests::{cluster, free, model, pinned, with_memory};
use crate::planner::{self, Pins};
use crate::schedule::{Action, Kind, Plan, ScheduleChoice, Work};

/// At this slowness a step of [`replicas`] takes about 10 s, and so is one sample.
const SLOWNESS: f64 = 50.0;

fn problem(layers: usize, batch_size: usize, slowness: &[f64], pins: Pins) -> Problem {
    let workload = model(layers, batch_size);
    let hardware = cluster(&workload, slowness, 1e10);
    let pins = Pins { micro_batch_size: pins.micro_batch_size.or(Some(1)), ..pins };
    Problem { workload, hardware, adapters: (0..slowness.len()).collect(), pins }
}

/// Two equal devices, of which each holds the whole model.
fn replicas() -> Problem {
    problem(4, 32, &[SLOWNESS; 2], pinned(1, 2))
}

/// Two equal devices in one pipeline.
fn pipeline() -> Problem {
    let schedule = ScheduleChoice::Kind(Kind::ZbH1);
    problem(12, 12, &[SLOWNESS; 2], Pins { schedule, ..pinned(2, 1) })
}

struct Simulation {
    problem: Problem,
    controller: Controller,
    plan: Plan,
    random: ChaCha8Rng,
    /// The standard deviation of the logarithm of a device's time in a step.
    noise: f64,
    /// The chance that a device takes five times as long in a step.
    spike_chance: f64,
    /// The factor on the time of every step that the first plan does not take.
    hidden_cost: f64,
    first_plan: Plan,
    done: u64,
    seconds: f64,
    changes: Vec<(u64, PlanChange)>,
}

impl Simulation {
    fn new(problem: Problem, steps: u64) -> Self {
        let slowdowns = vec![1.0; problem.adapters.len()];
        let plan = problem.best_plan(&slowdowns).unwrap();
        let mut controller = Controller::new(problem.clone(), plan.clone(), slowdowns, steps);
        controller.set_move_seconds(60.0);
        Self {
            problem,
            controller,
            first_plan: plan.clone(),
            plan,
            random: ChaCha8Rng::seed_from_u64(0),
            noise: 0.01,
            spike_chance: 0.0,
            hidden_cost: 1.0,
            done: 0,
            seconds: 0.0,
            changes: Vec::new(),
        }
    }

    fn run(&mut self, steps: u64, slowdowns: &[f64]) {
        for _ in 0..steps {
            let disturbed = |slowdown: &f64| {
                let spike = if self.random.random_bool(self.spike_chance) { 5.0 } else { 1.0 };
                slowdown * spike * (self.noise * self.random.sample::<f64, _>(StandardNormal)).exp()
            };
            let slowdowns: Vec<_> = slowdowns.iter().map(disturbed).collect();
            self.done += 1;
            let record = self.record(&slowdowns);
            self.seconds += record.seconds;
            self.controller.observe(&record);
            if let Some(decision) = self.controller.decide() {
                decision.plan.check(self.problem.workload.layers.len()).unwrap();
                assert_eq!(decision.plan.batch_size(), self.plan.batch_size());
                self.plan = decision.plan;
                self.changes.push((self.done, decision.change));
            }
        }
    }

    /// A step as workers would report it. Its examples have half the mean length, or one and a half.
    fn record(&self, slowdowns: &[f64]) -> StepRecord {
        let Self { problem, plan, .. } = self;
        let tokens = if self.done.is_multiple_of(2) { 50 } else { 150 };
        let times = planner::stage_times(&problem.workload, &problem.hardware_at(slowdowns), plan);
        let size = plan.micro_batch_size;
        let microbatches = |examples: usize| {
            (0..examples).step_by(size).map(|first| tokens * size.min(examples - first)).collect()
        };
        let microbatch_tokens: Vec<Vec<_>> =
            plan.full_shares().into_iter().map(microbatches).collect();
        let start = Instant::now();
        let worker = |rank| {
            let (replica, position) = plan.position_of(rank);
            let span = |action: &Action| {
                let tokens = *microbatch_tokens[replica.0].get(action.microbatch.0)? as f64;
                let [forward, input, weight] =
                    times[replica.0][action.stage.0].map(|pass| pass.token_seconds * tokens);
                let seconds = match action.work {
                    // It waits for the weights of the others.
                    Work::Forward if action.microbatch.0 == 0 => forward + rank as f64 * 100.0,
                    Work::Forward => forward,
                    Work::Input => input,
                    Work::Weight => weight,
                    Work::Backward => input + weight,
                };
                let end = start + Duration::from_secs_f64(seconds);
                Some(Span { activity: Activity::Compute, name: action.to_string(), start, end })
            };
            let actions = plan.replicas[replica.0].schedule.actions(position);
            WorkerStats { spans: actions.iter().filter_map(span).collect(), ..Default::default() }
        };
        let hidden_cost = if *plan == self.first_plan { 1.0 } else { self.hidden_cost };
        StepRecord {
            step: Step(self.done),
            tokens: (tokens * plan.batch_size()) as u64,
            seconds: hidden_cost * problem.step_seconds(plan, slowdowns) * tokens as f64 / 100.0,
            workers: (0..plan.devices.len()).map(worker).collect(),
            microbatch_tokens,
            ..StepRecord::default()
        }
    }

    #[track_caller]
    fn assert_near_best(&self, slowdowns: &[f64]) {
        let best = self.problem.best_plan(slowdowns).unwrap();
        let behind = self.problem.gain(&self.plan, &best, slowdowns);
        assert!(behind < 0.05, "{behind} behind the best plan, after {:?}", self.changes);
    }

    fn causes(&self) -> Vec<ChangeCause> {
        self.changes.iter().map(|(_, change)| change.cause).collect()
    }

    fn moves(&self) -> usize {
        self.changes.iter().filter(|(_, change)| change.moves_layers).count()
    }
}

#[test]
fn a_wrong_profile_is_corrected_by_one_change_of_shares() {
    let mut run = Simulation::new(replicas(), 1000);
    run.run(20, &[1.0, 3.0]);
    assert_eq!(run.plan.full_shares(), [24, 8]);
    run.run(200, &[1.0, 3.0]);
    assert_eq!((run.causes(), run.moves()), (vec![ChangeCause::Measured], 0));

    let change = &run.changes[0].1;
    assert!((change.speedup.unwrap() - 2.0).abs() < 0.1, "{change:?}");
    assert!(change.speeds.len() == 1 && (change.speeds[0].speed - 1.0 / 3.0).abs() < 0.02);
}

#[test]
fn layers_leave_a_device_that_halves_its_speed_and_return_when_it_recovers() {
    let mut run = Simulation::new(pipeline(), 1000);
    run.run(30, &[1.0, 1.0]);
    for (moves, slowdowns) in [(1, [2.0, 1.0]), (2, [1.0, 1.0])] {
        run.run(20, &slowdowns);
        run.assert_near_best(&slowdowns);
        run.run(60, &slowdowns);
        assert_eq!((run.changes.len(), run.moves()), (moves, moves));
    }
}

#[test]
fn layers_stay_if_the_steps_that_are_left_would_not_repay_a_move() {
    for (steps, moves) in [(100, 0), (1000, 1)] {
        let mut run = Simulation::new(pipeline(), steps);
        run.controller.set_move_seconds(600.0);
        run.run(40, &[2.0, 1.0]);
        assert_eq!(run.changes.len(), moves);
    }
}

#[test]
fn noise_spikes_and_a_slowdown_of_all_devices_change_nothing() {
    for (seed, noise) in [0.0, 0.02, 0.05, 0.1, 0.2, 0.4].into_iter().enumerate() {
        for problem in [replicas(), pipeline()] {
            let random = ChaCha8Rng::seed_from_u64(seed as u64);
            let mut run =
                Simulation { random, noise, spike_chance: 0.05, ..Simulation::new(problem, 5000) };
            run.run(300, &[1.0, 1.0]);
            run.run(300, &[1.7, 1.7]);
            assert!(run.changes.is_empty(), "at a noise of {noise}: {:?}", run.changes);
        }
    }
}

#[test]
fn a_device_that_never_worked_is_as_far_off_its_profile_as_the_others() {
    let mut run =
        Simulation::new(problem(4, 32, &[SLOWNESS, SLOWNESS, 1.3 * SLOWNESS], pinned(1, 2)), 5000);
    assert!(!run.plan.devices.contains(&2));
    run.run(100, &[2.0; 3]);
    assert!(run.changes.is_empty(), "{:?}", run.changes);

    // The slowdown of a single device may be its own, which a trial finds out.
    let mut run = Simulation::new(problem(4, 32, &[SLOWNESS, 1.3 * SLOWNESS], pinned(1, 1)), 5000);
    run.controller.set_move_seconds(5.0);
    run.run(100, &[3.0, 1.0]);
    assert_eq!((run.causes(), run.plan.devices), (vec![ChangeCause::Trial], vec![1]));
}

#[test]
fn a_real_slowdown_is_found_through_noise_and_spikes() {
    for seed in 0..10 {
        let random = ChaCha8Rng::seed_from_u64(seed);
        let mut run = Simulation {
            random,
            noise: 0.04,
            spike_chance: 0.03,
            ..Simulation::new(replicas(), 1000)
        };
        run.run(30, &[1.0, 1.0]);
        run.run(40, &[1.0, 2.0]);
        run.assert_near_best(&[1.0, 2.0]);
    }
}

#[test]
fn a_square_wave_is_not_chased() {
    for half_period in [1, 3, 8, 12, 20] {
        let mut run = Simulation::new(pipeline(), 5000);
        while run.done < 600 {
            run.run(half_period, &[2.0, 1.0]);
            run.run(half_period, &[1.0, 1.0]);
        }
        assert!(run.changes.len() <= 6, "{half_period}: {:?}", run.changes);
    }
}

#[test]
fn a_change_that_makes_steps_slower_is_taken_back_for_good() {
    let mut run = Simulation { hidden_cost: 2.0, ..Simulation::new(replicas(), 1000) };
    run.run(300, &[1.0, 2.0]);
    assert_eq!(run.causes(), [ChangeCause::Measured, ChangeCause::Undone]);
    assert!(run.plan == run.first_plan);
}

#[test]
fn a_device_that_lost_all_its_work_is_tried_cheaply_and_gets_it_back() {
    // A pin keeps the slow device's replica. Without one, the other device then syncs with nobody.
    let slow_link = |mut problem: Problem| {
        problem.hardware.links.iter_mut().flatten().for_each(|link| link.bytes_per_second = 4e6);
        problem
    };
    let kept = problem(4, 8, &[4.0 * SLOWNESS; 2], pinned(1, 2));
    let left_out = slow_link(problem(4, 8, &[4.0 * SLOWNESS; 2], Pins { pp: Some(1), ..free() }));
    for (problem, devices) in [(kept, 2), (left_out, 1)] {
        let slow = [1.0, 12.0];
        let mut run = Simulation::new(problem, 100_000);
        run.controller.set_move_seconds(10.0);
        run.run(20, &slow);
        assert_eq!((run.plan.full_shares()[0], run.plan.devices.len()), (8, devices));

        let ideal_seconds = 2000.0 * run.problem.step_seconds(&run.plan, &slow);
        run.seconds = 0.0;
        run.run(2000, &slow);
        assert!(run.causes().contains(&ChangeCause::Trial), "{:?}", run.changes);
        assert!(run.seconds < 1.03 * ideal_seconds && run.changes.len() < 20, "{:?}", run.changes);

        run.run(1000, &[1.0, 1.0]);
        assert_eq!(run.plan.full_shares(), [4, 4]);
    }
}

#[test]
fn a_share_grows_only_as_far_as_memory_and_a_pinned_schedule_allow() {
    // GPipe holds all its microbatches, and 130 MB have room for fewer than the 24 that are wanted.
    let schedule = ScheduleChoice::Kind(Kind::GPipe);
    let pins = Pins { schedule, recompute: Some(false), offload: Some(false), ..pinned(1, 2) };
    let mut cramped = problem(4, 32, &[SLOWNESS; 2], pins);
    cramped.hardware = with_memory(cramped.hardware, &[130]);
    let mut run = Simulation::new(cramped, 1000);
    run.controller.set_move_seconds(f64::MAX);
    run.run(20, &[1.0, 3.0]);
    let forecast = planner::forecast(&run.problem.workload, &run.problem.hardware, &run.plan);
    let fast = &forecast.replicas[0];
    assert!((17..24).contains(&fast.examples) && fast.schedule == "gpipe", "{forecast}");
    assert!(Some(fast.devices[0].peak_bytes) <= fast.devices[0].memory_bytes);

    let given = run.plan.replicas[0].schedule.clone();
    let schedule = ScheduleChoice::Given("own.csv".into(), given.clone());
    let mut run =
        Simulation::new(problem(4, 32, &[SLOWNESS; 2], Pins { schedule, ..pinned(1, 2) }), 1000);
    run.run(20, &[1.0, 3.0]);
    assert_eq!(run.plan.replicas[0].examples, given.microbatches());
    assert!(run.plan.replicas.iter().all(|replica| replica.schedule == given));
}

#[test]
fn tiny_steps_short_runs_and_one_adapter_leave_nothing_to_change() {
    let has_work = |problem| Simulation::new(problem, 1000).controller.has_work();
    assert!(has_work(replicas()));
    assert!(!has_work(problem(4, 8, &[1.0; 2], pinned(1, 2))));
    assert!(!has_work(problem(4, 32, &[SLOWNESS], free())));
    assert!(!has_work(Problem { adapters: vec![0, 0], ..replicas() }));

    // Under a minute of steps, and then a run that is about to end.
    let mut run = Simulation::new(problem(4, 32, &[1.0; 2], pinned(1, 2)), 1000);
    run.run(90, &[1.0, 3.0]);
    assert!(run.seconds < 56.0 && run.changes.is_empty());
    let mut run = Simulation::new(replicas(), 14);
    run.run(14, &[1.0, 3.0]);
    assert!(run.changes.is_empty());
}

#[test]
fn a_plan_for_unknown_speeds_is_reviewed_and_an_abandoned_change_is_made_again_later() {
    let mut run = Simulation::new(replicas(), 1000);
    run.plan = run.problem.best_shares(&run.plan, &[1.0, 3.0]);
    let uneven = run.plan.clone();
    run.controller = Controller::new(run.problem.clone(), uneven.clone(), vec![1.0; 2], 1000);
    run.controller.review_plan();
    run.run(20, &[1.0, 1.0]);
    assert_eq!(run.plan.full_shares(), [16, 16]);

    run.controller.abandon();
    run.plan = uneven;
    run.run(13, &[1.0, 1.0]);
    assert_eq!(run.changes.len(), 1);
    run.run(20, &[1.0, 1.0]);
    assert_eq!(run.plan.full_shares(), [16, 16]);
}
