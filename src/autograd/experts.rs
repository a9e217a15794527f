//! The operations of a mixture of experts, each with its backward pass beside it.
//!
//! Between [`dispatch`](Tape::dispatch) and [`collect`](Tape::collect), a value has a row for each
//! choice of each token, sorted by expert. Its axis is that of one such row.

use super::tape::check_axis;
use super::{Balance, Parameter, Tape, Value};
use crate::error::Result;
use crate::gpu::{Dtype, Tensor};
use crate::kernels::{
    Axis, Grouping, Kernels, MatmulOrder, Router, Routing, Stacking, WeightValues,
};

/// A router's choices on a tape.
pub struct Routed {
    routing: Routing,
    /// The id of the value that stands for the sorted rows' weights.
    weights: usize,
}

/// The low-rank change `scale B A` to the matrix of each expert.
#[derive(Clone, Copy, Debug)]
pub struct ExpertLowRank {
    /// Every expert's A, one above another.
    pub down: Parameter,
    /// Every expert's B, with their columns interleaved.
    pub up: Parameter,
    pub rank: usize,
    pub scale: f32,
}

fn above(routing: &Routing) -> Grouping<'_> {
    Grouping { spans: &routing.spans, stacking: Stacking::OneAboveAnother }
}

fn side_by_side(routing: &Routing) -> Grouping<'_> {
    Grouping { spans: &routing.spans, stacking: Stacking::SideBySide }
}

/// Room for sorted rows of `cols` numbers.
fn sorted_rows(kernels: &mut Kernels, routing: &Routing, dtype: Dtype, cols: usize) -> Tensor {
    kernels.per_token(dtype, routing.tokens(), routing.router.chosen * cols)
}

impl Tape<'_> {
    /// Sends each token to the experts with its largest `logits`.
    pub(crate) fn route(&mut self, logits: &Value, router: Router) -> Result<Routed> {
        check_axis("a router's logits", logits, router.experts.into())?;
        let (tally, slopes) = match self.batch.balance.clone() {
            Some(Balance::Count(tally)) => (Some(tally), None),
            Some(Balance::Slopes(slopes)) => (None, Some(slopes)),
            None => (None, None),
        };
        let input = logits.id;
        let wide = self.kernels.convert(&logits.tensor, Dtype::F32);
        let routing = self.kernels.route(router, &wide, tally.as_ref());
        let kept = routing.clone();
        let weights = self.derive(routing.probabilities.clone(), logits.axis, move |pass, dy| {
            let balance = slopes.as_ref().map(|slopes| (slopes, pass.seed));
            let d_logits = pass.kernels.route_backward(&kept, &dy, balance);
            pass.add_gradient(input, d_logits);
        });
        Ok(Routed { routing, weights: weights.id })
    }

    /// Copies each token's row to every expert that it has chosen.
    pub(crate) fn dispatch(&mut self, x: &Value, routed: &Routed) -> Value {
        let input = x.id;
        let routing = routed.routing.clone();
        let sorted = self.kernels.dispatch(&routing, &x.tensor);
        self.derive(sorted, x.axis, move |pass, dy| {
            let dx = pass.kernels.collect(&routing, &dy, None);
            pass.add_gradient(input, dx);
        })
    }

    /// Adds up each token's sorted rows and its row of `residual`, in f32.
    pub(crate) fn collect(
        &mut self,
        sorted: &Value,
        routed: &Routed,
        residual: Option<&Value>,
    ) -> Result<Value> {
        residual.map(|residual| check_axis("the residual", residual, sorted.axis)).transpose()?;
        let input = sorted.id;
        let added = residual.map(|residual| residual.id);
        let routing = routed.routing.clone();
        let y = self.kernels.collect(&routing, &sorted.tensor, residual.map(|own| &own.tensor));
        Ok(self.derive(y, sorted.axis, move |pass, dy| {
            let d_sorted = pass.kernels.dispatch(&routing, &dy);
            pass.add_gradient(input, d_sorted);
            if let Some(added) = added {
                pass.add_gradient(added, dy);
            }
        }))
    }

    /// `silu(gate) * up` of sorted rows, each times its router's weight. Weighting the rows here,
    /// and not after the last product, means that I needs none of that product's wide output.
    pub(crate) fn weighted_swiglu(&mut self, x: &Value, routed: &Routed) -> Value {
        let axis = x.axis.half().expect("a gate and an up of one size");
        let inputs = [x.id, routed.weights];
        let routing = routed.routing.clone();
        let x = x.tensor.clone();
        let y = self.kernels.weighted_swiglu(&routing, &x);
        self.derive(y, axis, move |pass, dy| {
            let gradients = pass.kernels.weighted_swiglu_backward(&routing, &x, &dy);
            for (input, gradient) in inputs.into_iter().zip(gradients) {
                pass.add_gradient(input, gradient);
            }
        })
    }

    /// Each sorted row times the transpose of its expert's matrix, plus its row of `addend`. The
    /// experts' matrices lie one above another in `matrices`.
    pub(crate) fn expert_product(
        &mut self,
        x: &Value,
        routed: &Routed,
        matrices: Parameter,
        addend: Option<&Value>,
    ) -> Result<Value> {
        let weight = self.matrix("an expert", matrices)?;
        check_axis("the input of an expert", x, weight.cols)?;
        let routing = routed.routing.clone();
        let axis = weight.rows.share(routing.router.experts);
        let operands = self.kernels.operands;
        let input = x.id;
        let added = addend.map(|addend| addend.id);
        let x = routing.rows_of(&x.tensor);
        let y = sorted_rows(self.kernels, &routing, operands, axis.stored());
        self.kernels.multiply_groups(
            MatmulOrder::Nt,
            above(&routing),
            &x,
            &weight.working,
            addend.map(|addend| routing.rows_of(&addend.tensor)).as_ref(),
            &routing.rows_of(&y),
        );

        // The input is kept only for the matrices' gradient, which frozen ones do not have.
        let x = weight.gradient.as_ref().map(|_| x);
        Ok(self.derive(y, axis, move |pass, dy| {
            if let Some(added) = added {
                pass.add_gradient(added, dy.clone());
            }
            let dy = routing.rows_of(&dy);
            // The matrices are looked up again, since F's may have been a copy fetched for that pass.
            let w = &pass.weights[&matrices].working;
            let dx = sorted_rows(pass.kernels, &routing, operands, w.cols());
            let rows = routing.rows_of(&dx);
            pass.kernels.multiply_groups(MatmulOrder::Nn, above(&routing), &dy, w, None, &rows);
            pass.add_gradient(input, dx);
            if let Some(x) = x {
                pass.defer(matrices, move |kernels, dw| {
                    kernels.add_group_gradients(above(&routing), &dy, &x, dw)
                });
            }
        }))
    }

    /// The change that `adapter` makes to an [`expert_product`](Self::expert_product), in f32.
    pub(crate) fn expert_low_rank(
        &mut self,
        x: &Value,
        routed: &Routed,
        adapter: ExpertLowRank,
    ) -> Result<Value> {
        let ExpertLowRank { down, up, rank, scale } = adapter;
        let routing = routed.routing.clone();
        let experts = routing.router.experts;
        let operands = self.kernels.operands;
        let narrow = self.expert_product(x, routed, down, None)?;
        let input = narrow.id;
        let pitch = Axis::from(rank).stored();
        let h = sorted_rows(self.kernels, &routing, operands, pitch);
        self.kernels.combine_scaled(scale, &narrow.tensor, None, &h);
        let h = routing.rows_of(&h);

        let b = self.matrix("an adapter", up)?;
        let separated = move |kernels: &mut Kernels, b: &WeightValues| {
            WeightValues::Dense(kernels.separate_columns(b.dense(), experts, rank))
        };
        let each_b = separated(self.kernels, &b.working);
        let y = sorted_rows(self.kernels, &routing, Dtype::F32, b.rows.stored());
        let rows = routing.rows_of(&y);
        self.kernels.multiply_groups(
            MatmulOrder::Nt,
            side_by_side(&routing),
            &h,
            &each_b,
            None,
            &rows,
        );

        Ok(self.derive(y, b.rows, move |pass, dy| {
            let dy = routing.rows_of(&dy);
            let each_b = separated(pass.kernels, &pass.weights[&up].working);
            let [dh, scaled] = [Dtype::F32, operands]
                .map(|dtype| sorted_rows(pass.kernels, &routing, dtype, pitch));
            let rows = routing.rows_of(&dh);
            pass.kernels.multiply_groups(
                MatmulOrder::Nn,
                side_by_side(&routing),
                &dy,
                &each_b,
                None,
                &rows,
            );
            pass.kernels.combine_scaled(scale, &dh, None, &scaled);
            pass.add_gradient(input, scaled);
            pass.defer(up, move |kernels, db| {
                let d_each = kernels.stream.zeros(Dtype::F32, db.rows(), experts * pitch);
                kernels.add_group_gradients(side_by_side(&routing), &dy, &h, &d_each);
                kernels.add_interleaved(&d_each, experts, rank, db);
            });
        }))
    }
}
