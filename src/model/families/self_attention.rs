//! Grouped-query attention as the token mixer of a decoder's block.

use super::decoder::{Block, Sublayer};
use crate::autograd::{HeadNorms, LayerInput, Tape, Value};
use crate::error::Result;
use crate::kernels::{Attention, Axis, Heads, Rotary};
use crate::model::Mixing;
use crate::model::linear::Linear;

#[derive(Clone)]
pub struct AttentionOptions {
    pub heads: Heads,
    pub window: Option<usize>,
    /// The factor on scores. None means one over the root of a head's size.
    pub scale: Option<f32>,
    pub rotary: Option<Rotary>,
    pub projections: Projections,
    /// The RMS norms that queries and keys get before they are rotated.
    pub qk_norms: Option<NormSpan>,
    /// Whether each head's values then get one too, which has no weight.
    pub has_value_norm: bool,
}

/// The matrices that make queries, keys and values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Projections {
    Separate,
    /// Files hold the three as one, `qkv_proj`.
    Fused,
    /// The values are the keys, before their norm. This needs `qk_norms`.
    ValuesFromKeys,
    /// In `q_proj` each head is followed by a gate, whose sigmoid multiplies that head's output.
    Gated,
}

/// What one norm of queries or keys covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormSpan {
    Head,
    AllHeads,
}

impl AttentionOptions {
    /// Llama's attention, with the heads, the window and the rotary positions that the config gives
    /// this block.
    pub fn of(block: &Block) -> Self {
        let config = block.config;
        Self {
            heads: Heads::new(config.heads, config.kv_heads, config.head_dim),
            window: config.window(block.index),
            scale: None,
            rotary: Some(block.rotary.clone()),
            projections: Projections::Separate,
            qk_norms: None,
            has_value_norm: false,
        }
    }

    /// The same with a norm on each head's queries and keys, as Qwen3 has it.
    pub fn with_head_norms(block: &Block) -> Self {
        Self { qk_norms: Some(NormSpan::Head), ..Self::of(block) }
    }

    /// For a family whose config holds the rotary positions of its sliding layers: the others take
    /// `rotary`.
    pub fn rotated_if_full(self, rotary: &Rotary) -> Self {
        if self.window.is_some() { self } else { Self { rotary: Some(rotary.clone()), ..self } }
    }
}

pub struct SelfAttention {
    qkv: Linear,
    is_gated: bool,
    norms: Option<HeadNorms>,
    attention: Attention,
    rotary: Option<Rotary>,
    out: Linear,
}

impl SelfAttention {
    pub fn new(block: &mut Block, options: AttentionOptions) -> Self {
        let AttentionOptions { heads, window, projections, rotary, .. } = options;
        let biases = block.config.biases;
        let width = block.width();
        let q = heads.query_axis();
        let kv = heads.key_axis();
        let is_gated = projections == Projections::Gated;
        let q_rows = if is_gated { q.then(q).expect("equal axes") } else { q };
        let separate =
            [("self_attn.q_proj", q_rows), ("self_attn.k_proj", kv), ("self_attn.v_proj", kv)];
        let parts = match projections {
            Projections::Separate | Projections::Gated => &separate[..],
            Projections::Fused => &[("self_attn.qkv_proj", heads.qkv_axis())],
            Projections::ValuesFromKeys => &separate[..2],
        };
        let qkv = block.linear(parts, width, biases.qkv);
        let norms = options.qk_norms.map(|span| {
            let size = |all| if span == NormSpan::Head { Axis::heads(1, heads.dim) } else { all };
            HeadNorms {
                queries: block.gain("self_attn.q_norm", size(q)),
                keys: block.gain("self_attn.k_norm", size(kv)),
                has_value_norm: options.has_value_norm,
                values_from_keys: projections == Projections::ValuesFromKeys,
                eps: block.config.norm_eps,
            }
        });
        let out = block.linear(&[("self_attn.o_proj", width)], q, biases.attention_output);

        block.cost.mixing = Mixing::Attention { width: q.size(), window };
        block.cost.settings.push(format!("{heads:?}, rotary: {}", rotary.is_some()));
        let attention = Attention::from(heads).with_window(window);
        let attention = options.scale.map_or(attention, |scale| attention.with_scale(scale));
        Self { qkv, is_gated, norms, attention, rotary, out }
    }
}

impl Sublayer for SelfAttention {
    fn apply(&self, tape: &mut Tape, input: LayerInput, residual: Option<&Value>) -> Result<Value> {
        let mut h = self.qkv.apply_fused(tape, input, None)?;
        let mut gates = None;
        if self.is_gated {
            let [qkv, own] = tape.split_query_gates(&h, self.attention.heads)?;
            h = qkv;
            gates = Some(own);
        }
        if let Some(norms) = self.norms {
            h = tape.head_norms(&h, self.attention.heads, norms)?;
        }
        h = tape.attention(&h, self.attention, self.rotary.as_ref())?;
        if let Some(gates) = gates {
            h = tape.sigmoid_gate(&h, &gates)?;
        }
        self.out.apply(tape, &h, residual)
    }
}
