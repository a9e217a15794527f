//! Work to time kernels on.

use std::time::{Duration, Instant};

use super::{Job, Shape};
use crate::error::Result;
use crate::gpu::{Dtype, QUAD, Tensor, WorkTotals};
use crate::kernels::attention::Pass;
use crate::kernels::matmul::{Addend, Order};
use crate::kernels::{Heads, Kernels, Norm, Packed, blocks};

/// The shortest stretch worth timing: the wait for a submission must not count for much.
const STRETCH: Duration = Duration::from_millis(20);
/// The rank of a usual adapter, whose gradients are the thinnest.
const THIN: usize = 16;

/// Some launches, with their tensors.
pub struct Workload(Box<dyn Fn(&mut Kernels)>);

impl Workload {
    pub fn new(kernels: &mut Kernels, job: Job, shape: Shape) -> Self {
        match (job, shape) {
            (Job::Product(order), Shape::Product(sizes)) => Self::product(kernels, order, sizes),
            (Job::Split, Shape::Product(sizes @ [_, n, k])) => {
                let both =
                    [sizes, [THIN, n, k]].map(|sizes| Self::product(kernels, Order::Tn, sizes));
                Self::of(move |kernels| both.iter().for_each(|product| product.0(kernels)))
            }
            (
                Job::Attention(pass),
                Shape::Attention { tokens, length, heads, key_heads, head_size },
            ) => {
                let mut packed = Packed::default();
                for example in blocks(tokens, length) {
                    packed.push(&vec![0; example.len()], &vec![None; example.len()]);
                }
                Self::attention(kernels, pass, &packed, Heads::new(heads, key_heads, head_size))
            }
            (Job::Rows, Shape::Rows { rows, width }) => {
                let [x, y] =
                    [Dtype::F32, kernels.operands].map(|dtype| kernels.noise(dtype, rows, width));
                let gain = kernels.noise(Dtype::F32, 1, width);
                let norm = Norm { x, gain, bias: None, width, eps: 1e-5 };
                Self::of(move |kernels| kernels.norm(&norm, &y))
            }
            _ => unreachable!("{shape:?} is no shape of {job}"),
        }
    }

    pub fn of(launches: impl Fn(&mut Kernels) + 'static) -> Self {
        Self(Box::new(launches))
    }

    fn product(kernels: &mut Kernels, order: Order, sizes @ [m, n, _]: [usize; 3]) -> Self {
        let operands = kernels.operands;
        let [a, b] = order.operands(sizes).map(|[rows, cols]| kernels.noise(operands, rows, cols));
        let (addend, output) = match order {
            Order::Tn => (Addend::Output, Dtype::F32),
            Order::Nt | Order::Nn => (Addend::Nothing, operands),
        };
        let c = kernels.stream.zeros(output, m, n);
        Self::of(move |kernels| kernels.matmul(order, &a, &b, addend, &c))
    }

    fn attention(kernels: &mut Kernels, pass: Pass, packed: &Packed, heads: Heads) -> Self {
        let (tokens, operands) = (kernels.upload_tokens(packed), kernels.operands);
        let count = tokens.count();
        let qkv = kernels.noise(operands, count, heads.qkv_cols());
        let mut attended = kernels.lay_out_attention(&qkv, &tokens, heads, usize::MAX);
        if pass == Pass::Forward {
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

    /// The time of one run, from the best of some stretches: other work only ever adds time.
    pub fn seconds(&self, kernels: &mut Kernels, stretches: usize) -> Result<f64> {
        let (mut runs, mut best, mut timed) = (1, f64::INFINITY, 0);
        kernels.stream.finish()?;
        while timed < stretches {
            let start = Instant::now();
            (0..runs).for_each(|_| self.0(kernels));
            kernels.stream.finish()?;
            let took = start.elapsed();
            best = best.min(took.as_secs_f64() / f64::from(runs));
            if took < STRETCH && runs < 1024 { runs *= 2 } else { timed += 1 }
        }
        Ok(best)
    }
}

impl Kernels {
    /// Unequal numbers between -1 and 1: zeros would let a GPU run cooler, and so faster.
    pub(in crate::kernels) fn noise(&mut self, dtype: Dtype, rows: usize, cols: usize) -> Tensor {
        const PERIOD: usize = 4093;
        let period: Vec<_> = (0..PERIOD).map(|at| (at as f32).powi(2).sin()).collect();
        let tensor = self.stream.allocate(dtype, rows, cols);
        let bytes = dtype.encode(&period).repeat((rows * cols).div_ceil(PERIOD));
        self.stream.upload(&tensor, &bytes[..tensor.bytes()]);
        tensor
    }
}
