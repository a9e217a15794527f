//! The layers that Llama and its variants share: RMS norms, rotary grouped-query attention and
//! SwiGLU.

use std::sync::Arc;

use crate::autograd::TokenWise;
use crate::kernels::{Axis, Heads, Rotary};
use crate::model::Model;
use crate::model::config::Config;
use crate::model::linear::Linear;
use crate::model::token_table::TokenTable;

/// How a family's layers differ from Llama's, beyond what its config says.
#[derive(Clone, Copy, Default)]
pub struct DecoderOptions {
    /// Whether each head's queries and keys get an RMS norm before they are rotated.
    pub head_norms: bool,
}

pub fn add_layers(model: &mut Model, config: &Config, options: DecoderOptions) {
    let Config { vocab_size, hidden_size: width, norm_eps: eps, pad_token, .. } = *config;

    let matrix = model.matrix("model.embed_tokens.weight", vocab_size, width);
    model.parameters[matrix.0].zero_row = pad_token.map(|id| id as usize);
    let table = TokenTable::new(model, matrix);
    let embedding = table.clone();
    model.input_layer("model.embed_tokens", &table.parameters(), move |tape| {
        embedding.embed(tape, pad_token)
    });

    let rotary = Rotary::new(config.rotary_frequencies.clone());
    for index in 0..config.layers {
        add_block(model, config, options, &format!("model.layers.{index}"), rotary.clone());
    }

    let norm = model.gain("model.norm.weight", width);
    let head = TokenTable::head(model, config, table);
    model.output_layer("lm_head", &[vec![norm], head.parameters()].concat(), move |tape, x| {
        let x = tape.rms_norm(&x, norm, eps)?;
        head.cross_entropy(tape, &x)
    });
}

/// Adds one block of attention and MLP, as the layer `name`.
fn add_block(
    model: &mut Model,
    config: &Config,
    options: DecoderOptions,
    name: &str,
    rotary: Rotary,
) {
    let Config { norm_eps: eps, biases, .. } = *config;
    let width = Axis::from(config.hidden_size);
    let inner = Axis::from(config.intermediate_size);
    let heads = Heads::new(config.heads, config.kv_heads, config.head_dim);
    let q = heads.query_axis();
    let kv = heads.key_axis();
    let first_parameter = model.parameters.len();

    let attention_norm = model.gain(&format!("{name}.input_layernorm.weight"), width);
    let qkv = [("self_attn.q_proj", q), ("self_attn.k_proj", kv), ("self_attn.v_proj", kv)];
    let qkv = Linear::new(model, name, &qkv, width, biases.qkv);
    let head_gain = |kind| {
        model.gain(&format!("{name}.self_attn.{kind}_norm.weight"), Axis::heads(1, config.head_dim))
    };
    let head_gains = options.head_norms.then(|| ["q", "k"].map(head_gain));
    let out = Linear::new(model, name, &[("self_attn.o_proj", width)], q, biases.attention_output);

    let mlp_norm = model.gain(&format!("{name}.post_attention_layernorm.weight"), width);
    let gate_up = [("mlp.gate_proj", inner), ("mlp.up_proj", inner)];
    let gate_up = Linear::new(model, name, &gate_up, width, biases.mlp);
    let down = Linear::new(model, name, &[("mlp.down_proj", width)], inner, biases.mlp);

    // In the shapes below, T is the number of tokens, C the width and D the width of a head.
    let mlp: TokenWise = Arc::new(move |tape, x| {
        let h = tape.rms_norm(&x, mlp_norm, eps)?; // [T, C]
        let h = gate_up.apply(tape, &h, None)?; // [T, 2 inner]
        let h = tape.swiglu(&h)?; // [T, inner]
        down.apply(tape, &h, Some(&x))
    });
    model.set_widest_row(2 * inner.stored());
    model.layer(name, &model.parameters_since(first_parameter), move |tape, x| {
        let h = tape.rms_norm(&x, attention_norm, eps)?; // [T, C]
        let mut h = qkv.apply(tape, &h, None)?; // [T, (heads + 2 kv_heads) D]
        if let Some(gains) = head_gains {
            h = tape.head_norms(&h, heads, gains, eps)?;
        }
        let h = tape.attention(&h, heads, Some(&rotary))?; // [T, heads D]
        let x = out.apply(tape, &h, Some(&x))?; // [T, C]
        tape.end_with(x, &mlp)
    });
}
