//! Where the run's hosts or its plan changed: as lines across the charts, and as a list.

use std::collections::BTreeMap;

use indicatif::HumanCount;
use itertools::Itertools;
use minijinja::{Value, context};

use super::axis::ChartAxis;
use crate::status::{Mark, MarkKind};

/// The list has the newest this many, so that a host that keeps dying cannot swell the page.
const MOST_LISTED: usize = 200;
/// Marks within this many percent of a chart's width share a line.
const LINE_SPACING: f64 = 1.0;

fn kind_name(kind: MarkKind) -> &'static str {
    match kind {
        MarkKind::Joined => "joined",
        MarkKind::Left => "left",
        MarkKind::Lost => "lost",
        MarkKind::Resumed => "resumed",
        MarkKind::Replanned => "replanned",
    }
}

/// Each line has a pin for every kind of mark at its place. The hosts that a run starts with get none.
pub fn lines(marks: &[Mark], last_step: u64) -> Value {
    let steps = ChartAxis::up_to(last_step as f64, 1.0);
    let mut places = BTreeMap::<u32, Vec<&Mark>>::new();
    for mark in marks.iter().filter(|mark| mark.step > 0) {
        let at = steps.position(mark.step.min(last_step) as f64);
        places.entry((at / LINE_SPACING) as u32).or_default().push(mark);
    }
    let line = |marks: Vec<&Mark>| {
        let pins = marks.iter().unique_by(|mark| kind_name(mark.kind)).map(|mark| {
            context! { kind => kind_name(mark.kind), step => HumanCount(mark.step).to_string() }
        });
        let at = steps.position(marks[0].step.min(last_step) as f64);
        context! { at, pins => Value::from_iter(pins) }
    };
    places.into_values().map(line).collect()
}

pub fn list(marks: &[Mark]) -> Value {
    let left_out = marks.len().saturating_sub(MOST_LISTED);
    let rows = marks[left_out..].iter().map(|mark| {
        context! {
            step => HumanCount(mark.step).to_string(),
            time => mark.time.replace('T', " ").replace('Z', ""),
            kind => kind_name(mark.kind),
            text => &mark.text,
        }
    });
    let drawn = marks.iter().filter(|mark| mark.step > 0);
    let drawn_kinds = drawn.map(|mark| mark.kind).sorted().dedup().map(kind_name);
    context! { rows => Value::from_iter(rows), left_out, drawn_kinds => Value::from_iter(drawn_kinds) }
}
