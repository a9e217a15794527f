//! What `--precision auto` means for a job on its hosts, and why there is no `bf16`.

use std::ffi::OsStr;

use clap::builder::{EnumValueParser, PossibleValue, TypedValueParser, ValueParser};

use super::hosts::Hosts;
use super::problem::Brief;
use super::{Precision, relax, signals};
use crate::console;
use crate::error::{ErrorKind, Result};
use crate::gpu::Dtype;
use crate::kernels::KernelMode;
use crate::schedule;

/// f16 must make steps this much faster, which noise in the timings does not.
const WORTHWHILE: f64 = 1.1;

impl Precision {
    pub(crate) fn parser() -> ValueParser {
        PrecisionParser(EnumValueParser::new()).into()
    }

    /// The type of matrix operands, unless that is left to [`choose`].
    pub(super) fn pinned(self) -> Option<Dtype> {
        match self {
            Self::Auto => None,
            Self::F32 => Some(Dtype::F32),
            Self::F16 => Some(Dtype::F16),
        }
    }
}

/// Takes the names of [`Precision`], and explains the one that users miss.
#[derive(Clone)]
struct PrecisionParser(EnumValueParser<Precision>);

impl TypedValueParser for PrecisionParser {
    type Value = Precision;

    fn parse_ref(
        &self,
        command: &clap::Command,
        flag: Option<&clap::Arg>,
        value: &OsStr,
    ) -> Result<Precision, clap::Error> {
        if !["bf16", "bfloat16"].iter().any(|name| value.eq_ignore_ascii_case(name)) {
            return self.0.parse_ref(command, flag, value);
        }
        let why = "--precision bf16 is not needed: use f16. Each f16 tensor has a scale of its own, so \
                   models that were trained in bf16 do not overflow. It keeps three more bits than \
                   bf16, and runs on every vendor's tensor cores. --save-dtype bf16 writes the result \
                   in bf16\n";
        Err(clap::Error::raw(clap::error::ErrorKind::InvalidValue, why).with_cmd(command))
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        self.0.possible_values()
    }
}

/// Plans the job in each precision that all devices pass their checks in, and takes the faster. A
/// `resumed` run keeps its own for as long as that has a plan.
pub fn choose(
    hosts: &mut Hosts,
    brief: &Brief,
    resumed: Option<Dtype>,
    may_relax: bool,
) -> Result<Dtype> {
    let usual = brief.settings.precision.pinned().or(resumed).unwrap_or(Dtype::F32);
    // A stored plan brings its own.
    if brief.settings.precision != Precision::Auto || brief.settings.plan.is_some() {
        return Ok(usual);
    }
    // Every device with tensor cores has them for f16, and few for f32.
    if brief.settings.kernels == KernelMode::Cooperative {
        return Ok(Dtype::F16);
    }
    loop {
        let losses = hosts.losses();
        let mut prospect = |operands| try_out(hosts, &Brief { operands, ..*brief }, may_relax);
        if resumed.is_some() && matches!(prospect(usual)?, Prospect::StepSeconds(_)) {
            return Ok(usual);
        }
        let (narrow, wide) = (prospect(Dtype::F16)?, prospect(Dtype::F32)?);
        if (narrow, wide) == (Prospect::Unsafe, Prospect::Unsafe) {
            // A device that works in neither is left out, and the others get their choice.
            hosts.survey(&Brief { operands: Dtype::F32, ..*brief }.survey())?;
            if hosts.losses() > losses {
                continue;
            }
        }
        let (operands, why) = decide(narrow, wide);
        why.filter(|_| brief.saves).into_iter().for_each(|why| {
            console::note(format_args!("Precision: {}, since {why}", operands.name()));
        });
        return Ok(operands);
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Prospect {
    /// Some device fails a check or cannot hold a tensor.
    Unsafe,
    NoPlan,
    StepSeconds(f64),
}

/// With the reason, unless neither has a plan.
fn decide(narrow: Prospect, wide: Prospect) -> (Dtype, Option<String>) {
    use Prospect::{NoPlan, StepSeconds, Unsafe};
    match (narrow, wide) {
        (StepSeconds(narrow), StepSeconds(wide)) => {
            let operands = if WORTHWHILE * narrow < wide { Dtype::F16 } else { Dtype::F32 };
            (operands, Some(format!("f16 should be {:.2} times as fast as f32", wide / narrow)))
        }
        (StepSeconds(_), _) => (Dtype::F16, Some("f32 does not fit".into())),
        (NoPlan, StepSeconds(_)) => (Dtype::F32, Some("f16 does not fit".into())),
        (Unsafe, StepSeconds(_)) => (Dtype::F32, Some("a device fails its checks in f16".into())),
        // The refusal should name the least that the job needs.
        (NoPlan, _) => (Dtype::F16, None),
        (Unsafe, _) => (Dtype::F32, None),
    }
}

fn try_out(hosts: &mut Hosts, brief: &Brief, may_relax: bool) -> Result<Prospect> {
    signals::check()?;
    // What cannot fit is not worth tuning for.
    let (workload, pins) = (brief.workload(&[]), brief.settings.pins()?);
    if !may_relax && crate::planner::check_feasible(&workload, &hosts.memory(), &pins).is_err() {
        return Ok(Prospect::NoPlan);
    }
    if !hosts.all_pass(&brief.survey())? {
        return Ok(Prospect::Unsafe);
    }
    match relax::plan(hosts, brief, may_relax) {
        Ok((layout, _)) => Ok(Prospect::StepSeconds(layout.step_seconds())),
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::Input | ErrorKind::DoesNotFit | ErrorKind::OutOfMemory
            ) =>
        {
            Ok(Prospect::NoPlan)
        }
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use super::Prospect::{NoPlan, StepSeconds, Unsafe};
    use super::*;

    #[test]
    fn f16_wins_only_if_it_is_safe_and_clearly_faster_or_f32_has_no_plan() {
        let cases = [
            (StepSeconds(1.0), StepSeconds(1.5), Dtype::F16),
            (StepSeconds(1.0), StepSeconds(1.05), Dtype::F32),
            (StepSeconds(2.0), StepSeconds(1.0), Dtype::F32),
            (StepSeconds(9.0), NoPlan, Dtype::F16),
            (StepSeconds(9.0), Unsafe, Dtype::F16),
            (NoPlan, StepSeconds(9.0), Dtype::F32),
            (NoPlan, NoPlan, Dtype::F16),
            (Unsafe, StepSeconds(9.0), Dtype::F32),
            (Unsafe, NoPlan, Dtype::F32),
        ];
        for (at, (narrow, wide, operands)) in cases.into_iter().enumerate() {
            assert_eq!(decide(narrow, wide).0, operands, "case {at}");
        }
    }
}
