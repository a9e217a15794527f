//! Models: named parameters, and layers written forward only. A model knows nothing of devices,
//! stages or replicas.

pub mod blueprint;
mod dry_run;
mod families;
mod files;
mod generate;
pub mod hf;
mod identity;
mod linear;
mod lora;
mod parameter;
mod result;
mod table;
mod untrained_tokens;

use std::collections::{BTreeSet, HashSet};
use std::sync::{Arc, Mutex};

use files::Origin;
pub use generate::{Generator, Sampling};
use lora::Adapter;
pub use lora::Lora;
pub use parameter::{ParameterSpec, Role};
use table::TableNames;

use crate::autograd::{Batch, Parameter, Tape, Traced, Value, Weights};
use crate::error::{Error, Result};
use crate::gpu::Tensor;
use crate::kernels::{Axis, Kernels};

type Forward = dyn Fn(&mut Tape, Option<Value>) -> Result<Option<Value>> + Send + Sync;

/// The smallest part of a model that a stage can hold.
#[derive(Clone)]
pub(crate) struct Layer {
    pub name: String,
    pub parameters: Vec<Parameter>,
    pub has_input: bool,
    pub has_output: bool,
    forward: Arc<Forward>,
}

/// What the data that has been opened for a model asks of whatever trains it.
#[derive(Clone, Default)]
pub(crate) struct DataNeeds {
    /// The ids in its longest example.
    pub longest_example: usize,
    /// Those of its tokens that an adapter must train the rows of.
    pub untrained_tokens: BTreeSet<u32>,
}

/// A chain of layers that pass on one row of numbers for each token.
///
/// [Open](Self::open) a Hugging Face model, or build one: declare its parameters, then add an
/// [input layer](Self::input_layer), any [layers](Self::layer), and an
/// [output layer](Self::output_layer). A parameter that several layers list is tied.
#[derive(Clone)]
pub struct Model {
    pub(crate) vocabulary: usize,
    pub(crate) width: Axis,
    pub(crate) parameters: Vec<ParameterSpec>,
    pub(crate) layers: Vec<Layer>,
    pub(crate) origin: Option<Origin>,
    /// With one, all parameters but its own are frozen.
    pub(crate) adapter: Option<Adapter>,
    /// The linear layers that an adapter could change.
    modules: Vec<String>,
    /// The embedding, and the head unless it is tied.
    tables: Vec<TableNames>,
    /// Shared with its clones, because data is opened with a reference to the model.
    pub(crate) data_needs: Arc<Mutex<DataNeeds>>,
    /// What a model of the user's own starts from, if not from random numbers.
    own_weights: Option<Arc<hf::Weights>>,
}

impl Model {
    /// A model without layers, for token ids below `vocabulary` and rows of `width` numbers.
    pub fn new(vocabulary: usize, width: usize) -> Self {
        Self {
            vocabulary,
            width: width.into(),
            parameters: Vec::new(),
            layers: Vec::new(),
            origin: None,
            own_weights: None,
            adapter: None,
            modules: Vec::new(),
            tables: Vec::new(),
            data_needs: Arc::default(),
        }
    }

    /// A matrix that maps rows of `cols` numbers to rows of `rows`. It starts from small random
    /// numbers, which depend only on its name and the seed.
    pub fn matrix(
        &mut self,
        name: &str,
        rows: impl Into<Axis>,
        cols: impl Into<Axis>,
    ) -> Parameter {
        self.stack(&[(name, rows.into())], cols)
    }

    /// Matrices that read the same input, stacked so that one product computes them all. Each
    /// keeps its own name in files.
    pub fn stack(&mut self, parts: &[(&str, Axis)], cols: impl Into<Axis>) -> Parameter {
        let parts = parts.iter().map(|&(name, rows)| (name.to_owned(), rows)).collect();
        self.declare(ParameterSpec::new(Role::Matrix, parts, cols.into()))
    }

    /// A norm's weight. It starts from ones, stays in f32 and is spared weight decay.
    pub fn gain(&mut self, name: &str, size: impl Into<Axis>) -> Parameter {
        self.declare(ParameterSpec::new(Role::Gain, vec![(name.into(), size.into())], 1.into()))
    }

    /// The same, but starting from zeros.
    pub fn bias(&mut self, name: &str, size: impl Into<Axis>) -> Parameter {
        self.declare(ParameterSpec::new(Role::Bias, vec![(name.into(), size.into())], 1.into()))
    }

    /// Adds the first layer, which makes rows from the tokens.
    pub fn input_layer(
        &mut self,
        name: &str,
        parameters: &[Parameter],
        forward: impl Fn(&mut Tape) -> Result<Value> + Send + Sync + 'static,
    ) {
        self.push(
            name,
            parameters,
            [false, true],
            Arc::new(move |tape, _| forward(tape).map(Some)),
        );
    }

    /// Adds a layer. `forward` may use any of `parameters`, or leave some out.
    pub fn layer(
        &mut self,
        name: &str,
        parameters: &[Parameter],
        forward: impl Fn(&mut Tape, Value) -> Result<Value> + Send + Sync + 'static,
    ) {
        let forward =
            move |tape: &mut Tape, x: Option<Value>| x.map(|x| forward(tape, x)).transpose();
        self.push(name, parameters, [true, true], Arc::new(forward));
    }

    /// Adds the last layer, which turns rows into a loss.
    pub fn output_layer(
        &mut self,
        name: &str,
        parameters: &[Parameter],
        forward: impl Fn(&mut Tape, Value) -> Result<()> + Send + Sync + 'static,
    ) {
        let forward = move |tape: &mut Tape, x: Option<Value>| {
            x.map_or(Ok(()), |x| forward(tape, x)).map(|()| None)
        };
        self.push(name, parameters, [true, false], Arc::new(forward));
    }

    /// How many trainable numbers it has.
    pub fn size(&self) -> usize {
        self.tensors().iter().map(|(_, shape)| shape.iter().product::<usize>()).sum()
    }

    /// The name and shape of every trainable tensor, as files have them.
    pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        self.parameters
            .iter()
            .filter(|spec| !spec.frozen)
            .flat_map(ParameterSpec::tensors)
            .collect()
    }

    fn declare(&mut self, mut spec: ParameterSpec) -> Parameter {
        spec.spread = self.origin.as_ref().map_or(spec.spread, |origin| origin.config.init_std);
        spec.frozen = self.adapter.is_some();
        self.parameters.push(spec);
        Parameter(self.parameters.len() - 1)
    }

    fn push(
        &mut self,
        name: &str,
        parameters: &[Parameter],
        ends: [bool; 2],
        forward: Arc<Forward>,
    ) {
        let (mut parameters, [has_input, has_output]) = (parameters.to_vec(), ends);
        parameters.sort();
        parameters.dedup();
        self.layers.push(Layer { name: name.into(), parameters, has_input, has_output, forward });
    }

    pub(crate) fn spec(&self, parameter: Parameter) -> &ParameterSpec {
        &self.parameters[parameter.0]
    }

    pub(crate) fn all_parameters(&self) -> impl Iterator<Item = Parameter> + use<> {
        (0..self.parameters.len()).map(Parameter)
    }

    /// Those of `parameters` that are not frozen.
    pub(crate) fn trained(
        &self,
        parameters: impl IntoIterator<Item = Parameter>,
    ) -> Vec<Parameter> {
        parameters.into_iter().filter(|&parameter| !self.spec(parameter).frozen).collect()
    }

    /// The parameter that holds the tensor `name`.
    pub(crate) fn find(&self, name: &str) -> Result<Parameter> {
        let holds = |&parameter: &Parameter| self.spec(parameter).names().any(|own| own == name);
        let missing = || Error::input(format!("the model has no tensor named {name}"));
        self.all_parameters().find(holds).ok_or_else(missing)
    }

    /// F for one layer.
    pub(crate) fn forward(
        &self,
        layer: usize,
        kernels: &mut Kernels,
        weights: &Weights,
        batch: &mut Batch,
        input: Option<Tensor>,
    ) -> Result<Traced> {
        let layer = &self.layers[layer];
        Tape::trace(kernels, weights, &layer.parameters, batch, input, self.width, &*layer.forward)
            .map_err(|error| error.within(&layer.name))
    }

    /// Refuses a model that was put together wrongly.
    pub(crate) fn check(&self) -> Result<()> {
        if self.adapter.is_some() && self.stored_weights().is_none() {
            return Err(Error::input(
                "LoRA needs a pretrained model, and this one has no stored weights",
            ));
        }
        let last = self.layers.len().saturating_sub(1);
        let in_place = |(at, layer): (usize, &Layer)| {
            (layer.has_input, layer.has_output) == (at > 0, at < last)
        };
        if last == 0 || !self.layers.iter().enumerate().all(in_place) {
            return Err(Error::input(
                "a model needs one input layer first, and one output layer last",
            ));
        }
        let listed: HashSet<_> = self.layers.iter().flat_map(|layer| &layer.parameters).collect();
        if listed.iter().any(|parameter| parameter.0 >= self.parameters.len()) {
            return Err(Error::input("a layer lists a parameter of another model"));
        }
        let mut names = HashSet::new();
        for parameter in self.all_parameters() {
            let spec = self.spec(parameter);
            spec.check()?;
            if let Some(name) = spec.names().find(|name| !names.insert(*name)) {
                return Err(Error::input(format!("two tensors are named {name}")));
            }
            if !listed.contains(&parameter) {
                return Err(Error::input(format!("no layer lists the parameter {}", spec.name())));
            }
        }
        Ok(())
    }
}
