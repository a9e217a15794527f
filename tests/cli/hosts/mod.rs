//! Jobs of several processes on loopback. Agents run in empty folders, with nothing but a ticket.

mod faults;
mod joining;
mod launchers;
mod network;
mod relay;
mod streamed_saves;

use motley_transport::Ticket;

use super::*;
use crate::process::Process;

/// SGD shows every error in a gradient, and a constant rate lets runs of any length be compared.
const JOB: &str = "train --model model --data data.jsonl --devices 0 --precision f32 --optimizer sgd \
    --lr 0.05 --lr-schedule constant --warmup-steps 0 --batch-size 6 --checkpoint-every 2 --resume";
/// Only a signal ends it.
const ENDLESS: &str = "--steps 1000000";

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

    fn steps_done(&self) -> usize {
        let metrics = fs::read_to_string(self.path("run/metrics.jsonl"));
        metrics.unwrap_or_default().matches('\n').count()
    }

    fn wait_for_more_steps(&self, coordinator: &mut Process) {
        let wanted = self.steps_done() + 3;
        coordinator.wait_until("more steps", |_| self.steps_done() >= wanted);
    }

    /// Stops an endless run, which must have gone as one device would have.
    #[track_caller]
    fn stop_and_compare(&self, coordinator: &mut Process) {
        coordinator.signal("TERM");
        coordinator.expect_exit(1, "is saved");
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
