//! The description of a job that every worker starts from, and one worker's part of it.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use motley_transport::Divisors;
use serde::{Deserialize, Serialize};

use super::protocol::GradSync;
use crate::autograd::Parameter;
use crate::gpu::{Dtype, Residence};
use crate::ids::{Replica, Stage};
use crate::kernels::Scales;
use crate::model::Model;
use crate::optim::{Bucket, Fragment, Rule};
use crate::schedule::{Action, Plan, ReplicaPlan, StagePlan};

/// What all workers of a job agree on.
#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    #[serde(with = "crate::model::blueprint")]
    pub model: Model,
    pub plan: Plan,
    /// The run's seed, which dropout follows.
    pub seed: u64,
    pub buckets: Vec<Bucket>,
    pub rule: Rule,
    pub weight_decay: f64,
    /// The loss scale of the first step.
    pub first_scale: f32,
    /// The scales that f16 tensors have in the first step.
    pub first_scales: Arc<Scales>,
    /// The type in which gradients travel while they are summed.
    pub wire: Dtype,
    #[serde(with = "SerdeDivisors")]
    pub divisors: Divisors,
    pub grad_sync: GradSync,
    /// Whether the user has promised that every step uses the same parameters.
    pub static_graph: bool,
}

impl Setup {
    /// The same job under a plan with other shares of the batch.
    pub fn with_plan(&self, plan: Plan) -> Arc<Self> {
        Arc::new(Self { plan, ..self.clone() })
    }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Divisors")]
struct SerdeDivisors {
    pre: f32,
    post: f32,
}

/// The part of the plan that falls to one worker.
#[derive(Clone)]
pub(super) struct Assignment {
    pub setup: Arc<Setup>,
    pub rank: usize,
    pub replica: Replica,
}

impl Assignment {
    pub fn new(setup: Arc<Setup>, rank: usize) -> Self {
        let (replica, _) = setup.plan.position_of(rank);
        Self { setup, rank, replica }
    }

    /// The pipeline that this worker belongs to.
    pub fn pipeline(&self) -> &ReplicaPlan {
        &self.setup.plan.replicas[self.replica.0]
    }

    /// This worker's row of its pipeline's schedule.
    pub fn actions(&self) -> &[Action] {
        let (_, device) = self.setup.plan.position_of(self.rank);
        self.pipeline().schedule.actions(device)
    }

    pub fn layers(&self, stage: Stage) -> Range<usize> {
        self.pipeline().stages[stage.0].layers.clone()
    }

    /// The parameters of all layers that this worker runs.
    pub fn held_parameters(&self) -> BTreeSet<Parameter> {
        let layers = self.pipeline().layers_of(self.rank);
        layers.flat_map(|layer| &self.setup.model.layers[layer].parameters).copied().collect()
    }

    /// This worker's stages, in order.
    fn stages(&self) -> impl Iterator<Item = &StagePlan> {
        let pipeline = self.pipeline();
        let is_own = |&(index, _): &(usize, _)| pipeline.rank_of(Stage(index)) == self.rank;
        pipeline.stages.iter().enumerate().filter(is_own).map(|(_, stage)| stage)
    }

    /// The layers of all its stages that are fetched for each pass.
    pub fn fetched_layers(&self) -> impl Iterator<Item = usize> {
        self.stages().flat_map(|stage| stage.fetched_layers(self.setup.model.layers.len()))
    }

    /// A frozen matrix lies in the host's memory if all of this worker's layers that use it are
    /// offloaded.
    pub fn weight_residence(&self, parameter: Parameter) -> Residence {
        let model = &self.setup.model;
        let needs_it_at_hand = |stage: &StagePlan| {
            let fetched = stage.fetched_layers(model.layers.len());
            let is_offloaded =
                |layer| fetched.contains(&layer) || layer == 0 && stage.offload.embedding;
            let uses = |layer: &usize| model.layers[*layer].parameters.contains(&parameter);
            !stage.layers.clone().filter(uses).all(is_offloaded)
        };
        if !model.spec(parameter).can_be_offloaded() || self.stages().any(needs_it_at_hand) {
            Residence::Device
        } else {
            Residence::Host
        }
    }

    /// Where the optimizer state of a parameter lies.
    pub fn state_residence(&self, parameter: Parameter) -> Residence {
        let layers = &self.setup.model.layers;
        let offloads_it = |stage: &StagePlan| {
            let mut own = layers[stage.layers.clone()].iter();
            stage.offload.optimizer && own.any(|layer| layer.parameters.contains(&parameter))
        };
        if self.stages().any(offloads_it) { Residence::Host } else { Residence::Device }
    }

    /// The fragments of `parameter` for which this worker keeps the optimizer state.
    pub fn owned_fragments(&self, parameter: Parameter) -> impl Iterator<Item = &Fragment> {
        let fragments = self.setup.buckets.iter().flat_map(|bucket| bucket.owned_by(self.rank));
        fragments.filter(move |fragment| fragment.parameter == parameter)
    }

    /// The indices of the buckets that this worker shares with others, in the order of a forward
    /// pass.
    pub fn shared_buckets(&self) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.setup.buckets.len()).filter(|&index| {
            let bucket = &self.setup.buckets[index];
            bucket.ring.len() > 1 && bucket.ring.contains(&self.rank)
        })
    }

    /// The coordinator's rank in the mesh, which follows those of the workers.
    pub fn coordinator_rank(&self) -> usize {
        self.setup.plan.devices.len()
    }
}
