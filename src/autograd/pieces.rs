//! The end of a layer, such as its MLP, run on a piece of the tokens at a time.
//!
//! F keeps only the input. I runs each piece forward again, then backward, and does its W at once,
//! so the wide tensors in between only ever exist for one piece. A layer that is recomputed anyway
//! skips this end in its second forward pass, so pieces cost no more arithmetic than that.

use std::ops::Range;
use std::sync::Arc;

use super::backward::BackwardPass;
use super::{Balance, Batch, Parameter, PassInfo, Purpose, Tape, Traced, Value, Weights};
use crate::error::Result;
use crate::gpu::{Dtype, Tensor};
use crate::kernels::{Axis, Dropout, Kernels, Packed, PassCursor};
use crate::ranges::blocks;

/// Takes the residual stream to the residual stream, and treats each token by itself.
pub type TokenWise = Arc<dyn Fn(&mut Tape, Value) -> Result<Value> + Send + Sync>;

/// All that it takes to run any piece forward.
struct PiecewiseEnd {
    function: TokenWise,
    input: Tensor,
    axis: Axis,
    piece_tokens: usize,
    declared: Vec<Parameter>,
    ids: Vec<u32>,
    purpose: Purpose,
    place: PassInfo,
    balance: Option<Balance>,
    dropout: Option<Dropout>,
    /// Where the layer's forward pass stood when it reached this end.
    cursor: Option<PassCursor>,
}

impl Tape<'_> {
    /// Applies `function` to `x`, in pieces if the batch asks for that. It must be the layer's last
    /// operation.
    pub(crate) fn end_with(&mut self, x: Value, function: &TokenWise) -> Result<Value> {
        let Some(piece_tokens) = self.batch.piece_tokens else { return function(self, x) };
        let end = PiecewiseEnd {
            function: function.clone(),
            input: x.tensor.clone(),
            axis: x.axis,
            piece_tokens,
            declared: self.declared.to_vec(),
            ids: self.token_ids().to_vec(),
            purpose: self.purpose(),
            place: self.place(),
            balance: self.batch.balance.clone(),
            dropout: self.batch.dropout.clone(),
            cursor: self.kernels.sites.cursor(),
        };
        let output = if self.batch.is_recomputed {
            x.tensor
        } else {
            end.forward(self.kernels, self.weights)?
        };
        let output = self.value(output, x.axis);
        let output_id = output.id;
        self.ending = Some(Box::new(move |pass| {
            if let Some(dy) = pass.take_gradient(output_id) {
                match end.backward(pass, &dy) {
                    Ok(dx) => pass.add_gradient(x.id, dx),
                    Err(error) => pass.kernels.stream.fail(error),
                }
            }
        }));
        Ok(output)
    }
}

impl PiecewiseEnd {
    fn pieces(&self) -> impl Iterator<Item = Range<usize>> {
        blocks(self.ids.len(), self.piece_tokens)
    }

    fn forward(&self, kernels: &mut Kernels, weights: &Weights) -> Result<Tensor> {
        let output = kernels.per_token(Dtype::F32, self.ids.len(), self.axis.stored());
        for piece in self.pieces() {
            kernels.on_piece(self.piece_tokens, |kernels| -> Result<()> {
                let (traced, _) = self.trace(kernels, weights, &piece)?;
                let own = traced.output.expect("the function has an output");
                kernels.combine(&own, None, &output.slice_rows(&piece));
                Ok(())
            })?;
        }
        Ok(output)
    }

    fn backward(&self, pass: &mut BackwardPass, dy: &Tensor) -> Result<Tensor> {
        let dx = pass.kernels.per_token(Dtype::F32, self.ids.len(), self.axis.stored());
        let backward_cursor = pass.kernels.sites.cursor();
        let weights = pass.weights;
        let seed = pass.seed;
        for piece in self.pieces() {
            let used = pass.kernels.on_piece(self.piece_tokens, |kernels| -> Result<_> {
                let (Traced { recorded, .. }, batch) = self.trace(kernels, weights, &piece)?;
                kernels.sites.return_to(backward_cursor);
                let own_dy = Some(dy.slice_rows(&piece));
                let (own_dx, deferred) =
                    recorded.input_gradient(kernels, weights, &batch.tokens, seed, own_dy);
                let own_dx = own_dx.expect("the function has an input");
                kernels.combine(&own_dx, None, &dx.slice_rows(&piece));
                let used = deferred.used().to_vec();
                deferred.run(kernels);
                Ok(used)
            })?;
            pass.note_used(&used);
        }
        Ok(dx)
    }

    fn trace(
        &self,
        kernels: &mut Kernels,
        weights: &Weights,
        piece: &Range<usize>,
    ) -> Result<(Traced, Batch)> {
        let packed = Packed::continuing(0, &self.ids[piece.clone()]);
        let mut batch = Batch::upload(kernels, &packed, self.purpose, self.place);
        batch.balance.clone_from(&self.balance);
        batch.dropout = self.dropout.as_ref().map(|dropout| dropout.of_tokens(piece));
        let input = Some(self.input.slice_rows(piece));
        let run = |tape: &mut Tape, x: Option<Value>| {
            tape.kernels.sites.return_to(self.cursor);
            x.map(|x| (self.function)(tape, x)).transpose()
        };
        let traced =
            Tape::trace(kernels, weights, &self.declared, &mut batch, input, self.axis, run)?;
        Ok((traced, batch))
    }
}
