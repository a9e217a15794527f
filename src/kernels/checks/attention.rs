//! Attention against the CPU.

use super::matrix::{Matrix, add_scaled, dot, packed};
use super::stress;
use crate::error::Result;
use crate::gpu::QUAD;
use crate::kernels::attention::{AttentionBlock, AttentionState, SCORE_RUN};
use crate::kernels::variants::{AttentionForm, AttentionPass};
use crate::kernels::{Attention, Heads, Kernels, Packed};

/// The CPU's results.
struct CpuAttention {
    out: Matrix,
    stats: Matrix,
    d_qkv: Matrix,
}

/// Is called with a query, a key, a head and the gradient of their score.
type OnScore<'a> = &'a mut dyn FnMut(usize, usize, usize, f64);

/// Attention with every row of scores written out. Without `d_out`, gradients stay zero.
fn attention(
    qkv: &Matrix,
    d_out: Option<&Matrix>,
    batch: &Packed,
    attention: Attention,
) -> CpuAttention {
    attention_with_scores(qkv, d_out, batch, attention, &mut |_, _, _, _| {})
}

fn attention_with_scores(
    qkv: &Matrix,
    d_out: Option<&Matrix>,
    batch: &Packed,
    attention: Attention,
    on_score: OnScore,
) -> CpuAttention {
    let heads = attention.heads;
    let width = heads.head_cols();
    let scale = f64::from(attention.scale);
    let [mut out, mut stats, mut d_qkv] = [heads.queries * width, heads.queries * QUAD, qkv.cols]
        .map(|cols| Matrix::zeros(qkv.rows, cols));
    for (t, span) in batch.spans().enumerate() {
        for head in 0..heads.queries {
            // These are the first columns of the head's query, key and value.
            let q = head * width;
            let k = (heads.queries + head / heads.sharing()) * width;
            let v = k + heads.keys * width;
            let query = &qkv.row(t)[q..][..width];
            let count = (t + 1 - span.start).min(attention.window.unwrap_or(usize::MAX));
            let seen = t + 1 - count..t + 1;
            let rows = || qkv.values[seen.start * qkv.cols..].chunks(qkv.cols).take(seen.len());
            let keys: Vec<_> = rows().map(|row| &row[k..k + width]).collect();
            let values: Vec<_> = rows().map(|row| &row[v..v + width]).collect();

            let mut weights: Vec<_> =
                keys.iter().map(|key| (dot(query, key) * scale).exp()).collect();
            let sum: f64 = weights.iter().sum();
            let own_out = &mut out.row_mut(t)[q..];
            for (weight, value) in weights.iter_mut().zip(&values) {
                *weight /= sum;
                add_scaled(own_out, *weight, value);
            }
            stats[(t, head * QUAD)] = sum.log2();

            let Some(d_out) = d_out.map(|d_out| &d_out.row(t)[q..][..width]) else { continue };
            let d_weights: Vec<_> = values.iter().map(|value| dot(d_out, value)).collect();
            let mean = dot(&weights, &d_weights);
            stats[(t, head * QUAD + 1)] = mean;
            let mut d_query = vec![0.0; width];
            for (index, s) in seen.clone().enumerate() {
                let weight = weights[index];
                let d_score = weight * (d_weights[index] - mean);
                on_score(t, s, head, d_score);
                add_scaled(&mut d_query, d_score * scale, keys[index]);
                let d_row = d_qkv.row_mut(s);
                add_scaled(&mut d_row[k..], d_score * scale, query);
                add_scaled(&mut d_row[v..], weight, d_out);
            }
            d_qkv.row_mut(t)[q..][..width].copy_from_slice(&d_query);
        }
    }
    CpuAttention { out, stats, d_qkv }
}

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

#[cfg(test)]
mod tests {
    use super::super::matrix::require;
    use super::super::take_overflow;
    use super::*;
    use crate::gpu::{DeviceKind, Dtype, Limits, translate_for_all_backends};
    use crate::kernels::testing::{self, PRECISIONS, each_setup, gpu, plain_kernels};
    use crate::kernels::tuning::{Operation, Tuning, Variant};
    use crate::kernels::variants::AttentionVariant;

    /// A head of this size is stored as 32 numbers, which every variant suits.
    const DIM: usize = 26;

    /// Runs `test` with each variant that takes narrow heads. The doctor checks the others.
    fn each_variant(operations: &[Operation], test: impl Fn(&mut Kernels, Variant) -> Result<()>) {
        testing::each_variant(operations, |kernels, variant| {
            if variant.is_for_wide_heads() { Ok(()) } else { test(kernels, variant) }
        });
    }

    #[test]
    fn packed_examples_do_not_see_each_other() {
        each_setup(|kernels| {
            whole(kernels, &[1], Heads::new(1, 1, 2))?;
            whole(kernels, &[33, 1, 0, 150, 7, 64], Heads::new(6, 2, 10))
        });
    }

    #[test]
    fn a_token_sees_only_its_window_in_packed_examples_and_in_a_text_in_pieces() {
        each_setup(|kernels| {
            [1, 9, 149].into_iter().try_for_each(|window| {
                let spec = Attention::from(Heads::new(6, 2, 10)).with_window(Some(window));
                whole(kernels, &[33, 1, 0, 150, 7, 64], spec.with_scale(0.2))?;
                in_pieces(kernels, spec)
            })
        });
    }

    #[test]
    fn the_scores_and_launches_of_a_window_grow_in_a_line_with_the_length() {
        let counts = |tokens, window| {
            let kernels = &mut Kernels::dry(Tuning::plain(gpu(), Dtype::F32));
            let spec = Attention::from(Heads::new(1, 1, 8)).with_window(window);
            let batch = kernels.upload_tokens(&packed(&[tokens], 9, 1));
            let qkv = kernels.per_token(Dtype::F32, tokens, spec.heads.qkv_cols());
            let attended = kernels.lay_out_attention(&qkv, &batch, spec, 1024);
            let blocks = kernels.lay_out_backward(&attended, &attended.out, 1024).blocks;
            (blocks.len(), blocks.iter().map(|block| block.scores(spec, tokens)).sum::<usize>())
        };
        for (tokens, launches) in [(4096, 4 + 3), (40_960, 40 + 39)] {
            let (found, scores) = counts(tokens, Some(256));
            assert_eq!((found, scores), (launches, tokens * 256 - 255 * 256 / 2));
        }
        assert_eq!(counts(40_960, None).0, 40 * 41 / 2);
    }

    #[test]
    fn every_variant_skips_the_tiles_outside_a_window() {
        // A masked weight times NaN is NaN, so the middle is right only if no workgroup of it walks
        // over the ends.
        let spec = Attention::from(Heads::new(2, 1, DIM)).with_window(Some(19));
        let batch = packed(&[320], 9, 1);
        let [qkv, d_out] = inputs(320, spec.heads);
        let answer = attention(&qkv, Some(&d_out), &batch, spec);
        let middle = |all: &Matrix| Matrix::from_fn(64, all.cols, |t, c| all[(128 + t, c)]);
        let spoilt = |all: &Matrix| {
            Matrix::from_fn(320, all.cols, |t, c| {
                if (32..288).contains(&t) { all[(t, c)] } else { f64::NAN }
            })
        };
        each_variant(&AttentionPass::ALL.map(Operation::Attention), |kernels, _| {
            let tokens = kernels.upload_tokens(&batch);
            let [qkv, d_out] = [&qkv, &d_out].map(|input| spoilt(input).operand(kernels));
            let attended = kernels.attend(&qkv, &tokens, spec);
            let gradient = kernels.attend_backward(&attended, &d_out);
            // In f16 the ends count as an overflow.
            take_overflow(kernels)?;
            middle(&answer.out).compare(
                kernels,
                "the output",
                &attended.out.slice_rows(&(128..192)),
            )?;
            middle(&answer.d_qkv).compare(
                kernels,
                "the gradient",
                &gradient.slice_rows(&(128..192)),
            )
        });
    }

    #[test]
    fn the_cache_of_a_sliding_window_stops_growing() {
        let kernels = &mut Kernels::dry(Tuning::plain(gpu(), Dtype::F32));
        let spec = Attention::from(Heads::new(1, 1, 8)).with_window(Some(16));
        let qkv = kernels.per_token(Dtype::F32, 1, spec.heads.qkv_cols());
        let mut past = None;
        for place in 0..200 {
            let tokens = kernels.upload_tokens(&Packed::continuing(place, &[0]));
            kernels.attend_on(&qkv, None, &tokens, spec, &mut past);
            assert!(past.as_ref().unwrap().capacity() <= 32, "at {place}");
        }
    }

    #[test]
    fn a_text_fed_in_pieces_attends_as_if_it_were_whole() {
        each_setup(|kernels| in_pieces(kernels, Heads::new(6, 2, 10)));
    }

    #[test]
    fn every_variant_is_right_on_packed_examples_and_on_a_text_in_pieces() {
        each_variant(&AttentionPass::ALL.map(Operation::Attention), |kernels, _| {
            whole(kernels, &[1], Heads::new(1, 1, DIM))?;
            whole(kernels, &[33, 1, 0, 150, 7, 64], Heads::new(6, 2, DIM))?;
            let windowed = Attention::from(Heads::new(2, 1, DIM)).with_window(Some(19));
            whole(kernels, &[33, 1, 0, 150, 7, 64], windowed)?;
            in_pieces(kernels, windowed)?;
            in_pieces(kernels, windowed.heads)
        });
    }

    #[test]
    fn every_variant_goes_on_from_earlier_blocks() {
        each_variant(&AttentionPass::ALL.map(Operation::Attention), |kernels, _| {
            AttentionPass::ALL.into_iter().try_for_each(|pass| {
                one_pass(kernels, AttentionForm { pass, head_cols: 32, in_blocks: true })
            })
        });
    }

    #[test]
    fn every_variant_takes_scores_that_rise_far_past_the_range_of_exp() {
        // Each key outscores the one before it by 45, so a query sees only its own value.
        let heads = Heads::new(1, 1, 32);
        let batch = packed(&[70], 9, 1);
        let values = Matrix::random(70, 32, 1);
        let number = |t, c| [8.0, t as f64, values[(t, c % 32)]][c / 32];
        each_variant(&[Operation::Attention(AttentionPass::Forward)], |kernels, _| {
            let tokens = kernels.upload_tokens(&batch);
            let qkv = Matrix::from_fn(70, 96, number).operand(kernels);
            let out = kernels.attend(&qkv, &tokens, heads.into()).out;
            values.compare(kernels, "the output", &out)
        });
    }

    #[test]
    fn every_variant_reports_a_score_s_gradient_that_overflows_f16() {
        let heads = Heads::new(1, 1, 32);
        let batch = packed(&[40], 9, 1);
        let [qkv, d_out] = inputs(40, heads);
        let qkv = Matrix::from_fn(40, 96, |t, c| qkv[(t, c)] * if c < 64 { 1.0 } else { 512.0 });
        let d_out = d_out.times(1024.0);
        let answer = attention(&qkv, Some(&d_out), &batch, heads.into());
        each_variant(&AttentionPass::ALL.map(Operation::Attention), |kernels, _| {
            let tokens = kernels.upload_tokens(&batch);
            let qkv = qkv.operand(kernels);
            let d_out = d_out.operand(kernels);
            let attended = kernels.attend(&qkv, &tokens, heads.into());
            let gradient = kernels.attend_backward(&attended, &d_out);
            match kernels.operands {
                Dtype::F16 => require(take_overflow(kernels)?, || "no overflow".into()),
                _ => answer.d_qkv.compare(kernels, "the gradient", &gradient),
            }
        });
    }

    #[test]
    fn the_check_that_fills_a_gpu_accepts_a_right_pass() {
        for pass in AttentionPass::ALL {
            let check = PassCheck::new(AttentionForm { pass, head_cols: 8, in_blocks: true }, 3);
            check.run(&mut plain_kernels(Dtype::F16)).unwrap();
        }
    }

    #[test]
    fn the_check_of_a_pass_accepts_the_plain_variant_at_small_and_large_heads() {
        for operands in PRECISIONS {
            for (head_cols, pass) in
                [8, 128].into_iter().flat_map(|cols| AttentionPass::ALL.map(|pass| (cols, pass)))
            {
                one_pass(
                    &mut plain_kernels(operands),
                    AttentionForm { pass, head_cols, in_blocks: false },
                )
                .unwrap();
            }
        }
    }

    #[test]
    fn every_variant_for_any_device_is_valid_and_knows_its_workgroup_memory() {
        let kernels = &mut plain_kernels(Dtype::F16);
        let on_vulkan = Limits::of_any_gpu();
        let on_metal = Limits { spirv: None, ..on_vulkan.clone() };
        let tokens = kernels.upload_tokens(&packed(&[8], 9, 1));
        // A head of 40 is not whole tiles of 16, and two subgroups share one of 136.
        let mut dims = [32, 40, 136].into_iter().cycle();
        for limits in [on_vulkan, on_metal] {
            let variants = AttentionVariant::candidates(DeviceKind::Discrete, &limits, Dtype::F16);
            for (variant, pass) in variants.into_iter().zip(AttentionPass::ALL.into_iter().cycle())
            {
                let dim = dims.nth(pass as usize).filter(|&dim| variant.suits(pass, dim, &limits));
                let heads = Heads::new(
                    1,
                    1,
                    dim.unwrap_or(if variant.is_for_wide_heads() { 256 } else { 32 }),
                );
                let [qkv, d_out] = inputs(8, heads).map(|input| input.operand(kernels));
                let attended = kernels.lay_out_attention(&qkv, &tokens, heads.into(), 4);
                let backward = kernels.lay_out_backward(&attended, &d_out, 4);
                let resuming = backward.blocks.last().unwrap();
                let launch = match pass {
                    AttentionPass::Forward => attended.forward_launch(variant, resuming),
                    _ => backward.launch(&attended, variant, pass, resuming),
                };
                let bytes = translate_for_all_backends(&launch.source(&limits));
                assert_eq!(bytes, variant.workgroup_bytes(pass, heads.dim), "{variant}, {pass:?}");
            }
        }
    }

    #[test]
    fn tensor_cores_take_heads_of_256_within_32_kib_and_of_512_on_nvidia_amd_and_apple() {
        for (head_cols, edge, size, kib) in [
            (128, 16, 32, 32),
            (128, 16, 64, 32),
            (256, 16, 32, 32),
            (256, 16, 64, 32),
            (512, 16, 32, 48),
            (512, 16, 64, 64),
            (512, 8, 32, 32),
        ] {
            let limits = Limits { workgroup_memory_bytes: kib << 10, ..Limits::of_any_gpu() };
            let variants = AttentionVariant::candidates(DeviceKind::Discrete, &limits, Dtype::F16);
            for pass in AttentionPass::ALL {
                let serves = |variant: &AttentionVariant| {
                    matches!(*variant, AttentionVariant::Cooperative { tile, subgroup, .. } if [tile, subgroup] == [edge, size])
                        && variant.suits(pass, head_cols, &limits)
                };
                assert!(variants.iter().any(serves), "{pass:?}, {head_cols}, subgroups of {size}");
            }
        }
    }

    #[test]
    fn a_gpu_without_tensor_cores_keeps_wide_heads_in_its_registers() {
        let limits = Limits { cooperative: Vec::new(), ..Limits::of_any_gpu() };
        let variants = AttentionVariant::candidates(DeviceKind::Discrete, &limits, Dtype::F32);
        for head_cols in [256, 512] {
            let fits = |variant: &AttentionVariant| {
                variant.suits(AttentionPass::Keys, head_cols, &limits)
                    && !variant.spills(head_cols, DeviceKind::Discrete)
            };
            assert!(variants.iter().any(fits) && !fits(&AttentionVariant::PLAIN), "{head_cols}");
        }
    }

    #[test]
    fn attention_is_right_at_4096_tokens() {
        whole(&mut plain_kernels(Dtype::F32), &[4096], Heads::new(2, 1, 2)).unwrap();
    }

    #[test]
    fn many_heads_share_one_key() {
        whole(&mut plain_kernels(Dtype::F32), &[270], Heads::new(256, 1, 2)).unwrap();
    }
}
