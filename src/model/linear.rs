//! A stock model's linear layers: stacked matrices, with their biases and adapters.

use super::hf::{AdapterConfig, ends_in};
use super::{Model, ParameterSpec, Role};
use crate::autograd::{LayerInput, LowRank, LowRankUp, Parameter, Tape, Value};
use crate::error::Result;
use crate::gpu::Dtype;
use crate::kernels::{Activation, Axis, module_key};

pub struct Linear {
    pub matrix: Parameter,
    rows: Axis,
    bias: Option<Parameter>,
    adapter: Option<LowRank>,
}

impl Linear {
    /// Declares the modules `layer.part`, which read the same input, and adapts those of them that
    /// the model's adapter names.
    pub fn new(
        model: &mut Model,
        layer: &str,
        parts: &[(&str, Axis)],
        cols: Axis,
        bias: bool,
    ) -> Self {
        let modules: Vec<_> =
            parts.iter().map(|&(part, rows)| (format!("{layer}.{part}"), rows)).collect();
        let named = |end: &str| {
            modules.iter().map(|(module, rows)| (format!("{module}.{end}"), *rows)).collect()
        };
        let matrix = model.declare(ParameterSpec::new(Role::Matrix, named("weight"), cols));
        let bias =
            bias.then(|| model.declare(ParameterSpec::new(Role::Bias, named("bias"), 1.into())));
        let adapter = model.adapter.as_ref().map(|adapter| adapter.config.clone());
        let adapter = adapter.and_then(|config| adapt(model, &config, &modules, cols));
        model.modules.extend(modules.into_iter().map(|(module, _)| module));
        Self { matrix, rows: model.spec(matrix).rows(), bias, adapter }
    }

    /// Applies the layer to `x`. If there is a `residual`, the result is added to it, in f32.
    pub fn apply(&self, tape: &mut Tape, x: &Value, residual: Option<&Value>) -> Result<Value> {
        self.apply_in(residual.map_or(tape.operands(), |_| Dtype::F32), tape, x, residual)
    }

    pub fn apply_in_f32(&self, tape: &mut Tape, x: &Value) -> Result<Value> {
        self.apply_in(Dtype::F32, tape, x, None)
    }

    fn apply_in(
        &self,
        dtype: Dtype,
        tape: &mut Tape,
        x: &Value,
        residual: Option<&Value>,
    ) -> Result<Value> {
        let mut addends = self.addends(tape, x)?;
        addends.extend(residual.cloned());
        tape.product(x, self.matrix, addends, dtype)
    }

    /// Applies the input's norm, the layer, and the gated unit of an `activation`. Where it can, that
    /// is one launch.
    pub fn apply_fused(
        &self,
        tape: &mut Tape,
        input: LayerInput,
        activation: Option<Activation>,
    ) -> Result<Value> {
        if !tape.can_fuse(input.x, self.matrix)? {
            let x = tape.normed(input)?;
            let y = self.apply(tape, &x, None)?;
            return match activation {
                Some(activation) => tape.glu(&y, activation),
                None => Ok(y),
            };
        }
        // An adapter reads the normed input too, so then the norm runs by itself.
        let input = match self.adapter {
            Some(_) => LayerInput { x: &tape.normed(input)?, norm: None },
            None => input,
        };
        let addends = self.addends(tape, input.x)?;
        tape.fused_product(input, self.matrix, addends, activation)
    }

    /// What is added to the product of `x`: the adapter's change, and the bias.
    fn addends(&self, tape: &mut Tape, x: &Value) -> Result<Vec<Value>> {
        let change = self
            .adapter
            .as_ref()
            .map(|adapter| tape.low_rank(x, adapter, self.rows))
            .transpose()?;
        let bias = self.bias.map(|bias| tape.repeat(bias)).transpose()?;
        Ok(change.into_iter().chain(bias).collect())
    }
}

/// Declares an adapter's A, for inputs of `cols`.
pub fn declare_a(model: &mut Model, parts: Vec<(String, Axis)>, cols: Axis) -> Parameter {
    // This is the standard deviation of the uniform distribution that PEFT draws A from.
    declare_trained(model, parts, cols, (3.0 * cols.size() as f32).sqrt().recip())
}

/// Declares an adapter's B. It starts at zero, so the adapted model starts as its base.
pub fn declare_b(model: &mut Model, tensor: (String, Axis), cols: Axis) -> Parameter {
    declare_trained(model, vec![tensor], cols, 0.0)
}

fn declare_trained(
    model: &mut Model,
    parts: Vec<(String, Axis)>,
    cols: Axis,
    init_std: f32,
) -> Parameter {
    let parameter = model.declare(ParameterSpec::new(Role::Matrix, parts, cols));
    let spec = &mut model.parameters[parameter.0];
    spec.frozen = false;
    spec.init_std = init_std;
    parameter
}

/// Declares the adapter's matrices for those of `modules` that it targets. None if it targets none.
fn adapt(
    model: &mut Model,
    config: &AdapterConfig,
    modules: &[(String, Axis)],
    cols: Axis,
) -> Option<LowRank> {
    let rank = Axis::from(config.rank);
    let mut downs = Vec::new();
    let mut up = Vec::new();
    let mut module_keys = Vec::new();
    for (module, rows) in modules {
        let [a, b] = AdapterConfig::tensor_names(module);
        let is_target = config.targets.iter().any(|target| ends_in(module, target));
        downs.extend(is_target.then_some((a, rank)));
        module_keys.extend(is_target.then(|| module_key(module)));
        let parameter = is_target.then(|| declare_b(model, (b, *rows), rank));
        up.push(LowRankUp { rows: *rows, parameter });
    }
    (!downs.is_empty()).then(|| LowRank {
        down: declare_a(model, downs, cols),
        up,
        module_keys,
        scale: config.scale(),
    })
}
