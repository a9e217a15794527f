//! The user's pins, and which of them give way when the hosts that they were meant for are gone.

use super::layout::Layout;
use super::pins::broken_pins;
use super::replay::Replay;
use super::request::PlanRequest;
use super::search::search;
use crate::cluster::Hosts;
use crate::error::{Error, ErrorKind, Result};
use crate::events::{self, Warning};
use crate::planner::Pins;
use crate::schedule::{Kind, Plan, ScheduleChoice};
use crate::setting::{self, Setting};

/// Leaves a choice to the planner, and returns whether it had been pinned.
pub type Unpin = fn(&mut Pins) -> bool;

/// In the order in which they give way.
pub const PINS: [(Setting, Unpin); 7] = [
    (setting::DP, |pins| pins.dp.take().is_some()),
    (setting::PP, |pins| pins.pp.take().is_some()),
    (setting::SCHEDULE, |pins| {
        let free = ScheduleChoice::Kind(Kind::Auto);
        std::mem::replace(&mut pins.schedule, free.clone()) != free
    }),
    (setting::MICRO_BATCH_SIZE, |pins| pins.micro_batch_size.take().is_some()),
    (setting::RECOMPUTE, |pins| pins.recompute.take().is_some()),
    (setting::OFFLOAD, |pins| pins.offload.take().is_some()),
    (setting::OPTIMIZER_BARRIER, |pins| pins.barrier.take().is_some()),
];

/// A layout, with the settings that it does not keep.
pub struct Placement {
    pub layout: Layout,
    pub dropped_pins: Vec<Setting>,
}

/// The layout that `replay` or else the settings ask for. If there is none and `may_drop_pins`, the
/// best layout that drops the fewest.
pub fn place(
    hosts: &mut Hosts,
    request: &PlanRequest,
    replay: Option<&Replay>,
    may_drop_pins: bool,
) -> Result<Placement> {
    let settings = request.settings;
    let pinned = match replay {
        Some(replay) => replay.next_layout(hosts, request),
        None => search(hosts, request, &settings.pins()?),
    };
    let mut error = match pinned {
        Ok(layout) => return Ok(Placement { layout, dropped_pins: Vec::new() }),
        Err(error) if may_drop_pins && is_refusal(&error) => error,
        Err(error) => return Err(error),
    };
    if hosts.memory_limits().is_empty() {
        return Err(Error::does_not_fit("no device works"));
    }
    for FewerPins { pins, mut dropped } in ways_to_drop(settings.pins()?) {
        if replay.is_some() {
            dropped.push(setting::PLAN);
        }
        match search(hosts, request, &pins) {
            Ok(layout) => return Ok(Placement { layout, dropped_pins: dropped }),
            Err(refusal) => error = refusal,
        }
    }
    Err(error)
}

/// Whether the error says that there is no such layout, and not that something has broken.
pub fn is_refusal(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::DoesNotFit | ErrorKind::OutOfMemory | ErrorKind::Input)
}

/// Those of `pins` that `plan` keeps.
pub fn pins_kept_by(plan: &Plan, mut pins: Pins) -> Pins {
    let broken = broken_pins(plan, &pins);
    for (_, unpin) in PINS.into_iter().filter(|(setting, _)| broken.contains(setting)) {
        unpin(&mut pins);
    }
    pins
}

/// Tells the user of the pins that have given way, if any have.
pub fn warn_of_dropped(pins: &[Setting]) {
    if !pins.is_empty() {
        let settings = pins.iter().map(|setting| setting.name()).collect();
        events::warn(Warning::PinsDropped { settings });
    }
}

#[derive(Clone)]
struct FewerPins {
    pins: Pins,
    dropped: Vec<Setting>,
}

/// `pins`, and then every way of dropping some of them, the fewest first. None of them changes the
/// result by more than rounding.
fn ways_to_drop(pins: Pins) -> Vec<FewerPins> {
    let mut ways = vec![FewerPins { pins, dropped: Vec::new() }];
    for (setting, unpin) in PINS {
        for mut way in ways.clone() {
            if unpin(&mut way.pins) {
                way.dropped.push(setting);
                ways.push(way);
            }
        }
    }
    ways.sort_by_key(|way| way.dropped.len());
    ways
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Settings;
    use crate::setting::{DP, PP};

    #[test]
    fn replicas_give_way_before_stages_and_few_pins_before_many() {
        let settings = Settings { pp: Some(2), dp: Some(2), ..Settings::default() };
        let ways = ways_to_drop(settings.pins().unwrap()).into_iter();
        let ways: Vec<_> = ways.map(|way| (way.pins.pp, way.pins.dp, way.dropped)).collect();
        let expected = [
            (Some(2), Some(2), vec![]),
            (Some(2), None, vec![DP]),
            (None, Some(2), vec![PP]),
            (None, None, vec![DP, PP]),
        ];
        assert_eq!(ways, expected);
    }
}
