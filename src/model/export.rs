//! Writing a trained model, or its adapter, as a Hugging Face folder.

use std::path::Path;
use std::sync::Arc;

use super::result::refuse_diverged;
use super::{Model, hf};
use crate::error::Result;
use crate::gpu::Dtype;

impl Model {
    /// The name of the folder that a run writes its result to.
    pub(crate) fn result_name(&self) -> &'static str {
        if self.adapter.is_some() { "adapter" } else { "model" }
    }

    /// The tokens at which transformers stops generating. For an adapter, they are its base's.
    pub(crate) fn stops(&self) -> &[u32] {
        self.origin.as_ref().map_or(&[], |origin| &origin.config.end_tokens)
    }

    /// Adds `more` to the stop tokens that the exported generation config lists.
    pub(crate) fn add_stops(&mut self, more: &[u32]) {
        let mut stops = self.stops().to_vec();
        let is_new = |id: &&u32| (**id as usize) < self.vocabulary && !self.stops().contains(id);
        stops.extend(more.iter().filter(is_new));
        if let Some(origin) = self.origin.as_mut().filter(|_| !more.is_empty() && !stops.is_empty())
        {
            Arc::make_mut(&mut origin.companions).set_stops(&stops);
        }
    }

    /// Writes a run's final result. Unlike [`export`](Self::export), which also writes checkpoints,
    /// it refuses weights that have diverged.
    pub(crate) fn deliver(
        &self,
        to: &Path,
        dtype: Dtype,
        mut fetch: impl FnMut(&str) -> Result<Vec<f32>>,
    ) -> Result<()> {
        self.export(to, dtype, |name| refuse_diverged(name, fetch(name)?))
    }

    /// Writes what is trained to a new folder: the model, or its adapter.
    pub(crate) fn export(
        &self,
        to: &Path,
        dtype: Dtype,
        fetch: impl FnMut(&str) -> Result<Vec<f32>>,
    ) -> Result<()> {
        match self.adapter.as_ref().zip(self.origin.as_ref()) {
            None => hf::export(to, self.companions(), dtype, &self.tensors(), fetch),
            Some((adapter, origin)) => {
                let transposed = self.parameters.iter().any(|spec| spec.transposed);
                hf::export_adapter(
                    to,
                    &origin.companions,
                    &adapter.config,
                    transposed,
                    dtype,
                    &self.tensors(),
                    fetch,
                )
            }
        }
    }
}
