//! The device memory that sampling takes, counted by running it on a stream that has none.

use super::stage::Stage;
use super::storage::{WeightStorage, WeightWidth};
use crate::autograd::{Batch, Parameter, Weight};
use crate::error::Result;
use crate::gpu::{Dtype, Tensor};
use crate::kernels::{Kernels, Packed, TextLimits};
use crate::model::Model;

/// In bytes.
#[derive(Clone, Debug)]
pub struct MemoryNeeds {
    parameters: Vec<u64>,
    /// What each layer keeps of a full context, with the copy that is saved for going back.
    pub caches: Vec<u64>,
    /// What a pass takes besides, on any device that runs some of the layers.
    pub scratch: u64,
}

impl MemoryNeeds {
    pub fn count(model: &Model, width: WeightWidth, limits: TextLimits) -> Result<Self> {
        // Offloaded matrices need room to be decoded in, so this count holds wherever they lie.
        let offloaded = model.all_parameters().filter(|&own| model.is_base_matrix(own)).collect();
        let storage = WeightStorage { width, offloaded };
        let kernels = Kernels::counting(Dtype::F32, 0).for_sampling(limits);
        let layers = model.layers.len();
        let mut stage = Stage::new(model, kernels, 0..layers, |kernels, parameter| {
            model.allocate_for_sampling(kernels, parameter, &storage)
        })?;
        let size =
            |weight: &Weight| weight.working.tensors().iter().map(Tensor::buffer_bytes).sum();
        let parameters = stage.weights().values().map(size).collect();

        let last = limits.context - 1;
        let piece = last.min(limits.piece);
        let mut caches = Vec::new();
        let mut largest_window = 0;
        for places in [last - piece..last, last..last + 1] {
            caches.clear();
            let mut counted = 0;
            let count = |batch: &Batch| {
                let keys: u64 = batch.present.iter().map(|cache| cache.bytes()).sum();
                let windows = batch.present.iter().filter(|cache| cache.slides_in(limits.context));
                let windows = windows.map(|cache| cache.bytes());
                largest_window = windows.clone().max().unwrap_or(0);
                let states: u64 = batch.present_states.iter().map(Tensor::buffer_bytes).sum();
                let total = keys + windows.sum::<u64>() + 2 * states;
                caches.push(total - std::mem::replace(&mut counted, total));
            };
            let tokens = Packed::continuing(places.start, &vec![0; places.len()]);
            stage.forward(model, &tokens, None, layers, count)?;
        }
        let stream = &stage.kernels.stream;
        // A window that slides moves into a new buffer.
        let scratch = stream.allocated_bytes() - stream.held_bytes() + largest_window;
        Ok(Self { parameters, caches, scratch })
    }

    pub fn of_parameter(&self, parameter: Parameter) -> u64 {
        self.parameters[parameter.0]
    }
}
