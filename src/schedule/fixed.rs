//! The schedules whose order depends only on the numbers of devices and microbatches.

use std::collections::HashMap;
use std::ops::Range;

use super::{Action, ActionRows, Work};

pub(super) fn gpipe(devices: usize, microbatches: usize) -> ActionRows {
    (0..devices).map(|stage| one_stage(stage, microbatches, microbatches)).collect()
}

pub(super) fn one_f_one_b(devices: usize, microbatches: usize) -> ActionRows {
    (0..devices).map(|stage| one_stage(stage, microbatches, devices - stage)).collect()
}

/// Makes ZB-H1 at depth 1, and ZB-H2 at depth 2. Each stage runs `depth` more forwards ahead than
/// the next one, and defers `depth` fewer weight gradients, so that all hold equally many
/// microbatches.
pub(super) fn zero_bubble(devices: usize, microbatches: usize, depth: usize) -> ActionRows {
    let row = |stage: usize| {
        let ahead = 1 + depth * (devices - 1 - stage);
        split_backwards(&one_stage(stage, microbatches, ahead), depth * stage)
    };
    (0..devices).map(row).collect()
}

/// Microbatches go round in groups, each through a device's first stage and then its second.
pub(super) fn interleaved(devices: usize, microbatches: usize) -> ActionRows {
    // A group smaller than the pipeline would starve it, so a remainder is shared among the groups.
    let count = (microbatches / devices).max(1);
    let boundary = |group: usize| (group * microbatches).div_ceil(count);
    let groups: Vec<_> = (0..count).map(|group| boundary(group)..boundary(group + 1)).collect();
    let laps = |stages: [usize; 2], work: Work| {
        groups.iter().flat_map(move |group| {
            stages.into_iter().flat_map(move |stage| passes(stage, work, group.clone()))
        })
    };
    let row = |device: usize| {
        let forwards = laps([device, devices + device], Work::Forward);
        let backwards = laps([devices + device, device], Work::Backward);
        alternate(forwards, backwards, groups[0].len() + 2 * (devices - 1 - device) + 1)
    };
    (0..devices).map(row).collect()
}

/// Makes the order of ZB-V's forwards and backwards. The search then splits off each W.
///
/// It is laid out as if `spare` more devices stood evenly between the real ones, which hides that
/// much latency. Without them it needs the memory of 1F1B, and each adds one microbatch.
pub(super) fn v_shape(devices: usize, microbatches: usize, spare: usize) -> ActionRows {
    let length = devices + spare;
    let row = |device: usize| {
        let position = device + spare * device / (devices - 1).max(1);
        // The device's stage on the way down the V, and its stage on the way back up.
        let down = device;
        let up = 2 * devices - 1 - device;
        let [f_down, f_up] = [down, up].map(|stage| (stage, Work::Forward));
        let [b_down, b_up] = [down, up].map(|stage| (stage, Work::Backward));
        let phases = [
            [f_down].repeat(2 * (length - position) - 1),
            [f_up, f_down].repeat(position),
            [f_up, b_up].repeat(length - position),
            [f_down, b_down, f_up, b_up].repeat(microbatches),
        ];
        let mut remaining = HashMap::new();
        let take = |(stage, work): (usize, Work)| {
            remaining
                .entry((stage, work))
                .or_insert_with(|| passes(stage, work, 0..microbatches))
                .next()
        };
        phases.into_iter().flatten().filter_map(take).collect()
    };
    (0..devices).map(row).collect()
}

fn one_stage(stage: usize, microbatches: usize, ahead: usize) -> Vec<Action> {
    let all = |work| passes(stage, work, 0..microbatches);
    alternate(all(Work::Forward), all(Work::Backward), ahead)
}

fn passes(stage: usize, work: Work, microbatches: Range<usize>) -> impl Iterator<Item = Action> {
    microbatches.map(move |microbatch| Action::new(stage, work, microbatch))
}

/// Makes a row of `ahead` forwards, followed by a backward and a forward in turn.
fn alternate(
    mut forwards: impl Iterator<Item = Action>,
    backwards: impl Iterator<Item = Action>,
    ahead: usize,
) -> Vec<Action> {
    let mut row: Vec<_> = forwards.by_ref().take(ahead).collect();
    for backward in backwards {
        row.push(backward);
        row.extend(forwards.next());
    }
    row
}

/// Turns each B into an I, with its W after `lag` more of them.
fn split_backwards(row: &[Action], lag: usize) -> Vec<Action> {
    let backwards = row.iter().filter(|action| action.work == Work::Backward);
    let mut weights = backwards.map(|action| action.with(Work::Weight));
    let mut split = Vec::new();
    for &action in row {
        if action.work == Work::Backward {
            split.push(action.with(Work::Input));
            if action.microbatch.0 >= lag {
                split.extend(weights.next());
            }
        } else {
            split.push(action);
        }
    }
    split.extend(weights);
    split
}
