//! Attention in a sliding window, beside attention over the whole example.

use super::figure::{Figure, Speed};
use crate::error::Result;
use crate::gpu::DeviceKind;
use crate::kernels::tuner::{TimedWork, best_seconds};
use crate::kernels::tuning::Operation;
use crate::kernels::variants::AttentionPass;
use crate::kernels::{Attention, Choice, Heads, KernelLabel, KernelMode, Kernels, Packed, Tuning};

const TOKENS: usize = 4096;
const WINDOW: usize = 256;
const HEAD_DIM: usize = 64;

/// Reports the forward and backward passes together. `fastest` has the variants that were timed
/// already. Any other pass takes the likeliest variant that is right.
pub fn measure(
    plain: &Tuning,
    fastest: &[Choice],
    mode: KernelMode,
    words: &[String],
    report: &mut dyn FnMut(Figure) -> Result<()>,
) -> Result<()> {
    let gpu = plain.gpu();
    let operands = plain.operands();
    let label =
        KernelLabel::new("attention in a window", operands, format!("{WINDOW} of {TOKENS} tokens"));
    let likeliest = AttentionPass::ALL.map(Operation::Attention).map(|operation| {
        let mut listed = mode.candidates(operation, gpu, operands);
        listed.retain(|&variant| mode.lists(variant));
        Choice::always(operation, listed)
    });
    if !label.holds_all(words) || likeliest.iter().any(|choice| choice.ranking.is_empty()) {
        return Ok(());
    }
    // Of several choices for an operation, the last one counts.
    let choices = [plain.choices(), &likeliest, fastest].concat();
    let kernels = &mut Kernels::isolated(Tuning::checked(gpu, operands, choices));
    let count = if gpu.info.kind == DeviceKind::Software { 1 } else { 16 };
    let full = Attention::from(Heads::new(count, count, HEAD_DIM));
    let both = [full.with_window(Some(WINDOW)), full].map(|attention| passes(kernels, attention));
    let speed = match best_seconds(kernels, &both) {
        Ok([seconds, in_full]) => Speed::Window { seconds, share_of_full: seconds / in_full },
        Err(error) => Speed::Unusable { unusable: error.to_string() },
    };
    gpu.check()?;
    report(Figure { label, speed })
}

fn passes(kernels: &mut Kernels, attention: Attention) -> TimedWork {
    let tokens = kernels.upload_tokens(&Packed::continuing(0, &[0; TOKENS]));
    let [qkv, d_out] = [attention.heads.qkv_cols(), attention.heads.query_axis().stored()]
        .map(|cols| kernels.noise(kernels.operands, TOKENS, cols));
    TimedWork::of(move |kernels| {
        let attended = kernels.attend(&qkv, &tokens, attention);
        kernels.attend_backward(&attended, &d_out);
    })
}
