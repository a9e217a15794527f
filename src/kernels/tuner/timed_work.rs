//! Work to time kernels on.

use std::time::{Duration, Instant};

use crate::error::Result;
use crate::gpu::{Dtype, QUAD, Tensor, WorkTotals};
use crate::kernels::tuning::{Operation, WorkShape};
use crate::kernels::variants::AttentionPass;
use crate::kernels::{Addend, Gain, Heads, Kernels, MatmulOrder, Norm, Packed};
use crate::ranges::blocks;

/// The shortest sample worth timing. In a shorter one, the wait for the submission would count for
/// too much.
const SHORTEST_SAMPLE: Duration = Duration::from_millis(20);
/// How many times a benchmark times each kernel. The best time counts.
pub const SAMPLES: usize = 5;
/// The rank of a usual adapter, whose gradients are the thinnest.
const THIN: usize = 16;

/// Some launches, with their tensors.
pub struct TimedWork(Box<dyn Fn(&mut Kernels)>);

impl TimedWork {
    pub fn new(kernels: &mut Kernels, operation: Operation, shape: WorkShape) -> Self {
        match (operation, shape) {
            (Operation::Product(order), WorkShape::Product(sizes)) => {
                Self::product(kernels, order, sizes)
            }
            (Operation::Split, WorkShape::Product(sizes @ [_, n, k])) => {
                let both = [sizes, [THIN, n, k]]
                    .map(|sizes| Self::product(kernels, MatmulOrder::Tn, sizes));
                Self::of(move |kernels| {
                    for product in &both {
                        product.launch(kernels);
                    }
                })
            }
            (
                Operation::Attention(pass),
                WorkShape::Attention { tokens, length, heads, key_heads, head_size },
            ) => {
                let mut packed = Packed::default();
                for example in blocks(tokens, length) {
                    packed.push(&vec![0; example.len()], &vec![None; example.len()]);
                }
                Self::attention(kernels, pass, &packed, Heads::new(heads, key_heads, head_size))
            }
            (Operation::Rows, WorkShape::Rows { rows, width }) => {
                let [x, y] =
                    [Dtype::F32, kernels.operands].map(|dtype| kernels.noise(dtype, rows, width));
                let gain = kernels.noise(Dtype::F32, 1, width);
                let norm = Norm { x, gain: Gain::Plain(gain), bias: None, width, eps: 1e-5 };
                Self::of(move |kernels| kernels.norm(&norm, &y))
            }
            _ => unreachable!("{shape:?} is no shape of {operation}"),
        }
    }

    pub fn of(launches: impl Fn(&mut Kernels) + 'static) -> Self {
        Self(Box::new(launches))
    }

    fn product(kernels: &mut Kernels, order: MatmulOrder, sizes @ [m, n, _]: [usize; 3]) -> Self {
        let operands = kernels.operands;
        let [a, b] = order.operands(sizes).map(|[rows, cols]| kernels.noise(operands, rows, cols));
        let (addend, output) = match order {
            MatmulOrder::Tn => (Addend::Output, Dtype::F32),
            MatmulOrder::Nt | MatmulOrder::Nn => (Addend::Nothing, operands),
        };
        let c = kernels.stream.zeros(output, m, n);
        Self::of(move |kernels| kernels.matmul(order, &a, &b, addend, &c))
    }

    fn attention(
        kernels: &mut Kernels,
        pass: AttentionPass,
        packed: &Packed,
        heads: Heads,
    ) -> Self {
        let tokens = kernels.upload_tokens(packed);
        let operands = kernels.operands;
        let count = tokens.count();
        let qkv = kernels.noise(operands, count, heads.qkv_cols());
        let mut attended = kernels.lay_out_attention(&qkv, &tokens, heads.into(), usize::MAX);
        if pass == AttentionPass::Forward {
            return Self::of(move |kernels| kernels.forward_pass(&attended));
        }
        attended.stats = kernels.noise(Dtype::F32, count, heads.queries * QUAD);
        let d_out = kernels.noise(operands, count, attended.out.cols());
        let mut backward = kernels.lay_out_backward(&attended, &d_out, usize::MAX);
        backward.score_room = kernels.noise(operands, count, backward.score_room.cols());
        Self::of(move |kernels| {
            for block in &backward.blocks {
                kernels.backward_pass(&attended, &backward, pass, block);
            }
        })
    }

    pub fn launch(&self, kernels: &mut Kernels) {
        self.0(kernels);
    }

    /// What one run has to do.
    pub fn work(&self, kernels: &mut Kernels) -> WorkTotals {
        kernels.stream.take_work();
        self.0(kernels);
        kernels.stream.take_work()
    }

    /// The seconds of one run, from the best of `samples` samples, because other programs only ever
    /// add time. A sample repeats the work until it lasts long enough.
    pub fn seconds(&self, kernels: &mut Kernels, samples: usize) -> Result<f64> {
        let mut runs = 1;
        let mut best = f64::INFINITY;
        let mut timed = 0;
        kernels.stream.finish()?;
        while timed < samples {
            let start = Instant::now();
            for _ in 0..runs {
                self.launch(kernels);
            }
            kernels.stream.finish()?;
            let took = start.elapsed();
            best = best.min(took.as_secs_f64() / f64::from(runs));
            if took < SHORTEST_SAMPLE && runs < 1024 { runs *= 2 } else { timed += 1 }
        }
        Ok(best)
    }
}

/// The best seconds of each workload. They are timed alternately, so that a busy moment of the
/// machine affects them all.
pub fn best_seconds<const N: usize>(
    kernels: &mut Kernels,
    all: &[TimedWork; N],
) -> Result<[f64; N]> {
    let mut best = [f64::INFINITY; N];
    for index in (0..N).cycle().take(N * SAMPLES) {
        best[index] = best[index].min(all[index].seconds(kernels, 1)?);
    }
    Ok(best)
}

impl Kernels {
    /// A tensor of unequal numbers between -1 and 1. Zeros would let a GPU run cooler, and so
    /// faster.
    pub(in crate::kernels) fn noise(&mut self, dtype: Dtype, rows: usize, cols: usize) -> Tensor {
        const PERIOD: usize = 4093;
        let period: Vec<_> = (0..PERIOD).map(|at| (at as f32).powi(2).sin()).collect();
        let tensor = self.stream.allocate(dtype, rows, cols);
        let bytes = dtype.encode(&period).repeat((rows * cols).div_ceil(PERIOD));
        self.stream.upload(&tensor, &bytes[..tensor.bytes()]);
        tensor
    }
}
