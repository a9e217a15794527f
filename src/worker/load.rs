//! A worker's start: its own layers, and no others, go onto its device.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::mailbox::Event;
use super::weight_server::{self, Request, Supplied};
use super::worker::Flow;
use super::{Reply, WeightCache, Worker};
use crate::autograd::Parameter;
use crate::model::Role;
use crate::optim::Piece;

/// Parameters that are on their way while one is uploaded, which keeps a link with a delay busy.
const AHEAD: usize = 3;

impl Worker {
    pub(super) fn load(&mut self, cache: Option<Arc<WeightCache>>) -> Flow {
        let (setup, rank) = (self.setup.clone(), self.rank);
        self.kernels.prove_overflow_is_seen()?;
        self.kernels.sites.scales = setup.first_scales.clone();
        let layers = self.pipeline().layers_of(rank).map(|layer| &setup.model.layers[layer]);
        let held: BTreeSet<_> = layers.flat_map(|layer| layer.parameters.clone()).collect();
        let owned = |parameter: Parameter| -> Vec<&Piece> {
            let pieces = setup.buckets.iter().flat_map(|bucket| bucket.owned_by(rank));
            pieces.filter(|piece| piece.parameter == parameter).collect()
        };

        let mut unasked = held.iter();
        for (index, &parameter) in held.iter().enumerate() {
            for &parameter in unasked.by_ref().take(if index == 0 { 1 + AHEAD } else { 1 }) {
                let owned = owned(parameter).iter().map(|piece| piece.numbers.clone()).collect();
                let request = Request { parameter, owned, is_remote: cache.is_some() };
                let supplied = weight_server::fetch(self.coordinator(), request, cache.clone());
                self.mailbox
                    .spawn(async move { Ok(Some(Event::Supplied(parameter, supplied.await?))) });
            }
            let spec = setup.model.spec(parameter);
            self.wait_for(|worker| worker.supplied.contains_key(&parameter), || spec.name())?;
            self.heartbeat.beat(format!("loading {}", spec.name()));
            let Supplied { tensors, updates } = self.supplied.remove(&parameter).expect("it came");
            let weight = spec.upload(&mut self.kernels, parameter, &tensors[0], true)?;
            let decay = if spec.role == Role::Matrix { setup.weight_decay } else { 0.0 };
            for piece in owned(parameter) {
                self.shards.own(&mut self.kernels, piece, (&weight, &tensors, updates), decay);
            }
            self.weights.insert(parameter, weight);
        }
        // A weight that does not fit its scale raises its flag, as after the update that made it.
        self.shards.restore(&mut self.kernels);
        self.kernels.stream.finish()?;
        self.mailbox.replies.send(Reply::Ready { state_bytes: self.shards.state_bytes() });
        Ok(())
    }
}
