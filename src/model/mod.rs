//! Models: named parameters, and layers written forward only. A model knows nothing of devices,
//! stages or replicas.

mod generate;
pub mod hf;
mod llama;
mod parameter;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use generate::{Generator, Sampling};
pub use parameter::{ParameterSpec, Role};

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

/// What a model's folder says besides its layers.
#[derive(Clone)]
pub(crate) struct Origin {
    pub folder: PathBuf,
    pub config: hf::LlamaConfig,
    pub weights: Option<Arc<hf::Weights>>,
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
        }
    }

    /// A Hugging Face folder or hub id. A folder without weights gives a model with random ones.
    pub fn open(name: &str) -> Result<Self> {
        let folder = hf::locate(name)?;
        let config = hf::LlamaConfig::read(&folder)?;
        let weights = hf::Weights::open(&folder)?.map(Arc::new);
        let mut model = llama::build(&config);
        if let Some(weights) = &weights {
            weights.check(&model.tensors())?;
        }
        model.origin = Some(Origin { folder, config, weights });
        Ok(model)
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
        self.declare(ParameterSpec::new(Role::Matrix, parts, cols.into()))
    }

    /// A norm's weight. It starts from ones, stays in f32 and is spared weight decay.
    pub fn gain(&mut self, name: &str, size: usize) -> Parameter {
        self.declare(ParameterSpec::new(Role::Gain, &[(name, 1.into())], size.into()))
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
        self.parameters.iter().map(|spec| spec.rows().size() * spec.cols.size()).sum()
    }

    /// The name and shape of every tensor, as files have them.
    pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        self.parameters.iter().flat_map(ParameterSpec::tensors).collect()
    }

    fn declare(&mut self, spec: ParameterSpec) -> Parameter {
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

    /// The parameter that holds the tensor `name`.
    pub(crate) fn find(&self, name: &str) -> Result<Parameter> {
        let holds = |&parameter: &Parameter| self.spec(parameter).names().any(|own| own == name);
        let missing = || Error::input(format!("the model has no tensor named {name}"));
        self.all_parameters().find(holds).ok_or_else(missing)
    }

    pub(crate) fn folder(&self) -> Option<&Path> {
        self.origin.as_ref().map(|origin| origin.folder.as_path())
    }

    pub(crate) fn stored_weights(&self) -> Option<&hf::Weights> {
        self.origin.as_ref()?.weights.as_deref()
    }

    /// A parameter's starting values, laid out as a device stores them.
    pub(crate) fn initial_values(&self, parameter: Parameter, seed: u64) -> Result<Vec<f32>> {
        let spec = self.spec(parameter);
        spec.assemble(|name, count| match self.stored_weights() {
            Some(weights) => weights.read(name),
            None => Ok(spec.random_values(name, count, seed)),
        })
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
        Tape::trace(
            kernels,
            (weights, &layer.parameters),
            batch,
            (input, self.width),
            &*layer.forward,
        )
        .map_err(|error| error.within(&layer.name))
    }

    /// Refuses a model that was put together wrongly.
    pub(crate) fn check(&self) -> Result<()> {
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
