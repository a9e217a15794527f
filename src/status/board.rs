//! What the coordinator knows of its run, kept where other threads can read it at any time.

use std::sync::{Arc, Mutex};

use super::mark::{Mark, MarkKind};
use super::pace::Pace;
use super::snapshot::{RunProgress, RunState, WorkerStatus};
use crate::error::{Error, ErrorKind};
use crate::events::{Event, StepRecord, Subject, Warning};
use crate::threads::lock;

/// Clones share one state. Its lock is held only for copies, so no reader can hold up a step.
#[derive(Clone, Default)]
pub struct StatusBoard(Arc<Mutex<Board>>);

#[derive(Default)]
struct Board {
    progress: RunProgress,
    /// By rank, each with the id of its host.
    workers: Vec<(usize, WorkerStatus)>,
    pace: Pace,
    marks: Vec<Mark>,
    /// Why the run has finished before its last step.
    early_stop: Option<String>,
}

impl StatusBoard {
    /// The job has `steps` in all, and goes on from the checkpoint of `saved_step`.
    pub fn begin(&self, steps: u64, saved_step: Option<u64>) {
        let Board { progress, marks, .. } = &mut *lock(&self.0);
        progress.steps = Some(steps);
        progress.saved_step = saved_step;
        progress.step = saved_step.unwrap_or(0);
        // A launcher's tasks join before the checkpoint is known.
        marks.iter_mut().for_each(|mark| mark.step = progress.step);
    }

    /// The workers of a new layout, by rank, each with the id of its host.
    pub fn set_workers(&self, workers: Vec<(usize, WorkerStatus)>) {
        lock(&self.0).workers = workers;
    }

    /// The latest losses in the run's record, which a resume has just cut back to its checkpoint.
    pub fn set_losses(&self, loss: Option<f64>, validation_loss: Option<f64>) {
        let progress = &mut lock(&self.0).progress;
        progress.loss = loss;
        progress.validation_loss = validation_loss;
    }

    /// `computing` has the seconds of the step in which each rank's device was at work.
    pub fn step(&self, record: &StepRecord, computing: Vec<f64>) {
        let Board { progress, workers, pace, .. } = &mut *lock(&self.0);
        pace.push(record, computing);
        progress.step = record.step.0;
        progress.loss = record.loss;
        progress.tokens_per_second = pace.tokens_per_second();
        progress.seconds_left =
            progress.steps.and_then(|steps| pace.seconds_for(steps.saturating_sub(record.step.0)));
        for ((_, worker), stats) in workers.iter_mut().zip(&record.workers) {
            worker.busy = pace.busy(worker.rank);
            worker.memory_bytes = Some(stats.allocated_bytes);
        }
    }

    /// Takes from one of the run's events what concerns its status.
    pub fn note(&self, event: &Event) {
        let board = &mut *lock(&self.0);
        match event {
            Event::Described { subject: Subject::Model, description } => {
                board.progress.model = Some(description.clone());
            }
            Event::Described { subject: Subject::Plan, description } => {
                board.progress.plan = Some(description.clone());
                board.enter(RunState::Starting, Some("The workers load their layers".into()));
            }
            Event::WaitingForHosts { present, expected } => {
                board.enter(
                    RunState::Waiting,
                    Some(format!("{present} of {expected} hosts are here")),
                );
            }
            Event::Warning(
                warning @ (Warning::WaitingForRoom { .. } | Warning::WaitingToSave { .. }),
            ) => board.enter(RunState::Waiting, Some(warning.to_string())),
            &Event::Resumed { step } => board.resume_after(step),
            &Event::TrainingStarted { done, .. } => {
                board.progress.step = done;
                board.progress.saved_step = Some(done);
                board.pace = Pace::default();
                board.enter(RunState::Training, None);
            }
            Event::TrainingEnded { .. } => board.enter(RunState::Starting, None),
            &Event::Evaluated { loss, .. } => board.progress.validation_loss = Some(loss),
            &Event::CheckpointSaved { step } => board.progress.saved_step = Some(step),
            Event::StoppedEarly { .. } => board.early_stop = Some(event.to_string()),
            Event::SavingToStop { .. } => {
                board.progress.detail = Some(format!("{event}, to stop after it"));
            }

            Event::HostJoined { .. } => board.mark(MarkKind::Joined, event.to_string()),
            Event::HostLeaving { .. } => board.mark(MarkKind::Left, event.to_string()),
            Event::Warning(warning @ (Warning::HostLost { .. } | Warning::DeviceLost { .. })) => {
                board.mark(MarkKind::Lost, warning.to_string());
            }
            Event::PlanChanged { step, .. } => {
                board.marks.push(Mark::now(*step, MarkKind::Replanned, event.to_string()));
            }
            _ => {}
        }
    }

    /// The hosts are there, and a layout is being looked for.
    pub fn note_planning(&self) {
        let board = &mut *lock(&self.0);
        board.workers.clear();
        board.progress.plan = None;
        board.enter(RunState::Starting, Some("Measuring the devices, and planning".into()));
    }

    pub fn end(&self, failure: Option<&Error>) {
        let state = match failure.map(Error::kind) {
            None => RunState::Finished,
            Some(ErrorKind::Interrupted) => RunState::Stopped,
            Some(_) => RunState::Failed,
        };
        let board = &mut *lock(&self.0);
        board.enter(state, failure.map(Error::to_string).or(board.early_stop.clone()));
    }

    pub fn progress(&self) -> RunProgress {
        lock(&self.0).progress.clone()
    }

    pub fn workers_on(&self, host: usize) -> Vec<WorkerStatus> {
        let board = lock(&self.0);
        let own = board.workers.iter().filter(|(id, _)| *id == host);
        own.map(|(_, worker)| worker.clone()).collect()
    }

    /// Puts the marks of the run's earlier processes before those of this one.
    pub fn restore_marks(&self, earlier: Vec<Mark>) {
        lock(&self.0).marks.splice(..0, earlier);
    }

    /// In the order of time, without the first `skipped`.
    pub fn marks_after(&self, skipped: usize) -> Vec<Mark> {
        lock(&self.0).marks.iter().skip(skipped).cloned().collect()
    }
}

impl Board {
    fn enter(&mut self, state: RunState, detail: Option<String>) {
        self.progress.state = state;
        self.progress.detail = detail;
        self.progress.tokens_per_second = None;
        self.progress.seconds_left = None;
    }

    fn mark(&mut self, kind: MarkKind, text: String) {
        self.marks.push(Mark::now(self.progress.step, kind, text));
    }

    fn resume_after(&mut self, step: u64) {
        self.progress.step = step;
        // The same command may be given again after its run has finished, and changes nothing.
        if Some(step) < self.progress.steps {
            let plan = self.progress.plan.as_deref().unwrap_or_default();
            self.mark(MarkKind::Resumed, format!("The run goes on from its checkpoint: {plan}"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::events::{ChangeCause, PlanChange, WorkerStats};
    use crate::ids::Step;

    fn take_step(board: &StatusBoard, step: u64, seconds: f64) {
        let workers = vec![WorkerStats::default(); 2];
        let plain = StepRecord { tokens: 1000, workers, ..StepRecord::default() };
        board.step(&StepRecord { step: Step(step), seconds, ..plain }, vec![2.0, 0.5]);
    }

    #[test]
    fn the_figures_are_those_of_the_current_layout_without_its_slow_first_step() {
        let board = StatusBoard::default();
        board.begin(100, Some(90));
        let worker = |rank| WorkerStatus { rank, ..WorkerStatus::default() };
        board.set_workers(vec![(0, worker(0)), (3, worker(1))]);
        board.note(&Event::TrainingStarted { done: 90, steps: 100 });
        take_step(&board, 91, 60.0);
        take_step(&board, 92, 2.0);
        let RunProgress { tokens_per_second, seconds_left, .. } = board.progress();
        assert_eq!((tokens_per_second, seconds_left), (Some(500.0), Some(16.0)));
        assert_eq!([0, 3].map(|host| board.workers_on(host)[0].busy), [Some(1.0), Some(0.25)]);

        board.note(&Event::TrainingEnded { done: 92 });
        assert_eq!(board.progress().seconds_left, None);
    }

    #[test]
    fn changes_are_marked_where_they_happened_and_a_resume_at_its_checkpoint() {
        let board = StatusBoard::default();
        board.note(&Event::HostJoined { host: "rank 1".into(), devices: Vec::new() });
        board.begin(100, Some(90));
        take_step(&board, 93, 1.0);
        let cause = Error::fault("it is gone");
        board.note(&Event::Warning(Warning::HostLost { host: "rank 1".into(), cause }));
        board.note(&Event::Resumed { step: 90 });
        let change = PlanChange {
            cause: ChangeCause::Measured,
            moves_layers: false,
            examples: vec![3, 1],
            speedup: None,
            speeds: Vec::new(),
        };
        board.note(&Event::PlanChanged { step: 95, change });
        board.note(&Event::Resumed { step: 100 });
        let marks = board.marks_after(0).into_iter().map(|mark| (mark.kind, mark.step));
        let expected = [
            (MarkKind::Joined, 90),
            (MarkKind::Lost, 93),
            (MarkKind::Resumed, 90),
            (MarkKind::Replanned, 95),
        ];
        assert_eq!(Vec::from_iter(marks), expected);
    }
}
