//! The stock models, under the names that transformers gives their tensors.

use super::Model;
use super::hf::{Config, Family};
use super::linear::Linear;
use super::table::Table;
use crate::autograd::Parameter;
use crate::kernels::{Axis, Function, Heads, Rotary};

/// Adds the layers to a model that has none yet.
pub fn build(model: &mut Model, config: &Config) {
    match config.family {
        Family::Llama | Family::Qwen2 | Family::Qwen3 => llama(model, config),
        Family::Gpt2 => gpt2(model, config),
    }
}

impl Model {
    /// A Llama of 4.5 million parameters with random weights, for a benchmark that needs no file.
    pub(crate) fn small() -> Self {
        let config = Config {
            family: Family::Llama,
            vocab_size: 2048,
            hidden_size: 256,
            intermediate_size: 768,
            layers: 4,
            heads: 4,
            kv_heads: 4,
            head_dim: 64,
            max_positions: 512,
            norm_eps: 1e-5,
            tied: false,
            biases: Default::default(),
            init_std: 0.02,
            pad_token: None,
            end_tokens: Vec::new(),
            rotary_frequencies: (0..32).map(|pair| 1e-4_f32.powf(pair as f32 / 32.0)).collect(),
            notices: Vec::new(),
        };
        Self::without_files(config, None)
    }
}

/// Qwen2 is Llama with biases on the queries, keys and values, and Qwen3 with a norm on each head.
fn llama(model: &mut Model, config: &Config) {
    let Config {
        vocab_size,
        hidden_size: width,
        intermediate_size: inner,
        norm_eps: eps,
        pad_token,
        biases,
        ..
    } = *config;
    let (heads, rotary) = (
        Heads::new(config.heads, config.kv_heads, config.head_dim),
        Rotary::new(config.rotary_frequencies.clone()),
    );

    let table = model.matrix("model.embed_tokens.weight", vocab_size, width);
    model.parameters[table.0].zero_row = pad_token.map(|id| id as usize);
    let table = Table::new(model, table);
    let embedding = table.clone();
    model.input_layer("model.embed_tokens", &table.parameters(), move |tape| {
        embedding.embed(tape, pad_token)
    });

    for layer in (0..config.layers).map(|layer| format!("model.layers.{layer}")) {
        let (first, rotary) = (model.parameters.len(), rotary.clone());
        let linear = |model: &mut Model, parts: &[(&str, Axis)], cols, bias| {
            Linear::new(model, &layer, parts, cols, bias)
        };

        let attention_norm = model.gain(&format!("{layer}.input_layernorm.weight"), width);
        let (q, kv) = (heads.query_axis(), heads.key_axis());
        let qkv = [("self_attn.q_proj", q), ("self_attn.k_proj", kv), ("self_attn.v_proj", kv)];
        let qkv = linear(model, &qkv, width.into(), biases.qkv);
        let head_gain = |kind| {
            model.gain(
                &format!("{layer}.self_attn.{kind}_norm.weight"),
                Axis::heads(1, config.head_dim),
            )
        };
        let head_gains = (config.family == Family::Qwen3).then(|| ["q", "k"].map(head_gain));
        let out = linear(model, &[("self_attn.o_proj", width.into())], q, biases.attention_output);

        let mlp_norm = model.gain(&format!("{layer}.post_attention_layernorm.weight"), width);
        let gate_up = linear(
            model,
            &[("mlp.gate_proj", inner.into()), ("mlp.up_proj", inner.into())],
            width.into(),
            biases.mlp,
        );
        let down = linear(model, &[("mlp.down_proj", width.into())], inner.into(), biases.mlp);

        model.layer(&layer, &since(model, first), move |tape, x| {
            let h = tape.rms_norm(&x, attention_norm, eps)?; // [T, C]
            let mut h = qkv.apply(tape, &h, None)?; // [T, (heads + 2 kv_heads) D]
            if let Some(gains) = head_gains {
                h = tape.head_norms(&h, heads, gains, eps)?;
            }
            let h = tape.attention(&h, heads, Some(&rotary))?; // [T, heads D]
            let x = out.apply(tape, &h, Some(&x))?; // [T, C]

            let h = tape.rms_norm(&x, mlp_norm, eps)?;
            let h = gate_up.apply(tape, &h, None)?; // [T, 2 inner]
            let h = tape.swiglu(&h)?; // [T, inner]
            down.apply(tape, &h, Some(&x))
        });
    }

    let (norm, head) = (model.gain("model.norm.weight", width), head(model, config, table));
    model.output_layer("lm_head", &[vec![norm], head.parameters()].concat(), move |tape, x| {
        let x = tape.rms_norm(&x, norm, eps)?;
        head.cross_entropy(tape, &x)
    });
}

fn gpt2(model: &mut Model, config: &Config) {
    let Config { vocab_size, hidden_size: width, intermediate_size: inner, norm_eps: eps, .. } =
        *config;
    let heads = Heads::new(config.heads, config.heads, config.head_dim);
    let norm = |model: &mut Model, name: &str| {
        (model.gain(&format!("{name}.weight"), width), model.bias(&format!("{name}.bias"), width))
    };

    let table = model.matrix("transformer.wte.weight", vocab_size, width);
    let positions = model.matrix("transformer.wpe.weight", config.max_positions, width);
    let table = Table::new(model, table);
    let embedding = table.clone();
    let parameters = [table.parameters(), vec![positions]].concat();
    model.input_layer("transformer.wte", &parameters, move |tape| {
        let (tokens, places) = (embedding.embed(tape, None)?, tape.embed_positions(positions)?);
        tape.add(&tokens, &places)
    });

    for layer in (0..config.layers).map(|layer| format!("transformer.h.{layer}")) {
        let first = model.parameters.len();
        let linear = |model: &mut Model, name, rows, cols, shrink: f32| {
            let linear = Linear::new(model, &layer, &[(name, rows)], cols, true);
            let spec = &mut model.parameters[linear.matrix.0];
            (spec.transposed, spec.spread) = (true, spec.spread / shrink);
            linear
        };
        // What adds to the residual stream starts smaller, the deeper the model.
        let depth = (2.0 * config.layers as f32).sqrt();
        let attention_norm = norm(model, &format!("{layer}.ln_1"));
        let qkv = linear(model, "attn.c_attn", heads.qkv_axis(), width.into(), 1.0);
        let out = linear(model, "attn.c_proj", width.into(), heads.query_axis(), depth);
        let mlp_norm = norm(model, &format!("{layer}.ln_2"));
        let up = linear(model, "mlp.c_fc", inner.into(), width.into(), 1.0);
        let down = linear(model, "mlp.c_proj", width.into(), inner.into(), depth);

        model.layer(&layer, &since(model, first), move |tape, x| {
            let h = tape.layer_norm(&x, attention_norm.0, attention_norm.1, eps)?;
            let h = qkv.apply(tape, &h, None)?;
            let h = tape.attention(&h, heads, None)?;
            let x = out.apply(tape, &h, Some(&x))?;

            let h = tape.layer_norm(&x, mlp_norm.0, mlp_norm.1, eps)?;
            let h = up.apply(tape, &h, None)?;
            let h = tape.map(&h, Function::GELU);
            down.apply(tape, &h, Some(&x))
        });
    }

    let ((gain, bias), head) = (norm(model, "transformer.ln_f"), head(model, config, table));
    model.output_layer(
        "lm_head",
        &[vec![gain, bias], head.parameters()].concat(),
        move |tape, x| {
            let x = tape.layer_norm(&x, gain, bias, eps)?;
            head.cross_entropy(tape, &x)
        },
    );
}

fn head(model: &mut Model, config: &Config, table: Table) -> Table {
    if config.tied {
        table
    } else {
        let matrix = model.matrix("lm_head.weight", config.vocab_size, config.hidden_size);
        Table::new(model, matrix)
    }
}

/// The parameters declared from the one numbered `first` on.
fn since(model: &Model, first: usize) -> Vec<Parameter> {
    model.all_parameters().skip(first).collect()
}
