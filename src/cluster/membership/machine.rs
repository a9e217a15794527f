//! The state machine that leads a run from its first host to its end.
//!
//! ```text
//! Gathering → Planning → Starting → Training ⇄ ComparingLayouts
//!               ↑  ⇅                  ├→ WritingResult, SavingToStop → the end
//!               │ WaitingForRoom      ├→ SavingToReplan ─┐
//!               │                     └→ an error → (SavingAfterError) → StoppingAfterError
//!               ├─────────── StoppingToReplan ←──────────┘                    ↓
//!               └──────────────────────────────────────────────────────── FindingLosses
//! ```
//!
//! Every change of hosts goes through a checkpoint: no state is ever repaired in place. So does a move
//! of layers between the same hosts, which goes from `Training` straight to `StoppingToReplan`.
//!
//! If a change of plan fails before its first step has ended, and nothing is lost, the change is
//! undone, under any launch mode.

use std::time::Duration;

use super::protocol::{
    Ending, Instruction, LaunchMode, MembershipRules, Observation, Outcome, PlanOptions,
    SAVE_RETRY_DELAY, WAIT_INTERVAL,
};
use super::recovery::{FaultCount, FaultReport};
use crate::error::{Error, ErrorKind};
use crate::events::{Event, Warning};

/// Each phase awaits the outcome of the instruction that began it.
#[derive(Debug)]
enum Phase {
    Gathering {
        /// Summed from the waits, so that it leaves out any time in which the process was suspended.
        waited: Duration,
        /// The number of hosts that the user was last told of.
        reported: usize,
    },
    Planning,
    WaitingForRoom,
    Starting,
    Training,
    ComparingLayouts,
    SavingToReplan,
    StoppingToReplan,
    SavingToStop,
    WritingResult,
    SavingAfterError(Error),
    StoppingAfterError(Error),
    FindingLosses(Error),
    Ended,
}

pub struct Membership {
    rules: MembershipRules,
    phase: Phase,
    /// Whether the hosts are no longer those that the settings were meant for.
    have_hosts_changed: bool,
    /// The losses that the current plan knew of when it was begun.
    losses_when_planned: usize,
    /// The losses that cannot explain the last error, since they were known before it.
    losses_before_error: usize,
    /// The step that the current workers started from.
    first_step: u64,
    has_trained: bool,
    faults: FaultCount,
    /// Whether the run could go on after the last error even with fewer devices.
    survives_loss: bool,
    /// Until this time, hosts that come or want to leave are not attended to.
    host_changes_wait_until: Duration,
    /// Whether a change of layout was decided, but its checkpoint could not be saved.
    is_replan_due: bool,
    events: Vec<Event>,
}

impl Membership {
    pub fn new(rules: MembershipRules) -> Self {
        Self {
            rules,
            phase: Phase::Gathering { waited: Duration::ZERO, reported: 0 },
            have_hosts_changed: false,
            losses_when_planned: 0,
            losses_before_error: 0,
            first_step: 0,
            has_trained: false,
            faults: FaultCount::default(),
            survives_loss: false,
            host_changes_wait_until: Duration::ZERO,
            is_replan_due: false,
            events: Vec::new(),
        }
    }

    /// Takes the outcome of the last instruction, which at first is `Done`, and gives the next.
    pub fn next(&mut self, outcome: Outcome, seen: &Observation) -> Instruction {
        use Outcome::{BetterLayoutFound, Failed, SavedToMoveLayers};
        if matches!(self.phase, Phase::Training) && seen.done > self.first_step + 1 {
            self.has_trained = true;
        }
        match (std::mem::replace(&mut self.phase, Phase::Ended), outcome) {
            (Phase::Gathering { .. } | Phase::WaitingForRoom, Failed(error)) => fail(error),
            (Phase::Gathering { waited, reported }, _) => self.gather(waited, reported, seen),
            (Phase::Planning, outcome) => self.after_planning(outcome, seen),
            (Phase::WaitingForRoom, _) => self.wait_for_room(seen),

            (Phase::SavingAfterError(error), _) => self.stop_after_error(error, seen),
            (Phase::StoppingAfterError(error), _) => {
                self.enter(Phase::FindingLosses(error), Instruction::FindLosses)
            }
            (Phase::FindingLosses(error), Failed(_)) => self.give_up(error, seen),
            (Phase::FindingLosses(error), _) => self.recover(error, seen),
            (Phase::Ended, _) => panic!("a run that has ended takes no outcome"),

            // Workers that fail to start are gone at once, and with them any host that was lost.
            (Phase::Starting, Failed(error)) => {
                self.after_error(error, self.losses_when_planned, seen)
            }
            // A host that runs workers counts as lost only once they have been stopped.
            (_, Failed(error)) => self.after_error(error, seen.census.losses, seen),
            (Phase::Starting, _) => self.after_start(seen),
            (Phase::ComparingLayouts, BetterLayoutFound) => {
                self.enter(Phase::SavingToReplan, Instruction::TrySave)
            }
            (Phase::Training, SavedToMoveLayers)
                if seen.saved == Some(seen.done) && !seen.is_stop_requested =>
            {
                // A replayed move comes again after each fault, which is no progress.
                self.faults.note_checkpoint(seen.saved);
                self.enter(Phase::StoppingToReplan, Instruction::StopWorkers)
            }
            (Phase::Training | Phase::ComparingLayouts, _) => self.between_steps(seen),
            (Phase::SavingToReplan, _) => self.after_save_to_replan(seen),
            (Phase::StoppingToReplan, _) => self.replan(seen),
            (Phase::SavingToStop, _) => Instruction::End(Ending::Stopped),
            (Phase::WritingResult, _) => Instruction::End(Ending::Finished),
        }
    }

    /// Whether training should pause at the end of this step, so that [`next`](Self::next) can act.
    pub fn wants_pause(&self, seen: &Observation) -> bool {
        seen.is_stop_requested || self.has_host_change(seen)
    }

    /// What the user should be told since the last call.
    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    fn enter(&mut self, phase: Phase, instruction: Instruction) -> Instruction {
        self.phase = phase;
        instruction
    }

    fn warn(&mut self, warning: Warning) {
        self.events.push(Event::Warning(warning));
    }

    fn gather(&mut self, waited: Duration, reported: usize, seen: &Observation) -> Instruction {
        let present = seen.census.present;
        let expected = self.rules.expected_hosts;
        if seen.is_stop_requested {
            return Instruction::End(Ending::Stopped);
        }
        // Hosts with a ticket have gone home once the last step is taken. A launcher's tasks will come.
        let needs_hosts = self.rules.has_steps_left || self.rules.mode.is_launcher();
        if present < expected && needs_hosts {
            if self.rules.gather_timeout.is_none_or(|timeout| waited < timeout) {
                if present != reported {
                    self.events.push(Event::WaitingForHosts { present, expected });
                }
                let phase = Phase::Gathering { waited: waited + WAIT_INTERVAL, reported: present };
                return self.enter(phase, Instruction::Wait);
            }
            if let LaunchMode::Launcher { tasks } = self.rules.mode {
                return Instruction::End(Ending::TasksMissing { tasks, waited });
            }
            self.warn(Warning::HostsMissing { present, expected });
        }
        // A run that had grown past the expected hosts may need the others again.
        let wanted = expected.max(self.rules.earlier_hosts);
        self.have_hosts_changed = self.rules.mode == LaunchMode::Ticket && present < wanted;
        self.replan(seen)
    }

    fn replan(&mut self, seen: &Observation) -> Instruction {
        // A host that keeps dying and coming back would otherwise be in every plan.
        let admit_newcomers = !self.faults.is_repeating();
        self.plan(admit_newcomers, Occasion::Other, seen)
    }

    fn plan(
        &mut self,
        admit_newcomers: bool,
        occasion: Occasion,
        seen: &Observation,
    ) -> Instruction {
        self.have_hosts_changed |= self.has_new_loss(seen);
        self.losses_when_planned = seen.census.losses;
        self.is_replan_due = false;
        let instruction = Instruction::Plan(PlanOptions {
            admit_newcomers,
            may_drop_pins: self.have_hosts_changed,
            forget_routes: occasion == Occasion::UnexplainedFault,
            undo_change: occasion == Occasion::FailedChange,
        });
        self.enter(Phase::Planning, instruction)
    }

    fn has_new_loss(&self, seen: &Observation) -> bool {
        seen.census.losses > self.losses_when_planned
    }

    fn after_planning(&mut self, outcome: Outcome, seen: &Observation) -> Instruction {
        if seen.is_stop_requested {
            return Instruction::End(Ending::Stopped);
        }
        if self.has_new_loss(seen) {
            return self.replan(seen);
        }
        let Outcome::Failed(error) = outcome else {
            let save_after_first_step = self.faults.is_repeating();
            return self
                .enter(Phase::Starting, Instruction::StartWorkers { save_after_first_step });
        };
        // On the hosts that the user chose, a job that does not fit is theirs to mend.
        if !(lacks_room(&error) && self.have_hosts_changed) {
            return fail(error);
        }
        let cause = error.within("the job does not fit on what is left");
        if self.rules.mode != LaunchMode::Ticket {
            // Started again, it has all its devices back.
            return fail(cause.with_kind(ErrorKind::Fault));
        }
        if !seen.census.has_newcomer {
            self.warn(Warning::WaitingForRoom { cause });
        }
        self.wait_for_room(seen)
    }

    fn wait_for_room(&mut self, seen: &Observation) -> Instruction {
        if seen.is_stop_requested {
            Instruction::End(Ending::Stopped)
        } else if seen.census.has_newcomer {
            // Even while faults repeat, since nothing can be trained without it.
            self.plan(true, Occasion::Other, seen)
        } else {
            self.enter(Phase::WaitingForRoom, Instruction::Wait)
        }
    }

    fn after_start(&mut self, seen: &Observation) -> Instruction {
        self.first_step = seen.done;
        if self.faults.is_repeating() {
            self.host_changes_wait_until = seen.now + 2 * self.rules.host_timeout;
        }
        self.between_steps(seen)
    }

    fn between_steps(&mut self, seen: &Observation) -> Instruction {
        if seen.is_complete {
            return self.enter(Phase::WritingResult, Instruction::WriteResult);
        }
        if seen.is_stop_requested {
            return self.enter(Phase::SavingToStop, Instruction::SaveToStop);
        }
        if !self.has_host_change(seen) {
            return self.enter(Phase::Training, Instruction::Train);
        }
        self.have_hosts_changed = true;
        if self.is_replan_due || seen.census.has_leaver {
            self.enter(Phase::SavingToReplan, Instruction::TrySave)
        } else {
            self.enter(Phase::ComparingLayouts, Instruction::CompareLayouts)
        }
    }

    fn has_host_change(&self, seen: &Observation) -> bool {
        self.rules.mode == LaunchMode::Ticket
            && seen.now >= self.host_changes_wait_until
            && (seen.census.has_profiled_newcomer || seen.census.has_leaver || self.is_replan_due)
    }

    /// The workers are only stopped once nothing would be lost with them.
    fn after_save_to_replan(&mut self, seen: &Observation) -> Instruction {
        if seen.saved == Some(seen.done) {
            self.faults = FaultCount::default();
            return self.enter(Phase::StoppingToReplan, Instruction::StopWorkers);
        }
        self.is_replan_due = true;
        self.host_changes_wait_until = seen.now + SAVE_RETRY_DELAY;
        self.between_steps(seen)
    }

    fn after_error(
        &mut self,
        mut error: Error,
        earlier_losses: usize,
        seen: &Observation,
    ) -> Instruction {
        self.losses_before_error = earlier_losses;
        if seen.has_untried_change && lacks_room(&error) {
            // The job itself fits, so the user has nothing to mend.
            error = error.with_kind(ErrorKind::Fault);
        }
        self.survives_loss = self.has_other_devices_for(&error, seen);
        if error.kind().is_transient() && self.may_recover(seen) {
            // Some worker's state has gone, so there is nothing whole to save.
            self.enter(Phase::StoppingAfterError(error), Instruction::StopWorkers)
        } else if error.kind() == ErrorKind::Diverged {
            // The last step is garbage, and must not push out the checkpoints from before.
            self.give_up(error, seen)
        } else {
            self.enter(Phase::SavingAfterError(error), Instruction::SaveAfterError)
        }
    }

    fn stop_after_error(&mut self, error: Error, seen: &Observation) -> Instruction {
        if self.may_recover(seen) {
            self.enter(Phase::StoppingAfterError(error), Instruction::StopWorkers)
        } else {
            self.give_up(error, seen)
        }
    }

    fn may_recover(&self, seen: &Observation) -> bool {
        (self.survives_loss || seen.has_untried_change) && !seen.is_stop_requested
    }

    /// Whether other devices might succeed where these have failed.
    fn has_other_devices_for(&self, error: &Error, seen: &Observation) -> bool {
        let has_other_devices = match self.rules.mode {
            LaunchMode::Alone => seen.census.has_spare_local_device,
            LaunchMode::Ticket => true,
            LaunchMode::Launcher { .. } => false,
        };
        let is_numeric = matches!(error.kind(), ErrorKind::Diverged | ErrorKind::Overflow);
        has_other_devices && !is_numeric
    }

    fn recover(&mut self, error: Error, seen: &Observation) -> Instruction {
        let fault = FaultReport {
            kind: error.kind(),
            has_loss: seen.census.losses > self.losses_before_error,
            saved: seen.saved,
            has_trained: self.has_trained,
        };
        if seen.has_untried_change && !fault.has_loss {
            self.warn(Warning::ChangeUndone { cause: error });
            self.faults.note_checkpoint(seen.saved);
            return self.plan(!self.faults.is_repeating(), Occasion::FailedChange, seen);
        }
        if !self.survives_loss || !self.faults.allows_recovery(self.rules.mode, fault) {
            return self.give_up(error, seen);
        }
        let mut occasion = Occasion::Other;
        if !fault.has_loss {
            occasion = Occasion::UnexplainedFault;
            self.warn(Warning::RestartingAll { cause: error });
        }
        if self.faults.is_repeating() && self.rules.mode == LaunchMode::Ticket {
            self.warn(Warning::RepeatedFaults);
        }
        self.plan(!self.faults.is_repeating(), occasion, seen)
    }

    fn give_up(&self, error: Error, seen: &Observation) -> Instruction {
        // A launcher also signals its tasks because one of them has died, and then wants a restart.
        let is_stopped_by_user = seen.is_stop_requested && !self.rules.mode.is_launcher();
        Instruction::End(match error.kind() {
            ErrorKind::Interrupted => Ending::Stopped,
            kind if kind.is_transient() && is_stopped_by_user => Ending::StoppedAfterFault(error),
            _ => Ending::Failed(error),
        })
    }
}

/// Why a plan is needed.
#[derive(PartialEq)]
enum Occasion {
    /// It may have been a link's, so the routes between hosts are in doubt.
    UnexplainedFault,
    FailedChange,
    Other,
}

fn lacks_room(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::DoesNotFit | ErrorKind::OutOfMemory)
}

fn fail(error: Error) -> Instruction {
    Instruction::End(Ending::Failed(error))
}
