//! Qwen3 with experts: some or all of its MLPs are a router and many small MLPs.

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::checks::{ConfigNotices, LargeSize, SmallSize};
use super::decoder::{Block, Decoder, DecoderStyle, Sublayer};
use super::decoder_config::{self, DecoderDefaults};
use super::family::Family;
use super::mlp::{GatedMlp, MlpOptions};
use super::qwen2;
use super::self_attention::{AttentionOptions, SelfAttention};
use crate::autograd::{LayerInput, Tape, Value};
use crate::error::Result;
use crate::kernels::Router;
use crate::model::config::Config;
use crate::model::hf::{JsonFile, UpTo};
use crate::model::{BalanceLoss, ExpertMlp, Model};

pub const FAMILY: Family = Family {
    keys_for_export,
    add_layers,
    ..Family::decoder("qwen3_moe", "Qwen3MoeForCausalLM", read_config)
};

const DEFAULTS: DecoderDefaults = DecoderDefaults {
    hidden_size: 2048,
    intermediate_size: 6144,
    layers: 24,
    kv_heads: Some(4),
    ..qwen2::DEFAULTS
};

#[derive(Deserialize)]
struct ExpertKeys {
    /// Published configs have this spelling, and transformers 5 writes the next.
    num_experts: Option<usize>,
    num_local_experts: Option<usize>,
    num_experts_per_tok: Option<UpTo<{ Router::MOST_CHOSEN }>>,
    moe_intermediate_size: Option<LargeSize>,
    norm_topk_prob: Option<bool>,
    decoder_sparse_step: Option<SmallSize>,
    mlp_only_layers: Option<Vec<i64>>,
    output_router_logits: Option<bool>,
    router_aux_loss_coef: Option<f64>,
}

#[derive(Serialize, Deserialize)]
struct Experts {
    router: Router,
    /// The width of one expert.
    inner: usize,
    /// The layers that have experts.
    layers: Vec<usize>,
}

fn read_config(file: &JsonFile) -> Result<Config> {
    let mut config = decoder_config::read(file, &DEFAULTS)?;
    let mut notices = ConfigNotices::default();
    let keys: ExpertKeys = file.parse()?;
    let experts = read_experts(file, &keys, config.layers, &mut notices)?;
    let weight = keys.router_aux_loss_coef.unwrap_or(0.001);
    let is_balanced =
        keys.output_router_logits == Some(true) && weight != 0.0 && !experts.layers.is_empty();
    let balance_weight = is_balanced.then_some(weight);
    config.notices.extend(notices.0);
    let biases = decoder_config::attention_biases(file)?;
    let windows = vec![qwen2::window(file)?; config.layers];
    Ok(Config { biases, windows, balance_weight, ..config }.with_own(&experts))
}

fn read_experts(
    file: &JsonFile,
    keys: &ExpertKeys,
    layers: usize,
    notices: &mut ConfigNotices,
) -> Result<Experts> {
    let (key, given) = match (keys.num_experts, keys.num_local_experts) {
        (Some(one), Some(other)) if one != other => {
            return Err(file.invalid("num_experts", format!("num_local_experts is {other}")));
        }
        (None, Some(count)) => ("num_local_experts", Some(count)),
        (count, _) => ("num_experts", count),
    };
    let experts = given.unwrap_or_else(|| notices.size_or(key, None::<SmallSize>, 128));
    if experts > Router::MOST_EXPERTS {
        return Err(file.invalid(key, format!("Motley supports at most {}", Router::MOST_EXPERTS)));
    }
    let chosen = notices.size_or("num_experts_per_tok", keys.num_experts_per_tok, 8);
    let inner = notices.size_or("moe_intermediate_size", keys.moe_intermediate_size, 768);

    let step = keys.decoder_sparse_step.map_or(1, UpTo::get);
    let dense = keys.mlp_only_layers.as_deref().unwrap_or_default();
    let has_experts = |index: &usize| {
        experts > 0 && (index + 1).is_multiple_of(step) && !dense.contains(&(*index as i64))
    };
    let layers: Vec<_> = (0..layers).filter(has_experts).collect();
    if !layers.is_empty() && chosen > experts {
        return Err(
            file.invalid("num_experts_per_tok", format!("there are only {experts} experts"))
        );
    }

    Ok(Experts {
        router: Router { experts, chosen, normalizes: keys.norm_topk_prob.unwrap_or(false) },
        inner,
        layers,
    })
}

fn keys_for_export(config: &Config) -> Vec<(&'static str, Json)> {
    let Experts { router, inner, .. } = config.own();
    let mut keys = decoder_config::keys_for_export(config);
    keys.extend([
        ("num_experts_per_tok", router.chosen.into()),
        ("moe_intermediate_size", inner.into()),
    ]);
    keys
}

fn add_layers(model: &mut Model, config: &Config) {
    let Experts { router, inner, layers } = config.own();
    model.balance_loss = config.balance_weight.map(|weight| BalanceLoss { weight, router });
    let attention =
        |block: &mut Block| SelfAttention::new(block, AttentionOptions::with_head_norms(block));
    let experts = |block: &mut Block| {
        let mlp = ExpertMlp::new(block.model, &block.name, router, inner.into());
        block.cost.active_shares.extend(mlp.active_shares());
        mlp
    };
    let mut decoder = Decoder::begin(model, config, DecoderStyle::default());
    for index in 0..config.layers {
        if layers.contains(&index) {
            decoder.add_block(index, attention, experts);
        } else {
            decoder
                .add_block(index, attention, |block| GatedMlp::new(block, MlpOptions::of(config)));
        }
    }
    decoder.finish();
}

impl Sublayer for ExpertMlp {
    fn apply(&self, tape: &mut Tape, input: LayerInput, residual: Option<&Value>) -> Result<Value> {
        let x = &tape.normed(input)?;
        ExpertMlp::apply(self, tape, x, residual)
    }
}
