//! Cuts one pipeline into stages, and estimates its time for any number of microbatches.

use std::ops::Range;

use super::stage::{Conditions, ROUNDING, SketchedStage, StageSite, StageTables};
use crate::planner::Pins;
use crate::planner::context::PlanningContext;
use crate::schedule::{Kind, ScheduleChoice};

/// The bisection of a pipeline's period ends at this ratio between its bounds.
const PERIOD_PRECISION: f64 = 1.02;
/// Where links set the pace, devices are cut to this part of it, so that they can catch up.
const LINK_HEADROOM: f64 = 0.8;

/// A pipeline with one stage on each device.
#[derive(Clone, Debug)]
pub struct SketchedPipeline {
    pub devices: Vec<usize>,
    /// The first layer of each stage, and then the number of layers.
    pub cuts: Vec<usize>,
    /// It is empty if the model does not fit.
    pub stages: Vec<SketchedStage>,
    /// The layers for which there is no memory.
    pub missing_layers: usize,
    /// The time between two microbatches, which the slowest device or link sets.
    pub period: f64,
    pub conditions: Conditions,
}

impl SketchedPipeline {
    pub fn layers(&self, position: usize) -> Range<usize> {
        self.cuts[position]..self.cuts[position + 1]
    }

    pub fn device_of_layer(&self, layer: usize) -> usize {
        self.devices[self.cuts.partition_point(|&cut| cut <= layer) - 1]
    }

    /// The time of the passes of some microbatches if no message queues. It is the longest that any
    /// stage takes for its own work and its waits.
    pub fn seconds(&self, microbatches: f64) -> f64 {
        let count = microbatches.max(1.0);
        let mut seconds = 0.0_f64;
        // The time until the first microbatch reaches the stage, and for the last to get back.
        let mut lead = 0.0;
        let mut way_back = 0.0;
        // A stage never holds more microbatches than the one that feeds it.
        let mut window = count.ceil();
        for (position, stage) in self.stages.iter().enumerate() {
            window = window.min(stage.room);
            let after = stage.trip - stage.forward - stage.backward;
            // Only its other microbatches keep it busy while the first and the last are further on.
            let warm_up = (after - (window - 1.0) * stage.forward).max(0.0);
            let cool_down = (after - (window - 1.0) * (stage.backward + stage.deferred)).max(0.0);
            // With all microbatches in flight at once, these two are the same wait.
            let later = (count - window).max(0.0);
            let warm_up = warm_up - warm_up.min(cool_down) * (1.0 - later / window).max(0.0);
            let turnover = (stage.steady_trip / window).min(self.period).max(stage.trip / window);
            let steady = later * (turnover - stage.busy()).max(0.0);
            let drain = (cool_down + way_back - window * stage.deferred).max(0.0);
            seconds = seconds.max(lead + warm_up + count * stage.busy() + steady + drain);

            let next_trip = self.stages.get(position + 1).map_or(0.0, |next| next.trip);
            let crossing = (after - next_trip).max(0.0) / 2.0;
            lead += stage.forward + crossing;
            way_back += stage.backward + crossing;
        }
        seconds
    }

    /// The microbatches that each stage must have room for to keep the period.
    pub fn windows(&self) -> Vec<usize> {
        let needed =
            |stage: &SketchedStage| (stage.steady_trip / self.period / ROUNDING).ceil().max(1.0);
        self.stages.iter().map(|stage| needed(stage).min(stage.room) as usize).collect()
    }
}

/// Cuts and times one order of devices.
pub struct PipelineCutter<'a> {
    tables: &'a StageTables<'a>,
    pins: &'a Pins,
    devices: &'a [usize],
    conditions: Conditions,
    /// For each stage, the time of a message to the next and of one back.
    round_trips: Vec<f64>,
    /// The time that each microbatch takes on the busiest link.
    link_period: f64,
}

impl<'a> PipelineCutter<'a> {
    pub fn new(
        tables: &'a StageTables<'a>,
        pins: &'a Pins,
        devices: &'a [usize],
        conditions: Conditions,
    ) -> Self {
        let context = tables.context;
        context.spend_effort(12 + 4 * devices.len());
        let bytes = context.activation_bytes(conditions.size);
        let crossing =
            |from, to| context.delay_seconds(from, to) + context.sending_seconds(from, to, bytes);
        let round_trips =
            devices.windows(2).map(|pair| crossing(pair[0], pair[1]) + crossing(pair[1], pair[0]));
        let round_trips = round_trips.chain([0.0]).collect();
        let link_period = link_period(context, devices, bytes);
        Self { tables, pins, devices, conditions, round_trips, link_period }
    }

    /// Returns the pipeline with about the shortest period that memory allows.
    pub fn best(&self) -> SketchedPipeline {
        let context = self.tables.context;
        let whole = 0..context.layers();
        if self.devices.len() == 1 {
            return self.with_cuts(vec![0, whole.end]).unwrap_or_else(|| self.without_room());
        }
        let rate = |&device: &usize| self.busy(device, &whole).recip();
        let ideal = self.devices.iter().map(rate).sum::<f64>().recip();
        let mut short = ideal.max(LINK_HEADROOM * self.link_period);
        // Most pipelines come within a quarter of the ideal, so that is tried before any bound.
        let near = 1.25 * short;
        let mut best = match self.fill(near) {
            Ok(filled) => filled,
            Err(_) => {
                short = near;
                match self.fill(f64::INFINITY) {
                    Ok(filled) => filled,
                    Err(_) => return self.without_room(),
                }
            }
        };
        while best.period > PERIOD_PRECISION * short {
            // A pipeline that was filled without a bound is far slower than it need be.
            let middle = (short * best.period).sqrt().min(1.5 * short.max(best.period / 16.0));
            match self.fill(middle) {
                Ok(filled) => best = Filled { period: filled.period.min(middle), ..filled },
                Err(_) => short = middle,
            }
        }
        self.timed(best.cuts, best.period).unwrap_or_else(|| self.without_room())
    }

    /// Returns the pipeline with these cuts, if it fits.
    pub fn with_cuts(&self, cuts: Vec<usize>) -> Option<SketchedPipeline> {
        let busy = |(&device, cut): (&usize, &[usize])| self.busy(device, &(cut[0]..cut[1]));
        let slowest = self.devices.iter().zip(cuts.windows(2)).map(busy).fold(0.0, f64::max);
        self.timed(cuts, slowest)
    }

    fn without_room(&self) -> SketchedPipeline {
        SketchedPipeline {
            devices: self.devices.to_vec(),
            cuts: Vec::new(),
            stages: Vec::new(),
            missing_layers: self.fill(f64::INFINITY).err().unwrap_or(1),
            period: f64::INFINITY,
            conditions: self.conditions,
        }
    }

    fn busy(&self, device: usize, layers: &Range<usize>) -> f64 {
        self.tables.passes(device, layers, self.conditions.size).iter().sum()
    }

    /// `next` is the stage after this one.
    fn stage(
        &self,
        position: usize,
        layers: Range<usize>,
        next: Option<&SketchedStage>,
        period: f64,
    ) -> Option<SketchedStage> {
        let site = StageSite {
            device: self.devices[position],
            layers,
            after: self.round_trips[position] + next.map_or(0.0, |next| next.trip),
            steady_after: self.round_trips[position] + next.map_or(0.0, |next| next.steady_trip),
            least_window: self.least_window(position),
        };
        self.tables.stage(&site, period.max(self.link_period), self.conditions)
    }

    /// About how many microbatches a pinned schedule keeps on a device. A searched one adapts.
    fn least_window(&self, position: usize) -> f64 {
        let devices = self.devices.len() as f64;
        let later = devices - position as f64;
        let window = match self.pins.schedule {
            ScheduleChoice::Kind(Kind::Auto | Kind::Zb | Kind::ZbV) => 1.0,
            ScheduleChoice::Kind(Kind::OneFOneB | Kind::ZbH1) | ScheduleChoice::Given(..) => later,
            ScheduleChoice::Kind(Kind::ZbH2) => 2.0 * later - 1.0,
            ScheduleChoice::Kind(Kind::Interleaved) => (devices / 2.0 + later - 0.5).floor(),
            ScheduleChoice::Kind(Kind::GPipe) => f64::INFINITY,
        };
        window.min(self.conditions.microbatches.ceil())
    }

    /// Gives each stage as many layers as it can take within `period`. It starts from the last,
    /// because a stage's window follows from the stages after it. The error counts the layers that
    /// are left over.
    fn fill(&self, period: f64) -> Result<Filled, usize> {
        let microbatches = self.conditions.microbatches;
        let mut cuts = vec![self.tables.context.layers(); self.devices.len() + 1];
        let mut reached = 0.0_f64;
        let mut next = None;
        for (position, &device) in self.devices.iter().enumerate().rev() {
            let end = cuts[position + 1];
            let keeping_up = |start| {
                self.stage(position, start..end, next.as_ref(), period).filter(|stage| {
                    stage.busy() <= period
                        && stage.period(microbatches) <= ROUNDING * period.max(self.link_period)
                })
            };
            // Each earlier stage needs a layer, and time alone often decides.
            let in_time =
                first_that(position..end, |start| self.busy(device, &(start..end)) <= period);
            self.tables.context.spend_effort(3);
            let (start, stage) = match (in_time < end).then(|| keeping_up(in_time)).flatten() {
                Some(stage) => (in_time, stage),
                None => {
                    let start = first_that(in_time + 1..end, |start| keeping_up(start).is_some());
                    (start, (start < end).then(|| keeping_up(start)).flatten().ok_or(end)?)
                }
            };
            let own = stage.period(microbatches);
            reached =
                reached.max(if own > ROUNDING * self.link_period { own } else { stage.busy() });
            next = Some(stage);
            cuts[position] = start;
        }
        if cuts[0] == 0 { Ok(Filled { cuts, period: reached }) } else { Err(cuts[0]) }
    }

    /// Chooses the stages' savings for `period`. Also returns the period that they then reach.
    fn stages(&self, cuts: &[usize], period: f64) -> Option<(Vec<SketchedStage>, f64)> {
        let mut stages = Vec::with_capacity(self.devices.len());
        for position in (0..self.devices.len()).rev() {
            stages.push(self.stage(
                position,
                cuts[position]..cuts[position + 1],
                stages.last(),
                period,
            )?);
        }
        stages.reverse();
        let periods = stages.iter().map(|stage| stage.period(self.conditions.microbatches));
        let reached = periods.fold(0.0, f64::max);
        Some((stages, reached))
    }

    /// Returns the pipeline with the first period from `least` on that its stages keep up with.
    fn timed(&self, cuts: Vec<usize>, least: f64) -> Option<SketchedPipeline> {
        let mut period = least.max(self.link_period);
        let stages = loop {
            let (stages, reached) = self.stages(&cuts, period)?;
            if reached <= ROUNDING * period {
                break stages;
            }
            // Trips change with the period, so a part of the way may be enough.
            let busiest = stages.iter().map(SketchedStage::busy).fold(0.0, f64::max);
            let next = (period + (reached - period) / 3.0).max(PERIOD_PRECISION * period);
            period = next.min(reached).max(busiest);
        };
        let Self { devices, conditions, .. } = *self;
        let devices = devices.to_vec();
        Some(SketchedPipeline { devices, cuts, stages, missing_layers: 0, period, conditions })
    }
}

/// Cuts, and the period that their devices reach.
struct Filled {
    cuts: Vec<usize>,
    period: f64,
}

/// The first number of a range from which on `holds` is true, or else the range's end.
fn first_that(range: Range<usize>, holds: impl Fn(usize) -> bool) -> usize {
    let Range { mut start, mut end } = range;
    while start < end {
        let middle = usize::midpoint(start, end);
        if holds(middle) {
            end = middle;
        } else {
            start = middle + 1;
        }
    }
    end
}

/// The time that a microbatch takes on a pipeline's busiest link. A host in the middle sends both
/// activations and gradients through its one interface.
fn link_period(context: &PlanningContext, devices: &[usize], bytes: f64) -> f64 {
    let mut period = 0.0_f64;
    let mut entering = 0.0;
    for pair in devices.windows(2) {
        let seconds = context.sending_seconds(pair[0], pair[1], bytes);
        period = period.max(seconds);
        if context.devices[pair[0]].host != context.devices[pair[1]].host {
            period = period.max(std::mem::replace(&mut entering, seconds) + seconds);
        }
    }
    period
}
