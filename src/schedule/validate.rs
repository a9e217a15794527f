//! Checks that rows of actions are a whole step that cannot deadlock. Every error names the cell at
//! fault.

use std::collections::{BTreeMap, HashMap};

use super::costs::PipelineCosts;
use super::simulate::{RowIndex, Simulator};
use super::{Action, ActionRows, Costs, Work};
use crate::error::{Error, Result};
use crate::ids::Stage;

/// What valid rows say about their pipeline.
pub(super) struct Dimensions {
    /// The device of each stage.
    pub placement: Vec<usize>,
    pub microbatches: usize,
}

/// `locate` says where a device's n-th action stands in whatever the user wrote.
pub(super) fn validate(
    rows: &ActionRows,
    locate: impl Fn(usize, usize) -> String,
) -> Result<Dimensions> {
    if rows.is_empty() {
        return Err(Error::input(
            "the schedule is empty; give each device a row of actions, such as 0F0,0B0",
        ));
    }
    if let Some(device) = rows.iter().position(Vec::is_empty) {
        return Err(Error::input(format!("device {device} has no F, I, W or B; remove its row")));
    }
    let mut validator =
        Validator { rows, locate: &locate, seen: HashMap::new(), first_cells: BTreeMap::new() };
    let cells = || {
        rows.iter()
            .enumerate()
            .flat_map(|(device, row)| (0..row.len()).map(move |index| RowIndex { device, index }))
    };
    cells().try_for_each(|cell| validator.record(cell))?;
    cells().try_for_each(|cell| validator.check_passes(cell))?;
    let placement = validator.placement()?;
    let highest = cells().max_by_key(|&cell| validator.action(cell).microbatch);
    let microbatches = validator.microbatches(highest.expect("a row has an action"))?;
    validator.check_progress(&placement, microbatches)?;
    Ok(Dimensions { placement, microbatches })
}

struct Validator<'a> {
    rows: &'a ActionRows,
    locate: &'a dyn Fn(usize, usize) -> String,
    /// The cell of each action. It is a map and not a table, so that a mistyped number cannot ask
    /// for gigabytes.
    seen: HashMap<Action, RowIndex>,
    /// The first cell of each stage.
    first_cells: BTreeMap<Stage, RowIndex>,
}

impl Validator<'_> {
    fn action(&self, RowIndex { device, index }: RowIndex) -> Action {
        self.rows[device][index]
    }

    fn describe(&self, cell: RowIndex) -> String {
        format!("{} ({})", self.action(cell), (self.locate)(cell.device, cell.index))
    }

    fn refuse<T>(&self, cell: RowIndex, fault: String) -> Result<T> {
        Err(Error::input(format!("{} {fault}", self.describe(cell))))
    }

    fn find(&self, action: Action, works: &[Work]) -> Option<RowIndex> {
        works.iter().find_map(|&work| self.seen.get(&action.with(work)).copied())
    }

    /// Notes a cell, and checks that no work is done twice and that no stage is on two devices.
    fn record(&mut self, cell: RowIndex) -> Result<()> {
        let action = self.action(cell);
        let first_cell = *self.first_cells.entry(action.stage).or_insert(cell);
        if first_cell.device != cell.device {
            let first = self.describe(first_cell);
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

    /// Checks that a microbatch's passes on a stage are F and B, or F, I and W, in that order.
    fn check_passes(&self, cell: RowIndex) -> Result<()> {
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

    /// Returns the device of each stage, and checks that stages are numbered from 0 without a gap.
    fn placement(&self) -> Result<Vec<usize>> {
        let place = |(expected, (stage, &first_cell)): (usize, (&Stage, &RowIndex))| {
            if stage.0 == expected {
                return Ok(first_cell.device);
            }
            self.refuse(
                first_cell,
                format!("needs stage {expected}, which is missing; number stages from 0"),
            )
        };
        self.first_cells.iter().enumerate().map(place).collect()
    }

    /// Returns the number of microbatches, and checks that every stage takes all of them up to the
    /// one in `highest`.
    fn microbatches(&self, highest: RowIndex) -> Result<usize> {
        let count = self.action(highest).microbatch.0 + 1;
        let mut forwards = (0..self.first_cells.len())
            .flat_map(|stage| (0..count).map(move |k| Action::new(stage, Work::Forward, k)));
        match forwards.find(|forward| !self.seen.contains_key(forward)) {
            None => Ok(count),
            Some(missing) => self.refuse(
                highest,
                format!("means {count} microbatches on every stage, but {missing} is missing"),
            ),
        }
    }

    /// Checks that no devices wait for each other in a circle.
    fn check_progress(&self, placement: &[usize], microbatches: usize) -> Result<()> {
        let pipeline =
            PipelineCosts::new(&Costs::uniform(self.rows.len()), placement, microbatches);
        let mut simulator = Simulator::default();
        if simulator.run(&pipeline, self.rows).is_some() {
            return Ok(());
        }
        let stuck_at = |device: usize| RowIndex { device, index: simulator.devices[device].done };
        let awaited_by = |device: usize| {
            let producer = self.action(stuck_at(device)).producer(placement.len());
            let producer = producer.expect("only data can hold a device up");
            let works: &[Work] = match producer.work {
                Work::Forward => &[Work::Forward],
                _ => &[Work::Input, Work::Backward],
            };
            self.find(producer, works).expect("no action is missing")
        };
        // A stuck device may wait for the circle without being part of it. Following the waits as
        // many times as there are devices always ends inside the circle.
        let stuck =
            (0..self.rows.len()).find(|&device| stuck_at(device).index < self.rows[device].len());
        let first = self
            .rows
            .iter()
            .fold(stuck.expect("a device is stuck"), |device, _| awaited_by(device).device);
        let mut message = format!("deadlock: {}", self.describe(stuck_at(first)));
        let mut device = first;
        loop {
            let awaited = awaited_by(device);
            device = awaited.device;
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
