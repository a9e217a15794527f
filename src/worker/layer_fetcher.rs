//! Copies offloaded frozen layers from the host's memory to the device, each one layer ahead of its
//! pass. The copy then depends on nothing that the running layer does, so a device may overlap them.

use std::borrow::Cow;
use std::collections::VecDeque;

use crate::autograd::{Parameter, Weight, Weights};
use crate::kernels::Kernels;
use crate::model::Model;

/// The room that the largest of `layers` takes once it is fetched.
pub(super) fn room_bytes(
    model: &Model,
    layers: impl Iterator<Item = usize>,
    stored: &Weights,
) -> usize {
    let of_layer = |layer| movable(model, layer).map(|own| stored[&own].working.room_bytes()).sum();
    layers.map(of_layer).max().unwrap_or(0)
}

fn movable(model: &Model, layer: usize) -> impl Iterator<Item = Parameter> {
    model.layers[layer].parameters.iter().copied().filter(|&own| model.spec(own).can_be_offloaded())
}

/// The fetches of one pass through one stage.
pub(super) struct LayerFetcher<'a> {
    model: &'a Model,
    /// The bytes of the largest offloaded layer.
    room_bytes: usize,
    /// The layers whose pass is still to come, in order.
    upcoming: VecDeque<usize>,
    /// The offloaded weights of the first of those, once they have been copied.
    ahead: Option<Weights>,
}

impl<'a> LayerFetcher<'a> {
    /// `layers` are the offloaded ones, in the order in which the pass runs them.
    pub fn new(model: &'a Model, room_bytes: usize, layers: impl Iterator<Item = usize>) -> Self {
        Self { model, room_bytes, upcoming: layers.collect(), ahead: None }
    }

    /// The weights for a pass over `layer`, all on the device. Those of the layer before must have
    /// been dropped, so that at most two layers' copies exist.
    pub fn weights_for<'w>(
        &mut self,
        layer: usize,
        kernels: &mut Kernels,
        stored: &'w Weights,
    ) -> Cow<'w, Weights> {
        self.fetch_next(kernels, stored);
        if self.upcoming.pop_front_if(|next| *next == layer).is_none() {
            return Cow::Borrowed(stored);
        }
        let mut weights = self.ahead.take().expect("it has just been fetched");
        for parameter in &self.model.layers[layer].parameters {
            weights.entry(*parameter).or_insert_with(|| stored[parameter].clone());
        }
        self.fetch_next(kernels, stored);
        Cow::Owned(weights)
    }

    fn fetch_next(&mut self, kernels: &mut Kernels, stored: &Weights) {
        let (Some(&layer), None) = (self.upcoming.front(), &self.ahead) else { return };
        let mut weights = Weights::new();
        let mut room = kernels.fetch_room(self.room_bytes);
        for parameter in movable(self.model, layer) {
            let weight = &stored[&parameter];
            let working = kernels.fetch_weight(&weight.working, &mut room);
            weights.insert(parameter, Weight { working, ..weight.clone() });
        }
        self.ahead = Some(weights);
    }
}
