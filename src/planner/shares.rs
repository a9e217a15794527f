//! Estimates by a formula how long a replica takes for any share of the batch, and finds the shares
//! with which all replicas end together.

use super::context::{LinearTime, PlanningContext};
use super::in_flight::PeakInFlight;
use super::layout::ProposedReplica;
use crate::schedule::{Kind, PipelineCosts, StagePlan, Work, step_time_lower_bound};

/// A replica's step time as a function of its examples.
#[derive(Clone, Copy, Debug)]
pub struct ReplicaTiming {
    /// The time to fill and drain the pipeline, and of other work that does not grow with the
    /// share.
    ramp: f64,
    /// The time that each microbatch adds.
    period: LinearTime,
    micro_batch_size: usize,
}

impl ReplicaTiming {
    /// The timing of devices that never wait.
    pub fn ideal(context: &PlanningContext, devices: &[usize], micro_batch_size: usize) -> Self {
        let speed: f64 = devices.iter().map(|&device| context.devices[device].speed).sum();
        Self {
            ramp: 0.0,
            period: LinearTime { fixed: 0.0, per_example: speed.recip() },
            micro_batch_size,
        }
    }

    /// Estimates a replica's timing as the highest of several lower bounds, each of which is tight
    /// when it is the highest. `in_flight` is `None` if the schedule will be searched for, and may
    /// use all the memory there is.
    pub fn of(
        context: &PlanningContext,
        replica: &ProposedReplica,
        pipeline: &PipelineCosts,
        in_flight: Option<&[PeakInFlight]>,
        micro_batch_size: usize,
    ) -> Self {
        let stages = pipeline.stages.len();
        let count = pipeline.microbatches as f64;
        let size = micro_batch_size.min(replica.examples);
        let fused = matches!(replica.kind, Kind::GPipe | Kind::OneFOneB | Kind::Interleaved);
        let back = if fused { Work::Backward } else { Work::Input };
        // For each stage, the time from the start of an F until the end of its I.
        let mut trips = vec![0.0; stages + 1];
        for (index, stage) in pipeline.stages.iter().enumerate().rev() {
            let own = stage.duration(Work::Forward) + stage.duration(back);
            trips[index] = own + 2.0 * pipeline.delay_after(index) + trips[index + 1];
        }
        let busy = pipeline.busy();
        let forwards = pipeline.per_device(|stage| stage.duration(Work::Forward));
        let held = pipeline.per_device(|stage| stage.growth(Work::Forward));

        let mut seconds = step_time_lower_bound(pipeline);
        let mut period = 0.0_f64;
        // The time until the first microbatch reaches the stage.
        let mut lead = 0.0;
        for (index, stage) in pipeline.stages.iter().enumerate() {
            let position = stage.device;
            let window = in_flight.map_or_else(
                || {
                    let room = pipeline.memory_limits[position] / held[position].max(1.0);
                    // Of two stages on a device, the earlier takes most of the room.
                    let part = 2.0 * (stages - index) as f64 / stages as f64;
                    (if stages > busy.len() { room * part } else { room }).floor().max(1.0)
                },
                |in_flight| in_flight[index].window() as f64,
            );
            let own = replica.device_of(index);
            let next = replica.device_of((index + 1).min(stages - 1));
            let sending = context.sending_seconds(own, next, context.cut_bytes(own, next, size));
            // Little's law: a window of microbatches gets through in each round trip.
            let turnover = if window < count { trips[index] / window } else { 0.0 };
            let queueing = ((count - 1.0) * sending).max((count - window).max(0.0) * turnover);
            seconds = seconds.max(trips[0] + queueing);
            period = period.max(busy[position] / count).max(sending).max(turnover);

            // A device's first stage bounds the step by the device's work plus its waits.
            if !replica.placement[..index].contains(&position) {
                let warm_up = window.min(count) * forwards[position];
                let waiting = (trips[index] - stage.duration(back) - warm_up).max(0.0);
                let outside = match (fused, pipeline.barrier) {
                    (true, _) => trips[0] - trips[index],
                    (false, true) => lead,
                    (false, false) => 0.0,
                };
                seconds = seconds.max(outside + waiting + busy[position]);
            }
            lead += stage.duration(Work::Forward) + pipeline.delay_after(index);
        }

        let period = period.min(seconds / count);
        let whole = StagePlan::new(0..context.layers(), false);
        let [f, i, w] = context.passes(replica.devices[0], &whole, 0..context.layers());
        let size = size.max(1);
        // An example always costs something, so equal replicas get equal shares.
        let fixed = period * ((f + i + w).fixed / (f + i + w).of(size)).min(0.999);
        Self {
            ramp: seconds - count * period,
            period: LinearTime { fixed, per_example: (period - fixed) / size as f64 },
            micro_batch_size,
        }
    }

    /// Adds time that does not depend on the share.
    pub fn with_overhead(self, seconds: f64) -> Self {
        Self { ramp: self.ramp + seconds, ..self }
    }

    pub fn seconds(&self, examples: usize) -> f64 {
        let passes = examples.div_ceil(self.micro_batch_size) as f64;
        let ramp = if examples == 0 { 0.0 } else { self.ramp };
        ramp + passes * self.period.fixed + examples as f64 * self.period.per_example
    }

    /// The most examples that take no longer than `seconds`.
    fn examples_within(&self, seconds: f64) -> f64 {
        let seconds = (seconds - self.ramp).max(0.0);
        let size = self.micro_batch_size;
        let whole = (seconds / self.period.of(size)).floor();
        let rest = seconds - whole * self.period.of(size) - self.period.fixed;
        whole * size as f64 + (rest / self.period.per_example).floor().clamp(0.0, size as f64)
    }
}

/// Returns the shares of `batch`, none above `most`, with which the last replica ends soonest.
pub fn shares(timings: &[ReplicaTiming], batch: usize, most: usize) -> Vec<usize> {
    if timings.len() == 1 {
        return vec![batch];
    }
    let most = most.min(batch);
    let within = |seconds| {
        timings.iter().map(move |timing| (timing.examples_within(seconds) as usize).min(most))
    };
    // This bisects the step time. Positive floats sort as their bits do, so bisecting the bits ends
    // on two neighbouring floats at any scale.
    let mut short = 0;
    let mut enough = f64::MAX.sqrt().to_bits();
    while enough - short > 1 {
        let middle = u64::midpoint(short, enough);
        let suffices = within(f64::from_bits(middle)).sum::<usize>() >= batch;
        if suffices {
            enough = middle;
        } else {
            short = middle;
        }
    }
    let mut shares: Vec<_> = within(f64::from_bits(short)).collect();
    let mut left = batch - shares.iter().sum::<usize>();
    for (share, more) in shares.iter_mut().zip(within(f64::from_bits(enough))) {
        let extra = more.saturating_sub(*share).min(left);
        *share += extra;
        left -= extra;
    }
    shares
}
