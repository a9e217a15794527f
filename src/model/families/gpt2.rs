//! GPT-2 and DistilGPT2: learned positions, layer norms, GELU, and matrices stored transposed.

use serde::Deserialize;

use super::checks::{self, ConfigNotices, LargeSize, PositionCount, SmallSize};
use super::family::Family;
use super::{layer_types, quantization};
use crate::autograd::{Parameter, Tape, Value};
use crate::error::Result;
use crate::kernels::{Axis, Function, Heads};
use crate::model::Model;
use crate::model::config::{Biases, Config};
use crate::model::hf::{JsonFile, Positive, UpTo};
use crate::model::linear::Linear;
use crate::model::token_table::TokenTable;

pub const FAMILY: Family = Family {
    model_type: "gpt2",
    architecture: "GPT2LMHeadModel",
    older_architecture: None,
    default_end_token: Some(50_256),
    layer_types: &[layer_types::FULL],
    read_config,
    keys_for_export,
    add_layers,
};

const USUAL_SCALE: &str = "Motley runs GPT-2 only with the usual scale on its scores";
const DEFAULT_NORM_EPS: f64 = 1e-5;
const DEFAULT_DROPOUT: f64 = 0.1;

#[derive(Deserialize)]
struct Gpt2Keys {
    vocab_size: Option<LargeSize>,
    n_embd: Option<LargeSize>,
    n_inner: Option<LargeSize>,
    n_layer: Option<SmallSize>,
    n_head: Option<SmallSize>,
    n_positions: Option<PositionCount>,
    layer_norm_epsilon: Option<Positive>,
    tie_word_embeddings: Option<bool>,
    activation_function: Option<String>,
    scale_attn_weights: Option<bool>,
    scale_attn_by_inverse_layer_idx: Option<bool>,
    resid_pdrop: Option<f64>,
    embd_pdrop: Option<f64>,
    attn_pdrop: Option<f64>,
}

fn read_config(file: &JsonFile) -> Result<Config> {
    // bitsandbytes transposes GPT-2's matrices before it quantises them.
    if quantization::is_nf4(file)? {
        return Err(file.refusal("Motley reads no GPT-2 in NF4; use the original model"));
    }
    let keys: Gpt2Keys = file.parse()?;
    let mut notices = ConfigNotices::default();
    let vocab_size = notices.size_or("vocab_size", keys.vocab_size, 50_257);
    let hidden_size = notices.size_or("n_embd", keys.n_embd, 768);
    let layers = notices.size_or("n_layer", keys.n_layer, 12);
    let heads = notices.size_or("n_head", keys.n_head, 12);
    let max_positions = keys.n_positions.map_or(1024, UpTo::get);
    notices.note_dropout(&[
        ("resid_pdrop", keys.resid_pdrop.unwrap_or(DEFAULT_DROPOUT)),
        ("embd_pdrop", keys.embd_pdrop.unwrap_or(DEFAULT_DROPOUT)),
        ("attn_pdrop", keys.attn_pdrop.unwrap_or(DEFAULT_DROPOUT)),
    ]);

    checks::require_heads_divide_width(file, hidden_size, heads)?;
    checks::require_even_head_dim(file, hidden_size / heads)?;
    checks::refuse_sliding_window(file, max_positions)?;
    refuse_unsupported(file, &keys)?;

    Ok(Config {
        vocab_size,
        hidden_size,
        intermediate_size: keys.n_inner.map_or(4 * hidden_size, UpTo::get),
        layers,
        heads,
        kv_heads: heads,
        head_dim: hidden_size / heads,
        max_positions,
        has_learned_positions: true,
        norm_eps: keys.layer_norm_epsilon.map_or(DEFAULT_NORM_EPS, Positive::get) as f32,
        tied: keys.tie_word_embeddings.unwrap_or(true),
        biases: Biases { qkv: true, attention_output: true, mlp: true },
        notices: notices.0,
        ..Config::default()
    })
}

fn refuse_unsupported(file: &JsonFile, keys: &Gpt2Keys) -> Result<()> {
    let activation = keys.activation_function.as_deref();
    let spellings = ["gelu_new", "gelu_pytorch_tanh"];
    checks::require_activation(file, "activation_function", activation, &spellings)?;

    if keys.scale_attn_weights == Some(false) {
        return Err(file.invalid("scale_attn_weights", USUAL_SCALE));
    }
    if keys.scale_attn_by_inverse_layer_idx == Some(true) {
        return Err(file.invalid("scale_attn_by_inverse_layer_idx", USUAL_SCALE));
    }

    // transformers lets Llama's names win over GPT-2's own, so they must not say anything else.
    for (alias, own) in [
        ("hidden_size", "n_embd"),
        ("num_hidden_layers", "n_layer"),
        ("num_attention_heads", "n_head"),
        ("max_position_embeddings", "n_positions"),
    ] {
        let given = file.fields.get(alias).filter(|value| !value.is_null());
        if given.is_some() && given != file.fields.get(own) {
            return Err(file.invalid(alias, format!("GPT-2 calls it {own}")));
        }
    }
    Ok(())
}

fn keys_for_export(config: &Config) -> Vec<(&'static str, serde_json::Value)> {
    vec![
        ("vocab_size", config.vocab_size.into()),
        ("n_embd", config.hidden_size.into()),
        ("n_layer", config.layers.into()),
        ("n_head", config.heads.into()),
        ("n_positions", config.max_positions.into()),
        ("layer_norm_epsilon", DEFAULT_NORM_EPS.into()),
        ("n_ctx", config.max_positions.into()),
    ]
}

fn add_layers(model: &mut Model, config: &Config) {
    let width = config.hidden_size;
    let matrix = model.matrix("transformer.wte.weight", config.vocab_size, width);
    let positions = model.matrix("transformer.wpe.weight", config.max_positions, width);
    let table = TokenTable::new(model, matrix);
    let embedding = table.clone();
    let parameters = [table.parameters(), vec![positions]].concat();
    model.input_layer("transformer.wte", &parameters, move |tape| {
        let of_tokens = embedding.embed(tape, None, &[])?;
        let of_positions = tape.embed_positions(positions)?;
        tape.add(&of_tokens, &of_positions)
    });

    for index in 0..config.layers {
        add_block(model, config, &format!("transformer.h.{index}"));
    }

    let norm = LayerNorm::new(model, config, "transformer.ln_f");
    let head = TokenTable::head(model, config, table);
    let parameters = [vec![norm.gain, norm.bias], head.parameters()].concat();
    model.output_layer("lm_head", &parameters, move |tape, x| {
        let x = norm.apply(tape, &x)?;
        head.cross_entropy(tape, &x, None)
    });
}

/// Adds one block of attention and MLP, as the layer `name`.
fn add_block(model: &mut Model, config: &Config, name: &str) {
    let width = Axis::from(config.hidden_size);
    let inner = Axis::from(config.intermediate_size);
    let heads = Heads::new(config.heads, config.heads, config.head_dim);
    let first_parameter = model.parameters.len();
    let linear = |model: &mut Model, module, rows, cols, shrink: f32| {
        let linear = Linear::new(model, name, &[(module, rows)], cols, true);
        let spec = &mut model.parameters[linear.matrix.0];
        spec.transposed = true;
        spec.init_std /= shrink;
        linear
    };
    // The matrices that add to the residual stream start smaller, the deeper the model is.
    let residual_shrink = (2.0 * config.layers as f32).sqrt();

    let attention_norm = LayerNorm::new(model, config, &format!("{name}.ln_1"));
    let qkv = linear(model, "attn.c_attn", heads.qkv_axis(), width, 1.0);
    let out = linear(model, "attn.c_proj", width, heads.query_axis(), residual_shrink);
    let mlp_norm = LayerNorm::new(model, config, &format!("{name}.ln_2"));
    let up = linear(model, "mlp.c_fc", inner, width, 1.0);
    let down = linear(model, "mlp.c_proj", width, inner, residual_shrink);

    model.layer(name, &model.parameters_since(first_parameter), move |tape, x| {
        let h = attention_norm.apply(tape, &x)?;
        let h = qkv.apply(tape, &h, None)?;
        let h = tape.attention(&h, heads, None)?;
        let x = out.apply(tape, &h, Some(&x))?;

        let h = mlp_norm.apply(tape, &x)?;
        let h = up.apply(tape, &h, None)?;
        let h = tape.map(&h, Function::GELU);
        down.apply(tape, &h, Some(&x))
    });
}

struct LayerNorm {
    gain: Parameter,
    bias: Parameter,
    eps: f32,
}

impl LayerNorm {
    fn new(model: &mut Model, config: &Config, name: &str) -> Self {
        Self {
            gain: model.gain(&format!("{name}.weight"), config.hidden_size),
            bias: model.bias(&format!("{name}.bias"), config.hidden_size),
            eps: config.norm_eps,
        }
    }

    fn apply(&self, tape: &mut Tape, x: &Value) -> Result<Value> {
        tape.layer_norm(x, self.gain, self.bias, self.eps)
    }
}
