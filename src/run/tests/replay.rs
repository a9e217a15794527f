//! Runs whose plan changes between their steps, as a stored plan file says.

use serde_json::{Value, json};

use super::*;
use crate::checkpoint::{Checkpoint, Store};
use crate::config::{CutDtype, Settings, Switch};
use crate::events::ChangeCause;
use crate::gpu::Adapter;
use crate::schedule::Plan;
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
    assert!(!first.events.iter().any(|event| matches!(event, Event::Resumed { .. })));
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
fn a_resume_loses_no_layouts_if_its_plan_file_is_its_own_or_has_gone() {
    let folder = tempfile::tempdir().unwrap();
    let run = folder.path().join("run");
    let stored = write_plan(&folder.path().join("stored.json"), &stored_plan());
    let up_to = |steps, plan: Option<&Path>| {
        let mut settings = replaying(&stored, &run);
        settings.training.steps = Some(steps);
        settings.training.plan = plan.map(Into::into);
        let ended = finish(Run::new(settings));
        ended.weight_hash();
        assert!(!ended.events.iter().any(|event| matches!(event, Event::Replanning)));
        ended.events
    };
    up_to(1, Some(&stored));
    let own = write_plan(&run.join("plan.json"), &stored_plan());
    up_to(3, Some(&own));
    assert_eq!(read_plan(&run), stored_plan());

    let is_warning =
        |event: &Event| matches!(event, Event::Warning(Warning::PlanChangesLost { .. }));
    assert!(up_to(5, None).iter().any(is_warning));
    let plan = read_plan(&run);
    assert_eq!(plan["plan"], stored_plan()["earlier"][1]["layout"]["plan"]);
    assert_eq!(plan["earlier"][0]["last_step"], 2);
}

/// It is the start of a run that followed a plan file, with a cut in f16 and a change after step 2.
#[test]
fn a_stored_manifest_keeps_its_f16_cuts_its_commits_and_its_last_change() {
    let stored = Checkpoint::open(&fixture("optional-keys-1")).unwrap().run;
    let plan: Plan = serde_json::from_value(stored.plan["plan"].clone()).unwrap();
    assert_eq!((plan.f16_cuts.len(), &plan.f16_cuts), (1, &plan.cuts()));

    let run = tempfile::tempdir().unwrap();
    let store = Store::of_run(run.path());
    std::fs::create_dir_all(store.folder_of(0)).unwrap();
    let manifest = store.folder_of(0).join("manifest.json");
    std::fs::copy(fixture("optional-keys-1/manifest.json"), manifest).unwrap();
    let mut settings = replaying("".as_ref(), run.path());
    settings.training.steps = Some(1);
    settings.training.plan = None;
    let resumed = finish(Run::new(settings));
    resumed.result();
    let is_warning =
        |event: &Event| matches!(event, Event::Warning(Warning::PlanChangesLost { .. }));
    assert!(resumed.events.iter().any(is_warning));
    let commits = Checkpoint::open(&store.folder_of(1)).unwrap().run.data_commits;
    assert_eq!(commits, [("acme/tiny".into(), "a".repeat(40))].into());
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

    // Only the last layout has a cut, which is in f32, and it has one replica.
    let pins: [fn(&mut Settings); 3] = [
        |own| own.cut_dtype = CutDtype::F16,
        |own| own.dp = Some(2),
        |own| own.recompute = Switch::Off,
    ];
    for pin in pins {
        let mut plan = stored_plan();
        plan["plan"]["replicas"][0]["stages"][0]["recompute"] = json!(true);
        let mut pinned = settings(&plan);
        pin(&mut pinned.training);
        let refused = finish(Run::new(pinned));
        assert_eq!((refused.error_kind(), refused.losses().len()), (ErrorKind::Input, 0));
    }

    let model = Model::open(fixture("tied/model")).unwrap();
    let trainer = Trainer::new(model, &settings(&stored_plan()).training);
    assert_eq!(trainer.err().map(|error| error.kind()), Some(ErrorKind::Input));
}
