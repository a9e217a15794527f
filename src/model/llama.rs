//! Llama, under the names that transformers gives its tensors.

use super::Model;
use super::hf::LlamaConfig;
use crate::kernels::{Heads, Rotary};

pub fn build(config: &LlamaConfig) -> Model {
    let LlamaConfig { vocab_size, hidden_size: width, norm_eps: eps, pad_token, .. } = *config;
    let mut model = Model::new(vocab_size, width);

    let table = model.matrix("model.embed_tokens.weight", vocab_size, width);
    model.parameters[table.0].zero_row = pad_token.map(|id| id as usize);
    model.input_layer("model.embed_tokens", &[table], move |tape| tape.embed(table, pad_token));

    let rotary = Rotary::new(config.rotary_frequencies.clone());
    for layer in 0..config.layers {
        block(&mut model, &format!("model.layers.{layer}"), config, rotary.clone());
    }

    let norm = model.gain("model.norm.weight", width);
    let head = if config.tied { table } else { model.matrix("lm_head.weight", vocab_size, width) };
    model.output_layer("lm_head", &[norm, head], move |tape, x| {
        let x = tape.rms_norm(&x, norm, eps)?;
        tape.cross_entropy(&x, head)
    });

    model.parameters.iter_mut().for_each(|spec| spec.spread = config.init_std);
    model
}

fn block(model: &mut Model, layer: &str, config: &LlamaConfig, rotary: Rotary) {
    let LlamaConfig { hidden_size: width, intermediate_size: inner, norm_eps: eps, .. } = *config;
    let heads = Heads::new(config.heads, config.kv_heads, config.head_dim);
    let name = |part: &str| format!("{layer}.{part}.weight");

    let attention_norm = model.gain(&name("input_layernorm"), width);
    let [q, k, v] = ["q", "k", "v"].map(|part| name(&format!("self_attn.{part}_proj")));
    let qkv = [(&*q, heads.query_axis()), (&*k, heads.key_axis()), (&*v, heads.key_axis())];
    let qkv = model.stack(&qkv, width);
    let out = model.matrix(&name("self_attn.o_proj"), width, heads.query_axis());

    let mlp_norm = model.gain(&name("post_attention_layernorm"), width);
    let [gate, up] = ["mlp.gate_proj", "mlp.up_proj"].map(name);
    let gate_up = model.stack(&[(&gate, inner.into()), (&up, inner.into())], width);
    let down = model.matrix(&name("mlp.down_proj"), width, inner);

    model.layer(layer, &[attention_norm, qkv, out, mlp_norm, gate_up, down], move |tape, x| {
        let h = tape.rms_norm(&x, attention_norm, eps)?; // [T, C]
        let h = tape.linear(&h, qkv)?; // [T, (heads + 2 kv_heads) D]
        let h = tape.attention(&h, heads, &rotary)?; // [T, heads D]
        let x = tape.linear_onto(&h, out, &x)?; // [T, C]

        let h = tape.rms_norm(&x, mlp_norm, eps)?;
        let h = tape.linear(&h, gate_up)?; // [T, 2 inner]
        let h = tape.swiglu(&h)?; // [T, inner]
        tape.linear_onto(&h, down, &x)
    });
}
