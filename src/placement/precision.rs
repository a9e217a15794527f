//! What the precision `auto` means for a job on its hosts.

use std::{panic, thread};

use super::constraints::{self, Placement, is_refusal};
use super::request::PlanRequest;
use super::search::Search;
use crate::cluster::Hosts;
use crate::config::Precision;
use crate::error::Result;
use crate::events::{self, Event};
use crate::gpu::Dtype;
use crate::kernels::KernelMode;
use crate::planner;
use crate::stop::StopToken;

/// f16 must make steps this much faster, which noise in the timings does not.
const WORTHWHILE_SPEEDUP: f64 = 1.1;

/// How the job would do in one precision.
#[derive(Clone, Copy, PartialEq)]
enum Prospect {
    /// Some device fails a check or cannot hold a tensor.
    Unsafe,
    NoPlan,
    StepSeconds(f64),
}

/// A prospect, with the placement behind it if there is one.
type Attempt = (Prospect, Option<Placement>);

/// An attempt that needs no more of the hosts.
enum Prepared<'a> {
    Ended(Box<Attempt>),
    Searching(Box<Search<'a>>),
}

impl Prepared<'_> {
    fn finish(self) -> Result<Attempt> {
        match self {
            Self::Ended(attempt) => Ok(*attempt),
            Self::Searching(search) => {
                attempt(search.run().map(|layout| Placement { layout, dropped_pins: Vec::new() }))
            }
        }
    }
}

/// Plans the job in each precision that all devices pass their checks in, and takes the faster. A
/// resumed run keeps its `stored` precision for as long as that has a plan. Also returns the
/// placement in that precision, if it has made one.
pub fn choose(
    hosts: &mut Hosts,
    request: &PlanRequest,
    stored: Option<Dtype>,
    may_drop_pins: bool,
    stop: &StopToken,
) -> Result<(Dtype, Option<Placement>)> {
    let settings = request.settings;
    let usual = settings.precision.pinned().or(stored).unwrap_or(Dtype::F32);
    // A plan file brings its own.
    if settings.precision != Precision::Auto || settings.plan.is_some() {
        return Ok((usual, None));
    }
    // Every device with tensor cores has them for f16, and few for f32.
    if settings.kernels == KernelMode::Cooperative {
        return Ok((Dtype::F16, None));
    }
    loop {
        let losses = hosts.losses();
        let mut prepare_in = |operands| {
            stop.check()?;
            prepare(hosts, &request.with_operands(operands), may_drop_pins)
        };
        if stored.is_some()
            && let (_, Some(placement)) = prepare_in(usual)?.finish()?
        {
            return Ok((usual, Some(placement)));
        }
        let for_f16 = prepare_in(Dtype::F16)?;
        let for_f32 = prepare_in(Dtype::F32)?;
        let (of_f16, of_f32) = thread::scope(|scope| {
            let beside = scope.spawn(events::inherit_sink(|| for_f16.finish()));
            let of_f32 = for_f32.finish();
            (beside.join().unwrap_or_else(|panic| panic::resume_unwind(panic)), of_f32)
        });
        let (in_f16, placed_in_f16) = of_f16?;
        let (in_f32, placed_in_f32) = of_f32?;
        if in_f16 == Prospect::Unsafe && in_f32 == Prospect::Unsafe {
            // A device that works in neither is left out, and the others get their choice.
            hosts.profile(&request.with_operands(Dtype::F32).profile_request())?;
            if hosts.losses() > losses {
                continue;
            }
        }
        let (operands, reason) = decide(in_f16, in_f32);
        if let Some(reason) = reason {
            events::emit(Event::PrecisionChosen { precision: operands.name().into(), reason });
        }
        let placement = if operands == Dtype::F16 { placed_in_f16 } else { placed_in_f32 };
        if placement.is_some() {
            // Later plans need the measurements of the winner.
            hosts.profile(&request.with_operands(operands).profile_request())?;
        }
        return Ok((operands, placement.filter(|_| hosts.losses() == losses)));
    }
}

/// Returns the choice with its reason, which is None if neither has a plan.
fn decide(in_f16: Prospect, in_f32: Prospect) -> (Dtype, Option<String>) {
    use Prospect::{NoPlan, StepSeconds, Unsafe};
    match (in_f16, in_f32) {
        (StepSeconds(f16_seconds), StepSeconds(f32_seconds)) => {
            let speedup = f32_seconds / f16_seconds;
            let operands = if speedup > WORTHWHILE_SPEEDUP { Dtype::F16 } else { Dtype::F32 };
            (operands, Some(format!("f16 should be {speedup:.2} times as fast as f32")))
        }
        (StepSeconds(_), _) => (Dtype::F16, Some("f32 does not fit".into())),
        (NoPlan, StepSeconds(_)) => (Dtype::F32, Some("f16 does not fit".into())),
        (Unsafe, StepSeconds(_)) => (Dtype::F32, Some("a device fails its checks in f16".into())),
        // The refusal that follows should name the least memory that the job needs.
        (NoPlan, _) => (Dtype::F16, None),
        (Unsafe, _) => (Dtype::F32, None),
    }
}

fn prepare<'a>(
    hosts: &mut Hosts,
    request: &PlanRequest<'a>,
    may_drop_pins: bool,
) -> Result<Prepared<'a>> {
    let ended = |attempt| Prepared::Ended(Box::new(attempt));
    // What cannot fit is not worth tuning for.
    let workload = request.workload_without_activations();
    let pins = request.settings.pins()?;
    if !may_drop_pins && planner::check_feasible(&workload, &hosts.memory_limits(), &pins).is_err()
    {
        return Ok(ended((Prospect::NoPlan, None)));
    }
    if !hosts.try_profile(&request.profile_request())? {
        return Ok(ended((Prospect::Unsafe, None)));
    }
    if may_drop_pins {
        return attempt(constraints::place(hosts, request, None, true)).map(ended);
    }
    match Search::prepare(hosts, request, &pins) {
        Ok(search) => Ok(Prepared::Searching(Box::new(search))),
        Err(error) => attempt(Err(error)).map(ended),
    }
}

fn attempt(placed: Result<Placement>) -> Result<Attempt> {
    match placed {
        Ok(placement) => {
            Ok((Prospect::StepSeconds(placement.layout.step_seconds()), Some(placement)))
        }
        Err(error) if is_refusal(&error) => Ok((Prospect::NoPlan, None)),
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
        for (at, (in_f16, in_f32, operands)) in cases.into_iter().enumerate() {
            assert_eq!(decide(in_f16, in_f32).0, operands, "case {at}");
        }
    }
}
