//! The machine's single decisions. `simulation` tests that they add up to a safe run.

use std::time::Duration;

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::recovery::MOST_UNEXPLAINED_FAULTS;
use super::*;
use crate::error::{Error, ErrorKind};
use crate::events::{Event, Warning};

const LAUNCHER: LaunchMode = LaunchMode::Launcher { tasks: 3 };

/// A machine that expects three hosts, with what it sees.
struct Driver {
    machine: Membership,
    seen: Observation,
}

impl Driver {
    fn new(mode: LaunchMode, gather_timeout: Option<Duration>, present: usize) -> Self {
        let host_timeout = Duration::from_secs(30);
        let rules = MembershipRules {
            mode,
            expected_hosts: 3,
            gather_timeout,
            host_timeout,
            earlier_hosts: 0,
            has_steps_left: true,
        };
        let census = Census { present, has_spare_local_device: true, ..Census::default() };
        let seen = Observation { census, saved: Some(0), ..Observation::default() };
        Self { machine: Membership::new(rules), seen }
    }

    fn training(mode: LaunchMode) -> Self {
        let mut driver = Self::new(mode, None, 3);
        driver.succeed_until_training();
        driver
    }

    fn succeed(&mut self) -> Instruction {
        self.machine.next(Outcome::Done, &self.seen)
    }

    fn succeed_until_training(&mut self) {
        assert!((0..5).any(|_| self.succeed() == Instruction::Train));
    }

    /// Fails the current instruction, and follows the machine up to its next plan or its end.
    fn fail(&mut self, kind: ErrorKind) -> Instruction {
        self.fail_and_lose(kind, 0)
    }

    /// The same, and `losses` hosts turn out to have gone.
    fn fail_and_lose(&mut self, kind: ErrorKind, losses: usize) -> Instruction {
        let mut instruction = self.machine.next(Outcome::Failed(Error::new(kind, "")), &self.seen);
        self.seen.census.losses += losses;
        while !matches!(instruction, Instruction::Plan(_) | Instruction::End(_) | Instruction::Wait)
        {
            instruction = self.succeed();
        }
        instruction
    }
}

fn may_drop_pins(instruction: &Instruction) -> Option<bool> {
    match *instruction {
        Instruction::Plan(PlanOptions { may_drop_pins, .. }) => Some(may_drop_pins),
        _ => None,
    }
}

#[test]
fn missing_hosts_are_waited_for_left_out_or_fatal() {
    let timeout = Some(WAIT_INTERVAL);
    let after_one_wait = |mode, timeout, present| {
        let mut driver = Driver::new(mode, timeout, 2);
        assert_eq!(driver.succeed(), Instruction::Wait);
        driver.seen.census.present = present;
        driver.succeed()
    };
    for mode in [LaunchMode::Ticket, LAUNCHER] {
        assert_eq!(may_drop_pins(&after_one_wait(mode, timeout, 3)), Some(false));
    }
    assert_eq!(after_one_wait(LaunchMode::Ticket, None, 2), Instruction::Wait);
    assert_eq!(may_drop_pins(&after_one_wait(LaunchMode::Ticket, timeout, 2)), Some(true));
    let missing = Ending::TasksMissing { tasks: 3, waited: WAIT_INTERVAL };
    assert_eq!(after_one_wait(LAUNCHER, timeout, 2), Instruction::End(missing));
}

#[test]
fn a_job_that_does_not_fit_is_refused_at_first_and_waits_for_room_after_a_loss() {
    let mut driver = Driver::new(LaunchMode::Ticket, None, 3);
    driver.succeed();
    assert!(matches!(driver.fail(ErrorKind::DoesNotFit), Instruction::End(Ending::Failed(_))));

    let mut driver = Driver::training(LaunchMode::Ticket);
    driver.fail_and_lose(ErrorKind::HostLost, 1);
    assert_eq!(driver.fail(ErrorKind::DoesNotFit), Instruction::Wait);
    let events = driver.machine.take_events();
    assert!(matches!(events[..], [Event::Warning(Warning::WaitingForRoom { .. })]), "{events:?}");
    driver.seen.census.has_newcomer = true;
    assert!(matches!(
        driver.succeed(),
        Instruction::Plan(PlanOptions { admit_newcomers: true, .. })
    ));
}

#[test]
fn a_host_that_stood_by_and_went_is_not_blamed_for_a_later_error() {
    let after_standby_went = |kind| {
        let mut driver = Driver::training(LaunchMode::Ticket);
        driver.seen.done = 5;
        driver.seen.census.losses = 1;
        driver.fail(kind)
    };
    assert!(matches!(after_standby_went(ErrorKind::Other), Instruction::End(Ending::Failed(_))));
    let restart = after_standby_went(ErrorKind::Fault);
    assert!(matches!(restart, Instruction::Plan(PlanOptions { forget_routes: true, .. })));
}

#[test]
fn a_host_that_asks_to_leave_is_kept_until_a_save_succeeds() {
    let mut driver = Driver::training(LaunchMode::Ticket);
    driver.seen.done = 5;
    driver.seen.census.has_leaver = true;
    assert_eq!(driver.succeed(), Instruction::TrySave);
    assert_eq!(driver.succeed(), Instruction::Train);
    assert!(!driver.machine.wants_pause(&driver.seen));

    driver.seen.now += SAVE_RETRY_DELAY;
    assert_eq!(driver.succeed(), Instruction::TrySave);
    driver.seen.saved = Some(5);
    assert_eq!(driver.succeed(), Instruction::StopWorkers);
}

#[test]
fn a_job_survives_every_loss_and_never_circles_without_saving() {
    use ErrorKind::{Diverged, Fault, HostLost, Other, OutOfMemory};
    let mut random = ChaCha8Rng::seed_from_u64(1);
    for _ in 0..2000 {
        let mode = *[LaunchMode::Alone, LaunchMode::Ticket, LAUNCHER].choose(&mut random).unwrap();
        let mut driver = Driver::training(mode);
        let mut faults = 0;
        let mut unexplained = 0;
        loop {
            if random.random_bool(0.2) {
                driver.seen.done += 2;
                driver.seen.saved = Some(driver.seen.done);
                faults = 0;
                unexplained = 0;
            }
            let kinds: &[_] = if random.random_bool(0.9) {
                &[Fault, HostLost]
            } else {
                &[OutOfMemory, Diverged, Other]
            };
            let kind = *kinds.choose(&mut random).unwrap();
            let has_loss = random.random_bool(0.4);

            let next = may_drop_pins(&driver.fail_and_lose(kind, has_loss.into()));
            let goes_on = next.is_some();
            if mode == LAUNCHER || kind == Diverged {
                assert!(!goes_on);
            } else if has_loss {
                assert_eq!(goes_on, kind.is_transient() || (driver.seen.done > 0 && faults == 0));
                assert_ne!(next, Some(false));
            } else {
                unexplained += 1;
                let may_retry = mode == LaunchMode::Ticket && kind.is_transient();
                assert_eq!(goes_on, may_retry && unexplained < MOST_UNEXPLAINED_FAULTS);
            }
            if !goes_on {
                break;
            }
            faults += 1;
            assert_eq!(
                driver.succeed(),
                Instruction::StartWorkers { save_after_first_step: faults > 1 }
            );
            driver.succeed_until_training();
        }
    }
}

#[test]
fn layers_move_under_any_launch_mode_and_keep_the_pins() {
    for mode in [LaunchMode::Alone, LaunchMode::Ticket, LAUNCHER] {
        let mut driver = Driver::training(mode);
        let mut ask_to_move = |saved| {
            driver.seen = Observation { done: 5, saved: Some(saved), ..driver.seen };
            driver.machine.next(Outcome::SavedToMoveLayers, &driver.seen)
        };
        assert_eq!(ask_to_move(4), Instruction::Train);
        assert_eq!(ask_to_move(5), Instruction::StopWorkers);
        assert_eq!(may_drop_pins(&driver.succeed()), Some(false));
    }
}

#[test]
fn a_change_that_fails_at_once_is_undone_under_any_launch_mode_unless_a_loss_explains_it() {
    for mode in [LaunchMode::Alone, LaunchMode::Ticket, LAUNCHER] {
        let after_failure = |losses| {
            let mut driver = Driver::training(mode);
            driver.seen.has_untried_change = true;
            match driver.fail_and_lose(ErrorKind::OutOfMemory, losses) {
                Instruction::Plan(options) => Some((options.undo_change, options.may_drop_pins)),
                _ => None,
            }
        };
        assert_eq!(after_failure(0), Some((true, false)));
        assert_eq!(after_failure(1), (mode != LAUNCHER).then_some((false, true)));
    }
}
