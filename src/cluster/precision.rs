//! What `--precision auto` means for a job on its hosts.

use super::Precision;
use super::hosts::Hosts;
use super::layout::Layout;
use super::problem::Brief;
use crate::error::{ErrorKind, Result};
use crate::gpu::Dtype;
use crate::schedule;

/// A change of precision must make steps this much faster, which noise in the timings does not.
const WORTHWHILE: f64 = 1.1;

impl Precision {
    /// The type of matrix operands, unless that is left to [`choose`].
    pub(super) fn pinned(self) -> Option<Dtype> {
        match self {
            Self::Auto => None,
            Self::F32 => Some(Dtype::F32),
            Self::F16 => Some(Dtype::F16),
        }
    }
}

/// Plans the job in each precision that all devices pass their checks in, and takes the faster.
/// That is f32 in doubt, or what a `resumed` run had.
pub fn choose(hosts: &mut Hosts, brief: &Brief, resumed: Option<Dtype>) -> Result<Dtype> {
    let usual = brief.settings.precision.pinned().or(resumed).unwrap_or(Dtype::F32);
    // A stored plan brings its own.
    if brief.settings.precision != Precision::Auto || brief.settings.plan.is_some() {
        return Ok(usual);
    }
    loop {
        let losses = hosts.losses();
        let other = if usual == Dtype::F32 { Dtype::F16 } else { Dtype::F32 };
        let challenger = try_out(hosts, &Brief { operands: other, ..*brief })?;
        let holder = try_out(hosts, &Brief { operands: usual, ..*brief })?;
        if holder == Prospect::Unsafe && challenger == Prospect::Unsafe {
            // A device that works in neither is left out, and the others get their choice.
            hosts.survey(&Brief { operands: usual, ..*brief }.survey())?;
            if hosts.losses() > losses {
                continue;
            }
        }
        // Where nothing fits, the refusal should name the least that the job needs.
        let is_nearer = resumed.is_none() && other == Dtype::F16;
        return Ok(if challenger.beats(holder, is_nearer) { other } else { usual });
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Prospect {
    /// Some device fails a check or cannot hold a tensor.
    Unsafe,
    NoPlan,
    StepSeconds(f64),
}

impl Prospect {
    fn beats(self, holder: Self, wins_if_neither_fits: bool) -> bool {
        match (self, holder) {
            (Self::Unsafe, _) | (Self::NoPlan, Self::StepSeconds(_)) => false,
            (Self::NoPlan, Self::NoPlan) => wins_if_neither_fits,
            (Self::StepSeconds(own), Self::StepSeconds(theirs)) => WORTHWHILE * own < theirs,
            (_, Self::Unsafe | Self::NoPlan) => true,
        }
    }
}

fn try_out(hosts: &mut Hosts, brief: &Brief) -> Result<Prospect> {
    let pins = brief.settings.pins()?;
    // What cannot fit is not worth tuning for.
    if schedule::check_feasible(&brief.workload(&[]), &hosts.memory(), &pins).is_err() {
        return Ok(Prospect::NoPlan);
    }
    if !hosts.all_pass(&brief.survey())? {
        return Ok(Prospect::Unsafe);
    }
    match Layout::plan(hosts, brief, &pins) {
        Ok(layout) => Ok(Prospect::StepSeconds(layout.step_seconds())),
        Err(error) if error.kind() == ErrorKind::Input => Ok(Prospect::NoPlan),
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use super::Prospect::{NoPlan, StepSeconds, Unsafe};

    #[test]
    fn the_other_precision_wins_only_if_it_is_safe_and_clearly_faster_or_alone_fits() {
        let cases = [
            (StepSeconds(1.0), StepSeconds(1.5), true),
            (StepSeconds(1.0), StepSeconds(1.05), false),
            (StepSeconds(2.0), StepSeconds(1.0), false),
            (StepSeconds(9.0), NoPlan, true),
            (StepSeconds(9.0), Unsafe, true),
            (NoPlan, StepSeconds(9.0), false),
            (NoPlan, Unsafe, true),
            (Unsafe, StepSeconds(9.0), false),
            (Unsafe, NoPlan, false),
        ];
        for (at, (challenger, holder, wins)) in cases.into_iter().enumerate() {
            assert_eq!([true, false].map(|own| challenger.beats(holder, own)), [wins; 2], "{at}");
        }
    }
}
