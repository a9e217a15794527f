//! Attention and its gradients on the CPU, in f64.

use crate::gpu::QUAD;
use crate::kernels::checks::matrix::{Matrix, add_scaled, dot};
use crate::kernels::{Attention, Packed};

/// The CPU's results.
pub struct CpuAttention {
    pub out: Matrix,
    pub stats: Matrix,
    pub d_qkv: Matrix,
}

/// Is called with a query, a key, a head and the gradient of their score.
type OnScore<'a> = &'a mut dyn FnMut(usize, usize, usize, f64);

/// Attention with every row of scores written out. Without `d_out`, gradients stay zero.
pub fn attention(
    qkv: &Matrix,
    d_out: Option<&Matrix>,
    batch: &Packed,
    attention: Attention,
) -> CpuAttention {
    attention_with_scores(qkv, d_out, batch, attention, &mut |_, _, _, _| {})
}

pub fn attention_with_scores(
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
