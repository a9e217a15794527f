//! Fetches the starting values of a worker's own layers from the coordinator, a few at a time.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use super::context::WorkerContext;
use super::mailbox::Incoming;
use super::setup::Assignment;
use super::weight_cache::WeightCache;
use super::weight_server::{self, StartingValues, WeightRequest};
use crate::autograd::Parameter;

/// How many parameters are requested ahead of the one that is being uploaded. They keep a link with
/// a long delay busy.
const PREFETCHED_PARAMETERS: usize = 3;

pub(super) struct WeightLoader {
    /// A worker has a cache if and only if the coordinator is on another host.
    cache: Option<Arc<WeightCache>>,
    unrequested: VecDeque<Parameter>,
    requested: VecDeque<Parameter>,
    arrived: HashMap<Parameter, StartingValues>,
}

impl WeightLoader {
    pub fn new(assignment: &Assignment, cache: Option<Arc<WeightCache>>) -> Self {
        Self {
            cache,
            unrequested: assignment.held_parameters().into_iter().collect(),
            requested: VecDeque::new(),
            arrived: HashMap::new(),
        }
    }

    /// Returns the next parameter to load, after requesting it and the few that follow it.
    pub fn request_next(&mut self, context: &WorkerContext) -> Option<Parameter> {
        while self.requested.len() <= PREFETCHED_PARAMETERS
            && let Some(parameter) = self.unrequested.pop_front()
        {
            self.request(context, parameter);
            self.requested.push_back(parameter);
        }
        self.requested.pop_front()
    }

    fn request(&self, context: &WorkerContext, parameter: Parameter) {
        let owned = context.assignment.owned_pieces(parameter);
        let request = WeightRequest {
            parameter,
            owned: owned.map(|piece| piece.numbers.clone()).collect(),
            is_remote: self.cache.is_some(),
        };
        let fetch =
            weight_server::fetch(context.link_to_coordinator(), request, self.cache.clone());
        context.spawner.spawn(async move {
            Ok(Some(Incoming::StartingValues { parameter, values: fetch.await? }))
        });
    }

    pub fn note_arrival(&mut self, parameter: Parameter, values: StartingValues) {
        self.arrived.insert(parameter, values);
    }

    pub fn has_arrived(&self, parameter: Parameter) -> bool {
        self.arrived.contains_key(&parameter)
    }

    pub fn take(&mut self, parameter: Parameter) -> StartingValues {
        self.arrived.remove(&parameter).expect("the values have arrived")
    }
}
