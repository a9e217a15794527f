//! Where a run's data and model come from: folders, weighted sources, another chat template and
//! quantised files.

use std::fs;
use std::path::{Path, PathBuf};

use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};

use crate::checkpoint::{Checkpoint, Store};
use crate::config::{Precision, RunSettings};
use crate::data::testing::{Folder, assert_refused};
use crate::error::{ErrorKind, Result};
use crate::events::Event;
use crate::gpu::Dtype;
use crate::model::Model;
use crate::quant::{NF4_CODE_BOOK, Quantize};
use crate::run::data_source::OwnExamples;
use crate::run::job::Job;
use crate::run::{ExportOptions, Run, RunOutcome, export, identity, model_source};
use crate::stop::StopToken;

const TEMPLATE: &str = "{% for m in messages %}<|{{ m.role[0] }}|>{{ m.content }}<|end|>{% endfor %}\
    {% if add_generation_prompt %}<|a|>{% endif %}";
/// The fixtures have 67 rows, so the first new token gets a spare one.
const FIRST_NEW_TOKEN: u32 = 66;

fn chat(answer: &str) -> String {
    json!({"prompt": "hi", "completion": answer}).to_string() + "\n"
}

/// The settings of a run on `chats/`, whose model is a fixture with a tokenizer of single letters.
fn on_chats(folder: &Folder, fixture_name: &str, out: &str) -> RunSettings {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(fixture_name);
    for file in fixture.join("model").read_dir().unwrap().map(Result::unwrap) {
        folder
            .write(&format!("base/{}", file.file_name().display()), fs::read(file.path()).unwrap());
    }
    let letters =
        "<|>".chars().chain('a'..='z').chain('A'..='Z').chain('0'..='7').map(String::from);
    let tokens = ["<unk>", "<s>", "</s>"].map(String::from).into_iter().chain(letters);
    let vocab: Map<_, _> = tokens.zip((0..).map(Value::from)).collect();
    let tokenizer = json!({"model": {"type": "BPE", "vocab": vocab, "merges": []}});
    folder.write("base/tokenizer.json", tokenizer.to_string());
    folder.write("base/tokenizer_config.json", r#"{"eos_token": "</s>"}"#);
    folder.write("chats/a.jsonl", ["yes", "no", "maybe"].map(chat).concat());

    let mut settings =
        RunSettings { out: Some(folder.path().join(out)), resume: true, ..RunSettings::default() };
    settings.model = Some(folder.path().join("base").display().to_string());
    settings.chat_template = Some(folder.write("chat.jinja", TEMPLATE).display().to_string());
    settings.data = vec![folder.path().join("chats")];
    settings.training.steps = Some(4);
    settings.training.batch_size = 2;
    settings.training.devices = vec![0];
    settings.training.precision = Precision::F32;
    settings
}

/// Returns the result's folder and the hash of its weights.
fn train(settings: RunSettings) -> Result<(PathBuf, String)> {
    match Run::new(settings).train()? {
        RunOutcome::Trained { result, weight_hash, .. } => Ok((result, weight_hash)),
        other => panic!("no result: {other:?}"),
    }
}

fn row(model: &Model, table: &str, id: u32) -> Vec<f32> {
    let width = model.width.size();
    model.initial_part(table, id as usize * width..(id as usize + 1) * width, 0).unwrap()
}

#[test]
fn a_new_token_starts_from_the_mean_of_its_old_tokens_and_no_other_row_changes() {
    let folder = Folder::new();
    let settings = on_chats(&folder, "untied", "run");
    let base = Model::open(folder.path().join("base")).unwrap();
    let model = model_source::open(&settings).unwrap();
    // The markers of the user, the end, the assistant, the system and the tool.
    assert_eq!(model.vocabulary, FIRST_NEW_TOKEN as usize + 5);
    for table in ["model.embed_tokens.weight", "lm_head.weight"] {
        assert!((0..FIRST_NEW_TOKEN).all(|id| row(&model, table, id) == row(&base, table, id)));
        // `<|u|>` is in the spare row, and `<|a|>` in an added one.
        for (id, letter) in [(FIRST_NEW_TOKEN, 26), (FIRST_NEW_TOKEN + 2, 6)] {
            let old_rows = [3, 4, letter, 4, 5].map(|id| row(&base, table, id));
            for (at, found) in row(&model, table, id).into_iter().enumerate() {
                let mean = old_rows.iter().map(|row| row[at]).sum::<f32>() / 5.0;
                assert!((found - mean).abs() < 1e-6, "{table}, token {id}");
            }
        }
    }
}

#[test]
fn an_adapter_learns_new_tokens_across_a_resume_and_its_merge_has_them() {
    let folder = Folder::new();
    let in_folder = |out| RunSettings { lora_rank: Some(2), ..on_chats(&folder, "tied", out) };
    let (_, unbroken_hash) = train(in_folder("unbroken")).unwrap();
    let settings = in_folder("resumed");
    let stop = StopToken::new();
    let first_start = Run::new(settings.clone()).with_stop_token(stop.clone());
    let stop_after_a_step = move |event: &Event| {
        if matches!(event, Event::Step(_)) {
            stop.stop();
        }
    };
    let stopped = first_start.on_event(stop_after_a_step).train();
    assert_eq!(stopped.unwrap_err().kind(), ErrorKind::Interrupted);

    let late = folder.write("chats/late.jsonl", chat("late"));
    assert_refused(train(settings.clone()), &["late.jsonl"]);
    fs::remove_file(late).unwrap();
    let untrained =
        model_source::open(&RunSettings { lora_rank: None, ..settings.clone() }).unwrap();
    fs::remove_file(folder.path().join("chat.jinja")).unwrap();
    let (adapter, hash) = train(settings).unwrap();
    assert_eq!(hash, unbroken_hash);

    let merged = folder.path().join("merged");
    export(&adapter, &merged, &ExportOptions { merge: Some(Quantize::Auto), ..Default::default() })
        .unwrap();
    let model = Model::open(&merged).unwrap();
    let end = FIRST_NEW_TOKEN + 1;
    assert_eq!((model.vocabulary, model.stops()), (untrained.vocabulary, &[2, end][..]));
    assert_eq!(model.folder().unwrap().json("config.json").unwrap().fields["eos_token_id"], end);
    let table = "model.embed_tokens.weight";
    assert_ne!(row(&model, table, end), row(&untrained, table, end));
    assert_eq!(row(&model, table, 7), row(&untrained, table, 7));
    let gguf = export(&adapter, &folder.path().join("a.gguf"), &ExportOptions::default());
    assert_refused(gguf, &["adds tokens"]);
}

/// Replaces one matrix of the model in `base` by NF4 codes, as bitsandbytes stores them.
fn store_a_matrix_in_nf4(base: &Path) {
    use safetensors::Dtype::{F32, U8};

    const MATRIX: &str = "model.layers.0.mlp.down_proj.weight";
    let file = base.join("model.safetensors");
    let bytes = fs::read(&file).unwrap();
    let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    let (_, dense) = tensors.extract_if(.., |(name, _)| name == MATRIX).next().unwrap();
    let numbers: usize = dense.shape().iter().product();
    let state = json!({"quant_type": "nf4", "blocksize": 64, "shape": dense.shape()});
    let parts = [
        ("", U8, vec![0x5a; numbers / 2]),
        (".absmax", F32, Dtype::F32.encode(&vec![0.1; numbers.div_ceil(64)])),
        (".quant_map", F32, Dtype::F32.encode(&NF4_CODE_BOOK)),
        (".quant_state.bitsandbytes__nf4", U8, state.to_string().into()),
    ];
    for (suffix, dtype, bytes) in &parts {
        let shape = vec![8 * bytes.len() / dtype.bitsize()];
        tensors.push((format!("{MATRIX}{suffix}"), TensorView::new(*dtype, shape, bytes).unwrap()));
    }
    fs::write(file, safetensors::serialize(tensors, None).unwrap()).unwrap();
}

#[test]
fn a_resume_may_name_the_format_that_the_files_have_but_not_change_the_base() {
    let folder = Folder::new();
    let mut settings = RunSettings { lora_rank: Some(2), ..on_chats(&folder, "tied", "run") };
    settings.training.steps = Some(1);
    let info_with = |quantize| {
        let mut settings = settings.clone();
        settings.training.quantize = quantize;
        settings.out = Some(folder.path().join("other"));
        let job = Job::prepare(settings, None, OwnExamples::default()).unwrap().job;
        (job.info, job.settings)
    };
    assert_ne!(info_with(Quantize::Nf4).0.identity, info_with(Quantize::Auto).0.identity);

    store_a_matrix_in_nf4(&folder.path().join("base"));
    train(settings.clone()).unwrap();
    let store = Store::of_run(&folder.path().join("run"));
    let mut checkpoint = Checkpoint::open(&store.folder_of(1)).unwrap();
    let check = |checkpoint: &Checkpoint, quantize| {
        let (info, settings) = info_with(quantize);
        assert_eq!(info.identity["quantize"], "\"auto\"");
        identity::check_resumable(checkpoint, &info, &settings).unwrap();
    };
    for quantize in [Quantize::Nf4, Quantize::Auto, Quantize::Off] {
        check(&checkpoint, quantize);
    }
    checkpoint.run.identity.insert("quantize".into(), "\"nf4\"".into());
    check(&checkpoint, Quantize::Nf4);
}

#[test]
fn weights_decide_each_batch_and_are_part_of_the_data() {
    let folder = Folder::new();
    let mut settings = on_chats(&folder, "tied", "run");
    settings.data.push(folder.write("many.jsonl", chat("lengthy").repeat(21)));
    settings.eval_fraction = Some(0.04);
    settings.training.batch_size = 4;
    settings.training.steps = None;
    let job_with = |weights: &[f64]| {
        let settings = RunSettings { data_weights: weights.into(), ..settings.clone() };
        Job::prepare(settings, None, OwnExamples::default()).map(|prepared| prepared.job)
    };
    let weighted = job_with(&[3.0, 1.0]).unwrap();
    assert_eq!(weighted.batches.steps(), 6);
    for step in 1..6 {
        let batch = weighted.batches.of_step(step).unwrap();
        assert_eq!(batch.iter().filter(|example| example.trained_tokens() == 8).count(), 1);
    }
    let identity = |weights| job_with(weights).unwrap().info.identity;
    assert_eq!(identity(&[0.75, 0.25]), weighted.info.identity);
    assert_ne!(identity(&[1.0, 1.0]), weighted.info.identity);
    for wrong in [&[1.0][..], &[1.0, 0.0], &[1.0, f64::NAN]] {
        assert_refused(job_with(wrong), &[&crate::setting::DATA_WEIGHTS.to_string()]);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_model_opens_from_a_folder_whose_name_is_not_utf8() {
    use std::os::unix::ffi::OsStrExt;

    let folder = Folder::new();
    on_chats(&folder, "tied", "run");
    let renamed = folder.path().join(std::ffi::OsStr::from_bytes(b"caf\xe9"));
    fs::rename(folder.path().join("base"), &renamed).unwrap();
    assert!(Model::open(renamed).unwrap().stored_weights().is_some());
}

#[test]
fn a_base_with_the_template_of_its_run_has_the_loss_that_the_run_started_from() {
    let folder = Folder::new();
    let mut settings = on_chats(&folder, "tied", "run");
    settings.eval_data = vec![folder.write("test.jsonl", chat("never"))];
    train(settings.clone()).unwrap();
    let run = settings.out.take().unwrap();
    let at_start = crate::report::Standing::read(&run, 0).unwrap().latest().unwrap().loss;

    let base = settings.model.take().unwrap();
    settings.chat_template = Some(run.display().to_string());
    let found = crate::run::evaluate(&base, None, settings).unwrap()[0].sums.mean();
    assert!((found / at_start - 1.0).abs() < 1e-5, "{found}, not {at_start}");
}

#[test]
fn a_held_out_file_among_the_data_stays_out_of_training_across_a_resume() {
    let folder = Folder::new();
    let mut settings = on_chats(&folder, "tied", "run");
    let held_out = folder.write("chats/b.jsonl", chat("never"));
    settings.eval_data = vec![held_out.clone()];
    let examples = |settings: &RunSettings| {
        let prepared = Job::prepare(settings.clone(), None, OwnExamples::default()).unwrap();
        prepared.job.batches.examples.len()
    };
    assert_eq!(examples(&settings), 3);
    settings.data = vec![folder.path().join("chats/a.jsonl"), held_out];
    train(settings.clone()).unwrap();
    assert_eq!(examples(&settings), 3);
}

#[test]
fn a_config_file_finds_a_glob_and_a_template_beside_itself() {
    let folder = Folder::new();
    let expected = on_chats(&folder, "tied", "run");
    let file = folder.write("job.toml", "data = 'chats/*.jsonl'\nchat-template = 'chat.jinja'");
    let settings = RunSettings::from_file(file).unwrap();
    assert_eq!(settings.data, [folder.path().join("chats/*.jsonl")]);
    assert_eq!(settings.chat_template, expected.chat_template);
}
