//! The loop of a run. The membership machine decides what comes next, and this carries it out.

use std::sync::Arc;
use std::time::Instant;

use super::disk_space;
use super::finished;
use super::folder::RunFolder;
use super::job::Job;
use super::plan_changes::make_due_change;
use super::result::{self, RunResult};
use super::session::{Opening, Session};
use crate::checkpoint::{Checkpoint, RunInfo};
use crate::cluster::membership::{
    Ending, Instruction, LaunchMode, Membership, MembershipRules, Observation, Outcome,
    PlanOptions, WAIT_INTERVAL,
};
use crate::cluster::{Admit, Listener};
use crate::config::{PLAN, resume_arguments};
use crate::error::{Error, ErrorKind, Result};
use crate::events::{self, Event, Subject};
use crate::placement::{Layout, Placer, Rebalancer};
use crate::report::{Outputs, Recorder};
use crate::status::StatusBoard;
use crate::stop::{StopToken, interrupted, interrupted_with};

pub struct Coordinator<'a> {
    job: &'a Job,
    folder: RunFolder,
    placer: Placer<'a>,
    rebalancer: Rebalancer,
    membership: Membership,
    stop: StopToken,
    started: Instant,
    board: StatusBoard,
    /// None until the run has its folder.
    recorder: Option<Recorder>,

    /// What the next workers will load. `plan` reads it from the disk, and `start_workers` takes it.
    checkpoint: Option<Checkpoint>,
    /// Whether the run's folder should hold a checkpoint by now.
    has_saved: bool,
    /// Whether any workers have been started.
    has_started: bool,
    /// The layout that the next workers will start under.
    layout: Option<Layout>,
    session: Option<Session<'a>>,
    /// The outputs of the workers that were stopped, which `end` finishes if no others start.
    last_outputs: Option<Outputs>,
    result: Option<RunResult>,
}

impl<'a> Coordinator<'a> {
    /// The loop: wait for hosts, plan, train, and after a fault or a change of hosts plan again.
    pub fn run(mut self) -> Result<RunResult> {
        let mut outcome = Outcome::Done;
        self.start_recorder();
        loop {
            let seen = self.observe();
            let instruction = self.membership.next(outcome, &seen);
            self.membership.take_events().into_iter().for_each(events::emit);
            outcome = match instruction {
                Instruction::Wait => self.wait().into(),
                Instruction::Plan(options) => self.plan(options).into(),
                Instruction::StartWorkers { save_after_first_step } => {
                    self.start_workers(save_after_first_step).into()
                }
                Instruction::Train => self.train().unwrap_or_else(Outcome::Failed),
                Instruction::CompareLayouts if self.placer.gains_from_newcomers() => {
                    Outcome::BetterLayoutFound
                }
                Instruction::CompareLayouts => {
                    self.placer.hosts.tell_idle_members();
                    Outcome::Done
                }
                Instruction::TrySave => self.session().try_save().into(),
                Instruction::SaveToStop => self.session().save_to_stop().into(),
                Instruction::SaveAfterError => self.save_after_error(),
                Instruction::WriteResult => self.write_result().into(),
                Instruction::StopWorkers => self.stop_workers(),
                Instruction::FindLosses => {
                    // A device that a change of plan has overfilled is not to blame.
                    self.placer.hosts.find_losses(self.rebalancer.has_untried_change()).into()
                }
                Instruction::End(ending) => {
                    let result = self.end(ending);
                    // The recorder writes this as it is dropped.
                    self.board.end(result.as_ref().err());
                    return result;
                }
            };
        }
    }

    /// Changes the plan and saves if that is due, takes steps until there is a reason to pause, and
    /// evaluates.
    fn train(&mut self) -> Result<Outcome> {
        let Self { session, placer, rebalancer, membership, stop, started, .. } = self;
        let session = session.as_mut().expect("workers have started");
        if make_due_change(session, rebalancer, placer)? == Outcome::SavedToMoveLayers {
            return Ok(Outcome::SavedToMoveLayers);
        }
        if stop.is_stopped() {
            return Ok(Outcome::Done);
        }
        session.save_if_due()?;
        session.take_steps(rebalancer, || {
            placer.profile_newcomers();
            membership.wants_pause(&observe_hosts(placer, stop, *started))
        })?;
        session.evaluate_if_due().map(|()| Outcome::Done)
    }

    /// If other hosts may join with a ticket, this opens the `listener` for them.
    pub fn new(
        job: &'a Job,
        mut folder: RunFolder,
        checkpoint: Option<Checkpoint>,
        listener: &mut Option<Arc<Listener>>,
        stop: StopToken,
        board: &StatusBoard,
    ) -> Result<Self> {
        board.begin(job.batches.steps(), checkpoint.as_ref().map(|saved| saved.counters.step.0));
        let mut placer = Placer::new(job.plan_request(), &stop)?;
        if listener.is_some() || job.settings.cluster.issues_ticket() {
            placer.check_feasible_on_any_hosts()?;
            let listener = match listener {
                Some(already_open) => already_open,
                None => {
                    let folder = folder.claim()?;
                    listener.insert(Arc::new(Listener::with_ticket(
                        &job.settings,
                        folder,
                        &stop,
                        board,
                    )?))
                }
            };
            placer.hosts.accept_from(listener.clone());
            // From here on other hosts are waiting, and must be told of a stop.
            stop.watch_signals()?;
        }
        Ok(Self {
            membership: Membership::new(membership_rules(
                job,
                placer.hosts.mode(),
                checkpoint.as_ref(),
            )),
            has_saved: checkpoint.is_some(),
            job,
            folder,
            rebalancer: Rebalancer::new(
                &placer,
                !job.settings.training.no_rebalance,
                job.batches.steps(),
            ),
            placer,
            stop,
            started: Instant::now(),
            board: board.clone(),
            recorder: None,
            checkpoint,
            has_started: false,
            layout: None,
            session: None,
            last_outputs: None,
            result: None,
        })
    }

    /// Does nothing before the run has its folder, or a second time.
    fn start_recorder(&mut self) {
        if let Some(folder) = self.folder.held().filter(|_| self.recorder.is_none()) {
            let status = self.placer.hosts.status_source(&self.board);
            self.recorder = Some(Recorder::start(folder, self.board.clone(), status));
        }
    }

    fn session(&mut self) -> &mut Session<'a> {
        self.session.as_mut().expect("workers have started")
    }

    fn observe(&mut self) -> Observation {
        let seen = Observation {
            has_untried_change: self.rebalancer.has_untried_change(),
            ..observe_hosts(&mut self.placer, &self.stop, self.started)
        };
        match &self.session {
            Some(session) => Observation {
                done: session.done(),
                saved: Some(session.checkpointer.saved()),
                is_complete: session.is_complete(),
                ..seen
            },
            None => {
                let saved = self.folder.saved_step();
                Observation { done: saved.unwrap_or(0), saved, ..seen }
            }
        }
    }

    fn wait(&mut self) -> Result<()> {
        std::thread::sleep(WAIT_INTERVAL);
        self.placer.hosts.check_tasks()
    }

    fn plan(&mut self, options: PlanOptions) -> Result<()> {
        self.layout = None;
        self.board.note_planning();
        if self.has_saved && self.checkpoint.is_none() {
            self.checkpoint = Some(self.folder.checkpoint_to_go_on_from()?);
        }
        let hosts = &mut self.placer.hosts;
        hosts.check_tasks()?;
        if options.forget_routes {
            hosts.forget_routes();
        }
        if options.admit_newcomers {
            hosts.admit(Admit::All);
        }
        if hosts.mode().is_launcher() {
            hosts.share_out_among_tasks()?;
        }
        self.layout =
            Some(self.rebalancer.choose(&mut self.placer, self.checkpoint.as_ref(), options)?);
        Ok(())
    }

    fn start_workers(&mut self, save_after_first_step: bool) -> Result<()> {
        let layout = self.layout.take().expect("a layout has been planned");
        events::emit(Event::Described { subject: Subject::Plan, description: layout.to_string() });
        self.placer.explain(&layout);
        self.board.set_workers(layout.worker_statuses(&self.job.model));

        let checkpoint = self.checkpoint.take();
        // After planning, whose refusals are the more basic. A run that recovers has to go on anyway.
        if !self.has_started && has_steps_left(self.job, checkpoint.as_ref()) {
            disk_space::check(self.job, &self.folder)?;
        }
        self.has_started = true;
        self.rebalancer.begin(&mut self.placer, &layout, checkpoint.as_ref())?;
        let info = RunInfo {
            plan_inputs: self.placer.plan_inputs(),
            plan: self.rebalancer.stored_plan(),
            ..self.job.info.clone()
        };
        let done = checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.counters.step.0);
        let plan_text =
            self.rebalancer.plan_text(&self.placer, &self.folder.path()?.join(PLAN), done);
        let session = Session::start(
            self.job,
            &layout,
            Opening { info, plan_text, is_move: self.rebalancer.is_moving() },
            checkpoint,
            &mut self.folder,
            &self.stop,
            &self.board,
        );
        self.start_recorder();
        self.has_saved |= self.folder.saved_step().is_some();
        let session = self.session.insert(session?);
        self.rebalancer.note_started();
        self.last_outputs = None;
        self.placer.hosts.offer_copies();
        self.placer.hosts.tell_idle_members();
        if save_after_first_step {
            session.checkpointer.save_after_next_step();
        }
        session.evaluate_if_due()
    }

    fn save_after_error(&mut self) -> Outcome {
        if let Some(session) = &mut self.session {
            session.save_after_error();
        }
        Outcome::Done
    }

    fn write_result(&mut self) -> Result<()> {
        self.result = Some(result::write(self.session())?);
        Ok(())
    }

    fn stop_workers(&mut self) -> Outcome {
        if let Some(session) = self.session.take() {
            self.last_outputs = Some(session.stop_workers());
        }
        Outcome::Done
    }

    fn end(&mut self, ending: Ending) -> Result<RunResult> {
        let outputs = self.session.take().map(Session::end).or(self.last_outputs.take());
        let finished = outputs.map_or(Ok(()), Outputs::finish);
        match ending {
            Ending::Finished => {
                finished?;
                let result = self.result.take().expect("the result has been written");
                finished::note(&result);
                result.announce();
                Ok(result)
            }
            Ending::Stopped | Ending::StoppedAfterFault(_)
                if let Some(error) = self.placer.hosts.replacement() =>
            {
                let saved =
                    self.folder.saved_step().map(|step| format!("Step {step} is saved here"));
                Err(saved.into_iter().fold(error, Error::with_line))
            }
            Ending::Stopped => Err(self.with_saved_step(interrupted())),
            Ending::StoppedAfterFault(fault) => {
                Err(interrupted_with(self.with_resume_advice(fault)))
            }
            Ending::TasksMissing { tasks, waited } => {
                Err(self.placer.hosts.missing_tasks(tasks, waited))
            }
            Ending::Failed(error) => Err(self.with_resume_advice(error)),
        }
    }

    /// Says where a run can go on from, after a stop that has cost nothing.
    fn with_saved_step(&self, error: Error) -> Error {
        match (self.folder.saved_step(), self.folder.path()) {
            (Some(step), Ok(folder)) => error.with_advice(format_args!(
                "Step {step} is saved: the same command with {} goes on from there",
                resume_arguments(&folder)
            )),
            _ => error,
        }
    }

    /// Says where a run can go on from, after an error that has cost its last steps.
    fn with_resume_advice(&self, error: Error) -> Error {
        let can_go_on = error.kind().is_transient() || error.kind() == ErrorKind::Overflow;
        match (self.folder.saved_step(), self.folder.path()) {
            (Some(step), Ok(folder)) if can_go_on => error.with_line(format_args!(
                "Nothing after step {step} is saved. {} goes on from there",
                resume_arguments(&folder)
            )),
            _ => error,
        }
    }
}

/// All of an observation that does not come from the workers or the disk.
fn observe_hosts(placer: &mut Placer, stop: &StopToken, started: Instant) -> Observation {
    Observation {
        now: started.elapsed(),
        census: placer.hosts.census(),
        is_stop_requested: stop.is_stopped() || placer.hosts.replacement().is_some(),
        ..Observation::default()
    }
}

fn membership_rules(job: &Job, mode: LaunchMode, resumed: Option<&Checkpoint>) -> MembershipRules {
    let host_timeout = job.settings.training.host_timeout();
    MembershipRules {
        mode,
        expected_hosts: match mode {
            LaunchMode::Launcher { tasks } => tasks,
            _ => job.settings.cluster.hosts.unwrap_or(1),
        },
        gather_timeout: match mode {
            LaunchMode::Launcher { .. } => Some(job.settings.training.stall_timeout()),
            // A resumed run may have lost a host for good.
            _ => resumed.map(|_| host_timeout),
        },
        host_timeout,
        earlier_hosts: resumed.map_or(0, Placer::host_count_in),
        has_steps_left: has_steps_left(job, resumed),
    }
}

fn has_steps_left(job: &Job, resumed: Option<&Checkpoint>) -> bool {
    resumed.is_none_or(|checkpoint| checkpoint.counters.step.0 < job.batches.steps())
}
