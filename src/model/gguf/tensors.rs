//! GGUF's names for tensors, and transformers' names for the same.

use super::architecture::LLAMA;
use crate::model::hf::interleaved_row;

pub const EMBEDDING: &str = "token_embd.weight";
pub const HEAD: &str = "output.weight";

const OUTER_MODULES: [(&str, &str); 3] =
    [("token_embd", "model.embed_tokens"), ("output_norm", "model.norm"), ("output", "lm_head")];

const LAYER_MODULES: [(&str, &str); 11] = [
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_output", "self_attn.o_proj"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
];

/// From `blk.0.attn_q.weight` to `model.layers.0.self_attn.q_proj.weight`.
pub fn transformers_name(gguf_name: &str) -> Option<String> {
    translate(gguf_name, ("blk.", "model.layers."), |pair| pair)
}

/// The reverse of [`transformers_name`].
pub fn gguf_name(transformers_name: &str) -> Option<String> {
    translate(transformers_name, ("model.layers.", "blk."), |(gguf, other)| (other, gguf))
}

type Renaming = (&'static str, &'static str);

/// `layers` renames what stands before a layer's number, and `orient` turns the tables' pairs.
fn translate(name: &str, layers: Renaming, orient: fn(Renaming) -> Renaming) -> Option<String> {
    let renamed = |table: &[Renaming], module: &str| {
        table.iter().copied().map(orient).find(|(from, _)| *from == module).map(|(_, to)| to)
    };
    let (module, kind) = name.rsplit_once('.')?;
    let Some(in_layer) = module.strip_prefix(layers.0) else {
        return Some(format!("{}.{kind}", renamed(&OUTER_MODULES, module)?));
    };
    let (layer, module) = in_layer.split_once('.')?;
    Some(format!("{}{layer}.{}.{kind}", layers.1, renamed(&LAYER_MODULES, module)?))
}

/// Whether a tensor's rows are in the order of [`interleaved_row`].
pub fn has_interleaved_rows(architecture: &str, gguf_name: &str) -> bool {
    architecture == LLAMA && [".attn_q.", ".attn_k."].iter().any(|part| gguf_name.contains(part))
}

/// Puts the rows of whole heads into the order of [`interleaved_row`].
pub fn interleave(values: &[f32], row_len: usize, head_dim: usize) -> Vec<f32> {
    let mut stored = vec![0.0; values.len()];
    for (row, values) in values.chunks(row_len).enumerate() {
        stored[interleaved_row(row, head_dim) * row_len..][..row_len].copy_from_slice(values);
    }
    stored
}
