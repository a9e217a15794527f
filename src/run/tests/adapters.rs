//! An adapter stays on the base that it was trained on.

use std::fs;

use super::*;
use crate::data::testing::assert_refused;
use crate::events;
use crate::quant::{Format, Quantize};
use crate::run::{ExportOptions, export};

/// One step of plain gradient descent on the first batch, whose loss is that of the starting model.
fn one_step(model: &Path, out: &Path) -> RunSettings {
    let mut settings = settings(out);
    settings.model = Some(model.display().to_string());
    settings.data = vec![fixture("qwen3/data.jsonl")];
    settings.training.steps = Some(1);
    settings
}

fn first_loss(settings: RunSettings) -> f64 {
    let ended = finish(Run::new(settings));
    ended.result();
    ended.losses()[0].unwrap()
}

/// Whether the adapter in `folder` gets a base in NF4 when nothing is asked for.
fn follows_nf4(folder: &Path) -> bool {
    let model = Model::open(folder).unwrap().quantized(Quantize::Auto).unwrap();
    model.parameters.iter().any(|spec| spec.formats.iter().flatten().contains(&Format::Nf4))
}

#[test]
fn what_starts_from_a_qlora_run_has_its_rounded_base_unless_told_otherwise() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let with = |quantize, mut settings: RunSettings| {
        settings.training.quantize = quantize;
        settings
    };
    let base = fixture("qwen3/model");
    let qlora = RunSettings { lora_rank: Some(2), ..one_step(&base, &path("qlora")) };
    first_loss(with(Quantize::Nf4, qlora));
    let from_run = |out| one_step(&path("qlora"), &path(out));

    let asked = first_loss(with(Quantize::Nf4, from_run("asked")));
    assert_eq!(first_loss(from_run("usual")), asked);
    let adapter = Some(path("qlora/adapter"));
    assert_eq!(first_loss(RunSettings { adapter, ..one_step(&base, &path("named")) }), asked);
    let unrounded = first_loss(with(Quantize::Off, from_run("off")));
    assert!((unrounded / asked - 1.0).abs() > 1e-3, "{unrounded}, {asked}");
    assert!(follows_nf4(&path("usual/adapter")) && !follows_nf4(&path("off/adapter")));

    // Each keeps its own base when it goes on.
    for (run, is_rounded) in [("usual", true), ("off", false)] {
        let mut longer = from_run(run);
        longer.training.steps = Some(2);
        assert_eq!(follows_nf4(finish(Run::new(longer)).result()), is_rounded);
    }

    for (quantize, right) in [(Quantize::Auto, asked), (Quantize::Off, unrounded)] {
        let merged = path(&format!("merged-{quantize:?}"));
        export(
            &path("qlora"),
            &merged,
            &ExportOptions { merge: Some(quantize), ..Default::default() },
        )
        .unwrap();
        let found = first_loss(one_step(&merged, &merged.with_extension("run")));
        assert!((found / right - 1.0).abs() < 1e-5, "{found}, not {right}");
    }
}

#[test]
fn a_stored_adapter_or_else_its_run_tells_how_its_base_was_rounded() {
    let folder = tempfile::tempdir().unwrap();
    let stored = fixture("format-2/lora-f16/checkpoints/step-00000003/adapter");
    let copy = |name: &str| {
        let to = folder.path().join(name);
        fs::create_dir_all(&to).unwrap();
        for file in ["adapter_config.json", "adapter_model.safetensors", "base.json"] {
            fs::copy(stored.join(file), to.join(file)).unwrap();
        }
        to
    };
    let recorded = |adapter: &Path| {
        let model = Model::open(fixture("qwen2/model")).unwrap().with_adapter(adapter).unwrap();
        model.adapter.unwrap().config.base_quantize
    };
    let [result, checkpoint] = ["run/adapter", "run/checkpoints/step-1/adapter"].map(copy);
    fs::write(checkpoint.with_file_name("manifest.json"), "").unwrap();
    assert_eq!(recorded(&result), Quantize::Auto);
    fs::write(folder.path().join("run/config.toml"), "seed = 1\nquantize = 'q8'").unwrap();
    assert_eq!([recorded(&result), recorded(&checkpoint)], [Quantize::Q8; 2]);
    fs::copy(fixture("optional-keys-1/base.json"), result.join("base.json")).unwrap();
    assert_eq!(recorded(&result), Quantize::Nf4);
}

#[test]
fn an_adapter_finds_its_base_after_the_run_that_made_that_has_gone_on() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let train_base = |steps| {
        let mut settings = one_step(&fixture("qwen3/model"), &path("full"));
        settings.training.steps = Some(steps);
        finish(Run::new(settings)).result();
    };
    let train_adapter = |out, steps| {
        let mut settings =
            RunSettings { lora_rank: Some(2), ..one_step(&path("full"), &path(out)) };
        settings.training.steps = Some(steps);
        settings.training.lr_schedule = crate::optim::Decay::Constant;
        finish(Run::new(settings)).weight_hash().to_owned()
    };
    train_base(1);
    let unbroken = train_adapter("unbroken", 2);
    train_adapter("extended", 1);
    train_base(2);
    train_base(3);

    let earlier = path("full/model.earlier-1");
    let (model, events) = events::record(|| Model::open(path("unbroken/adapter")).unwrap());
    assert_eq!(Path::new(&model.origin.unwrap().name), earlier);
    assert!(matches!(&events[..], [Event::EarlierResultUsed { folder }] if *folder == earlier));
    assert_eq!(train_adapter("extended", 2), unbroken);

    let on_newest = Model::open(path("full/model")).unwrap().with_adapter(path("unbroken/adapter"));
    assert_refused(on_newest.map(drop), &[&earlier.display().to_string()]);
    fs::remove_dir_all(earlier).unwrap();
    assert_refused(Model::open(path("unbroken/adapter")).map(drop), &[]);
}
