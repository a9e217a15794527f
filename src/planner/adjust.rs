//! What a running job asks about the plan that it has: the time of its passes and of a step at other
//! speeds, and the best shares of the batch while every layer stays where it is.

use super::context::{LinearTime, PlanningContext};
use super::layout::{NamedRows, ProposedLayout, ProposedReplica, ScheduledLayout};
use super::shares::{ReplicaTiming, shares};
use super::simulate::simulate;
use crate::planner::{Hardware, PassTime, Workload};
use crate::schedule::{
    FULL_EFFORT, Kind, MAX_DEVICES_TIMES_MICROBATCHES, Plan, Schedule, ScheduleChoice, StagePlan,
    generate_rows, is_faster, step_time,
};

/// How many schedules a search tries for a new share.
const SCHEDULE_TRIES: usize = 32;

impl Hardware {
    /// The same hardware, on which each device takes its slowdown times as long for all its work.
    pub fn slowed(&self, slowdowns: &[f64]) -> Self {
        let mut slowed = self.clone();
        for (device, slowdown) in slowed.devices.iter_mut().zip(slowdowns) {
            for pass in device.layers.iter_mut().flatten() {
                pass.fixed_seconds *= slowdown;
                pass.token_seconds *= slowdown;
            }
            device.update_seconds *= slowdown;
        }
        slowed
    }
}

/// The times of F, I and W of each stage of each replica, with recomputation and offload.
pub fn stage_times(
    workload: &Workload,
    hardware: &Hardware,
    plan: &Plan,
) -> Vec<Vec<[PassTime; 3]>> {
    let context = PlanningContext::of_plan(workload, hardware, plan);
    let in_tokens = |time: LinearTime| PassTime {
        fixed_seconds: time.fixed,
        token_seconds: time.per_example / context.mean_tokens,
    };
    let of_replica = |replica: &ProposedReplica| {
        let of_stage = |(index, stage): (usize, &StagePlan)| {
            context.passes(replica.device_of(index), stage, stage.layers.clone()).map(in_tokens)
        };
        replica.stages.iter().enumerate().map(of_stage).collect()
    };
    ScheduledLayout::from_plan(plan).layout.replicas.iter().map(of_replica).collect()
}

/// The time of a steady step, as a whole forecast would give it.
pub fn step_seconds(workload: &Workload, hardware: &Hardware, plan: &Plan) -> f64 {
    let context = PlanningContext::of_plan(workload, hardware, plan);
    simulate(&context, &ScheduledLayout::from_plan(plan)).step_seconds
}

/// Shares the batch out anew, so that the replicas end together. A replica whose share changes gets
/// a schedule for it, of the `pinned` kind, and no more examples than its devices have memory for.
pub fn reshare(
    workload: &Workload,
    hardware: &Hardware,
    plan: &Plan,
    pinned: &ScheduleChoice,
) -> Plan {
    let resharer = Resharer::new(workload, hardware, plan, pinned);
    resharer.plan_with(resharer.best_shares())
}

/// Gives one example to each replica that has none, from the replica that has most.
pub fn employ_idle_replicas(
    workload: &Workload,
    hardware: &Hardware,
    plan: &Plan,
    pinned: &ScheduleChoice,
) -> Plan {
    let resharer = Resharer::new(workload, hardware, plan, pinned);
    let mut shares = plan.full_shares();
    for replica in 0..shares.len() {
        let largest = (0..shares.len()).max_by_key(|&other| shares[other]).expect("a replica");
        if shares[replica] == 0 && shares[largest] > 1 && resharer.rows(replica, 1).is_some() {
            shares[replica] = 1;
            shares[largest] -= 1;
        }
    }
    resharer.plan_with(shares)
}

struct Resharer<'a> {
    context: PlanningContext<'a>,
    /// The running plan, which is known to fit.
    running: &'a Plan,
    /// The same as a layout.
    start: ScheduledLayout,
    pinned: &'a ScheduleChoice,
}

impl<'a> Resharer<'a> {
    fn new(
        workload: &'a Workload,
        hardware: &'a Hardware,
        running: &'a Plan,
        pinned: &'a ScheduleChoice,
    ) -> Self {
        let context = PlanningContext::of_plan(workload, hardware, running);
        Self { context, running, start: ScheduledLayout::from_plan(running), pinned }
    }

    fn best_shares(&self) -> Vec<usize> {
        let replicas = &self.start.layout.replicas;
        let timings: Vec<_> = (0..replicas.len()).map(|replica| self.timing(replica)).collect();
        let mut chosen = vec![0; replicas.len()];
        let mut open: Vec<_> = (0..replicas.len()).collect();
        let mut left: usize = replicas.iter().map(|replica| replica.examples).sum();
        // A replica that cannot take its share gets all that it can, and the others share the rest.
        // Each can take what it has now, so the last one never has too much.
        while left > 0 {
            let open_timings: Vec<_> = open.iter().map(|&replica| timings[replica]).collect();
            let wanted = open.iter().copied().zip(shares(&open_timings, left, left));
            let wanted: Vec<_> = wanted.collect();
            let is_too_much = |&&(replica, share): &&(usize, usize)| !self.can_take(replica, share);
            match wanted.iter().find(is_too_much) {
                Some(&(replica, share)) => {
                    chosen[replica] = self.largest_share(replica, share);
                    left -= chosen[replica];
                    open.retain(|&other| other != replica);
                }
                None => {
                    for (replica, share) in wanted {
                        chosen[replica] = share;
                    }
                    break;
                }
            }
        }
        chosen
    }

    /// The running layout, with another share for one replica.
    fn layout_with(&self, replica: usize, examples: usize) -> ProposedLayout {
        let mut layout = self.start.layout.clone();
        layout.replicas[replica].examples = examples;
        layout
    }

    fn timing(&self, replica: usize) -> ReplicaTiming {
        let size = self.start.layout.micro_batch_size;
        // One without work is timed on a whole microbatch.
        let layout =
            self.layout_with(replica, self.start.layout.replicas[replica].examples.max(size));
        let own = &layout.replicas[replica];
        let fixed_bytes = layout.fixed_bytes(&self.context, &layout.rings(&self.context));
        let pipeline = layout.pipeline(&self.context, own, &fixed_bytes);
        ReplicaTiming::of(&self.context, own, &pipeline, None, size)
    }

    fn can_take(&self, replica: usize, examples: usize) -> bool {
        examples <= self.start.layout.replicas[replica].examples
            || self.rows(replica, examples).is_some()
    }

    /// The largest share below `too_many` that a replica can take.
    fn largest_share(&self, replica: usize, mut too_many: usize) -> usize {
        let mut possible = self.start.layout.replicas[replica].examples;
        while too_many - possible > 1 {
            let middle = possible.midpoint(too_many);
            if self.can_take(replica, middle) {
                possible = middle;
            } else {
                too_many = middle;
            }
        }
        possible
    }

    /// The fastest schedule for `examples` that fits the replica's memory, if any does.
    fn rows(&self, replica: usize, examples: usize) -> Option<NamedRows> {
        let context = &self.context;
        let layout = self.layout_with(replica, examples);
        let own = &layout.replicas[replica];
        let pipeline =
            layout.pipeline(context, own, &layout.fixed_bytes(context, &layout.rings(context)));
        if pipeline.microbatches > MAX_DEVICES_TIMES_MICROBATCHES / own.devices.len() {
            return None;
        }
        let rows = match self.pinned {
            ScheduleChoice::Given(name, schedule) => (pipeline.microbatches
                <= schedule.microbatches()
                && schedule.placement() == own.placement)
                .then(|| NamedRows { name: name.clone(), rows: schedule.rows().to_vec() })?,
            ScheduleChoice::Kind(pinned) => {
                let effort = (SCHEDULE_TRIES * pipeline.slots()).min(FULL_EFFORT);
                let suits = |kind: &Kind| {
                    *kind != Kind::Auto
                        && [Kind::Auto, *kind].contains(pinned)
                        && kind.placement(own.devices.len()) == own.placement
                };
                // The running kind comes first, and so stays unless another is faster.
                let running = self.start.schedules[replica].name.parse().ok();
                let others = Kind::ALL.into_iter().filter(|&kind| Some(kind) != running);
                let timed = running.into_iter().chain(others).filter(suits).filter_map(|kind| {
                    let rows = generate_rows(kind, &pipeline, effort).ok()?;
                    Some((step_time(&pipeline, &rows)?, NamedRows { name: kind.to_string(), rows }))
                });
                timed.reduce(|best, next| if is_faster(next.0, best.0) { next } else { best })?.1
            }
        };
        let mut schedules = self.start.schedules.clone();
        schedules[replica] = rows.clone();
        let peaks = ScheduledLayout { layout: layout.clone(), schedules }.peak_bytes(context);
        let fits = own.devices.iter().all(|&index| {
            let device = &context.devices[index];
            peaks[index].device_bytes <= device.memory
                && peaks[index].host_spare_bytes(device) >= 0.0
        });
        fits.then_some(rows)
    }

    fn plan_with(&self, shares: Vec<usize>) -> Plan {
        let mut plan = self.running.clone();
        for (index, (replica, examples)) in plan.replicas.iter_mut().zip(shares).enumerate() {
            // Only a smaller share can lack a schedule of its own, and the running one then serves.
            if replica.examples != examples
                && examples > 0
                && let Some(NamedRows { name, rows }) = self.rows(index, examples)
            {
                replica.kind = name;
                replica.schedule = Schedule::new(rows).expect("generated schedules are valid");
            }
            replica.examples = examples;
        }
        plan
    }
}
