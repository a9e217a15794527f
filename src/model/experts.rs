//! An MLP that is a mixture of experts: a router, and a gated MLP for each expert.

use super::hf::{AdapterConfig, EXPERTS, ExpertMatrix, ROUTER};
use super::linear::{self, Linear};
use super::{Model, ParameterSpec, Role};
use crate::autograd::{ExpertLowRank, Parameter, Routed, Tape, Value};
use crate::error::Result;
use crate::kernels::{Axis, Router};

pub struct ExpertMlp {
    router: Router,
    gate: Linear,
    gate_up: ExpertLinear,
    down: ExpertLinear,
}

impl ExpertMlp {
    /// Declares the router and the experts of the block `layer`. Each expert is `inner` wide.
    pub fn new(model: &mut Model, layer: &str, router: Router, inner: Axis) -> Self {
        let width = model.width;
        let count = router.experts;
        let gate = Linear::new(model, layer, &[(ROUTER, count.into())], width, false);
        let module = format!("{layer}.{EXPERTS}");
        let gate_up =
            ExpertLinear::new(model, &module, ExpertMatrix::GateUp, count, [inner, width]);
        let down = ExpertLinear::new(model, &module, ExpertMatrix::Down, count, [width, inner]);
        model.set_widest_row(router.chosen * width.stored().max(2 * inner.stored()));
        Self { router, gate, gate_up, down }
    }

    /// The experts' parameters, each with the share of it that one token uses.
    pub fn active_shares(&self) -> impl Iterator<Item = (Parameter, f64)> {
        let share = self.router.chosen as f64 / self.router.experts as f64;
        let parameters = [&self.gate_up, &self.down].into_iter().flat_map(ExpertLinear::parameters);
        parameters.map(move |parameter| (parameter, share))
    }

    /// Applies it to `x`, in f32. If there is a `residual`, the result is added to it.
    pub fn apply(&self, tape: &mut Tape, x: &Value, residual: Option<&Value>) -> Result<Value> {
        let logits = self.gate.apply_in_f32(tape, x)?; // [tokens, experts]
        let routed = tape.route(&logits, self.router)?;
        let h = tape.dispatch(x, &routed); // [tokens chosen, width]
        let h = self.gate_up.apply(tape, &h, &routed)?; // [tokens chosen, 2 inner]
        let h = tape.weighted_swiglu(&h, &routed); // [tokens chosen, inner]
        let h = self.down.apply(tape, &h, &routed)?; // [tokens chosen, width]
        tape.collect(&h, &routed, residual)
    }
}

/// One linear layer of every expert, in one parameter. Like that of transformers, the parameter is
/// updated as a whole, so an expert that no token chose has a gradient of zero.
struct ExpertLinear {
    matrices: Parameter,
    adapter: Option<ExpertLowRank>,
}

impl ExpertLinear {
    /// `shape` is that of each tensor in a file.
    fn new(
        model: &mut Model,
        module: &str,
        matrix: ExpertMatrix,
        count: usize,
        shape: [Axis; 2],
    ) -> Self {
        let [rows, cols] = shape;
        let tensors = itertools::iproduct!(0..count, matrix.parts());
        let tensors =
            tensors.map(|(expert, part)| (format!("{module}.{expert}.{part}.weight"), rows));
        let mut spec = ParameterSpec::new(Role::Matrix, tensors.collect(), cols);
        spec.experts = Some(count);
        let matrices = model.declare(spec);
        model.modules.push(matrix.within(module));

        let config = model.adapter.as_ref().map(|adapter| &adapter.config);
        let adapter =
            config.and_then(|config| config.expert_change(module, matrix)).map(|change| {
                let [a, b] = AdapterConfig::tensor_names(&change.wrapper);
                let rank = change.rank;
                let all_rows = rows.times(matrix.parts().len());
                ExpertLowRank {
                    down: linear::declare_a(model, vec![(a, Axis::from(rank).times(count))], cols),
                    up: linear::declare_b(model, (b, all_rows), (rank * count).into()),
                    rank,
                    scale: change.scale,
                }
            });
        Self { matrices, adapter }
    }

    fn parameters(&self) -> impl Iterator<Item = Parameter> {
        let of_adapter = self.adapter.into_iter().flat_map(|adapter| [adapter.down, adapter.up]);
        [self.matrices].into_iter().chain(of_adapter)
    }

    fn apply(&self, tape: &mut Tape, x: &Value, routed: &Routed) -> Result<Value> {
        let change =
            self.adapter.map(|adapter| tape.expert_low_rank(x, routed, adapter)).transpose()?;
        tape.expert_product(x, routed, self.matrices, change.as_ref())
    }
}
