//! Writing a trained model, or its adapter, as a Hugging Face folder.

use std::path::Path;
use std::sync::Arc;

use super::Model;
use super::hf::{self, ValueSink};
use super::result::{DtypeChoice, refuse_diverged};
use super::row_ranges::RANGE_LEN;
use crate::error::{Error, Result};
use crate::gpu::Dtype;
use crate::ranges::blocks;
use crate::stop::StopToken;

/// Passes the values of the tensor with a name to a sink.
pub(super) type Fetch<'a> = &'a mut dyn FnMut(&str, ValueSink) -> Result<()>;

/// A `fetch` that fails once a stop is asked for, so that what has been written is removed again.
pub(super) fn until(
    stop: &StopToken,
    mut fetch: impl FnMut(&str, ValueSink) -> Result<()>,
) -> impl FnMut(&str, ValueSink) -> Result<()> {
    move |name, sink| fetch(name, &mut |values| stop.check().and_then(|()| sink(values)))
}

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

    /// Has the exported config name `id` as its end token, if the tokenizer is not the config's own.
    pub(crate) fn set_end_token(&mut self, id: u32) {
        if let Some(origin) = self.origin.as_mut().filter(|_| (id as usize) < self.vocabulary) {
            Arc::make_mut(&mut origin.companions).set_end_token(id);
        }
    }

    /// Writes a run's final result. Unlike [`export`](Self::export), which also writes checkpoints,
    /// it refuses weights that have diverged. Without `dtype`, it takes one that keeps what was learnt.
    pub(crate) fn deliver(
        &self,
        to: &Path,
        dtype: Option<Dtype>,
        mut fetch: impl FnMut(&str, ValueSink) -> Result<()>,
    ) -> Result<()> {
        let checked = |name: &str, sink: ValueSink| {
            fetch(name, &mut |values| refuse_diverged(name, values).and_then(|()| sink(values)))
        };
        let choice = dtype.map_or_else(|| self.result_dtype_choice(), DtypeChoice::given);
        choice.write(checked, |dtype, fetch| self.export(to, dtype, fetch))
    }

    /// Writes the model or the adapter that was opened as a result, in `dtype`.
    pub(crate) fn deliver_stored(&self, to: &Path, dtype: Dtype, stop: &StopToken) -> Result<()> {
        self.deliver(to, Some(dtype), until(stop, self.fetch_from(self.own_stored_weights()?)))
    }

    /// The stored weights of its adapter, or its own if it has none.
    pub(super) fn own_stored_weights(&self) -> Result<&hf::StoredWeights> {
        let stored = match &self.adapter {
            Some(adapter) => adapter.weights.as_deref(),
            None => self.stored_weights(),
        };
        stored.ok_or_else(|| Error::input("there are no stored weights to export"))
    }

    /// Writes a result with the `stored` values of its trained tensors, such as a checkpoint's.
    pub(crate) fn deliver_from(
        &self,
        stored: &hf::StoredWeights,
        to: &Path,
        dtype: Option<Dtype>,
    ) -> Result<()> {
        self.deliver(to, dtype, self.fetch_from(stored))
    }

    /// Reads the `stored` values of its trained tensors, a range at a time.
    pub(super) fn fetch_from(
        &self,
        stored: &hf::StoredWeights,
    ) -> impl FnMut(&str, ValueSink) -> Result<()> {
        let tensors = self.tensors();
        move |name, sink| {
            let (_, shape) = tensors.iter().find(|(own, _)| own == name).expect("a listed tensor");
            blocks(shape.iter().product(), RANGE_LEN)
                .try_for_each(|elements| sink(&stored.read_part(name, elements)?))
        }
    }

    /// Writes what is trained to a new folder: the model, or its adapter.
    pub(crate) fn export(
        &self,
        to: &Path,
        dtype: Dtype,
        fetch: impl FnMut(&str, ValueSink) -> Result<()>,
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
