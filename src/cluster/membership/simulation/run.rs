//! A simulated coordinator among hosts that fail at random. It obeys each instruction blindly, as the
//! real one does, and asserts that doing so is safe.

use std::time::Duration;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::host::{DEADLINES, Health, SimulatedHost, TICK};
use crate::cluster::membership::*;
use crate::error::{Error, ErrorKind};

const STEPS: u64 = 24;
/// No misfortune begins after this, and a host comes whenever the run waits for one.
const CALM: Duration = Duration::from_secs(60);
/// A run that has not ended by then hangs.
const TIME_LIMIT: Duration = Duration::from_secs(400);

/// What comes of the move that a plan file makes.
#[derive(Clone, Copy, PartialEq)]
enum MovedLayout {
    Works,
    RunsOutOfMemory,
    /// Its first step ends, and then it fails before it can save.
    FailsLater,
}

pub struct SimulatedRun {
    seed: u64,
    random: ChaCha8Rng,
    mode: LaunchMode,
    /// The members, the coordinator included, that the model needs.
    needed_hosts: usize,
    checkpoint_every: u64,
    /// The chance of a misfortune in each tick.
    trouble: f64,
    /// Whether the run is resumed after its last step, and has not planned yet.
    needs_no_gathering: bool,
    /// The step after which a plan file moves layers, until that is undone.
    replayed_step: Option<u64>,
    moved_layout: MovedLayout,

    pub now: Duration,
    hosts: Vec<SimulatedHost>,
    losses: usize,
    is_stop_requested: bool,
    disk_is_full_until: Duration,
    has_failed_link: bool,

    has_plan: bool,
    /// Whether the workers run, or are about to, in the plan file's new layout.
    has_moved: bool,
    has_untried_change: bool,
    /// The steps that the running workers' weights have taken, in order.
    workers: Option<Vec<u64>>,
    /// The same for the newest checkpoint.
    checkpoint: Option<Vec<u64>>,
    /// Whether an error has come since the workers started. Only then may steps be lost.
    has_error: bool,
    errors_since_save: u32,
    result: Option<Vec<u64>>,
}

impl SimulatedRun {
    pub fn new(seed: u64) -> (Self, Membership) {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let expected_hosts = random.random_range(2..=4);
        let (mode, expected_hosts, gather_timeout) = match random.random_range(0..10) {
            0 => (LaunchMode::Alone, 1, None),
            1 | 2 => {
                (LaunchMode::Launcher { tasks: expected_hosts }, expected_hosts, Some(3 * TICK))
            }
            3..=5 => (LaunchMode::Ticket, expected_hosts, Some(3 * TICK)),
            _ => (LaunchMode::Ticket, expected_hosts, None),
        };
        let host_timeout = DEADLINES.silence;
        let has_steps_left = random.random_bool(0.95);
        let rules = MembershipRules {
            mode,
            expected_hosts,
            gather_timeout,
            host_timeout,
            earlier_hosts: 0,
            has_steps_left,
        };
        let mut run = Self {
            seed,
            mode,
            needed_hosts: random.random_range(1..=expected_hosts),
            checkpoint_every: random.random_range(1..=STEPS),
            trouble: random.random_range(0.0..0.5),
            needs_no_gathering: !has_steps_left && !mode.is_launcher(),
            replayed_step: random.random_bool(0.2).then(|| random.random_range(1..STEPS)),
            moved_layout: [
                MovedLayout::Works,
                MovedLayout::RunsOutOfMemory,
                MovedLayout::FailsLater,
            ][random.random_range(0..3)],
            random,
            now: Duration::ZERO,
            hosts: Vec::new(),
            losses: 0,
            is_stop_requested: false,
            disk_is_full_until: Duration::ZERO,
            has_failed_link: false,
            has_plan: false,
            has_moved: false,
            has_untried_change: false,
            workers: None,
            checkpoint: (!has_steps_left).then(|| (1..=STEPS).collect()),
            has_error: false,
            errors_since_save: 0,
            result: None,
        };
        let late_hosts =
            usize::from(run.random.random_bool(if has_steps_left { 0.1 } else { 0.8 }));
        (1 + late_hosts..expected_hosts).for_each(|_| run.add_host());
        (run, Membership::new(rules))
    }

    #[track_caller]
    pub fn check(&self, holds: bool, what: &str) {
        assert!(holds, "seed {}, at {:?}: {what}", self.seed, self.now);
    }

    fn add_host(&mut self) {
        let profiled_at = self.now + TICK * self.random.random_range(0..4);
        self.hosts.push(SimulatedHost::new(self.now, profiled_at));
    }

    fn tick(&mut self) {
        self.now += TICK;
        self.check(self.now < TIME_LIMIT, "a wait has not ended");
        if self.now < CALM && self.random.random_bool(self.trouble) {
            self.cause_trouble();
        }
        let launcher_is_stopping = self.mode.is_launcher() && self.is_stop_requested;
        for host in &mut self.hosts {
            host.tick(self.now, launcher_is_stopping);
        }
    }

    fn cause_trouble(&mut self) {
        let has_tickets = self.mode == LaunchMode::Ticket;
        let soon = self.now + TICK * self.random.random_range(1..10);
        let victim = self.random.random_range(0..self.hosts.len().max(1));
        let victim = self.hosts.get_mut(victim).filter(|host| host.health == Health::Working);
        match (self.random.random_range(0..40), victim) {
            (0, _) => self.is_stop_requested = true,
            (1..=3, _) => self.has_failed_link = true,
            (4..=7, _) => self.disk_is_full_until = soon,
            (8..=19, _) if has_tickets => self.add_host(),
            (20..=22, Some(host)) if has_tickets => {
                host.health = Health::Dead;
                // The new process names the old one as it joins.
                host.is_given_up = true;
                let had_workers = host.has_workers;
                self.add_host();
                self.hosts.last_mut().unwrap().is_restarted = had_workers;
            }
            (20..=25, Some(host)) => host.health = Health::Dead,
            (26..=32, Some(host)) => host.health = Health::FrozenUntil(soon),
            (33..=34, Some(host)) => host.health = Health::Stuck,
            (35.., Some(host)) if has_tickets => host.wants_to_leave = true,
            _ => {}
        }
    }

    pub fn observe(&mut self) -> Observation {
        if !self.mode.is_launcher() {
            let has_gone = |host: &mut SimulatedHost| {
                (host.is_given_up || host.wants_to_leave) && !host.has_workers
            };
            self.losses +=
                self.hosts.extract_if(.., has_gone).filter(|host| host.is_member).count();
        }
        let mut newcomers = self.hosts.iter().filter(|host| !host.is_member);
        let census = Census {
            present: 1 + self.hosts.len(),
            has_newcomer: newcomers.clone().count() > 0,
            has_profiled_newcomer: newcomers.any(|host| host.profiled_at <= self.now),
            has_leaver: self.hosts.iter().any(|host| host.wants_to_leave && host.has_workers),
            has_spare_local_device: self.seed.is_multiple_of(2),
            losses: self.losses,
        };
        Observation {
            now: self.now,
            census,
            is_stop_requested: self.is_stop_requested,
            done: self.done(),
            saved: self.checkpoint.as_ref().map(|steps| steps.len() as u64),
            is_complete: self.done() == STEPS,
            has_untried_change: self.has_untried_change,
        }
    }

    fn done(&self) -> u64 {
        self.workers.as_ref().map_or(0, |steps| steps.len() as u64)
    }

    /// Waits until every member has answered or been given up.
    fn ask_members(&mut self) -> Result<(), Error> {
        for host in &mut self.hosts {
            host.owes_answer = host.is_member;
        }
        loop {
            for host in &mut self.hosts {
                host.owes_answer &= host.health != Health::Working && !host.is_given_up;
            }
            if !self.hosts.iter().any(|host| host.owes_answer) {
                break;
            }
            if self.is_stop_requested {
                return Err(Error::new(ErrorKind::Interrupted, ""));
            }
            self.tick();
        }
        if self.mode.is_launcher() && self.hosts.iter().any(|host| host.is_given_up) {
            return Err(Error::new(ErrorKind::HostLost, ""));
        }
        Ok(())
    }

    /// Waits for work that needs every worker.
    fn wait_for_workers(&mut self) -> Result<(), Error> {
        self.check(self.workers.is_some(), "there are no workers");
        let stall_deadline = self.now + DEADLINES.stall;
        loop {
            self.tick();
            let mut working = self.hosts.iter().filter(|host| host.has_workers);
            if working.clone().any(|host| host.is_given_up) {
                return Err(Error::new(ErrorKind::HostLost, ""));
            }
            if self.has_failed_link || self.now > stall_deadline {
                return Err(Error::fault(""));
            }
            if working.all(|host| host.health == Health::Working) {
                return Ok(());
            }
        }
    }

    fn fail_if_moved_badly(&self) -> Result<(), Error> {
        match self.moved_layout {
            MovedLayout::RunsOutOfMemory if self.has_moved && self.has_untried_change => {
                Err(Error::new(ErrorKind::OutOfMemory, ""))
            }
            MovedLayout::FailsLater if self.has_moved && !self.has_untried_change => {
                Err(Error::fault(""))
            }
            _ => Ok(()),
        }
    }

    /// A full disk is no error, and leaves the checkpoint as it was.
    fn try_save(&mut self) -> Result<(), Error> {
        self.wait_for_workers()?;
        self.fail_if_moved_badly()?;
        if self.now >= self.disk_is_full_until {
            let saved = self.checkpoint.as_deref().unwrap_or_default();
            let goes_on_from_saved =
                self.workers.as_ref().is_some_and(|own| own.starts_with(saved));
            self.check(goes_on_from_saved, "a saved step has been lost");
            if self.checkpoint != self.workers {
                self.errors_since_save = 0;
            }
            self.checkpoint.clone_from(&self.workers);
        }
        Ok(())
    }

    fn save(&mut self) -> Result<(), Error> {
        while self.checkpoint != self.workers {
            self.try_save()?;
        }
        Ok(())
    }

    fn plan(&mut self, options: PlanOptions) -> Result<(), Error> {
        let PlanOptions { admit_newcomers, forget_routes, undo_change, .. } = options;
        self.check(self.has_untried_change || !undo_change, "there is no change to undo");
        if undo_change {
            self.replayed_step = None;
        }
        // After an error, the checkpoint's layout goes on.
        self.has_moved &= !self.has_error;
        self.has_untried_change &= !self.has_error;
        self.check(self.workers.is_none(), "it plans while workers hold the devices");
        self.has_failed_link &= !forget_routes;
        self.needs_no_gathering = false;
        let leaves_out_restarted =
            !admit_newcomers && self.hosts.iter().any(|host| host.is_restarted && !host.is_member);
        let keeps_failing = self.errors_since_save > 1;
        self.check(!leaves_out_restarted || keeps_failing, "a restarted host has lost its place");
        for host in &mut self.hosts {
            host.is_member |= admit_newcomers;
        }
        self.ask_members()?;
        let members = self.hosts.iter().filter(|host| host.is_member && !host.is_given_up);
        self.has_plan = 1 + members.count() >= self.needed_hosts;
        if self.has_plan { Ok(()) } else { Err(Error::does_not_fit("")) }
    }

    fn start_workers(&mut self) -> Result<(), Error> {
        self.check(self.has_plan, "workers start without a plan");
        self.check(self.workers.is_none(), "two groups of workers would commit the same steps");
        self.has_plan = false;
        self.has_error = false;
        for host in &mut self.hosts {
            host.has_workers = host.is_member;
        }
        self.workers = Some(self.checkpoint.get_or_insert_default().clone());
        self.wait_for_workers()
    }

    fn train(&mut self, machine: &Membership) -> Result<(), Error> {
        self.check(!self.has_error, "workers that have failed go on training");
        loop {
            self.wait_for_workers()?;
            self.fail_if_moved_badly()?;
            self.has_untried_change = false;
            let step = self.done() + 1;
            self.workers.as_mut().unwrap().push(step);
            if step.is_multiple_of(self.checkpoint_every) {
                return self.try_save();
            }
            if step == STEPS
                || Some(step) == self.replayed_step
                || machine.wants_pause(&self.observe())
            {
                return Ok(());
            }
        }
    }

    fn stop_workers(&mut self) {
        let loses_nothing = self.workers.is_none() || self.workers == self.checkpoint;
        self.check(loses_nothing || self.has_error, "steps are dropped although nothing failed");
        self.workers = None;
        for host in &mut self.hosts {
            host.has_workers = false;
        }
    }

    pub fn obey(&mut self, instruction: &Instruction, machine: &Membership) -> Outcome {
        self.try_to_obey(instruction, machine).unwrap_or_else(|error| {
            self.has_error = true;
            self.errors_since_save += 1;
            Outcome::Failed(error)
        })
    }

    fn try_to_obey(
        &mut self,
        instruction: &Instruction,
        machine: &Membership,
    ) -> Result<Outcome, Error> {
        match *instruction {
            Instruction::Wait => {
                self.check(!self.needs_no_gathering, "a finished run waits for its hosts");
                // The machine counts a wait as far shorter than a tick.
                if self.random.random_bool(0.1) {
                    self.tick();
                }
                if self.now >= CALM && self.mode == LaunchMode::Ticket {
                    self.add_host();
                }
            }
            Instruction::Plan(options) => self.plan(options)?,
            Instruction::StartWorkers { .. } => self.start_workers()?,
            Instruction::Train if Some(self.done()) == self.replayed_step && !self.has_moved => {
                self.save()?;
                self.has_moved = !self.is_stop_requested;
                self.has_untried_change = self.has_moved;
                return Ok(Outcome::SavedToMoveLayers);
            }
            Instruction::Train if self.random.random_bool(0.05) => {
                self.try_save()?;
                // The machine must keep the workers if the disk has refused the save.
                return Ok(Outcome::SavedToMoveLayers);
            }
            Instruction::Train => self.train(machine)?,
            Instruction::CompareLayouts => {
                for host in &mut self.hosts {
                    host.is_member |= host.profiled_at <= self.now;
                }
                if self.random.random_bool(0.7) {
                    return Ok(Outcome::BetterLayoutFound);
                }
            }
            Instruction::TrySave => self.try_save()?,
            Instruction::SaveToStop => self.save()?,
            // Every error of this simulation breaks the workers.
            Instruction::SaveAfterError => {}
            Instruction::WriteResult => {
                self.save()?;
                self.result.clone_from(&self.workers);
            }
            Instruction::StopWorkers => self.stop_workers(),
            Instruction::FindLosses => self.ask_members()?,
            Instruction::End(_) => unreachable!("the caller ends the run"),
        }
        Ok(Outcome::Done)
    }

    pub fn check_ending(&mut self, ending: &Ending) {
        match ending {
            Ending::Finished => {
                let each_step_once = self.result == Some((1..=STEPS).collect());
                self.check(each_step_once, "the result has not taken each step once");
            }
            Ending::Stopped => {
                self.check(self.is_stop_requested, "it stops unasked");
                self.stop_workers();
            }
            Ending::StoppedAfterFault(_) => {
                self.check(self.is_stop_requested && self.has_error, "it stops unasked");
            }
            Ending::TasksMissing { .. } => self.check(self.mode.is_launcher(), "it has no tasks"),
            Ending::Failed(error) => {
                let could_go_on =
                    self.mode == LaunchMode::Ticket && error.kind() != ErrorKind::Fault;
                self.check(error.kind() != ErrorKind::OutOfMemory, "a move has ended the run");
                self.check(!could_go_on, "a lost host has ended the run");
            }
        }
    }
}
