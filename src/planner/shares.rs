//! How long a replica takes for any share of the batch, by formula, and the shares that end together.

use super::job::{Job, Time};
use super::layout::Replica;
use super::split::Holding;
use crate::schedule::costs::Pipeline;
use crate::schedule::search::floor;
use crate::schedule::{Kind, Work};

#[derive(Clone, Copy, Debug)]
pub struct Pace {
    /// Filling and draining the pipeline, and other work that does not grow with the share.
    ramp: f64,
    /// What each microbatch adds.
    period: Time,
    micro_batch_size: usize,
}

impl Pace {
    /// Of devices that never wait.
    pub fn ideal(job: &Job, devices: &[usize], micro_batch_size: usize) -> Self {
        let speed: f64 = devices.iter().map(|&device| job.devices[device].speed).sum();
        Self {
            ramp: 0.0,
            period: Time { fixed: 0.0, per_example: speed.recip() },
            micro_batch_size,
        }
    }

    /// The highest of several bounds, each of which is tight when it is the one that binds.
    /// `holdings` is None if the schedule will be searched for, and may use all the memory there is.
    pub fn of(
        job: &Job,
        replica: &Replica,
        pipeline: &Pipeline,
        holdings: Option<&[Holding]>,
        micro_batch_size: usize,
    ) -> Self {
        let (stages, count) = (pipeline.stages.len(), pipeline.microbatches as f64);
        let size = micro_batch_size.min(replica.examples);
        let fused = matches!(replica.kind, Kind::GPipe | Kind::OneFOneB | Kind::Interleaved);
        let back = if fused { Work::Backward } else { Work::Input };
        // From the start of a stage's F until the end of its I.
        let mut trips = vec![0.0; stages + 1];
        for (index, stage) in pipeline.stages.iter().enumerate().rev() {
            let own = stage.duration(Work::Forward) + stage.duration(back);
            trips[index] = own + 2.0 * pipeline.delay_after(index) + trips[index + 1];
        }
        let busy = pipeline.busy();
        let forwards = pipeline.per_device(|stage| stage.duration(Work::Forward));
        let held = pipeline.per_device(|stage| stage.growth(Work::Forward));

        let (mut seconds, mut period, mut lead) = (floor(pipeline), 0.0_f64, 0.0);
        for (index, stage) in pipeline.stages.iter().enumerate() {
            let place = stage.device;
            let window = holdings.map_or_else(
                || {
                    let room = pipeline.memory_limits[place] / held[place].max(1.0);
                    // Of two stages on a device, the earlier takes most of the room.
                    let part = 2.0 * (stages - index) as f64 / stages as f64;
                    (if stages > busy.len() { room * part } else { room }).floor().max(1.0)
                },
                |holdings| holdings[index].window() as f64,
            );
            let next = replica.device_of((index + 1).min(stages - 1));
            let sending =
                job.sending_seconds(replica.device_of(index), next, job.parcel_bytes(size));
            // Little's law: a window of microbatches gets through in each round trip.
            let turnover = if window < count { trips[index] / window } else { 0.0 };
            let queueing = ((count - 1.0) * sending).max((count - window).max(0.0) * turnover);
            seconds = seconds.max(trips[0] + queueing);
            period = period.max(busy[place] / count).max(sending).max(turnover);

            if !replica.placement[..index].contains(&place) {
                let warm_up = window.min(count) * forwards[place];
                let waiting = (trips[index] - stage.duration(back) - warm_up).max(0.0);
                let outside = match (fused, pipeline.barrier) {
                    (true, _) => trips[0] - trips[index],
                    (false, true) => lead,
                    (false, false) => 0.0,
                };
                seconds = seconds.max(outside + waiting + busy[place]);
            }
            lead += stage.duration(Work::Forward) + pipeline.delay_after(index);
        }

        let period = period.min(seconds / count);
        let [f, i, w] = job.passes(replica.devices[0], 0..job.layers(), false);
        let size = size.max(1);
        // An example always costs something, so equal replicas get equal shares.
        let fixed = period * ((f + i + w).fixed / (f + i + w).of(size)).min(0.999);
        Self {
            ramp: seconds - count * period,
            period: Time { fixed, per_example: (period - fixed) / size as f64 },
            micro_batch_size,
        }
    }

    pub fn after(self, seconds: f64) -> Self {
        Self { ramp: self.ramp + seconds, ..self }
    }

    pub fn seconds(&self, examples: usize) -> f64 {
        let passes = examples.div_ceil(self.micro_batch_size) as f64;
        let ramp = if examples == 0 { 0.0 } else { self.ramp };
        ramp + passes * self.period.fixed + examples as f64 * self.period.per_example
    }

    /// The most examples that take no longer than `seconds`.
    fn examples_within(&self, seconds: f64) -> f64 {
        let (seconds, size) = ((seconds - self.ramp).max(0.0), self.micro_batch_size);
        let whole = (seconds / self.period.of(size)).floor();
        let rest = seconds - whole * self.period.of(size) - self.period.fixed;
        whole * size as f64 + (rest / self.period.per_example).floor().clamp(0.0, size as f64)
    }
}

/// The shares of `batch`, none above `most`, with which the last replica ends soonest.
pub fn shares(paces: &[Pace], batch: usize, most: usize) -> Vec<usize> {
    if paces.len() == 1 {
        return vec![batch];
    }
    let most = most.min(batch);
    let within =
        |seconds| paces.iter().map(move |pace| (pace.examples_within(seconds) as usize).min(most));
    // Positive floats sort as their bits do, so this ends on two neighbours at any scale.
    let (mut short, mut enough) = (0, f64::MAX.sqrt().to_bits());
    while enough - short > 1 {
        let middle = u64::midpoint(short, enough);
        let suffices = within(f64::from_bits(middle)).sum::<usize>() >= batch;
        *(if suffices { &mut enough } else { &mut short }) = middle;
    }
    let mut shares: Vec<_> = within(f64::from_bits(short)).collect();
    let mut left = batch - shares.iter().sum::<usize>();
    for (share, more) in shares.iter_mut().zip(within(f64::from_bits(enough))) {
        let extra = more.saturating_sub(*share).min(left);
        (*share, left) = (*share + extra, left - extra);
    }
    shares
}
