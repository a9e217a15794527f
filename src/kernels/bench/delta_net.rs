//! How the time of a delta net grows with the length of its example.

use super::figure::{Figure, Speed};
use crate::error::Result;
use crate::gpu::{DeviceKind, Dtype};
use crate::kernels::tuner::{TimedWork, best_seconds};
use crate::kernels::tuning::Operation;
use crate::kernels::{
    Choice, Convolution, DeltaHeads, DeltaRule, KernelLabel, KernelMode, Kernels, MatmulOrder,
    Packed, Tuning,
};

const LENGTHS: [usize; 2] = [512, 5120];
const HEAD_DIM: usize = 128;
const TAPS: usize = 4;

/// Reports the convolution and the delta rule, forward and backward, on the likeliest variant that
/// is right.
pub fn measure(
    plain: &Tuning,
    mode: KernelMode,
    words: &[String],
    report: &mut dyn FnMut(Figure) -> Result<()>,
) -> Result<()> {
    let gpu = plain.gpu();
    let operands = plain.operands();
    let [short, long] = LENGTHS;
    let label = KernelLabel::new("delta net", operands, format!("{long} beside {short} tokens"));
    let likeliest = [Operation::Product(MatmulOrder::Nt), Operation::Rows]
        .map(|operation| Choice::always(operation, mode.candidates(operation, gpu, operands)));
    if !label.holds_all(words) || mode.check(gpu, operands).is_err() {
        return Ok(());
    }
    // Of several choices for an operation, the last one counts.
    let choices = [plain.choices(), &likeliest].concat();
    let kernels = &mut Kernels::isolated(Tuning::checked(gpu, operands, choices));
    let keys = if gpu.info.kind == DeviceKind::Software { 1 } else { 16 };
    let heads = DeltaHeads { keys, values: 2 * keys, key_dim: HEAD_DIM, value_dim: HEAD_DIM };
    let both = LENGTHS.map(|length| passes(kernels, heads, length));
    let speed = match best_seconds(kernels, &both) {
        Ok([of_short, seconds]) => Speed::Growth { seconds, times_shorter: seconds / of_short },
        Err(error) => Speed::Unusable { unusable: error.to_string() },
    };
    gpu.check()?;
    report(Figure { label, speed })
}

fn passes(kernels: &mut Kernels, heads: DeltaHeads, length: usize) -> TimedWork {
    let tokens = kernels.upload_tokens(&Packed::continuing(0, &vec![0; length]));
    let [x, gates, d_out] = [heads.qkv_axis(), heads.gates_axis(), heads.value_axis()]
        .map(|axis| kernels.noise(kernels.operands, length, axis.stored()));
    let vector = kernels.noise(Dtype::F32, 1, gates.cols() / 2);
    let weights = kernels.noise(Dtype::F32, x.cols(), TAPS);
    let convolution = Convolution { x, weights, taps: TAPS, tokens };
    TimedWork::of(move |kernels| {
        let rule = DeltaRule {
            heads,
            qkv: kernels.convolve(&convolution),
            gates: gates.clone(),
            log_rate: vector.clone(),
            bias: vector.clone(),
            tokens: convolution.tokens.clone(),
        };
        let [_, kept] = kernels.delta_rule(&rule);
        let gradients = kernels.delta_rule_backward(&rule, &kept, &d_out);
        let [d_sum, _] = kernels.convolve_backward(&convolution, &gradients.qkv);
        kernels.filter_partial_sums(&convolution, &d_sum);
    })
}
