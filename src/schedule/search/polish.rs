//! Tabu search on the order itself, in the manner of job-shop solvers.
//!
//! Only the critical path decides the step time. It runs through *blocks* of actions that follow
//! each other on one device without a gap, and reordering the inside of a block changes nothing.
//! So a move takes one action to the front or the back of its block. The longest paths to and from
//! every action let each move be judged without simulating it.

use std::ops::RangeInclusive;

use rand::Rng;

use super::best::BestSchedule;
use crate::schedule::costs::PipelineCosts;
use crate::schedule::simulate::{RowIndex, Simulator, is_faster};
use crate::schedule::{Action, ActionRows};

/// How many places an action may move. A steady round of two stages has six actions.
const REACH: usize = 8;

/// For how many moves an action stays where it was put. It varies, to break cycles.
const TENURE: RangeInclusive<u32> = 4..=12;

pub fn polish(pipeline: &PipelineCosts, best: &mut BestSchedule, moves: usize, rng: &mut impl Rng) {
    let mut search = TabuSearch::new(pipeline, best.rows.clone());
    for iteration in 0..moves {
        if best.is_optimal() {
            return;
        }
        let Some(chosen) = search.choose(iteration, best.step_time, rng) else { return };
        let until = iteration + rng.random_range(TENURE) as usize;
        if let Some(step_time) = search.make(chosen, until) {
            best.offer(step_time, || search.rows.clone());
        }
    }
}

/// Takes the action at `from` in a device's row out, and puts it back in at `to`.
#[derive(Clone, Copy)]
struct Move {
    device: usize,
    from: usize,
    to: usize,
}

impl Move {
    fn range(self) -> RangeInclusive<usize> {
        self.from.min(self.to)..=self.from.max(self.to)
    }

    /// Reorders the actions of `range`.
    fn shift(self, actions: &mut [Action]) {
        if self.from < self.to { actions.rotate_left(1) } else { actions.rotate_right(1) }
    }
}

/// Actions of the critical path that follow each other in one device's row.
struct CriticalBlock {
    device: usize,
    first: usize,
    last: usize,
}

/// What the search knows about one action.
#[derive(Clone, Copy, Default)]
struct ActionInfo {
    /// Its index in its device's row.
    index: usize,
    /// The longest path from its start to the end of the step.
    tail: f64,
    /// The memory that its device holds after it.
    memory: f64,
    /// The iteration from which it may move again.
    free_from: usize,
}

struct TabuSearch<'a> {
    pipeline: &'a PipelineCosts,
    rows: ActionRows,
    simulator: Simulator,
    infos: Vec<ActionInfo>,
}

impl<'a> TabuSearch<'a> {
    fn new(pipeline: &'a PipelineCosts, rows: ActionRows) -> Self {
        let infos = vec![ActionInfo::default(); pipeline.slots()];
        let mut search = Self { pipeline, rows, simulator: Simulator::default(), infos };
        (0..pipeline.devices()).for_each(|device| search.index_row(device));
        search.retime().expect("the search starts from a schedule that runs");
        search
    }

    fn info(&self, action: Action) -> &ActionInfo {
        &self.infos[self.pipeline.slot(action)]
    }

    fn index_row(&mut self, device: usize) {
        let row = &self.rows[device];
        for (index, memory) in self.pipeline.memory_along(row).enumerate() {
            let info = &mut self.infos[self.pipeline.slot(row[index])];
            info.index = index;
            info.memory = memory;
        }
    }

    /// Simulates the rows and updates every tail. Returns the step time, or `None` for a deadlock.
    fn retime(&mut self) -> Option<f64> {
        let step_time = self.simulator.run(self.pipeline, &self.rows)?;
        for &RowIndex { device, index } in self.simulator.order.iter().rev() {
            let action = self.rows[device][index];
            let rest = self.tail_after(device, index).max(self.tail_of_consumer(action));
            self.infos[self.pipeline.slot(action)].tail = self.pipeline.duration(action) + rest;
        }
        Some(step_time)
    }

    /// When the device is free for the action at `index`.
    fn end_before(&self, device: usize, index: usize) -> f64 {
        let Some(before) = index.checked_sub(1) else { return 0.0 };
        self.simulator.ends.get(self.pipeline, self.rows[device][before])
    }

    /// The tail of the device's next action. Without a barrier the time before a device's first
    /// action does not count, so the tail after its last one is negative.
    fn tail_after(&self, device: usize, index: usize) -> f64 {
        match self.rows[device].get(index + 1) {
            Some(&next) => self.info(next).tail,
            None if self.pipeline.barrier => 0.0,
            None => -self.simulator.devices[device].start,
        }
    }

    fn tail_of_consumer(&self, action: Action) -> f64 {
        match action.consumer(self.pipeline.stages.len()) {
            Some(consumer) => self.pipeline.delay(action, consumer) + self.info(consumer).tail,
            None => f64::NEG_INFINITY,
        }
    }

    /// Returns the blocks of one critical path, the last block first.
    fn critical_blocks(&self, rng: &mut impl Rng) -> Vec<CriticalBlock> {
        let last_of = |device: usize| self.rows[device].len() - 1;
        let time = |d: usize| self.simulator.devices[d].end + self.tail_after(d, last_of(d));
        let step_time = (0..self.rows.len()).map(time).fold(0.0, f64::max);
        let critical: Vec<_> =
            (0..self.rows.len()).filter(|&d| !is_faster(time(d), step_time)).collect();
        let mut device = critical[rng.random_range(0..critical.len() as u32) as usize];
        let mut last = last_of(device);
        let mut index = last;
        let mut blocks = Vec::new();
        loop {
            let action = self.rows[device][index];
            let arrival = self.simulator.ends.arrival(self.pipeline, action);
            let free = self.end_before(device, index);
            match action.producer(self.pipeline.stages.len()) {
                Some(producer) if arrival > free || (arrival == free && rng.random()) => {
                    blocks.push(CriticalBlock { device, first: index, last });
                    device = self.pipeline.device(producer);
                    index = self.info(producer).index;
                    last = index;
                }
                _ if index > 0 => index -= 1,
                _ => break,
            }
        }
        blocks.push(CriticalBlock { device, first: 0, last });
        blocks
    }

    /// The most promising move that is not tabu, or failing that any move.
    fn choose(&self, iteration: usize, best_time: f64, rng: &mut impl Rng) -> Option<Move> {
        let mut chosen = None;
        let mut chosen_key = (true, f64::INFINITY);
        for CriticalBlock { device, first, last } in self.critical_blocks(rng) {
            let row = &self.rows[device];
            let to_front = (first + 1..=last.min(first + REACH)).map(|from| (from, first));
            let to_back = (first.max(last.saturating_sub(REACH))..last).map(|from| (from, last));
            // Nothing waits for the end of a row, so the last block has no back worth moving to.
            for (from, to) in to_front.chain(to_back.filter(|_| last + 1 < row.len())) {
                let candidate = Move { device, from, to };
                let Some(estimate) = self.estimate(candidate) else { continue };
                let tabu =
                    self.info(row[from]).free_from > iteration && !is_faster(estimate, best_time);
                let key = (tabu, if tabu { rng.random() } else { estimate });
                if key < chosen_key {
                    chosen = Some(candidate);
                    chosen_key = key;
                }
            }
        }
        chosen
    }

    /// The longest path through the reordered actions, or `None` if the move is not allowed.
    fn estimate(&self, candidate: Move) -> Option<f64> {
        let pipeline = self.pipeline;
        let device = candidate.device;
        let (first, last) = candidate.range().into_inner();
        let row = &self.rows[device];
        let moved = row[candidate.from];
        // Microbatches are alike, so one gains nothing by overtaking another in the same pass.
        let pinned_by = |&other: &Action| {
            let same_pass = other.stage == moved.stage && other.work.phase() == moved.work.phase();
            other != moved && (same_pass || other.microbatch == moved.microbatch)
        };
        if first == 0 || row[first..=last].iter().any(pinned_by) {
            return None;
        }
        let actions = &mut [moved; REACH + 1][..=last - first];
        actions.copy_from_slice(&row[first..=last]);
        candidate.shift(actions);

        let mut clock = self.end_before(device, first);
        let mut memory = self.info(row[first - 1]).memory;
        let mut longest = 0.0_f64;
        for &action in &*actions {
            memory += pipeline.growth(action);
            if !pipeline.fits(device, memory) {
                return None;
            }
            clock = clock.max(self.simulator.ends.arrival(pipeline, action));
            clock += pipeline.duration(action);
            longest = longest.max(clock + self.tail_of_consumer(action));
        }
        Some(longest.max(clock + self.tail_after(device, last)))
    }

    /// Makes a move, keeps it tabu up to the iteration `until`, and returns the new step time. A
    /// move that deadlocks is taken back, and is tabu all the same.
    fn make(&mut self, chosen: Move, until: usize) -> Option<f64> {
        let Move { device, from, to } = chosen;
        let row = &mut self.rows[device];
        self.infos[self.pipeline.slot(row[from])].free_from = until;
        if from.abs_diff(to) == 1 {
            // Moving the neighbour would undo the swap.
            self.infos[self.pipeline.slot(row[to])].free_from = until;
        }
        chosen.shift(&mut row[chosen.range()]);
        let step_time = self.retime();
        if step_time.is_none() {
            Move { device, from: to, to: from }.shift(&mut self.rows[device][chosen.range()]);
            self.retime();
        }
        self.index_row(device);
        step_time
    }
}
