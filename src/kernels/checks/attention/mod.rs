//! Attention against the CPU.

mod reference;
#[cfg(test)]
mod tests;

use self::reference::{CpuAttention, attention, attention_with_scores};
use super::matrix::{Matrix, packed};
use super::stress;
use crate::error::Result;
use crate::kernels::attention::{AttentionBlock, AttentionState, SCORE_RUN};
use crate::kernels::variants::{AttentionForm, AttentionPass};
use crate::kernels::{Attention, Heads, Kernels, Packed};

/// Random values for `qkv` and `d_out`.
fn inputs(tokens: usize, heads: Heads) -> [Matrix; 2] {
    let qkv = Matrix::random(tokens, heads.qkv_cols(), 1).times(2.0);
    [qkv, Matrix::random(tokens, heads.query_axis().stored(), 2)]
}

/// Checks all passes together, on examples of these lengths.
pub fn whole(kernels: &mut Kernels, lengths: &[usize], spec: impl Into<Attention>) -> Result<()> {
    let spec = spec.into();
    let batch = packed(lengths, 9, 1);
    let tokens = kernels.upload_tokens(&batch);
    let [qkv, d_out] = inputs(batch.ids().len(), spec.heads);
    let answer = attention(&qkv, Some(&d_out), &batch, spec);
    let qkv = qkv.operand(kernels);
    let d_out = d_out.operand(kernels);
    let attended = kernels.attend(&qkv, &tokens, spec);
    answer.out.compare(kernels, "the output", &attended.out)?;
    let gradient = kernels.attend_backward(&attended, &d_out);
    answer.d_qkv.compare(kernels, "the gradient", &gradient)
}

/// Checks one pass alone, on enough heads to fill the device. Its inputs are the CPU's results of
/// the passes before it.
pub fn one_pass(kernels: &mut Kernels, form: AttentionForm) -> Result<()> {
    // Variants for wide heads have more workgroups for each head.
    let copies = stress::copies(kernels, (8192 / form.head_cols).clamp(1, 64));
    PassCheck::new(form, copies).run(kernels)
}

/// Four query heads on two key heads, with the CPU's answer, and then `copies` of all that.
struct PassCheck {
    form: AttentionForm,
    copies: usize,
    batch: Packed,
    qkv: Matrix,
    d_out: Matrix,
    answer: CpuAttention,
    /// A row for each key, and in it for each head a column for each query.
    d_scores: Matrix,
}

impl PassCheck {
    const QUERY_HEADS: usize = 4;
    const KEY_HEADS: usize = 2;
    /// One example is longer than this sliding window, and the others are shorter. Attention without
    /// a window runs the same shaders.
    const WINDOW: usize = 37;

    fn new(form: AttentionForm, copies: usize) -> Self {
        // These are more tokens than one workgroup of any variant takes, in examples that end
        // inside tiles.
        let batch = packed(&[21, 1, 53, 6], 9, 1);
        let tokens = batch.ids().len();
        let heads = Heads::new(Self::QUERY_HEADS, Self::KEY_HEADS, form.head_cols);
        let [qkv, d_out] = inputs(tokens, heads);
        let mut d_scores = Matrix::zeros(tokens, heads.queries * tokens);
        let answer = attention_with_scores(
            &qkv,
            (form.pass != AttentionPass::Forward).then_some(&d_out),
            &batch,
            Attention::from(heads).with_window(Some(Self::WINDOW)),
            &mut |query, key, head, d_score| d_scores[(key, head * tokens + query)] = d_score,
        );
        Self { form, copies, batch, qkv, d_out, answer, d_scores }
    }

    fn heads(&self) -> Heads {
        Heads::new(
            Self::QUERY_HEADS * self.copies,
            Self::KEY_HEADS * self.copies,
            self.form.head_cols,
        )
    }

    fn most_tokens(&self) -> usize {
        if self.form.in_blocks { 40 } else { usize::MAX }
    }

    /// Repeats the columns of a matrix that has only query heads, once for each copy.
    fn copied(&self, matrix: &Matrix) -> Matrix {
        Matrix::from_fn(matrix.rows, self.copies * matrix.cols, |t, c| matrix[(t, c % matrix.cols)])
    }

    /// Repeats the queries, the keys and the values of a matrix, each in its own place.
    fn copied_qkv(&self, matrix: &Matrix) -> Matrix {
        let queries = Self::QUERY_HEADS * self.form.head_cols;
        let keys = Self::KEY_HEADS * self.form.head_cols;
        Matrix::from_fn(matrix.rows, self.copies * matrix.cols, |t, c| {
            match c.checked_sub(self.copies * queries) {
                None => matrix[(t, c % queries)],
                Some(c) => matrix[(t, queries + c / (self.copies * keys) * keys + c % keys)],
            }
        })
    }

    fn run(&self, kernels: &mut Kernels) -> Result<()> {
        let tokens = kernels.upload_tokens(&self.batch);
        let qkv = stress::scaled_operand(kernels, &self.copied_qkv(&self.qkv), 3);
        let spec = Attention::from(self.heads()).with_window(Some(Self::WINDOW));
        let mut attended = kernels.lay_out_attention(&qkv, &tokens, spec, self.most_tokens());
        attended.out = stress::with_exponent(attended.out, 5);
        stress::twice(kernels, |kernels| match self.form.pass {
            AttentionPass::Forward => self.forward(kernels, &attended),
            AttentionPass::Keys | AttentionPass::Queries => self.backward(kernels, &mut attended),
        })
    }

    fn forward(&self, kernels: &mut Kernels, attended: &AttentionState) -> Result<Matrix> {
        kernels.forward_pass(attended);
        let out = Matrix::read(kernels, &attended.out)?;
        self.copied(&self.answer.out).compare_with(kernels, "the output", &out)?;
        self.copied(&self.answer.stats).compare(kernels, "the statistics", &attended.stats)?;
        Ok(out)
    }

    fn backward(&self, kernels: &mut Kernels, attended: &mut AttentionState) -> Result<Matrix> {
        let pass = self.form.pass;
        attended.stats = self.copied(&self.answer.stats).wide(kernels);
        let d_out = stress::scaled_operand(kernels, &self.copied(&self.d_out), -2);
        let mut backward = kernels.lay_out_backward(attended, &d_out, self.most_tokens());
        backward.score_room = stress::with_exponent(backward.score_room, 7);
        for block in &backward.blocks {
            let d_scores = backward.d_scores(attended, block);
            if pass == AttentionPass::Queries {
                // The gaps hold NaN, because whatever other work has left in them must not count.
                let given = self.with_gaps(block, &self.cpu_d_scores(block), f64::NAN);
                let stored = given.times(d_scores.scale().factor().into());
                kernels.stream.upload(&d_scores, &d_scores.dtype().encode(&stored.to_f32()));
            }
            kernels.backward_pass(attended, &backward, pass, block);
            if pass == AttentionPass::Keys {
                let found = self.with_gaps(block, &Matrix::read(kernels, &d_scores)?, 0.0);
                self.cpu_d_scores(block).compare_with(kernels, "the scores' gradient", &found)?;
            }
        }
        let own = match pass {
            AttentionPass::Keys => {
                kernels.sum_shared_heads(attended, &backward);
                self.heads().kv_columns()
            }
            _ => 0..d_out.cols(),
        };
        let found = Matrix::read(kernels, &backward.d_qkv)?.columns(&own);
        let right = self.copied_qkv(&self.answer.d_qkv).columns(&own);
        right.compare_with(kernels, "the gradient", &found)?;
        Ok(found)
    }

    /// The CPU's `d_scores` for a block.
    fn cpu_d_scores(&self, block: &AttentionBlock) -> Matrix {
        let tokens = self.d_scores.rows;
        let width = block.queries.len().next_multiple_of(SCORE_RUN);
        Matrix::from_fn(block.keys.len(), self.heads().queries * width, |key, col| {
            let head = col / width % Self::QUERY_HEADS;
            let query = block.queries.start + col % width;
            if block.queries.contains(&query) {
                self.d_scores[(block.keys.start + key, head * tokens + query)]
            } else {
                0.0
            }
        })
    }

    /// A block's `d_scores` with `filler` wherever the keys' pass need not write.
    fn with_gaps(&self, block: &AttentionBlock, d_scores: &Matrix, filler: f64) -> Matrix {
        let spans: Vec<_> = self.batch.spans().collect();
        let width = block.queries.len().next_multiple_of(SCORE_RUN);
        Matrix::from_fn(d_scores.rows, d_scores.cols, |row, col| {
            let key = block.keys.start + row;
            let run = block.queries.start + col % width / SCORE_RUN * SCORE_RUN;
            let past_last = spans[key].end.min(key + Self::WINDOW);
            let is_seen = run.max(key) < (run + SCORE_RUN).min(block.queries.end).min(past_last);
            if is_seen { d_scores[(row, col)] } else { filler }
        })
    }
}

/// A text that comes in pieces, as in generation, must attend as if it were whole.
pub fn in_pieces(kernels: &mut Kernels, spec: impl Into<Attention>) -> Result<()> {
    let spec = spec.into();
    let qkv = Matrix::random(150, spec.heads.qkv_cols(), 1);
    let whole = attention(&qkv, None, &packed(&[150], 9, 1), spec).out;
    let qkv = qkv.operand(kernels);
    let mut past = None;
    [0..7, 7..8, 8..9, 9..149, 149..150].into_iter().try_for_each(|rows| {
        let tokens = kernels.upload_tokens(&Packed::continuing(rows.start, &vec![0; rows.len()]));
        let out = kernels.attend_on(&qkv.slice_rows(&rows), None, &tokens, spec, &mut past);
        Matrix::from_fn(rows.len(), whole.cols, |t, c| whole[(rows.start + t, c)]).compare(
            kernels,
            "the output",
            &out,
        )
    })
}
