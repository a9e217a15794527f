//! Fetches the starting values of a worker's own layers from the coordinator, a few segments at a
//! time.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use super::context::WorkerContext;
use super::mailbox::Incoming;
use super::setup::Assignment;
use super::weight_cache::WeightCache;
use super::weight_server::{self, StartingValues, WeightRequest};
use crate::gpu::Dtype;
use crate::ranges::overlap;

/// How many segments are requested ahead of the one that is being uploaded. They keep a link with
/// a long delay busy.
const PREFETCHED_SEGMENTS: usize = 3;

pub(super) struct WeightLoader {
    /// A worker has a cache if and only if the coordinator is on another host.
    cache: Option<Arc<WeightCache>>,
    unrequested: VecDeque<WeightRequest>,
    requested: VecDeque<WeightRequest>,
    /// The answers, by the serial numbers of their requests.
    arrived: HashMap<u64, StartingValues>,
}

impl WeightLoader {
    pub fn new(assignment: &Assignment, operands: Dtype, cache: Option<Arc<WeightCache>>) -> Self {
        let mut unrequested = VecDeque::new();
        for parameter in assignment.held_parameters() {
            let spec = assignment.setup.model.spec(parameter);
            let fragments: Vec<_> = assignment.owned_fragments(parameter).collect();
            let mut wants_scale = spec.frozen && spec.working_dtype(operands) == Dtype::F16;
            for segment in spec.segments() {
                let stored = spec.stored_range_of(&segment);
                let owned =
                    fragments.iter().filter_map(|fragment| overlap(&fragment.numbers, &stored));
                unrequested.push_back(WeightRequest {
                    serial: unrequested.len() as u64,
                    parameter,
                    owned: owned.collect(),
                    segment,
                    wants_scale: std::mem::take(&mut wants_scale),
                    is_remote: cache.is_some(),
                });
            }
        }
        Self { cache, unrequested, requested: VecDeque::new(), arrived: HashMap::new() }
    }

    /// Returns the next segment to load, after requesting it and the few that follow it.
    pub fn request_next(&mut self, context: &WorkerContext) -> Option<WeightRequest> {
        while self.requested.len() <= PREFETCHED_SEGMENTS
            && let Some(request) = self.unrequested.pop_front()
        {
            let serial = request.serial;
            let link = context.link_to_coordinator();
            let fetch = weight_server::fetch(link, request.clone(), self.cache.clone());
            context.spawner.spawn(async move {
                Ok(Some(Incoming::StartingValues { serial, values: fetch.await? }))
            });
            self.requested.push_back(request);
        }
        self.requested.pop_front()
    }

    pub fn note_arrival(&mut self, serial: u64, values: StartingValues) {
        self.arrived.insert(serial, values);
    }

    pub fn has_arrived(&self, request: &WeightRequest) -> bool {
        self.arrived.contains_key(&request.serial)
    }

    pub fn take(&mut self, request: &WeightRequest) -> StartingValues {
        self.arrived.remove(&request.serial).expect("the values have arrived")
    }
}
