//! The planner's answers for one job on one set of devices, at whatever speeds they have.

use crate::planner::{self, Hardware, Pins, Workload};
use crate::schedule::Plan;

/// A slowdown is a device's real time over the time in its profile. The methods take one for each device.
#[derive(Clone)]
pub struct Problem {
    pub workload: Workload,
    /// All devices on offer as they were profiled, also those that the plan leaves out.
    pub hardware: Hardware,
    /// For each device, the first one that is a worker on the same adapter. That may be itself.
    pub adapters: Vec<usize>,
    /// Those of the user's pins that the running plan keeps.
    pub pins: Pins,
}

impl Problem {
    /// Speeds that were measured in the run itself need no margin for the errors of a profile.
    pub fn hardware_at(&self, slowdowns: &[f64]) -> Hardware {
        Hardware { margin_exponent: 0.0, ..self.hardware.slowed(slowdowns) }
    }

    pub fn step_seconds(&self, plan: &Plan, slowdowns: &[f64]) -> f64 {
        planner::step_seconds(&self.workload, &self.hardware_at(slowdowns), plan)
    }

    /// The logarithm of how many times as fast `new` is as `old`.
    pub fn gain(&self, old: &Plan, new: &Plan, slowdowns: &[f64]) -> f64 {
        (self.step_seconds(old, slowdowns) / self.step_seconds(new, slowdowns)).ln()
    }

    /// The fastest plan of all that keeps the pins.
    pub fn best_plan(&self, slowdowns: &[f64]) -> Option<Plan> {
        Some(planner::plan(&self.workload, &self.hardware_at(slowdowns), &self.pins).ok()?.0)
    }

    /// The fastest plan that keeps every layer where `plan` has it.
    pub fn best_shares(&self, plan: &Plan, slowdowns: &[f64]) -> Plan {
        planner::reshare(&self.workload, &self.hardware_at(slowdowns), plan, &self.pins.schedule)
    }

    /// `plan`, with an example for each replica that has none.
    pub fn with_every_replica(&self, plan: &Plan, slowdowns: &[f64]) -> Plan {
        let hardware = self.hardware_at(slowdowns);
        planner::employ_idle_replicas(&self.workload, &hardware, plan, &self.pins.schedule)
    }

    /// For each device, whether its adapter computes anything under `plan`.
    pub fn working(&self, plan: &Plan) -> Vec<bool> {
        let mut works = vec![false; self.adapters.len()];
        for replica in plan.replicas.iter().filter(|replica| replica.examples > 0) {
            for &rank in &replica.ranks {
                works[self.adapters[plan.devices[rank]]] = true;
            }
        }
        self.adapters.iter().map(|&adapter| works[adapter]).collect()
    }
}
