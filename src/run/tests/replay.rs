//! Runs whose plan changes between their steps, as a stored plan file says.

use serde_json::{Value, json};

use super::*;
use crate::events::ChangeCause;
use crate::gpu::Adapter;
use crate::train::Trainer;

/// Two replicas take 2 + 2 examples, after step 2 they take 3 + 1, and after step 4 they become one
/// pipeline. A release has stored the file, so it must never be made again.
fn stored_plan() -> Value {
    let text = std::fs::read_to_string(fixture("format-3/plan.json")).unwrap();
    let stored: Value = serde_json::from_str(&text).unwrap();
    let here = json!(Adapter::numbered(0).unwrap().info.name).to_string();
    serde_json::from_str(&text.replace(&stored["workers"][0]["name"].to_string(), &here)).unwrap()
}

fn replaying(plan: &Path, out: &Path) -> RunSettings {
    let mut settings = settings(out);
    settings.model = Some(fixture("tied/model").display().to_string());
    settings.data = vec![fixture("tied/data.jsonl")];
    settings.training.steps = Some(6);
    settings.training.batch_size = 4;
    settings.training.devices = vec![0, 0];
    settings.training.plan = Some(plan.into());
    settings
}

fn write_plan(file: &Path, plan: &Value) -> PathBuf {
    std::fs::write(file, plan.to_string()).unwrap();
    file.into()
}

fn read_plan(run: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(run.join("plan.json")).unwrap()).unwrap()
}

#[test]
fn a_plan_file_replays_its_changes_bit_for_bit_also_through_resumes() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let stored = write_plan(&path("stored.json"), &stored_plan());
    let first = finish(Run::new(replaying(&stored, &path("first"))));
    let changes = first.each(|event| match event {
        Event::PlanChanged { step, change } => Some((*step, change.clone())),
        _ => None,
    });
    let made = changes.iter().map(|(step, own)| (*step, own.moves_layers, &own.examples[..]));
    assert_eq!(Vec::from_iter(made), [(2, false, &[3, 1][..]), (4, true, &[4])]);
    assert!(changes.iter().all(|(_, change)| change.cause == ChangeCause::Replayed));

    let starts = |event: &Event| match *event {
        Event::TrainingStarted { done, .. } => Some(done),
        _ => None,
    };
    assert_eq!(first.each(starts), [0, 4]);
    let dealt = first.each(|event| match event {
        Event::Step(record) => Some(record.microbatch_tokens[0].len()),
        _ => None,
    });
    assert_eq!(dealt, [2, 2, 3, 3, 4, 4]);
    let recorded = recorded_steps(&path("first")).into_iter();
    let recorded = recorded.filter_map(|own| Some((own.step.0 - 1, own.plan_change?)));
    assert_eq!(Vec::from_iter(recorded), changes);

    // Its own file is replayed by a run that is stopped right before each change.
    let again = || Run::new(replaying(&path("first/plan.json"), &path("again")));
    for step in [2, 4] {
        assert_eq!(stop_after(again(), step).saved_steps().pop(), Some(step));
    }
    assert_eq!(finish(again()).weight_hash(), first.weight_hash());
    assert_eq!(read_plan(&path("again")), read_plan(&path("first")));
}

#[test]
fn a_plan_file_whose_later_layout_cannot_be_followed_is_refused_before_the_first_step() {
    let folder = tempfile::tempdir().unwrap();
    let settings = |plan: &Value| {
        replaying(&write_plan(&folder.path().join("plan.json"), plan), &folder.path().join("run"))
    };
    for (pointer, value, kind) in [
        ("/workers/1/host", json!(1), ErrorKind::DoesNotFit),
        ("/earlier/1/layout/plan/replicas/0/examples", json!(2), ErrorKind::Input),
    ] {
        let mut plan = stored_plan();
        *plan.pointer_mut(pointer).unwrap() = value;
        let refused = finish(Run::new(settings(&plan)));
        assert_eq!((refused.error_kind(), refused.losses().len()), (kind, 0), "{pointer}");
    }

    let model = Model::open(fixture("tied/model")).unwrap();
    let trainer = Trainer::new(model, &settings(&stored_plan()).training);
    assert_eq!(trainer.err().map(|error| error.kind()), Some(ErrorKind::Input));
}
