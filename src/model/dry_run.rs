//! Runs a model on a stream that only records launches, to find the shaders and shapes that a job
//! needs.

use std::collections::HashSet;

use super::{Layer, Model};
use crate::autograd::{Batch, PassInfo, Purpose, Weights};
use crate::error::Result;
use crate::kernels::{Kernels, Packed};

impl Model {
    /// Runs the forward and both backward passes of one layer of each shape, on `tokens` tokens in
    /// examples of `length`.
    pub(crate) fn dry_run(
        &self,
        kernels: &mut Kernels,
        tokens: usize,
        length: usize,
    ) -> Result<()> {
        let mut packed = Packed::default();
        for start in (0..tokens).step_by(length) {
            let count = length.min(tokens - start);
            packed.push(&vec![0; count], &vec![Some(0); count]);
        }
        let mut batch = Batch::upload(kernels, &packed, Purpose::Train, PassInfo::default());
        let mut seen = HashSet::new();
        for (index, layer) in self.layers.iter().enumerate() {
            if seen.insert((layer.has_input, layer.has_output, self.shapes_of(layer))) {
                self.dry_run_layer(index, kernels, &mut batch)?;
            }
        }
        Ok(())
    }

    fn shapes_of(&self, layer: &Layer) -> Vec<[usize; 2]> {
        layer.parameters.iter().map(|&parameter| self.spec(parameter).stored_shape()).collect()
    }

    fn dry_run_layer(&self, index: usize, kernels: &mut Kernels, batch: &mut Batch) -> Result<()> {
        let layer = &self.layers[index];
        let mut weights = Weights::new();
        for &parameter in &layer.parameters {
            weights.insert(parameter, self.spec(parameter).allocate(kernels, true));
        }
        let tokens = batch.tokens.count();
        let rows = |kernels: &mut Kernels| kernels.zeros_per_token(tokens, self.width.stored());
        let input = layer.has_input.then(|| rows(kernels));
        let recorded = self.forward(index, kernels, &weights, batch, input)?.recorded;
        let gradient = layer.has_output.then(|| rows(kernels));
        let (_, deferred) =
            recorded.input_gradient(kernels, &weights, &batch.tokens, 1.0, gradient);
        deferred.run(kernels);
        Ok(())
    }
}
