//! The only way to make a `Schedule`: every fault is refused with the cell that has it.

use std::collections::{BTreeMap, HashMap};

use super::costs::Pipeline;
use super::simulate::Simulator;
use super::{Action, Costs, Rows, Schedule, Work};
use crate::error::{Error, Result};
use crate::ids::Stage;

/// A device, and an index in its row.
type Cell = (usize, usize);

/// `locate` says where a device's n-th action stands in whatever the user wrote.
pub(super) fn validate(rows: Rows, locate: impl Fn(usize, usize) -> String) -> Result<Schedule> {
    if rows.is_empty() {
        return Err(Error::input(
            "the schedule is empty; give each device a row of actions, such as 0F0,0B0",
        ));
    }
    if let Some(device) = rows.iter().position(Vec::is_empty) {
        return Err(Error::input(format!("device {device} has no F, I, W or B; remove its row")));
    }
    let mut validator =
        Validator { rows: &rows, locate: &locate, seen: HashMap::new(), homes: BTreeMap::new() };
    let cells = || rows.iter().enumerate().flat_map(|(d, row)| (0..row.len()).map(move |i| (d, i)));
    cells().try_for_each(|cell| validator.record(cell))?;
    cells().try_for_each(|cell| validator.check_visit(cell))?;
    let placement = validator.placement()?;
    let highest = cells().max_by_key(|&cell| validator.action(cell).microbatch);
    let microbatches = validator.microbatches(highest.expect("a row has an action"))?;
    validator.check_progress(&placement, microbatches)?;
    Ok(Schedule { rows, placement, microbatches })
}

struct Validator<'a> {
    rows: &'a Rows,
    locate: &'a dyn Fn(usize, usize) -> String,
    /// Maps rather than tables, so that a mistyped number cannot ask for gigabytes.
    seen: HashMap<Action, Cell>,
    /// The first cell of each stage.
    homes: BTreeMap<Stage, Cell>,
}

impl Validator<'_> {
    fn action(&self, (device, index): Cell) -> Action {
        self.rows[device][index]
    }

    fn describe(&self, cell: Cell) -> String {
        format!("{} ({})", self.action(cell), (self.locate)(cell.0, cell.1))
    }

    fn refuse<T>(&self, cell: Cell, fault: String) -> Result<T> {
        Err(Error::input(format!("{} {fault}", self.describe(cell))))
    }

    fn find(&self, action: Action, works: &[Work]) -> Option<Cell> {
        works.iter().find_map(|&work| self.seen.get(&action.with(work)).copied())
    }

    /// No work is done twice, and no stage is on two devices.
    fn record(&mut self, cell: Cell) -> Result<()> {
        let action = self.action(cell);
        let home = *self.homes.entry(action.stage).or_insert(cell);
        if home.0 != cell.0 {
            let first = self.describe(home);
            return self
                .refuse(cell, format!("is not on the device of {first}; keep a stage in one row"));
        }
        let same_work: &[Work] = match action.work {
            Work::Forward => &[Work::Forward],
            Work::Input => &[Work::Input, Work::Backward],
            Work::Weight => &[Work::Weight, Work::Backward],
            Work::Backward => &[Work::Backward, Work::Input, Work::Weight],
        };
        if let Some(earlier) = self.find(action, same_work) {
            let earlier = self.describe(earlier);
            return self.refuse(cell, format!("repeats work of {earlier}; remove one of them"));
        }
        self.seen.insert(action, cell);
        Ok(())
    }

    /// A microbatch's visit to a stage is F and B, or F, I and W, in that order.
    fn check_visit(&self, cell: Cell) -> Result<()> {
        let action = self.action(cell);
        let (before, after): (Option<Work>, &[Work]) = match action.work {
            Work::Forward => (None, &[Work::Input, Work::Backward]),
            Work::Input => (Some(Work::Forward), &[Work::Weight]),
            Work::Weight => (Some(Work::Input), &[]),
            Work::Backward => (Some(Work::Forward), &[]),
        };
        if let Some(needed) = before.map(|work| action.with(work)) {
            match self.seen.get(&needed) {
                None => return self.refuse(cell, format!("needs {needed}, which is missing")),
                Some(&later) if later > cell => {
                    return self.refuse(cell, format!("must come after {}", self.describe(later)));
                }
                Some(_) => {}
            }
        }
        if !after.is_empty() && self.find(action, after).is_none() {
            let wanted: Vec<_> = after.iter().map(|&work| action.with(work).to_string()).collect();
            let wanted = wanted.join(" or ");
            return self.refuse(cell, format!("must be followed by {wanted}, which is missing"));
        }
        Ok(())
    }

    /// Stages are numbered from 0 without a gap.
    fn placement(&self) -> Result<Vec<usize>> {
        let place = |(expected, (stage, &home)): (usize, (&Stage, &Cell))| {
            if stage.0 == expected {
                return Ok(home.0);
            }
            self.refuse(
                home,
                format!("needs stage {expected}, which is missing; number stages from 0"),
            )
        };
        self.homes.iter().enumerate().map(place).collect()
    }

    /// Every stage takes every microbatch up to the one in `highest`.
    fn microbatches(&self, highest: Cell) -> Result<usize> {
        let count = self.action(highest).microbatch.0 + 1;
        let mut forwards = (0..self.homes.len())
            .flat_map(|stage| (0..count).map(move |k| Action::new(stage, Work::Forward, k)));
        match forwards.find(|forward| !self.seen.contains_key(forward)) {
            None => Ok(count),
            Some(missing) => self.refuse(
                highest,
                format!("means {count} microbatches on every stage, but {missing} is missing"),
            ),
        }
    }

    /// No devices wait for each other in a circle.
    fn check_progress(&self, placement: &[usize], microbatches: usize) -> Result<()> {
        let pipeline = Pipeline::new(&Costs::uniform(self.rows.len()), placement, microbatches);
        let mut simulator = Simulator::default();
        if simulator.run(&pipeline, self.rows).is_some() {
            return Ok(());
        }
        let stuck_at = |device: usize| (device, simulator.devices[device].done);
        let awaited_by = |device: usize| {
            let producer = self.action(stuck_at(device)).producer(placement.len());
            let producer = producer.expect("only data can hold a device up");
            let works: &[Work] = match producer.work {
                Work::Forward => &[Work::Forward],
                _ => &[Work::Input, Work::Backward],
            };
            self.find(producer, works).expect("no action is missing")
        };
        // Following the waits once for every device leaves behind those that only watch the circle.
        let stuck =
            (0..self.rows.len()).find(|&device| stuck_at(device).1 < self.rows[device].len());
        let first =
            self.rows.iter().fold(stuck.expect("a device is stuck"), |d, _| awaited_by(d).0);
        let mut message = format!("deadlock: {}", self.describe(stuck_at(first)));
        let mut device = first;
        loop {
            let awaited = awaited_by(device);
            device = awaited.0;
            message += &format!(" waits for {}", self.action(awaited));
            if awaited != stuck_at(device) {
                message += &format!(", which stands behind {}", self.describe(stuck_at(device)));
            }
            if device == first {
                return Err(Error::input(message + "; reorder one of these"));
            }
            message += ", which";
        }
    }
}
