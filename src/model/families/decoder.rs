//! The frame that Llama and its descendants share: an embedding, blocks of a token mixer and an MLP
//! with RMS norms around them, and a head. A family chooses the two parts of each block.

use std::sync::Arc;

use crate::autograd::{LayerInput, Parameter, RmsNorm, Tape, TokenWise, Value};
use crate::error::Result;
use crate::kernels::{Axis, Gain, Rotary};
use crate::model::config::Config;
use crate::model::linear::Linear;
use crate::model::token_table::TokenTable;
use crate::model::{LayerCost, Model};

/// A token mixer, such as attention, or an MLP.
pub trait Sublayer: Send + Sync + 'static {
    /// Applies it to `input`, after that one's norm. If there is a `residual`, the result is added to it, in f32.
    fn apply(&self, tape: &mut Tape, input: LayerInput, residual: Option<&Value>) -> Result<Value>;

    /// Whether, as an MLP, it may run on a piece of the tokens at a time.
    fn is_token_wise(&self) -> bool {
        true
    }
}

/// How a family's frame differs from Llama's.
#[derive(Clone, Copy)]
pub struct DecoderStyle {
    pub norm_places: NormPlaces,
    /// Whether every norm multiplies by one plus its weight.
    pub gains_plus_one: bool,
    pub embedding_scale: f32,
    /// The factor on each sublayer's output, before it is added to the residual stream.
    pub residual_scale: f32,
    pub logit_scale: f32,
    /// With a cap, a logit becomes `cap * tanh(logit / cap)`.
    pub logit_cap: Option<f32>,
}

impl Default for DecoderStyle {
    fn default() -> Self {
        Self {
            norm_places: NormPlaces::Before,
            gains_plus_one: false,
            embedding_scale: 1.0,
            residual_scale: 1.0,
            logit_scale: 1.0,
            logit_cap: None,
        }
    }
}

/// Where a sublayer has its norms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormPlaces {
    Before,
    After,
    Both,
}

impl NormPlaces {
    /// transformers' names for the norms before and after the mixer, and before and after the MLP.
    fn modules(self) -> [[Option<&'static str>; 2]; 2] {
        let input = Some("input_layernorm");
        let post_attention = Some("post_attention_layernorm");
        let post_mlp = Some("post_feedforward_layernorm");
        match self {
            Self::Before => [[input, None], [post_attention, None]],
            Self::After => [[None, post_attention], [None, post_mlp]],
            Self::Both => [[input, post_attention], [Some("pre_feedforward_layernorm"), post_mlp]],
        }
    }
}

/// A model that has its embedding, and is getting its blocks.
pub struct Decoder<'a> {
    model: &'a mut Model,
    config: &'a Config,
    style: DecoderStyle,
    embedding: TokenTable,
    rotary: Rotary,
}

/// A block whose parts are declaring their parameters.
pub struct Block<'a> {
    pub model: &'a mut Model,
    pub config: &'a Config,
    pub index: usize,
    /// The start of its modules' names, such as `model.layers.3`.
    pub name: String,
    /// The config's rotary positions. All blocks share them, and so their angles.
    pub rotary: Rotary,
    /// Each part adds what the planner must know about it.
    pub cost: LayerCost,
    style: DecoderStyle,
}

impl<'a> Decoder<'a> {
    pub fn begin(model: &'a mut Model, config: &'a Config, style: DecoderStyle) -> Self {
        let pad_token = config.pad_token;
        let name = format!("{}.embed_tokens", config.body());
        let matrix = model.matrix(&format!("{name}.weight"), config.vocab_size, config.hidden_size);
        model.parameters[matrix.0].zero_row = pad_token.map(|id| id as usize);
        let embedding = TokenTable::new(model, matrix);
        let table = embedding.clone();
        let read_as_padding = config.read_as_padding.clone();
        model.input_layer(&name, &embedding.parameters(), move |tape| {
            let rows = table.embed(tape, pad_token, &read_as_padding)?;
            Ok(tape.scale(rows, style.embedding_scale))
        });
        Self { model, config, style, embedding, rotary: config.rotary.build(config.head_dim) }
    }

    /// Adds block `index`, with the parts that `mixer` and `mlp` declare.
    pub fn add_block<Mixer: Sublayer, Mlp: Sublayer>(
        &mut self,
        index: usize,
        mixer: impl FnOnce(&mut Block) -> Mixer,
        mlp: impl FnOnce(&mut Block) -> Mlp,
    ) {
        let first_parameter = self.model.parameters.len();
        let mut block = Block {
            model: self.model,
            config: self.config,
            index,
            name: format!("{}.layers.{index}", self.config.body()),
            rotary: self.rotary.clone(),
            cost: LayerCost::default(),
            style: self.style,
        };
        let [mixer_norms, mlp_norms] = self.style.norm_places.modules();
        let mixer = Branch::new(&mut block, mixer_norms, mixer);
        let mlp = Branch::new(&mut block, mlp_norms, mlp);
        let Block { name, mut cost, .. } = block;
        let output_scale = self.config.layer_scalars.get(index).copied().unwrap_or(1.0);
        cost.settings.extend((output_scale != 1.0).then(|| "scaled output".into()));
        cost.settings.extend((self.style.residual_scale != 1.0).then(|| "scaled branches".into()));

        let is_token_wise = mlp.sublayer.is_token_wise();
        let end: TokenWise = Arc::new(move |tape, x| {
            let x = mlp.add_to(tape, &x)?;
            Ok(tape.scale(x, output_scale))
        });
        let parameters = self.model.parameters_since(first_parameter);
        self.model.layer_with_cost(&name, &parameters, cost, move |tape, x| {
            let x = mixer.add_to(tape, &x)?;
            if is_token_wise { tape.end_with(x, &end) } else { end(tape, x) }
        });
    }

    /// Adds the last norm and the head.
    pub fn finish(self) {
        let Self { model, config, style, embedding, .. } = self;
        let eps = config.norm_eps;
        let name = format!("{}.norm.weight", config.body());
        let gain = declare_gain(model, style, &name, config.hidden_size.into());
        let head = TokenTable::head(model, config, embedding);
        let parameters = [Vec::from_iter(gain.weight().copied()), head.parameters()].concat();
        model.output_layer("lm_head", &parameters, move |tape, x| {
            let x = tape.rms_norm_with(&x, gain, eps, None)?;
            let x = tape.scale(x, style.logit_scale);
            head.cross_entropy(tape, &x, style.logit_cap)
        });
        let settings = format!("{:?}", (style.logit_scale != 1.0, style.logit_cap.is_some()));
        model.layers.last_mut().expect("it was just added").cost.settings.push(settings);
    }
}

impl Block<'_> {
    /// The axis of the residual stream.
    pub fn width(&self) -> Axis {
        self.config.hidden_size.into()
    }

    /// Declares the modules `parts` of this block, which read the same input.
    pub fn linear(&mut self, parts: &[(&str, Axis)], cols: Axis, bias: bool) -> Linear {
        Linear::new(self.model, &self.name, parts, cols, bias)
    }

    /// Declares the weight of this block's norm `module`, in the family's style.
    pub fn gain(&mut self, module: &str, size: Axis) -> Gain<Parameter> {
        declare_gain(self.model, self.style, &format!("{}.{module}.weight", self.name), size)
    }
}

fn declare_gain(model: &mut Model, style: DecoderStyle, name: &str, size: Axis) -> Gain<Parameter> {
    if style.gains_plus_one {
        // Such a weight starts from zeros, like a bias.
        Gain::PlusOne(model.bias(name, size))
    } else {
        Gain::Plain(model.gain(name, size))
    }
}

/// A sublayer with its norms.
struct Branch<S> {
    before: Option<Gain<Parameter>>,
    sublayer: S,
    after: Option<Gain<Parameter>>,
    eps: f32,
    scale: f32,
}

impl<S: Sublayer> Branch<S> {
    fn new(
        block: &mut Block,
        [before, after]: [Option<&str>; 2],
        sublayer: impl FnOnce(&mut Block) -> S,
    ) -> Self {
        Self {
            before: before.map(|module| block.gain(module, block.width())),
            sublayer: sublayer(block),
            after: after.map(|module| block.gain(module, block.width())),
            eps: block.config.norm_eps,
            scale: block.style.residual_scale,
        }
    }

    /// The residual stream `x` plus this branch's output.
    fn add_to(&self, tape: &mut Tape, x: &Value) -> Result<Value> {
        let input = LayerInput { x, norm: self.before.map(|gain| RmsNorm { gain, eps: self.eps }) };
        // Unless the output is scaled, the last operation adds the stream while it stores its result.
        let residual = (self.scale == 1.0).then_some(x);
        let output = match self.after {
            Some(gain) => {
                let output = self.sublayer.apply(tape, input, None)?;
                tape.rms_norm_with(&output, gain, self.eps, residual)?
            }
            None => self.sublayer.apply(tape, input, residual)?,
        };
        if residual.is_some() { Ok(output) } else { tape.add_scaled(x, self.scale, &output) }
    }
}
