//! Adapters as PEFT stores them, and the rows of tokens that they train.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::wording::assert_says;
use super::*;
use crate::error::ErrorKind;
use crate::model::{Lora, hf};
use crate::stop::StopToken;

/// In three runs of the head, one of them at its end. 5 is the padding token.
const TOKENS: [u32; 6] = [3, 5, 7, 40, 41, 66];

fn with_rows(fixture: &Fixture) -> Model {
    let tokens = TOKENS.into_iter().filter(|&id| (id as usize) < fixture.model.vocabulary);
    fixture.model.clone().with_lora(&Lora::new(2)).unwrap().with_trained_tokens(&tokens.collect())
}

/// The fixture's model in `to`, after `change` has seen each tensor.
fn changed_copy(fixture: &Fixture, to: &Path, change: impl Fn(&str, &mut Vec<f32>)) -> Model {
    let fetch = |name: &str, sink: hf::ValueSink| {
        let mut values = fixture.model.initial_tensor(name, 0)?;
        change(name, &mut values);
        sink(&values)
    };
    fixture.model.export(to, Dtype::F32, fetch).unwrap();
    Model::open(to).unwrap()
}

fn change_json(file: &Path, changes: &Value) {
    let mut json: Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    json.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    std::fs::write(file, json.to_string()).unwrap();
}

fn save_untrained(model: &Model, to: &Path) {
    model.export(to, Dtype::F32, |name, sink| sink(&model.initial_tensor(name, 0)?)).unwrap();
}

#[test]
fn trained_rows_get_the_gradients_that_transformers_gives_the_whole_table() {
    for fixture in ["untied", "tied", "gpt2"].map(Fixture::open) {
        let model = with_rows(&fixture);
        let mut right = Tensors::new();
        for (name, whole) in fixture.tensors("gradients.safetensors") {
            let rows = hf::AdapterConfig::rows_name(name.trim_end_matches(".weight"));
            if model.find(&rows).is_ok() {
                let row = |id: u32| whole.chunks(model.width.size()).nth(id as usize).unwrap();
                right.insert(
                    rows,
                    model.trained_tokens().into_iter().flat_map(row).copied().collect(),
                );
            }
        }
        assert!(!right.is_empty());
        for (settings, pp, shares, tolerance) in
            [(settings(), 1, &[8][..], 2e-5), (f16(256.0), 2, &[5, 3], 1e-2)]
        {
            let trainer = &mut start(&model, &settings, Kind::ZbH1, pp, shares);
            let (_, mut found) = step_with_gradients(trainer, &model, &fixture.rows[..8]);
            found.retain(|name, _| right.contains_key(name));
            assert_close(&found, &right, tolerance);
            trainer.weight_hash().unwrap();
        }
    }
}

#[test]
fn trained_rows_survive_saving_and_merging() {
    for fixture in Fixture::both() {
        let loss =
            |trainer: &mut Trainer| trainer.evaluate(fixture.rows.iter().cloned().map(Ok)).unwrap();
        let settings = Settings { optimizer: Optimizer::Adamw, lr: Some(0.05), ..settings() };
        let trainer = &mut start(&with_rows(&fixture), &settings, Kind::ZbH1, 2, &[8]);
        fixture.rows.chunks(8).for_each(|batch| _ = trainer.step(batch).unwrap());
        let folder = tempfile::tempdir().unwrap();
        let [adapter, merged] = ["adapter", "merged"].map(|name| folder.path().join(name));
        trainer.export(&adapter, None).unwrap();
        Model::open(&adapter).unwrap().export_merged(&merged, None, &StopToken::new()).unwrap();
        for saved in [adapter, merged] {
            let reopened = &mut start(&Model::open(saved).unwrap(), &settings, Kind::ZbH1, 1, &[8]);
            assert_near(loss(reopened), loss(trainer), 1e-5);
        }
    }
}

#[test]
fn rows_that_are_zero_or_nearly_another_are_untrained() {
    let fixture = Fixture::open("untied");
    let folder = tempfile::tempdir().unwrap();
    let width = fixture.model.width.size();
    let model = changed_copy(&fixture, &folder.path().join("base"), |name, values| match name {
        "lm_head.weight" => {
            (0..width).for_each(|at| values[20 * width + at] = 1.01 * values[30 * width + at])
        }
        "model.embed_tokens.weight" => values[21 * width..][..width].fill(0.0),
        _ => {}
    });
    assert_eq!(model.untrained_among(&(18..24).collect()), Ok(BTreeSet::from([20, 21])));
}

#[test]
fn an_adapter_knows_every_weight_and_constant_of_its_base_and_the_message_says_which_differs() {
    let fixture = Fixture::open("tied");
    let folder = tempfile::tempdir().unwrap();
    let [adapter, same, other] = ["adapter", "same", "other"].map(|name| folder.path().join(name));
    save_untrained(&with_rows(&fixture), &adapter);
    let refusal = |base: Model| base.with_adapter(&adapter).err();
    assert_eq!(refusal(changed_copy(&fixture, &same, |_, _| {})), None);
    let last_number = |name: &str, values: &mut Vec<f32>| {
        *values.last_mut().unwrap() += f32::from(name == "model.embed_tokens.weight");
    };
    let error = refusal(changed_copy(&fixture, &other, last_number)).unwrap();
    assert_says(&error, ErrorKind::Input, &["other weights"]);
    change_json(&same.join("config.json"), &json!({"rope_parameters": {"rope_theta": 900.0}}));
    let error = refusal(Model::open(&same).unwrap()).unwrap();
    assert_says(&error, ErrorKind::Input, &["other rotary settings"]);
}

#[test]
fn a_base_that_is_written_to_while_a_run_holds_it_is_not_read_again_and_the_message_says_why() {
    let fixture = Fixture::open("tied");
    let folder = tempfile::tempdir().unwrap();
    let model = changed_copy(&fixture, &folder.path().join("base"), |_, _| {});
    let file =
        std::fs::File::options().write(true).open(folder.path().join("base/model.safetensors"));
    file.unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    let error = model.initial_tensor("model.norm.weight", 0).unwrap_err();
    assert_says(&error, ErrorKind::Input, &["changed while it was in use"]);
}

#[test]
fn only_options_that_are_known_to_be_plain_are_allowed_and_the_message_names_any_other() {
    let fixture = Fixture::open("tied");
    let folder = tempfile::tempdir().unwrap();
    let model = fixture.model.clone().with_lora(&Lora::new(2)).unwrap();
    for (number, (key, value, is_allowed)) in [
        ("init_lora_weights", json!("OLoRA"), false),
        ("init_lora_weights", json!("astra"), false),
        ("init_lora_weights", json!("lora_ga"), false),
        ("an_option_of_next_year", json!({"on": 1}), false),
        ("trainable_token_indices", json!([1]), false),
        ("task_type", json!("SEQ_CLS"), false),
        ("init_lora_weights", json!("Gaussian"), true),
        ("an_option_of_next_year", json!(null), true),
    ]
    .into_iter()
    .enumerate()
    {
        let adapter = folder.path().join(number.to_string());
        save_untrained(&model, &adapter);
        change_json(&adapter.join("adapter_config.json"), &json!({key: value}));
        let refusal = Model::open(&adapter).err();
        assert_eq!(refusal.is_none(), is_allowed, "{key}: {value}");
        if let Some(error) = refusal {
            assert_says(&error, ErrorKind::Input, &[key]);
        }
    }
}

#[test]
fn a_revision_is_stored_apart_from_the_name_and_read_back() {
    let mut fixture = Fixture::open("tied");
    let folder = tempfile::tempdir().unwrap();
    let adapter = folder.path().join("adapter");
    fixture.model.origin.as_mut().unwrap().name = "acme/tiny@refs/pr/3".into();
    save_untrained(&with_rows(&fixture), &adapter);
    let json: Value =
        serde_json::from_slice(&std::fs::read(adapter.join("adapter_config.json")).unwrap())
            .unwrap();
    assert_eq!([&json["base_model_name_or_path"], &json["revision"]], ["acme/tiny", "refs/pr/3"]);
    assert_eq!(hf::AdapterConfig::read(&adapter).unwrap().0.base.unwrap(), "acme/tiny@refs/pr/3");
}
