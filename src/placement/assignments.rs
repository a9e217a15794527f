//! Which layers each worker of a layout runs, as a run's status and the workers' own hosts show it.

use itertools::Itertools;

use super::layout::Layout;
use crate::cluster::Device;
use crate::ids::Stage;
use crate::model::Model;
use crate::status::WorkerStatus;

impl Layout {
    /// Each rank as a run's status shows it, with the id of its host.
    pub fn worker_statuses(&self, model: &Model) -> Vec<(usize, WorkerStatus)> {
        let status = |(rank, device): (usize, &Device)| {
            let worker = WorkerStatus {
                rank,
                replica: self.plan.position_of(rank).0.0,
                device: device.info().name.clone(),
                layers: self.name_layers(rank, model),
                ..WorkerStatus::default()
            };
            (device.host_id(), worker)
        };
        self.devices.iter().enumerate().map(status).collect()
    }

    /// Each rank in words, for the user of its own host.
    pub fn assignments(&self, model: &Model) -> Vec<String> {
        let statuses = self.worker_statuses(model);
        statuses.iter().map(|(_, worker)| format!("This host runs {worker}")).collect()
    }

    /// The first and the last layer of each stage on `rank`.
    fn name_layers(&self, rank: usize, model: &Model) -> String {
        let replica = &self.plan.replicas[self.plan.position_of(rank).0.0];
        let stages = replica.stages.iter().enumerate();
        let own = stages.filter(|(stage, _)| replica.rank_of(Stage(*stage)) == rank);
        let names = own.filter_map(|(_, stage)| match &model.layers[stage.layers.clone()] {
            [] => None,
            [only] => Some(only.name.clone()),
            [first, .., last] => Some(format!("{} to {}", first.name, last.name)),
        });
        names.format(" and ").to_string()
    }
}
