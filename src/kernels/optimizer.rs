//! What happens to a gradient once it is final. All tensors here are [flat](Tensor::flat).

use std::ops::Range;

use super::{Kernels, blocks, shader};
use crate::gpu::{Dtype, Launch, QUAD, Shader, Tensor};

const DIVIDE: Shader = shader!("divide");
const SQUARED_NORM: Shader = shader!("squared_norm");
const UPDATE: Shader = shader!("update");
const QUADS_PER_SUM: usize = 8192;

/// Adam's running means of the gradient and of its square.
#[derive(Clone)]
pub struct Moments {
    pub first: Tensor,
    pub second: Tensor,
}

/// The state of one piece of a parameter.
#[derive(Clone)]
pub struct UpdateTarget {
    pub gradient: Tensor,
    pub master: Tensor,
    /// The copy that layers read, unless they read the master.
    pub working: Option<Tensor>,
    /// None for SGD.
    pub moments: Option<Moments>,
}

impl UpdateTarget {
    /// What lasts from step to step: the master, and then any moments.
    pub fn state(&self) -> Vec<Tensor> {
        let moments = self.moments.iter().flat_map(|moments| [&moments.first, &moments.second]);
        [&self.master].into_iter().chain(moments).cloned().collect()
    }
}

/// The numbers of one update, as `shaders/update.wgsl` describes them.
#[derive(Clone, Copy, Debug)]
pub struct UpdateFactors {
    pub gradient_factor: f32,
    pub decay: f32,
    pub rate: f32,
    pub blend1: f32,
    pub blend2: f32,
    pub second_factor: f32,
    pub eps: f32,
    /// False writes only the working copy.
    pub commit: bool,
}

fn divide(pass: &'static str, before: f32, after: f32) -> Launch {
    Launch::new(DIVIDE)
        .choice("pass", pass)
        .constant("scales_before", usize::from(before != 1.0))
        .constant("scales_after", usize::from(after != 1.0))
        .float("before", before)
        .float("after", after)
}

impl Kernels {
    /// `wire = gradient * before`, narrowed to the wire's type.
    pub fn pre_divide(&mut self, gradient: &Tensor, before: f32, wire: &Tensor) {
        self.for_each_flat(gradient, |rows| {
            let launch = divide("pre", before, 1.0).read("gradient", gradient.slice_rows(rows));
            launch.write("wire", wire.slice_rows(rows))
        });
    }

    /// `gradient = (gradient * before + others) * after`.
    pub fn post_divide(
        &mut self,
        gradient: &Tensor,
        before: f32,
        others: Option<&Tensor>,
        after: f32,
    ) {
        self.for_each_flat(gradient, |rows| {
            let launch = divide("post", before, after).write("gradient", gradient.slice_rows(rows));
            launch.read_some("wire", others.map(|others| others.slice_rows(rows)))
        });
    }

    /// Numbers whose sum is the squared norm of all `gradients` times `unscale`. Infinity or NaN
    /// among them sets the overflow flag.
    pub fn squared_norm(&mut self, gradients: &[Tensor], unscale: f32) -> Tensor {
        let pieces: Vec<_> = gradients
            .iter()
            .flat_map(|gradient| {
                let step = self.rows_per_launch(QUADS_PER_SUM, [gradient]);
                blocks(gradient.rows(), step).map(|rows| gradient.slice_rows(&rows))
            })
            .collect();
        let groups = |piece: &Tensor| piece.rows().div_ceil(QUADS_PER_SUM);
        let sums = self.stream.allocate(Dtype::F32, pieces.iter().map(groups).sum(), QUAD);
        let mut done = 0;
        for piece in pieces {
            let count = groups(&piece);
            let launch = Launch::new(SQUARED_NORM)
                .reporting_overflow()
                .uint("rows", piece.rows())
                .float("unscale", unscale)
                .read("gradient", piece)
                .write("sums", sums.slice_rows(&(done..done + count)));
            self.stream.run(launch.groups([count, 1, 1]));
            done += count;
        }
        sums
    }

    /// Unscales, clips and updates in one pass.
    pub fn update(&mut self, target: &UpdateTarget, factors: &UpdateFactors) {
        let moments = target.moments.as_ref();
        self.for_each_flat(&target.gradient, |rows| {
            Launch::new(UPDATE)
                .read("gradient", target.gradient.slice_rows(rows))
                .write("master", target.master.slice_rows(rows))
                .write_some("working", target.working.as_ref().map(|copy| copy.slice_rows(rows)))
                .write_some("first", moments.map(|moments| moments.first.slice_rows(rows)))
                .write_some("second", moments.map(|moments| moments.second.slice_rows(rows)))
                .float("gradient_factor", factors.gradient_factor)
                .float("decay", factors.decay)
                .float("rate", factors.rate)
                .float("blend1", factors.blend1)
                .float("blend2", factors.blend2)
                .float("second_factor", factors.second_factor)
                .float("eps", factors.eps)
                .uint("commit", usize::from(factors.commit))
        });
    }

    fn for_each_flat(&mut self, gradient: &Tensor, launch: impl Fn(&Range<usize>) -> Launch) {
        assert_eq!((gradient.dtype(), gradient.cols()), (Dtype::F32, QUAD));
        for rows in blocks(gradient.rows(), self.rows_per_launch(256, [gradient])) {
            let groups = [rows.len().div_ceil(256), 1, 1];
            self.stream.run(launch(&rows).uint("rows", rows.len()).groups(groups));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::testing::{Matrix, each_setup, take_overflow};
    use super::*;

    const ROWS: usize = 20_011;

    #[test]
    fn the_owner_adds_its_share_to_what_the_others_sent() {
        each_setup(|kernels| {
            for dtype in [Dtype::F32, Dtype::F16, Dtype::Bf16] {
                let [own, other] = [1, 2].map(|seed| Matrix::random(ROWS, QUAD, seed));
                let (gradient, others) = (own.wide(kernels), other.wide(kernels));
                let wire = kernels.stream.allocate(dtype, ROWS, QUAD);
                kernels.pre_divide(&others, 1.5, &wire);
                let sent = dtype.decode(&dtype.encode(&other.times(1.5).to_f32()));
                assert!(kernels.stream.read(&wire).unwrap() == sent);
                kernels.post_divide(&gradient, 1.5, Some(&wire), 0.25);
                let mean = |t, c| (own[(t, c)] * 1.5 + f64::from(sent[t * QUAD + c])) * 0.25;
                Matrix::from_fn(ROWS, QUAD, mean).assert_matches(kernels, &gradient);
            }
        });
    }

    #[test]
    fn the_norm_is_unscaled_and_an_empty_set_has_none() {
        each_setup(|kernels| {
            let parts =
                [(ROWS, 1), (0, 2), (1, 3)].map(|(rows, seed)| Matrix::random(rows, QUAD, seed));
            // Squares of the scaled numbers would not fit f32.
            let gradients: Vec<_> =
                parts.iter().map(|part| part.times(2f64.powi(80)).wide(kernels)).collect();
            let sums = kernels.squared_norm(&gradients, 2f32.powi(-80));
            let sum: f64 = kernels.stream.read(&sums).unwrap().into_iter().map(f64::from).sum();
            let expected: f64 = parts.iter().flat_map(|part| &part.values).map(|x| x * x).sum();
            assert!((sum / expected - 1.0).abs() < 1e-6, "{sum}, not {expected}");
            assert!(!take_overflow(kernels));
            let none = kernels.squared_norm(&[], 1.0);
            assert_eq!(kernels.stream.read(&none).unwrap().len(), 0);
        });
    }

    #[test]
    fn updates_match_the_cpu() {
        let factors = UpdateFactors {
            gradient_factor: 0.125,
            decay: 0.01,
            rate: 0.3,
            blend1: 0.1,
            blend2: 0.05,
            second_factor: 1.7,
            eps: 0.001,
            commit: true,
        };
        each_setup(|kernels| {
            for adam in [false, true] {
                let [gradient, master, first, root] =
                    [1, 2, 3, 4].map(|seed| Matrix::random(ROWS, QUAD, seed));
                let each = |f: &dyn Fn((usize, usize)) -> f64| {
                    Matrix::from_fn(ROWS, QUAD, |t, c| f((t, c)))
                };
                let second = each(&|at| root[at].abs());
                let target = UpdateTarget {
                    gradient: gradient.wide(kernels),
                    master: master.wide(kernels),
                    working: Some(master.operand(kernels)),
                    moments: adam.then(|| Moments {
                        first: first.wide(kernels),
                        second: second.wide(kernels),
                    }),
                };
                kernels.update(&target, &UpdateFactors { commit: false, ..factors });
                let provisional = kernels.stream.read(target.working.as_ref().unwrap());
                master.assert_matches(kernels, &target.master);
                kernels.update(&target, &factors);
                assert!(provisional == kernels.stream.read(target.working.as_ref().unwrap()));

                let gradient = gradient.times(0.125);
                let first = each(&|at| 0.9 * first[at] + 0.1 * gradient[at]);
                let second = each(&|at| 0.95 * second[at] + 0.05 * gradient[at].powi(2));
                let step = |at| {
                    if adam { first[at] / (second[at].sqrt() * 1.7 + 0.001) } else { gradient[at] }
                };
                let after = each(&|at| master[at] * 0.99 - 0.3 * step(at));
                after.assert_matches(kernels, &target.master);
                after.assert_matches(kernels, target.working.as_ref().unwrap());
                if let Some(moments) = &target.moments {
                    first.assert_matches(kernels, &moments.first);
                    second.assert_matches(kernels, &moments.second);
                }
            }
        });
    }
}
