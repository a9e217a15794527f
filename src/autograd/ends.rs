//! The ends of a model, from tokens to rows and from rows to a loss, each with its backward pass.

use super::tape::check_axis;
use super::{Parameter, Purpose, Tape, TokenRows, Value, Weight};
use crate::error::{Error, Result};
use crate::gpu::Dtype;
use crate::kernels::{Axis, Head, HeadBlocks, Tokens};

impl<'a> Tape<'a> {
    /// Each token's row of `table`. The row of `padding_id` is not trained.
    pub fn embed(&mut self, table: Parameter, padding_id: Option<u32>) -> Result<Value> {
        self.embed_tokens(self.batch.tokens.clone(), table, padding_id)
    }

    pub(super) fn embed_tokens(
        &mut self,
        tokens: Tokens,
        table: Parameter,
        padding_id: Option<u32>,
    ) -> Result<Value> {
        let weight = self.table("the token id", table, &tokens)?;
        Ok(self.look_up(table, weight, tokens, padding_id))
    }

    /// The row of `table` for each token's position in its example.
    pub fn embed_positions(&mut self, table: Parameter) -> Result<Value> {
        let positions = self.kernels.upload_tokens(&self.batch.tokens.packed.positions());
        let weight = self.table("the position", table, &positions)?;
        Ok(self.look_up(table, weight, positions, None))
    }

    /// A row of `width` numbers for each token, from the host. It is not trained. With
    /// [`targets`](Self::targets) it gives a loss of your own its labels or weights.
    pub fn constant(&mut self, rows: &[f32], width: usize) -> Result<Value> {
        let tokens = self.batch.tokens.count();
        let axis = Axis::from(width);
        if width == 0 || rows.len() != tokens * width {
            return Err(Error::input(format!(
                "a constant has {} numbers, not a row of {width} for each of {tokens} tokens",
                rows.len()
            )));
        }
        let mut padded = vec![0.0; tokens * axis.stored()];
        for (to, row) in padded.chunks_mut(axis.stored()).zip(rows.chunks(width)) {
            to[..width].copy_from_slice(row);
        }
        let tensor = self.kernels.per_token(Dtype::F32, tokens, axis.stored());
        self.kernels.stream.upload(&tensor, &Dtype::F32.encode(&padded));
        Ok(self.derive(tensor, axis, |_, _| {}))
    }

    fn look_up(
        &mut self,
        table: Parameter,
        weight: &Weight,
        tokens: Tokens,
        padding_id: Option<u32>,
    ) -> Value {
        let y = self.kernels.look_up(&tokens, &weight.working);
        self.derive(y, weight.cols, move |pass, dy| {
            pass.defer(table, move |kernels, d_table| {
                kernels.embed_backward(&tokens, &dy, padding_id, d_table)
            });
        })
    }

    /// Adds to each trained token's loss the cross-entropy of the logits `x` times the transpose of
    /// `matrix`. In training, the logits are made only once: during I, which then gives the loss and
    /// the gradients of both `x` and the matrix. An [`Objective`](crate::Objective) needs them in F too.
    pub fn cross_entropy(&mut self, x: &Value, matrix: Parameter) -> Result<()> {
        self.cross_entropy_replacing(x, matrix, None, None)
    }

    /// Like [`cross_entropy`](Self::cross_entropy), with the trained rows `replaced` in their
    /// places in a frozen `matrix`, and with an optional soft `cap` on the logits.
    pub(crate) fn cross_entropy_replacing(
        &mut self,
        x: &Value,
        matrix: Parameter,
        replaced: Option<&TokenRows>,
        cap: Option<f32>,
    ) -> Result<()> {
        let weight = self.table("the token id", matrix, &self.batch.tokens)?;
        check_axis("the input of cross_entropy", x, weight.cols)?;
        let input = x.id;
        let x = self.kernels.convert(&x.tensor, self.kernels.operands);
        let replacement =
            replaced.map(|rows| self.replace_rows(&weight.working, rows)).transpose()?;
        let replaced =
            replacement.as_ref().map_or(Vec::new(), |replacement| replacement.runs.clone());
        let predicts = self.purpose() == Purpose::Predict;
        let head = Head {
            x: if predicts { x } else { self.kernels.trained_rows(&x, &self.batch.tokens) },
            weight: weight.working.clone(),
            vocabulary: weight.rows.size(),
            blocks: HeadBlocks::new(weight.working.rows(), weight.gradient.is_some()),
            replaced,
            cap,
        };
        if predicts {
            self.logits = Some(self.kernels.last_logits(&head));
            return Ok(());
        }
        let holds_pairs = self.batch.holds_pairs;
        let evaluates = self.purpose() == Purpose::Evaluate;
        if evaluates || holds_pairs && !self.batch.is_recomputed {
            let stats = self.kernels.cross_entropy(&head, &self.batch.tokens);
            if holds_pairs { &mut self.pair_stats } else { &mut self.losses }.push(stats);
        }
        if evaluates {
            return Ok(());
        }
        self.heads.push(head.blocks);
        self.record(move |pass| {
            let d_matrix = pass.gradient_of(matrix);
            let result = pass.kernels.cross_entropy_with_gradients(
                &head,
                pass.tokens,
                pass.seed,
                d_matrix.as_ref(),
            );
            if let Some(replacement) = replacement {
                replacement.pass_gradients_on(pass);
            }
            if !holds_pairs {
                pass.add_loss(result.stats);
            }
            pass.add_gradient(input, result.dx);
        });
        Ok(())
    }

    /// Adds to each trained token's loss `weight` times the sum of its row of `x`. Any layer may.
    ///
    /// A step's loss is the mean over all trained tokens of its batch, so nothing needs dividing
    /// by a number of microbatches or replicas, or multiplying by a loss scale. In a preference pair,
    /// the sum over its trained tokens is added to the pair's loss.
    pub fn add_loss(&mut self, x: &Value, weight: f32) {
        let stats = self.kernels.sum_loss(&x.tensor, &self.batch.tokens, weight);
        self.losses.push(stats);
        let input = x.id;
        let axis = x.axis;
        self.record(move |pass| {
            let dx = pass.kernels.sum_loss_backward(axis, pass.tokens, weight * pass.seed);
            pass.add_gradient(input, dx);
        });
    }

    /// The matrix `parameter`, which must have a row for every id and target of `tokens`.
    fn table(&self, what: &str, parameter: Parameter, tokens: &Tokens) -> Result<&'a Weight> {
        let weight = self.matrix("a look-up", parameter)?;
        let largest = tokens.packed.largest_id();
        let rows = weight.rows;
        if rows.fits(rows.size().into()) && (largest as usize) < rows.size() {
            Ok(weight)
        } else {
            Err(Error::input(format!("a table has {rows} rows, none for {what} {largest}")))
        }
    }
}
