//! When a job starts, and whether it goes on after a fault. It does no I/O and reads no clock.

use std::time::Duration;

use crate::error::ErrorKind;

/// Faults in a row, with nobody to blame and nothing saved between them, that end a job.
const MOST_UNEXPLAINED: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Company {
    /// Nobody can join.
    Alone,
    /// Hosts come with a ticket, when people get round to it.
    Invited,
    /// A launcher starts all tasks, and restarts them all.
    Launched,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Roll {
    Wait,
    Start,
    GiveUp,
}

/// What is known of a fault once every host has answered or been given up.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub kind: ErrorKind,
    /// Whether a host or device has gone.
    pub has_culprit: bool,
    /// The step of the newest checkpoint.
    pub saved: Option<u64>,
}

#[derive(Debug)]
pub struct Policy {
    pub company: Company,
    pub expected_hosts: usize,
    /// How long they are waited for. None is for ever.
    pub patience: Option<Duration>,
    /// Whether the hosts are not those that the settings were meant for.
    has_changed: bool,
    has_trained: bool,
    since_saved: SinceSaved,
}

#[derive(Debug, Default)]
struct SinceSaved {
    step: Option<u64>,
    faults: u32,
    unexplained: u32,
}

impl Policy {
    pub fn new(company: Company, expected_hosts: usize, patience: Option<Duration>) -> Self {
        let (has_changed, has_trained, since_saved) = Default::default();
        Self { company, expected_hosts, patience, has_changed, has_trained, since_saved }
    }

    /// Before the first layout.
    pub fn on_roll(&mut self, present: usize, waited: Duration) -> Roll {
        if present >= self.expected_hosts {
            Roll::Start
        } else if self.patience.is_none_or(|patience| waited < patience) {
            Roll::Wait
        } else if self.company == Company::Launched {
            Roll::GiveUp
        } else {
            self.has_changed = true;
            Roll::Start
        }
    }

    pub fn on_change(&mut self) {
        self.has_changed = true;
    }

    pub fn on_progress(&mut self) {
        self.has_trained = true;
    }

    /// Otherwise a pin that does not fit is the user's mistake.
    pub fn may_relax_pins(&self) -> bool {
        self.has_changed
    }

    /// Whether faults keep coming before anything is saved, as from a host that dies and returns.
    /// The job should then save at once, and do without newcomers for a while.
    pub fn is_wary(&self) -> bool {
        self.since_saved.faults > 1
    }

    /// The job has saved, in order to change its layout.
    pub fn on_save(&mut self) {
        self.since_saved = SinceSaved::default();
    }

    pub fn goes_on_after(&mut self, Fault { kind, has_culprit, saved }: Fault) -> bool {
        if self.since_saved.step != saved {
            self.since_saved = SinceSaved { step: saved, ..SinceSaved::default() };
        }
        let since = &mut self.since_saved;
        // A device that runs out of memory is only to blame if the job has fitted on others, and
        // if the next one does not run out too.
        let is_fault =
            kind == ErrorKind::Fault || (has_culprit && self.has_trained && since.faults == 0);
        if self.company == Company::Launched || kind == ErrorKind::Diverged || !is_fault {
            return false;
        }
        since.faults += 1;
        since.unexplained += u32::from(!has_culprit);
        self.has_changed |= has_culprit;
        has_culprit || (self.company == Company::Invited && since.unexplained < MOST_UNEXPLAINED)
    }
}

#[cfg(test)]
mod tests {
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn missing_hosts_are_waited_for_left_out_or_fatal() {
        for (company, patience, late) in [
            (Company::Invited, None, Roll::Wait),
            (Company::Invited, Some(SECOND), Roll::Start),
            (Company::Launched, Some(SECOND), Roll::GiveUp),
        ] {
            let mut policy = Policy::new(company, 3, patience);
            assert_eq!(policy.on_roll(2, SECOND / 2), Roll::Wait);
            assert_eq!(policy.on_roll(3, SECOND / 2), Roll::Start);
            assert!(!policy.may_relax_pins());
            assert_eq!(policy.on_roll(2, SECOND), late);
            assert_eq!(policy.may_relax_pins(), late == Roll::Start);
        }
    }

    #[test]
    fn a_job_survives_every_loss_and_never_circles_without_saving() {
        use ErrorKind::{Diverged, Input, Other};
        let mut random = ChaCha8Rng::seed_from_u64(1);
        for _ in 0..2000 {
            let companies = [Company::Alone, Company::Invited, Company::Launched];
            let company = *companies.choose(&mut random).unwrap();
            let (mut policy, mut saved) = (Policy::new(company, 2, None), 0);
            let (mut faults, mut circles) = (0, 0);
            loop {
                if random.random_bool(0.2) {
                    policy.on_progress();
                    (saved, faults, circles) = (saved + 1, 0, 0);
                }
                let odd = *[Input, Diverged, Other].choose(&mut random).unwrap();
                let kind = if random.random_bool(0.9) { ErrorKind::Fault } else { odd };
                let has_culprit = random.random_bool(0.4);
                let goes_on = policy.goes_on_after(Fault { kind, has_culprit, saved: Some(saved) });
                if company == Company::Launched || kind == Diverged {
                    assert!(!goes_on);
                } else if has_culprit {
                    assert_eq!(goes_on, kind == ErrorKind::Fault || (saved > 0 && faults == 0));
                    assert!(!goes_on || policy.may_relax_pins());
                } else {
                    circles += 1;
                    let may_retry = (company, kind) == (Company::Invited, ErrorKind::Fault);
                    assert_eq!(goes_on, may_retry && circles < MOST_UNEXPLAINED);
                }
                if !goes_on {
                    break;
                }
                faults += 1;
                assert_eq!(policy.is_wary(), faults > 1);
            }
        }
    }
}
