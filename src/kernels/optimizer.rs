//! What happens to a gradient once it is final. All tensors here are [flat](Tensor::flat).

use std::ops::Range;

use super::Kernels;
use super::shader_files::shader;
use super::sizes::{QUADS_PER_GROUP, row_blocks};
use crate::gpu::{Dtype, Launch, QUAD, Shader, Tensor};

const DIVIDE: Shader = shader!("divide");
const SQUARED_NORM: Shader = shader!("squared_norm" after "rows_common");
const UPDATE: Shader = shader!("update");
const QUADS_PER_SUM: usize = 1024;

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
    /// Adam's moments, or None for SGD.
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
    /// If this is false, only the working copy is written.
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

/// A flat tensor as rows of `QUADS_PER_SUM`, and a shorter one for what is left.
fn in_rows(flat: &Tensor) -> impl Iterator<Item = Tensor> {
    let whole = flat.rows() / QUADS_PER_SUM;
    let parts = [(0..whole * QUADS_PER_SUM, whole), (whole * QUADS_PER_SUM..flat.rows(), 1)];
    let filled = parts.into_iter().filter(|(quads, _)| !quads.is_empty());
    filled.map(|(quads, rows)| flat.slice_rows(&quads).reshaped(rows))
}

impl Kernels {
    /// `wire = gradient * before`, narrowed to the wire's type.
    pub fn pre_divide(&mut self, gradient: &Tensor, before: f32, wire: &Tensor) {
        self.for_each_flat(&[gradient, wire], |rows| {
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
        let tensors: Vec<_> = [gradient].into_iter().chain(others).collect();
        self.for_each_flat(&tensors, |rows| {
            let launch =
                divide("post", before, after).change("gradient", gradient.slice_rows(rows));
            launch.read_some("wire", others.map(|others| others.slice_rows(rows)))
        });
    }

    /// Numbers whose sum is the squared norm of all `gradients` times `unscale`. Infinity or NaN
    /// among them sets the overflow flag.
    pub fn squared_norm(&mut self, gradients: &[Tensor], unscale: f32) -> Tensor {
        let pieces: Vec<_> = gradients.iter().flat_map(in_rows).collect();
        let sums = self.stream.allocate(Dtype::F32, pieces.iter().map(Tensor::rows).sum(), QUAD);
        let mut done = 0;
        for piece in pieces {
            let own_sums = sums.slice_rows(&(done..done + piece.rows()));
            self.for_each_row(1, &[&piece, &own_sums], |rows| {
                let launch =
                    Launch::new(SQUARED_NORM).reporting_overflow().float("unscale", unscale);
                launch
                    .read("gradient", piece.slice_rows(rows))
                    .write("sums", own_sums.slice_rows(rows))
            });
            done += piece.rows();
        }
        sums
    }

    /// Unscales, clips and updates in one pass.
    pub fn update(&mut self, target: &UpdateTarget, factors: &UpdateFactors) {
        let moments = target.moments.as_ref();
        let mut tensors = vec![&target.gradient, &target.master];
        tensors.extend(&target.working);
        tensors.extend(moments.into_iter().flat_map(|moments| [&moments.first, &moments.second]));
        self.for_each_flat(&tensors, |rows| {
            Launch::new(UPDATE)
                .read("gradient", target.gradient.slice_rows(rows))
                .change("master", target.master.slice_rows(rows))
                .write_some("working", target.working.as_ref().map(|copy| copy.slice_rows(rows)))
                .change_some("first", moments.map(|moments| moments.first.slice_rows(rows)))
                .change_some("second", moments.map(|moments| moments.second.slice_rows(rows)))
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

    /// Runs a shader with an invocation for each quad. `launch` binds a block of `tensors`.
    pub(super) fn for_each_flat(
        &mut self,
        tensors: &[&Tensor],
        launch: impl Fn(&Range<usize>) -> Launch,
    ) {
        assert_eq!((tensors[0].dtype(), tensors[0].cols()), (Dtype::F32, QUAD));
        let step = self.rows_per_launch(QUADS_PER_GROUP, tensors.iter().copied());
        for rows in row_blocks(tensors, step) {
            let groups = [rows.len().div_ceil(QUADS_PER_GROUP), 1, 1];
            self.stream.run(launch(&rows).uint("rows", rows.len()).groups(groups));
        }
    }
}
