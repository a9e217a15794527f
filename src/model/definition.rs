//! A model's parameters and layers, and the calls that put them together.

use std::collections::{BTreeSet, HashSet};
use std::sync::{Arc, Mutex};

use super::balance_loss::BalanceLoss;
use super::cost::LayerCost;
use super::hf;
use super::objective::{Objective, PairObjective};
use super::origin::{LoraAdapter, Origin};
use super::parameter::{ParameterSpec, Role};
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
    pub cost: LayerCost,
    forward: Arc<Forward>,
}

impl Layer {
    /// A layer in the middle of a model, which takes rows and gives rows.
    fn new(name: &str, parameters: &[Parameter], forward: Arc<Forward>) -> Self {
        let mut parameters = parameters.to_vec();
        parameters.sort();
        parameters.dedup();
        Self {
            name: name.into(),
            parameters,
            has_input: true,
            has_output: true,
            cost: LayerCost::default(),
            forward,
        }
    }
}

/// What a trainer must know about the data that has been opened for a model.
#[derive(Clone, Default)]
pub(crate) struct DataNeeds {
    /// The number of ids in the longest example.
    pub longest_example: usize,
    /// The tokens in the data whose rows the base model has never trained, so that an adapter must.
    pub untrained_tokens: BTreeSet<u32>,
    /// Whether the examples are preference pairs.
    pub has_pairs: bool,
}

/// The names that belong to a stock model's embedding or head.
#[derive(Clone)]
pub struct TableNames {
    /// The name of its tensor, such as `model.embed_tokens.weight`.
    pub tensor: String,
    /// The last part of its module's name, such as `embed_tokens`.
    pub kind: String,
    /// The name of the tensor that holds the rows which an adapter trains.
    pub rows: String,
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
    /// None for a model of the user's own.
    pub(crate) origin: Option<Origin>,
    /// If there is an adapter, all parameters but the adapter's are frozen.
    pub(crate) adapter: Option<LoraAdapter>,
    /// The linear layers that an adapter could change.
    pub(super) modules: Vec<String>,
    /// The embedding, and the head unless it is tied.
    pub(super) tables: Vec<TableNames>,
    /// This is shared with the model's clones and locked, because data is opened with only a shared
    /// reference to the model.
    pub(crate) data_needs: Arc<Mutex<DataNeeds>>,
    /// What a model of the user's own starts from, if not from random numbers.
    pub(super) own_weights: Option<Arc<hf::StoredWeights>>,
    /// How many tokens its MLPs take at a time, where memory is too short for all. None if its
    /// layers cannot run in pieces.
    pub(crate) piece_tokens: Option<usize>,
    /// What training adds to the loss of each batch, for the routers of its experts.
    pub(crate) balance_loss: Option<BalanceLoss>,
    /// Its loss on preference pairs. Without one it is trained on the next token.
    pub(crate) objective: Option<PairObjective>,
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
            piece_tokens: None,
            balance_loss: None,
            objective: None,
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

    /// A bias vector. It starts from zeros, stays in f32 and is spared weight decay.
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
        let forward = move |tape: &mut Tape, _: Option<Value>| forward(tape).map(Some);
        self.layers
            .push(Layer { has_input: false, ..Layer::new(name, parameters, Arc::new(forward)) });
    }

    /// Adds a layer. `forward` may use any of `parameters`, or leave some out.
    pub fn layer(
        &mut self,
        name: &str,
        parameters: &[Parameter],
        forward: impl Fn(&mut Tape, Value) -> Result<Value> + Send + Sync + 'static,
    ) {
        // Nothing says what the closure does, so estimates take it for a block with attention.
        self.layer_with_cost(
            name,
            parameters,
            LayerCost::of_attention(self.width.stored()),
            forward,
        );
    }

    pub(super) fn layer_with_cost(
        &mut self,
        name: &str,
        parameters: &[Parameter],
        cost: LayerCost,
        forward: impl Fn(&mut Tape, Value) -> Result<Value> + Send + Sync + 'static,
    ) {
        let forward =
            move |tape: &mut Tape, x: Option<Value>| x.map(|x| forward(tape, x)).transpose();
        self.layers.push(Layer { cost, ..Layer::new(name, parameters, Arc::new(forward)) });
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
        self.layers
            .push(Layer { has_output: false, ..Layer::new(name, parameters, Arc::new(forward)) });
    }

    /// Has the model trained on [preference pairs](crate::Example::pair), with a loss of your own.
    /// That is code, so the job stays on this host.
    pub fn with_objective(self, objective: impl Objective + 'static) -> Self {
        Self { objective: Some(PairObjective::Own(Arc::new(objective))), ..self }
    }

    /// For evaluation: its weights then get no gradient and no optimizer state. An adapter stays as it
    /// is, since being trainable is what tells it from its base.
    pub(crate) fn frozen(mut self) -> Self {
        if self.adapter.is_none() {
            self.parameters.iter_mut().for_each(|spec| spec.frozen = true);
        }
        self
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

    pub(super) fn declare(&mut self, mut spec: ParameterSpec) -> Parameter {
        spec.init_std = self.origin.as_ref().map_or(spec.init_std, |origin| origin.config.init_std);
        spec.frozen = self.adapter.is_some();
        self.parameters.push(spec);
        Parameter(self.parameters.len() - 1)
    }

    /// Sizes the pieces of its MLPs, whose widest tensor has `numbers` for each token. That follows
    /// from the shape alone, so sums have the same order on every device.
    pub(super) fn set_widest_row(&mut self, numbers: usize) {
        const PIECE_NUMBERS: usize = 64 << 20;
        let tokens = 1 << (PIECE_NUMBERS / numbers).clamp(1024, 8192).ilog2();
        self.piece_tokens = Some(self.piece_tokens.map_or(tokens, |other| other.min(tokens)));
    }

    /// The parameters that were declared after the first `count`.
    pub(super) fn parameters_since(&self, count: usize) -> Vec<Parameter> {
        self.all_parameters().skip(count).collect()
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

    pub(crate) fn folder(&self) -> Option<&hf::ModelFolder> {
        self.origin.as_ref().map(|origin| &origin.folder)
    }

    pub(crate) fn companions(&self) -> Option<&hf::Companions> {
        self.origin.as_ref().map(|origin| &*origin.companions)
    }

    /// The weights that the model was opened with. With an adapter, they are those of its base.
    pub(crate) fn stored_weights(&self) -> Option<&hf::StoredWeights> {
        self.origin.as_ref().map_or(&self.own_weights, |origin| &origin.weights).as_deref()
    }

    /// What the user should be told once.
    pub(crate) fn notices(&self) -> impl Iterator<Item = &String> {
        self.origin.iter().flat_map(|origin| &origin.config.notices)
    }

    /// The number of positions that the model was made for.
    pub(crate) fn most_positions(&self) -> usize {
        self.origin.as_ref().map_or(usize::MAX, |origin| origin.config.max_positions)
    }

    /// How many sequences go through it for one example.
    pub(crate) fn sequences_per_example(&self) -> usize {
        if self.objective.is_some() { 2 } else { 1 }
    }

    /// The share of its adapter's inputs that training drops.
    pub(crate) fn lora_dropout(&self) -> f64 {
        self.adapter.as_ref().map_or(0.0, |adapter| adapter.config.dropout)
    }

    /// Runs one layer's forward pass, and records what its backward pass needs.
    pub(crate) fn forward(
        &self,
        layer: usize,
        kernels: &mut Kernels,
        weights: &Weights,
        batch: &mut Batch,
        input: Option<Tensor>,
    ) -> Result<Traced> {
        let layer = &self.layers[layer];
        batch.holds_pairs = self.objective.is_some();
        batch.use_dropout(kernels, self.lora_dropout());
        let forward = &*layer.forward;
        let traced =
            Tape::trace(kernels, weights, &layer.parameters, batch, input, self.width, forward)
                .map_err(|error| error.within(&layer.name))?;
        let scores_pairs = batch.holds_pairs && !batch.is_recomputed && traced.logits.is_none();
        if scores_pairs && traced.pair_stats.len() != usize::from(!layer.has_output) {
            let rule =
                "for preference pairs, only the output layer calls `cross_entropy`, and once";
            return Err(Error::input(rule).within(&layer.name));
        }
        Ok(traced)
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
            layer.has_input == (at > 0) && layer.has_output == (at < last)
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
