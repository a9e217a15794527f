//! Trained rows that stand in for some of a frozen embedding's or head's, with their backward pass.

use std::ops::Range;
use std::sync::Arc;

use super::backward::BackwardPass;
use super::{Parameter, Purpose, Tape, Value};
use crate::error::Result;
use crate::gpu::Dtype;
use crate::kernels::{Packed, Tokens, WeightRows, WeightValues};

/// A head is cut around replaced rows at multiples of this, which keeps its products aligned.
const ALIGNMENT: usize = 16;

/// The trained rows of some tokens. `parameter` has a row for each of `ids`, in their order.
#[derive(Clone, Debug)]
pub struct TokenRows {
    pub parameter: Parameter,
    pub ids: Arc<[u32]>,
}

/// The runs of a head's rows that hold replaced ones.
pub(super) struct Replacement {
    pub runs: Vec<WeightRows>,
    parameter: Parameter,
    /// For each run, the row of the parameter that each of its rows comes from.
    sources: Vec<Tokens>,
}

impl Tape<'_> {
    /// [`embed`](Self::embed) of a frozen `table`, with `replaced` in their places. The ids
    /// `read_as_padding` get the row of `padding_id`.
    pub(crate) fn embed_replacing(
        &mut self,
        table: Parameter,
        replaced: Option<&TokenRows>,
        padding_id: Option<u32>,
        read_as_padding: &[u32],
    ) -> Result<Value> {
        let tokens = match padding_id.filter(|_| !read_as_padding.is_empty()) {
            Some(padding_id) => {
                let packed = self.batch.tokens.packed.replacing(read_as_padding, padding_id);
                self.kernels.upload_tokens(&packed)
            }
            None => self.batch.tokens.clone(),
        };
        let embedded = self.embed_tokens(tokens.clone(), table, padding_id)?;
        let Some(TokenRows { parameter, ids }) = replaced.cloned() else { return Ok(embedded) };
        let rows = self.matrix("trained tokens", parameter)?;
        let places = Packed::places_in(&ids, tokens.packed.ids().iter().copied());
        let places = self.kernels.upload_tokens(&places);
        self.kernels.embed_onto(&places, rows.working.dense(), &embedded.tensor);
        let padding = ids.iter().position(|&id| Some(id) == padding_id).map(|place| place as u32);
        Ok(self.derive(embedded.tensor, embedded.axis, move |pass, dy| {
            pass.defer(parameter, move |kernels, d_rows| {
                kernels.embed_backward(&places, &dy, padding, d_rows);
            });
        }))
    }

    /// Copies the runs of `head` that hold replaced rows, and overwrites those rows in the copies.
    pub(super) fn replace_rows(
        &mut self,
        head: &WeightValues,
        replaced: &TokenRows,
    ) -> Result<Replacement> {
        let rows = self.matrix("trained tokens", replaced.parameter)?;
        let is_trained = self.purpose() == Purpose::Train && rows.gradient.is_some();
        let kernels = &mut *self.kernels;
        let mut runs = Vec::new();
        let mut sources = Vec::new();
        for ids in aligned_runs(&replaced.ids, head.rows()) {
            let places = Packed::places_in(&replaced.ids, ids.clone().map(|id| id as u32));
            let places = kernels.upload_tokens(&places);
            let [mixed, gradient] =
                [(); 2].map(|()| kernels.stream.allocate(Dtype::F32, ids.len(), head.cols()));
            let frozen = kernels.operand(&head.slice_rows(&ids));
            kernels.combine(&frozen, None, &mixed);
            kernels.embed_onto(&places, rows.working.dense(), &mixed);
            kernels.stream.clear(&gradient);
            let weight = WeightValues::Dense(kernels.convert(&mixed, kernels.operands));
            runs.push(WeightRows { ids, weight, gradient: is_trained.then_some(gradient) });
            sources.push(places);
        }
        Ok(Replacement { runs, parameter: replaced.parameter, sources })
    }
}

impl Replacement {
    /// Once the head has made the gradients of the runs, adds those of the replaced rows to the
    /// parameter's gradient.
    pub fn pass_gradients_on(&self, pass: &mut BackwardPass) {
        let Some(d_rows) = pass.gradient_of(self.parameter) else { return };
        for (run, places) in self.runs.iter().zip(&self.sources) {
            if let Some(d_run) = &run.gradient {
                pass.kernels.embed_backward(places, d_run, None, &d_rows);
            }
        }
    }
}

/// The aligned runs within `0..rows` that hold `ids`. Neighbouring runs are joined.
fn aligned_runs(ids: &[u32], rows: usize) -> Vec<Range<usize>> {
    let mut starts: Vec<_> = ids.iter().map(|&id| id as usize / ALIGNMENT * ALIGNMENT).collect();
    starts.sort_unstable();
    let runs = starts.chunk_by(|a, b| b - a <= ALIGNMENT);
    runs.map(|run| run[0]..rows.min(run[run.len() - 1] + ALIGNMENT)).collect()
}
