//! The other model families, and LoRA, against transformers and PEFT.

use std::collections::BTreeMap;

use super::*;
use crate::config::Switch;
use crate::model::Lora;
use crate::sampling::assert_greedy;
use crate::stop::StopToken;

/// These fixtures have one batch, and share their sizes.
const SMALL_FAMILIES: [&str; 11] = [
    "mistral",
    "ministral",
    "ministral3",
    "phi3",
    "smollm3",
    "granite",
    "olmo2",
    "olmo3",
    "gemma3_text",
    "gemma4_text",
    "gemma4_unified_text",
];
const WRAPPERS: [&str; 5] = ["gemma3", "mistral3", "gemma4", "gemma4_unified", "qwen3_5"];

#[test]
fn the_small_families_and_the_wrappers_match_transformers_in_both_precisions() {
    for name in SMALL_FAMILIES.iter().chain(&WRAPPERS).chain(&["qwen3_moe"]) {
        println!("{name}");
        let fixture = Fixture::open(name);
        let model = &fixture.model;
        for (settings, operands, error) in
            [(settings(), Dtype::F32, 2e-5), (f16(256.0), Dtype::F16, 1e-2)]
        {
            let packed = Settings { micro_batch_size: Some(4), ..settings };
            fixture.check_first_step(&mut start(model, &packed, Kind::ZbH1, 2, &[8]), error);
            assert_greedy(model, &fixture.expected, operands);
        }
    }
}

/// The type and the bytes of each tensor in a folder's one file of weights.
fn stored_in(folder: &Path) -> BTreeMap<String, (safetensors::Dtype, Vec<u8>)> {
    let bytes = std::fs::read(folder.join("model.safetensors")).unwrap();
    let file = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    file.iter().map(|(name, view)| (name.into(), (view.dtype(), view.data().to_vec()))).collect()
}

#[test]
fn a_result_keeps_the_names_of_its_source_and_all_that_is_not_trained() {
    for name in WRAPPERS.into_iter().chain(["gemma4_unified_text"]) {
        let Fixture { folder, model, .. } = Fixture::open(name);
        let scratch = tempfile::tempdir().unwrap();
        let result = scratch.path().join("result");
        model.deliver_stored(&result, Dtype::Bf16, &StopToken::new()).unwrap();
        let [source, written] = [&folder.join("model"), &result].map(|folder| stored_in(folder));
        assert!(source.keys().eq(written.keys()), "{name}");
        let unchanged = source.iter().filter(|(name, tensor)| written[*name] == **tensor).count();
        assert!(unchanged > 0 && unchanged == source.len() - model.tensors().len(), "{name}");
        let config = |model: &Model| model.origin.as_ref().unwrap().config.clone();
        assert_eq!(config(&Model::open(&result).unwrap()), config(&model));
    }
}

#[test]
fn an_adapter_on_a_wrapper_names_only_its_text_model_and_merges_into_the_whole() {
    let fixture = Fixture::open("gemma3");
    let lora = Lora { targets: vec!["q_proj".into()], ..Lora::new(2) };
    let model = fixture.model.clone().with_lora(&lora).unwrap();
    let modules = [0, 1].map(|at| format!("model.language_model.layers.{at}.self_attn.q_proj"));
    assert_eq!(model.adapter.as_ref().unwrap().config.targets, modules);

    let scratch = tempfile::tempdir().unwrap();
    let [adapter, merged] = ["adapter", "merged"].map(|name| scratch.path().join(name));
    model.export(&adapter, Dtype::F32, |name, sink| sink(&model.initial_tensor(name, 0)?)).unwrap();
    Model::open(&adapter).unwrap().export_merged(&merged, None, &StopToken::new()).unwrap();
    assert!(stored_in(&merged) == stored_in(&fixture.folder.join("model")));

    // The names that PEFT gives on the text model alone, and under an older transformers.
    let file = adapter.join("adapter_model.safetensors");
    let bytes = std::fs::read(&file).unwrap();
    let (name, _) = &model.tensors()[1];
    for body in ["model.layers", "language_model.model.layers"] {
        let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
        let renamed =
            tensors.map(|(name, view)| (name.replace("model.language_model.layers", body), view));
        std::fs::write(&file, safetensors::serialize(renamed, None).unwrap()).unwrap();
        let opened = Model::open(&adapter).unwrap();
        assert_eq!(opened.tensors(), model.tensors());
        assert_eq!(opened.initial_tensor(name, 9), model.initial_tensor(name, 0));
    }
}

#[test]
fn longrope_goes_by_the_whole_row_although_its_untrained_end_is_never_run() {
    // This model takes its long factors for rows of more than 8 tokens.
    let trainer = &mut start(&Fixture::open("phi3").model, &settings(), Kind::OneFOneB, 1, &[1]);
    let mut loss = |length: u32| {
        let ids = Vec::from_iter(10..10 + length);
        let labels: Vec<_> = ids.iter().map(|&id| (id < 16).then_some(id)).collect();
        trainer.evaluate([Example::with_labels(&ids, &labels)]).unwrap()
    };
    let [six, eight, nine, twenty] = [6, 8, 9, 20].map(&mut loss);
    assert_eq!([six, nine], [eight, twenty]);
    assert_ne!(eight, nine);
}

#[test]
fn every_family_and_adapter_has_the_gradients_of_transformers() {
    for fixture in &Fixture::all()[2..] {
        println!("{}", fixture.folder.display());
        let packed = Settings { micro_batch_size: Some(3), ..settings() };
        fixture.check_first_step(&mut start(&fixture.model, &packed, Kind::ZbH1, 2, &[5, 3]), 2e-5);
        let all_at_once =
            Settings { recompute: Switch::On, optimizer_barrier: Switch::Off, ..f16(256.0) };
        fixture.check_first_step(
            &mut start(&fixture.model, &all_at_once, Kind::ZbV, 2, &[4, 4]),
            1e-2,
        );
    }
}

#[test]
fn a_frozen_base_has_no_state_and_gets_no_gradient() {
    let fixture = Fixture::open("qwen3-lora");
    let settings = Settings { optimizer: Optimizer::Adamw, weight_decay: 0.1, ..f16(256.0) };
    let trainer = &mut start(&fixture.model, &settings, Kind::ZbH1, 1, &[8]);
    let trained = fixture
        .model
        .parameters
        .iter()
        .filter(|spec| !spec.frozen)
        .map(|spec| spec.stored_len() as u64);
    assert_eq!(trainer.optimizer_bytes(), [12 * trained.sum::<u64>()]);
    let report = trainer.step(&fixture.rows[..8]).unwrap().workers.remove(0);
    assert!(report.used.unwrap().iter().all(|&number| !fixture.model.parameters[number].frozen));
}

#[test]
fn a_new_adapter_starts_as_its_base_and_what_it_learns_survives_saving_and_merging() {
    for family in ["qwen2", "gpt2"] {
        let fixture = Fixture::open(family);
        let folder = tempfile::tempdir().unwrap();
        let loss =
            |trainer: &mut Trainer| trainer.evaluate(fixture.rows.iter().cloned().map(Ok)).unwrap();
        let model = fixture.model.clone().with_lora(&Lora::new(2)).unwrap();
        let settings = Settings { optimizer: Optimizer::Adamw, lr: Some(0.02), ..settings() };
        let trainer = &mut start(&model, &settings, Kind::ZbH1, 2, &[8]);
        assert_near(loss(trainer), fixture.figure("/eval_loss"), 1e-6);
        fixture.rows.chunks(8).for_each(|batch| _ = trainer.step(batch).unwrap());
        let learnt = loss(trainer);
        assert!(learnt < fixture.figure("/eval_loss") - 0.05, "{learnt}");

        let [adapter, merged] = ["adapter", "merged"].map(|name| folder.path().join(name));
        trainer.export(&adapter, None).unwrap();
        let open = |folder: &Path| Model::open(folder.to_str().unwrap()).unwrap();
        open(&adapter).export_merged(&merged, None, &StopToken::new()).unwrap();
        for saved in [adapter, merged] {
            assert_near(
                loss(&mut start(&open(&saved), &settings, Kind::ZbH1, 1, &[8])),
                learnt,
                1e-5,
            );
        }
    }
}

#[test]
fn an_adapter_that_does_not_suit_is_refused_by_name() {
    let llama = Fixture::open("tied");
    let gpt2 = Fixture::open("gpt2-lora");
    let refusal = |model: crate::Result<Model>| model.err().unwrap().to_string();
    let typo = Lora { targets: vec!["proj".into()], ..Lora::new(2) };
    assert!(
        refusal(llama.model.clone().with_lora(&typo))
            .contains("no linear layer proj to adapt. It has down_proj")
    );
    assert!(
        refusal(llama.model.clone().with_adapter(gpt2.folder.join("adapter"))).contains("c_attn")
    );
    let other_size = gpt2.folder.with_file_name("qwen3-lora").join("adapter");
    assert!(refusal(llama.model.clone().with_adapter(other_size)).contains("has the shape"));
    assert!(refusal(gpt2.model.with_lora(&Lora::new(2))).contains("has an adapter already"));

    let folder = tempfile::tempdir().unwrap();
    std::fs::write(
        folder.path().join("adapter_config.json"),
        r#"{"peft_type": "LORA", "use_dora": true}"#,
    )
    .unwrap();
    assert!(refusal(llama.model.with_adapter(folder.path())).contains("use_dora"));
}

#[test]
fn gpt2_loads_without_its_prefix_and_with_its_old_mask_buffers() {
    let fixture = Fixture::open("gpt2");
    let folder = tempfile::tempdir().unwrap();
    let bare = folder.path().join("bare");
    let mut tensors = fixture.model.tensors();
    tensors.iter_mut().for_each(|(name, _)| *name = name.replace("transformer.", ""));
    tensors.push(("h.0.attn.bias".into(), vec![1]));
    let stored = fixture.model.stored_weights().unwrap();
    let read = |name: &str| match name {
        "h.0.attn.bias" => Ok(vec![1.0]),
        "lm_head.weight" => stored.read(name),
        _ => stored.read(&format!("transformer.{name}")),
    };
    let fetch = |name: &str, sink: crate::model::hf::ValueSink| sink(&read(name)?);
    crate::model::hf::export(&bare, fixture.model.companions(), Dtype::F32, &tensors, fetch)
        .unwrap();
    let model = Model::open(bare.to_str().unwrap()).unwrap();
    fixture.check_first_step(&mut start(&model, &settings(), Kind::ZbH1, 1, &[8]), 2e-5);
}
