//! Which pins give way when the hosts that they were meant for are gone.

use super::hosts::Hosts;
use super::layout::Layout;
use super::problem::Brief;
use crate::error::{Error, ErrorKind, Result};
use crate::planner::Pins;
use crate::schedule::{Kind, ScheduleChoice};

/// Frees a pin, and says whether it had been set.
type Release = fn(&mut Pins) -> bool;

const FLAGS: [(&str, Release); 6] = [
    ("--dp", |pins| pins.dp.take().is_some()),
    ("--pp", |pins| pins.pp.take().is_some()),
    ("--schedule", |pins| {
        let free = ScheduleChoice::Kind(Kind::Auto);
        std::mem::replace(&mut pins.schedule, free.clone()) != free
    }),
    ("--micro-batch-size", |pins| pins.micro_batch_size.take().is_some()),
    ("--recompute", |pins| pins.recompute.take().is_some()),
    ("--optimizer-barrier", |pins| pins.barrier.take().is_some()),
];

/// A layout, with the flags that had to give way if any may.
pub fn plan(
    hosts: &mut Hosts,
    brief: &Brief,
    may_relax: bool,
) -> Result<(Layout, Vec<&'static str>)> {
    let mut error = match Layout::first(hosts, brief) {
        Err(error)
            if matches!(error.kind(), ErrorKind::Input | ErrorKind::DoesNotFit) && may_relax =>
        {
            error
        }
        pinned => return pinned.map(|layout| (layout, Vec::new())),
    };
    if hosts.memory().is_empty() {
        return Err(Error::input("no device works"));
    }
    let stored = brief.settings.plan.as_ref().map(|_| "--plan");
    for (pins, mut freed) in loosenings(&brief.settings.pins()?) {
        freed.extend(stored);
        match Layout::plan(hosts, brief, &pins) {
            Ok(layout) => return Ok((layout, freed)),
            Err(refusal) => error = refusal,
        }
    }
    Err(error)
}

/// `pins`, and then every way of freeing some of them with their flags, the fewest first. None of
/// them changes the result by more than rounding.
fn loosenings(pins: &Pins) -> Vec<(Pins, Vec<&'static str>)> {
    let mut all = vec![(pins.clone(), Vec::new())];
    for (flag, release) in FLAGS {
        for (mut pins, mut freed) in all.clone() {
            if release(&mut pins) {
                freed.push(flag);
                all.push((pins, freed));
            }
        }
    }
    all.sort_by_key(|(_, freed)| freed.len());
    all
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::Settings;

    #[test]
    fn replicas_give_way_before_stages_and_few_pins_before_many() {
        let settings = Settings { pp: Some(2), dp: Some(2), ..Settings::default() };
        let tried = loosenings(&settings.pins().unwrap());
        let tried: Vec<_> =
            tried.iter().map(|(pins, freed)| (pins.pp, pins.dp, freed.concat())).collect();
        let [none, dp, pp, both] = ["", "--dp", "--pp", "--dp--pp"].map(String::from);
        let two = Some(2);
        assert_eq!(tried, [(two, two, none), (two, None, dp), (None, two, pp), (None, None, both)]);
    }
}
