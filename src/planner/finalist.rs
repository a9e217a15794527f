//! Gives a layout real schedules, and simulates it.

use super::candidate::{CandidateBuilder, Draft};
use super::context::PlanningContext;
use super::layout::{NamedRows, ScheduledLayout};
use super::simulate::simulate;
use crate::schedule::{
    FULL_EFFORT, Kind, PipelineCosts, ScheduleChoice, StageCosts, Work, generate_rows, is_faster,
    step_time, step_time_lower_bound,
};

/// How many schedules a search tries while layouts are still being compared.
const QUICK_TRIES: usize = 4;
/// The effort that it takes a schedule search to place one action, with all that follows from it.
const EFFORT_PER_ACTION: usize = 10;

/// A message that queues behind another takes this many times as long.
const QUEUED_DELAY: f64 = 2.0;

const ONE_STAGE_KINDS: [Kind; 5] = [Kind::OneFOneB, Kind::ZbH1, Kind::GPipe, Kind::ZbH2, Kind::Zb];

/// A layout that has been given schedules and simulated.
#[derive(Clone)]
pub struct Finalist {
    pub draft: Draft,
    pub replicas: Vec<ScheduledReplica>,
    pub seconds: f64,
    /// The step time, raised for each complication.
    pub cost: f64,
}

#[derive(Clone)]
pub struct ScheduledReplica {
    pipeline: PipelineCosts,
    schedule: NamedRows,
    /// The time of its passes as the schedule generators see it.
    pub seconds: f64,
}

impl Finalist {
    /// The one that costs least. Of equals it takes the first.
    pub fn best(finalists: impl IntoIterator<Item = Self>) -> Option<Self> {
        finalists
            .into_iter()
            .reduce(|best, next| if is_faster(next.cost, best.cost) { next } else { best })
    }

    pub fn scheduled(&self) -> ScheduledLayout {
        let schedules = self.replicas.iter().map(|replica| replica.schedule.clone()).collect();
        ScheduledLayout { layout: self.draft.layout.clone(), schedules }
    }
}

/// How hard to search for schedules.
#[derive(Clone, Copy)]
pub enum Scheduling<'a> {
    /// A few tries. A replica that is like one of these takes its schedule.
    Quick(&'a [ScheduledReplica]),
    /// As many as help, within this effort.
    Thorough(usize),
}

/// Returns `None` if the layout does not fit, needs a barrier that it lacks, or is sure to cost more
/// than `limit`.
pub fn evaluate(
    builder: &CandidateBuilder,
    draft: Draft,
    scheduling: Scheduling,
    limit: f64,
) -> Option<Finalist> {
    let context = builder.context;
    let layout = &draft.layout;
    let rings = layout.rings(context);
    if builder.pins.barrier.is_none()
        && !layout.barrier
        && layout.splits_a_tied_parameter(context, &rings)
    {
        return None;
    }
    let fixed_bytes = layout.fixed_bytes(context, &rings);
    let pipelines = layout.replicas.iter().map(|own| layout.pipeline(context, own, &fixed_bytes));
    let pipelines: Vec<_> = pipelines.collect();
    // A replica's last microbatch may be short, and so does not count towards the bound.
    let bounds = layout.replicas.iter().zip(&pipelines).map(|(replica, pipeline)| {
        match replica.examples / layout.largest_microbatch(replica).max(1) {
            0 => 0.0,
            microbatches => {
                step_time_lower_bound(&PipelineCosts { microbatches, ..pipeline.clone() })
            }
        }
    });
    if builder.cost(layout, bounds.fold(0.0, f64::max)) > limit {
        return None;
    }

    let mut replicas: Vec<ScheduledReplica> = Vec::new();
    for (replica, pipeline) in layout.replicas.iter().zip(pipelines) {
        let pipeline = if draft.expects_queues { with_queues(pipeline) } else { pipeline };
        let slots = pipeline.slots();
        let (known, actions) = match scheduling {
            Scheduling::Quick(known) => (known, QUICK_TRIES * slots),
            Scheduling::Thorough(effort) => {
                let affordable =
                    FULL_EFFORT.min(effort / EFFORT_PER_ACTION) / layout.replicas.len();
                (&[][..], affordable.clamp(QUICK_TRIES * slots, slots * (QUICK_TRIES + slots / 8)))
            }
        };
        context.spend_effort(known.len() + replicas.len() + slots / 4);
        let same = known.iter().chain(&replicas).find(|other| other.pipeline == pipeline);
        replicas.push(match same {
            Some(same) => same.clone(),
            None => schedule(builder, replica.kind, pipeline, actions)?,
        });
    }
    let mut finalist = Finalist { draft, replicas, seconds: 0.0, cost: 0.0 };
    let scheduled = finalist.scheduled();
    if !fits(context, &scheduled) {
        return None;
    }
    finalist.seconds = simulate(context, &scheduled).step_seconds;
    finalist.cost = builder.cost(&scheduled.layout, finalist.seconds);
    Some(finalist)
}

fn fits(context: &PlanningContext, scheduled: &ScheduledLayout) -> bool {
    context.devices.iter().zip(scheduled.peak_bytes(context)).all(|(device, peak)| {
        peak.device_bytes <= device.memory && peak.host_spare_bytes(device) >= 0.0
    })
}

/// Returns the fastest schedule of a kind that fits. Of equally fast ones it takes the simplest. A
/// search may place this many `actions`.
fn schedule(
    builder: &CandidateBuilder,
    kind: Kind,
    pipeline: PipelineCosts,
    actions: usize,
) -> Option<ScheduledReplica> {
    if let ScheduleChoice::Given(name, schedule) = &builder.pins.schedule {
        let schedule = NamedRows { name: name.clone(), rows: schedule.rows().to_vec() };
        let seconds = step_time(&pipeline, &schedule.rows_for(pipeline.microbatches))?;
        return Some(ScheduledReplica { pipeline, schedule, seconds });
    }
    let kinds = match kind {
        Kind::Auto if pipeline.devices() > 1 => &ONE_STAGE_KINDS[..],
        Kind::Auto => &ONE_STAGE_KINDS[..1],
        _ => &[kind],
    };
    let timed = kinds.iter().filter_map(|&kind| {
        let is_searched = matches!(kind, Kind::Zb | Kind::ZbV);
        let searching =
            if is_searched { 20 * pipeline.slots() + EFFORT_PER_ACTION * actions } else { 0 };
        builder.context.spend_effort(2 * pipeline.slots() + searching);
        let rows = generate_rows(kind, &pipeline, actions).ok()?;
        Some((step_time(&pipeline, &rows)?, NamedRows { name: kind.to_string(), rows }))
    });
    let (seconds, schedule) =
        timed.reduce(|best, next| if is_faster(next.0, best.0) { next } else { best })?;
    Some(ScheduledReplica { pipeline, schedule, seconds })
}

/// The schedule generators know no queues, so they are told of longer delays instead.
fn with_queues(mut pipeline: PipelineCosts) -> PipelineCosts {
    let stage = |(index, stage): (usize, &StageCosts)| {
        let times = [Work::Forward, Work::Input, Work::Weight].map(|work| stage.duration(work));
        let memory = [stage.growth(Work::Forward), -stage.growth(Work::Weight)];
        StageCosts::new(stage.device, times, memory, QUEUED_DELAY * pipeline.delay_after(index))
    };
    pipeline.stages = pipeline.stages.iter().enumerate().map(stage).collect();
    pipeline
}
