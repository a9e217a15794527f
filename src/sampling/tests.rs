use std::ops::Range;
use std::path::Path;
use std::sync::atomic::AtomicBool;

use serde_json::{Value, json};

use super::plan::{ContextRange, Plan, Room, Wishes};
use crate::config::{Precision, Switch};
use crate::error::{ErrorKind, Result};
use crate::gpu::{DeviceInfo, Dtype, vendor};
use crate::kernels::testing::plain_kernels;
use crate::kernels::{Kernels, TextLimits};
use crate::model::{Generator, MemoryNeeds, Model, Sampling, WeightStorage, WeightWidth};
use crate::quant::Quantize;

const GIB: u64 = 1 << 30;

fn fixture(name: &str) -> Model {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name);
    let base = folder.with_file_name(name.trim_end_matches("-lora")).join("model");
    let model = Model::open(base.to_str().unwrap()).unwrap();
    if name.ends_with("-lora") {
        model.with_adapter(folder.join("adapter")).unwrap()
    } else {
        model
    }
}

fn resident(width: WeightWidth) -> WeightStorage {
    WeightStorage { width, offloaded: Default::default() }
}

/// A stage starts at the first layer, and at each of `cuts`.
fn load<'a>(
    model: &'a Model,
    cuts: &[usize],
    storage: &WeightStorage,
    piece: usize,
) -> Generator<'a> {
    let ends: Vec<_> = [&[0], cuts, &[model.layers.len()]].concat();
    let stage = |ends: &[usize]| -> (Kernels, Range<usize>) {
        (plain_kernels(Dtype::F32), ends[0]..ends[1])
    };
    let limits = TextLimits { context: model.longest_context().min(60), piece };
    Generator::load(model, ends.windows(2).map(stage).collect(), storage, limits, Sampling::GREEDY)
        .unwrap()
}

/// Greedy decoding on two stages gives the tokens that a fixture expects, with weights in `dtype`.
pub fn assert_greedy(model: &Model, expected: &Value, dtype: Dtype) {
    let ids = |key: &str| serde_json::from_value::<Vec<u32>>(expected[key].clone()).unwrap();
    let width = if dtype == Dtype::F32 { WeightWidth::Wide } else { WeightWidth::Narrow };
    let mut generator = load(model, &[2], &resident(width), 5);
    let mut next =
        |text: &[u32]| generator.next_token(text, usize::MAX, &AtomicBool::new(false)).unwrap();
    // All that is kept of another text must be forgotten.
    next(&ids("greedy"));
    let mut text = ids("prompt");
    for right in ids("greedy") {
        assert_eq!(next(&text), Some(right));
        text.push(right);
    }
}

fn text(model: &Model, length: usize, seed: usize) -> Vec<u32> {
    (0..length).map(|at| ((at * at + 7 * at + seed) % model.vocabulary) as u32).collect()
}

fn logits(generator: &mut Generator, text: &[u32]) -> Vec<f32> {
    generator.logits(text, &AtomicBool::new(false)).unwrap().unwrap()
}

/// The logits of one pass over the whole text, which takes the kernels of training.
fn in_one_pass(model: &Model, text: &[u32]) -> Vec<f32> {
    logits(&mut load(model, &[], &resident(WeightWidth::Wide), text.len()), text)
}

#[track_caller]
fn assert_close(found: &[f32], right: &[f32], tolerance: f32) {
    let size = right.iter().fold(0.0_f32, |size, x| size.max(x.abs()));
    let is_close = |(found, right): (&f32, &f32)| (found - right).abs() <= tolerance * size;
    assert!(
        found.len() == right.len() && found.iter().zip(right).all(is_close),
        "{found:?}\n{right:?}"
    );
}

#[test]
fn a_quantised_base_with_an_adapter_gives_the_same_logits_offloaded_in_stages_and_token_by_token() {
    let model = &fixture("qwen3_moe-lora").quantized(Quantize::Nf4).unwrap();
    let text = text(model, 30, 1);
    let offloaded = model.all_parameters().filter(|&own| model.is_base_matrix(own)).collect();
    let storage = WeightStorage { width: WeightWidth::AsStored, offloaded };
    let right = in_one_pass(model, &text);
    for piece in [1, 24] {
        assert_close(&logits(&mut load(model, &[1, 2], &storage, piece), &text), &right, 2e-5);
    }
}

#[test]
fn fused_products_give_the_logits_of_separate_norms_biases_adapters_and_gated_units() {
    for name in ["qwen3-lora", "qwen2", "gemma3_text"] {
        let model = &fixture(name);
        let text = text(model, 9, 1);
        let mut by_token = load(model, &[], &resident(WeightWidth::AsStored), 1);
        assert_close(&logits(&mut by_token, &text), &in_one_pass(model, &text), 2e-5);
    }
}

#[test]
fn longrope_takes_the_frequencies_of_the_whole_text_as_it_grows_and_shrinks() {
    let model = &fixture("phi3");
    let generator = &mut load(model, &[], &resident(WeightWidth::Wide), 5);
    for length in [40, 6, 40] {
        let text = text(model, length, 1);
        assert_close(&logits(generator, &text), &in_one_pass(model, &text), 2e-5);
    }
}

#[test]
fn a_rewritten_text_is_read_again_only_from_where_its_layers_can_go_back_to() {
    // The text changes at 12, then at 20, and then at 4. Caches are saved at 11.
    for (name, reused) in
        [("untied", [12, 20, 4]), ("gemma3_text", [11, 11, 0]), ("qwen3_5_text", [11, 11, 0])]
    {
        let model = &fixture(name);
        let generator = &mut load(model, &[2], &resident(WeightWidth::Wide), 5);
        let mut text = text(model, 44, 1);
        generator.expect_change_after(11);
        logits(generator, &text);
        for (place, reused) in [12, 20, 4].into_iter().zip(reused) {
            text[place] = (text[place] + 1) % model.vocabulary as u32;
            assert_eq!(generator.logits(&text, &AtomicBool::new(true)).unwrap(), None);
            assert_eq!(generator.tokens_held(), reused, "{name}");
            assert_close(&logits(generator, &text), &in_one_pass(model, &text), 5e-5);
        }
    }
}

#[test]
fn a_text_that_outgrows_the_context_goes_on_from_its_latest_half() {
    let model = &fixture("untied");
    let generator = &mut load(model, &[], &resident(WeightWidth::Wide), 16);
    let context = generator.context();
    let text = text(model, context + 2, 1);
    logits(generator, &text[..context]);
    logits(generator, &text[..context + 1]);
    let kept = &text[context + 1 - context / 2..];
    assert_close(&logits(generator, &text), &in_one_pass(model, kept), 2e-5);
}

#[test]
fn weights_and_activations_beyond_f16_survive_sixteen_bits() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/untied/model");
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(source.join("config.json"), folder.path().join("config.json")).unwrap();
    let model = fixture("untied");
    let scaled = |(name, shape): (String, Vec<usize>)| {
        let factors = [("up_proj", 1e7), ("down_proj", 1e-7), ("v_proj", 1e7), ("o_proj", 1e-7)];
        let factor =
            factors.iter().find(|(module, _)| name.contains(module)).map_or(1.0, |own| own.1);
        let values = model.initial_tensor(&name, 0).unwrap();
        (name, shape, Dtype::F32.encode(&Vec::from_iter(values.iter().map(|x| x * factor))))
    };
    let tensors: Vec<_> = model.tensors().into_iter().map(scaled).collect();
    let views = tensors.iter().map(|(name, shape, bytes)| {
        (
            name,
            safetensors::tensor::TensorView::new(safetensors::Dtype::F32, shape.clone(), bytes)
                .unwrap(),
        )
    });
    safetensors::serialize_to_file(views, None, &folder.path().join("model.safetensors")).unwrap();

    let extreme = Model::open(folder.path().to_str().unwrap()).unwrap();
    let text = text(&model, 9, 1);
    let found = logits(&mut load(&extreme, &[], &resident(WeightWidth::Narrow), 8), &text);
    // Those four matrices take bf16, whose steps are 1 in 128.
    assert_close(&found, &in_one_pass(&model, &text), 2e-2);
}

#[test]
fn the_count_of_memory_covers_a_full_context_with_a_saved_cache() {
    for name in ["gemma3_text", "qwen3_5_text"] {
        let model = &fixture(name);
        let generator = &mut load(model, &[], &resident(WeightWidth::Narrow), 5);
        let limits = TextLimits { context: generator.context(), piece: 5 };
        let text = text(model, limits.context, 1);
        generator.expect_change_after(10);
        for length in limits.context - 8..=limits.context {
            logits(generator, &text[..length]);
        }
        let needs = MemoryNeeds::count(model, WeightWidth::Narrow, limits).unwrap();
        let weights: u64 = model.all_parameters().map(|own| needs.of_parameter(own)).sum();
        let counted = weights + needs.caches.iter().sum::<u64>() + needs.scratch;
        let taken = generator.allocated_bytes();
        assert!((taken..=taken + taken / 8).contains(&counted), "{name}: {counted} for {taken}");
    }
}

/// Plans a chat with a Llama of 8 billion parameters in f32, on cards with these budgets.
fn plan_8b(budgets: &[u64], quantize: Quantize, offload: Switch, uses_all: bool) -> Result<Plan> {
    let folder = tempfile::tempdir().unwrap();
    let config = json!({
        "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
        "vocab_size": 128256, "max_position_embeddings": 131072,
    });
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let model = &Model::open(folder.path().to_str().unwrap())?.quantized(quantize)?;
    let room = |(index, gib): (usize, &u64)| Room {
        device: DeviceInfo::made_up(index, vendor::NVIDIA),
        bytes: gib * GIB,
    };
    let rooms: Vec<_> = budgets.iter().enumerate().map(room).collect();
    let context = ContextRange::new(model, None, 8192, 0)?;
    let wishes = Wishes { precision: Precision::Auto, offload, context, uses_all };
    let plan = Plan::find(model, &rooms, 27 * GIB, wishes)?;
    assert!(plan.stages.iter().all(|stage| stage.bytes <= rooms[stage.device.index].bytes));
    Ok(plan)
}

#[test]
fn a_plan_gives_up_devices_then_bits_then_context_and_offloads_last() {
    use WeightWidth::{AsStored, Narrow};
    let outline = |budgets: &[u64], quantize| {
        let plan = plan_8b(budgets, quantize, Switch::Auto, false).unwrap();
        (plan.stages.len(), plan.storage.width, plan.limits.context, plan.storage.offloaded.len())
    };
    assert_eq!(outline(&[40, 40], Quantize::Auto), (1, AsStored, 8192, 0));
    assert_eq!(outline(&[20, 20], Quantize::Auto), (2, AsStored, 8192, 0));
    assert_eq!(outline(&[20], Quantize::Auto), (1, Narrow, 8192, 0));
    // Only the embedding moves. That leaves 4.7 GiB of weights, and 4,096 tokens take 1 GiB.
    assert_eq!(outline(&[6], Quantize::Nf4), (1, Narrow, 4096, 1));
    let (.., context, offloaded) = outline(&[6], Quantize::Auto);
    assert!(context == 2048 && (60..100).contains(&offloaded), "{offloaded}");
    let refusal = plan_8b(&[6], Quantize::Auto, Switch::Off, false).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::DoesNotFit);
}

#[test]
fn named_devices_share_the_layers_by_their_memory() {
    let plan = plan_8b(&[60, 20], Quantize::Auto, Switch::Auto, true).unwrap();
    let ratio = plan.stages[0].bytes as f64 / plan.stages[1].bytes as f64;
    assert!((2.6..3.4).contains(&ratio), "{plan}");
}
