//! Jobs of several processes on loopback. Agents run in empty folders, with nothing but a ticket.
//!
//! Outcomes are judged by exit codes and by the run's files. Printed lines are only waited for, except
//! in tests whose names say what is named, said or told.

mod faults;
mod joining;
mod launchers;
mod network;
mod relay;
mod status;
mod streamed_saves;
mod surviving;

use std::time::SystemTime;

use itertools::Itertools;
use motley_transport::Ticket;

use super::*;
use crate::process::Process;

/// SGD shows every error in a gradient, and a constant rate lets runs of any length be compared.
const JOB: &str = "train --model model --data data.jsonl --devices 0 --precision f32 --optimizer sgd \
    --lr 0.05 --lr-schedule constant --warmup-steps 0 --batch-size 6 --checkpoint-every 2 --resume";
/// Only a signal ends it.
const ENDLESS: &str = "--steps 1000000";

/// The size of a run's latest layout.
#[derive(Debug, PartialEq)]
struct LayoutSize {
    hosts: usize,
    pp: usize,
    dp: usize,
}

const ONE_DEVICE: LayoutSize = LayoutSize { hosts: 1, pp: 1, dp: 1 };
const A_STAGE_ON_EACH_OF_TWO: LayoutSize = LayoutSize { hosts: 2, pp: 2, dp: 1 };

impl Process {
    #[track_caller]
    fn expect_code(&mut self, code: i32) {
        self.expect_exit(code, "");
    }
}

impl Project {
    /// Starts the job in `run`, and returns once it has a ticket.
    fn coordinator(&self, flags: &str) -> Process {
        self.coordinator_with(flags, &[])
    }

    fn coordinator_with(&self, flags: &str, variables: &[(&str, &str)]) -> Process {
        let line = format!("{JOB} --out run --listen 127.0.0.1:0 {flags}");
        let mut coordinator = Process::start(self.command(&line).envs(variables.iter().copied()));
        coordinator.wait_for("motley join");
        coordinator
    }

    fn ticket(&self) -> Ticket {
        fs::read_to_string(self.path("run/ticket")).unwrap().parse().unwrap()
    }

    fn agent(&self, flags: &str) -> Process {
        self.agent_with(&self.ticket(), flags, &[])
    }

    fn agent_with(&self, ticket: &Ticket, flags: &str, variables: &[(&str, &str)]) -> Process {
        let mut command = self.command(&format!("join --devices 0 {flags}"));
        command.current_dir(tempfile::tempdir_in(self.path("")).unwrap().keep());
        Process::start(
            command.env("MOTLEY_TICKET", ticket.reveal()).envs(variables.iter().copied()),
        )
    }

    /// The whole lines of `metrics.jsonl`, one for each step.
    fn step_lines(&self) -> Vec<String> {
        let metrics = fs::read_to_string(self.path("run/metrics.jsonl")).unwrap_or_default();
        metrics.split_inclusive('\n').filter(|line| line.ends_with('\n')).map(Into::into).collect()
    }

    fn steps_done(&self) -> usize {
        self.step_lines().len()
    }

    /// How many of the `earlier` steps were not taken again. A step's line holds its time, so it
    /// never comes out the same twice.
    fn steps_kept(&self, earlier: &[String]) -> usize {
        self.step_lines().iter().zip(earlier).take_while(|(now, earlier)| now == earlier).count()
    }

    #[track_caller]
    fn assert_last_step_is_saved(&self) {
        assert_eq!(self.checkpoints("run").pop(), Some(format!("step-{:08}", self.steps_done())));
    }

    fn layout_size(&self) -> LayoutSize {
        let stored = self.json("run/plan.json");
        let workers = stored["workers"].as_array().unwrap();
        let dp = stored["plan"]["replicas"].as_array().unwrap().len();
        let hosts = workers.iter().map(|worker| &worker["host"]).unique().count();
        LayoutSize { hosts, pp: workers.len() / dp, dp }
    }

    /// When the workers last started, since each start writes `plan.json`.
    fn last_start(&self) -> SystemTime {
        self.path("run/plan.json").metadata().unwrap().modified().unwrap()
    }

    fn wait_for_more_steps(&self, coordinator: &mut Process) {
        let wanted = self.steps_done() + 3;
        coordinator.wait_until("more steps", |_| self.steps_done() >= wanted);
    }

    /// Stops an endless run, which must have gone as one device would have.
    #[track_caller]
    fn stop_and_compare(&self, coordinator: &mut Process) {
        coordinator.signal("TERM");
        coordinator.expect_code(1);
        self.assert_last_step_is_saved();
        self.run("export run --to run/model");
        self.compare_with_one_device();
    }

    /// Every step stands once, with the loss, the norm and the effect that it has on one device.
    #[track_caller]
    fn compare_with_one_device(&self) {
        let steps = self.metrics("run", "step");
        assert_eq!(steps, (1..=steps.len()).collect::<Vec<_>>());
        self.run(&format!("{JOB} --steps {} --checkpoint-every 1h --out alone", steps.len()));
        for key in ["loss", "grad_norm"] {
            for (found, right) in self.metrics("run", key).iter().zip(self.metrics("alone", key)) {
                let error = found.as_f64().unwrap() / right.as_f64().unwrap() - 1.0;
                assert!(error.abs() < 1e-4, "{key} is {found}, not {right}");
            }
        }
        let [found, right, start] =
            ["run/model", "alone/model", "model"].map(|folder| numbers(&self.weights(folder)));
        let distance = |a: &[f64]| a.iter().zip(&right).map(|(a, b)| (a - b).powi(2)).sum::<f64>();
        assert!(distance(&found).sqrt() < 1e-4 * distance(&start).sqrt());
    }
}
