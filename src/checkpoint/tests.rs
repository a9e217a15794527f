//! Saving and opening checkpoints, whole and damaged.

use std::fs;
use std::path::Path;

use super::*;
use crate::autograd::Parameter;
use crate::error::{ErrorKind, Result};
use crate::gpu::Dtype;
use crate::held_folder::HeldFolder;
use crate::ids::Step;
use crate::model::Model;

fn model() -> Model {
    let mut model = Model::new(4, 6);
    model.gain("gain", 6);
    model
}

fn writer(store: &Store, keep: usize) -> Writer {
    let folder = HeldFolder::take(store.folder().parent().unwrap()).unwrap();
    Writer::new(folder.into(), Retention::newest(keep))
}

/// The fragments of two owners, with one value for each quantity.
fn state(values: [f32; 3], updates: u64) -> TrainedState<Snapshot> {
    let mut fragments = Vec::new();
    for (quantity, value) in Quantity::STATE.into_iter().zip(values) {
        for numbers in [4..8, 0..4] {
            let bytes = Dtype::F32.encode(&[value; 4]).into();
            fragments.push(SavedFragment {
                quantity,
                parameter: Parameter(0),
                numbers,
                updates,
                bytes,
            });
        }
    }
    TrainedState { source: Snapshot(fragments), has_moments: true, range_len: 8 }
}

/// Each number is ten times the step, plus 0 in the master weights, and 1 or 2 in the moments.
fn save(store: &Store, step: u64, keep: usize) -> Result<()> {
    let mut state = state([0, 1, 2].map(|kind| (10 * step + kind) as f32), step - 1);
    let counters = Counters {
        step: Step(step),
        scaler: vec![0.1 + 0.2, 2f64.powi(64)],
        ..Counters::default()
    };
    writer(store, keep).save(&model(), &mut state, &counters, &RunInfo::default())
}

fn names(run: &Path) -> Vec<String> {
    let entries = fs::read_dir(run.join(Store::NAME)).unwrap();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn the_newest_comes_back_whole_and_old_ones_go_only_after_a_new_one_is_safe() {
    let run = tempfile::tempdir().unwrap();
    let store = Store::of_run(run.path());
    assert!(store.newest().unwrap().is_none());
    [8, 9, 10].into_iter().for_each(|step| save(&store, step, 2).unwrap());
    assert_eq!(names(run.path()), ["step-00000009", "step-00000010"]);

    // These fail halfway through their files.
    let mut incomplete = state([1.0; 3], 1);
    incomplete.source.0.pop();
    let counters = Counters { step: Step(11), ..Counters::default() };
    for mut broken in [state([1.0, f32::NAN, 1.0], 1), incomplete] {
        writer(&store, 1).save(&model(), &mut broken, &counters, &RunInfo::default()).unwrap_err();
    }
    assert_eq!(names(run.path()), ["step-00000009", "step-00000010"]);

    let checkpoint = store.newest().unwrap().unwrap().checkpoint;
    assert_eq!(checkpoint.counters.scaler, [0.1 + 0.2, 2f64.powi(64)]);
    let spec = &model().parameters[0];
    let saved = checkpoint.state_of(spec, &spec.segments()[0]).unwrap().unwrap();
    assert_eq!(saved.master, [100.0; 6]);
    assert_eq!(saved.moments, [[101.0; 6], [102.0; 6]]);
    assert_eq!(saved.updates, 9);
}

#[test]
fn a_checkpoint_with_any_file_missing_cut_or_changed_is_passed_over() {
    let harms: [fn(&Path); 3] = [
        |file| fs::remove_file(file).unwrap(),
        |file| fs::write(file, &fs::read(file).unwrap()[..40]).unwrap(),
        |file| {
            let mut bytes = fs::read(file).unwrap();
            let at = bytes
                .windows(9)
                .position(|text| text == b"\"step\": 2")
                .map_or(bytes.len() - 2, |at| at + 8);
            bytes[at] ^= 1;
            fs::write(file, bytes).unwrap();
        },
    ];
    for file in ["manifest.json", "model/model.safetensors", "second/model.safetensors"] {
        for harm in harms {
            let run = tempfile::tempdir().unwrap();
            let store = Store::of_run(run.path());
            [1, 2].into_iter().for_each(|step| save(&store, step, 2).unwrap());
            harm(&run.path().join("checkpoints/step-00000002").join(file));
            let found = store.newest().unwrap().unwrap();
            assert_eq!(found.checkpoint.counters.step, Step(1), "{file}");
            assert_eq!(found.damaged[0].error.kind(), ErrorKind::Damaged);
            Store::set_aside(&found.damaged[0].folder).unwrap();
            save(&store, 2, 1).unwrap();
            assert_eq!(names(run.path()), ["step-00000002", "step-00000002.damaged-1"]);

            harm(&run.path().join("checkpoints/step-00000002").join(file));
            assert_eq!(store.newest().err().map(|error| error.kind()), Some(ErrorKind::Input));
        }
    }
}

#[test]
fn what_a_killed_save_left_is_ignored_and_cleared() {
    let run = tempfile::tempdir().unwrap();
    let store = Store::of_run(run.path());
    save(&store, 1, 3).unwrap();
    fs::create_dir_all(run.path().join("checkpoints/.unfinished-x/folder/model")).unwrap();
    assert!(store.newest().unwrap().unwrap().damaged.is_empty());
    save(&store, 2, 3).unwrap();
    assert_eq!(names(run.path()), ["step-00000001", "step-00000002"]);
}

#[test]
fn a_newer_format_is_not_passed_over_and_the_message_says_so() {
    let run = tempfile::tempdir().unwrap();
    let store = Store::of_run(run.path());
    [1, 2].into_iter().for_each(|step| save(&store, step, 2).unwrap());
    fs::write(run.path().join("checkpoints/step-00000002/manifest.json"), r#"{"format": 3}"#)
        .unwrap();
    let error = store.newest().err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Input);
    assert!(error.to_string().contains("newer Motley"));
}

#[test]
fn a_tensor_file_that_verifies_but_does_not_open_is_refused_rather_than_passed_over() {
    let run = tempfile::tempdir().unwrap();
    let store = Store::of_run(run.path());
    save(&store, 1, 2).unwrap();
    let newest = run.path().join("checkpoints/step-00000002");
    fs::create_dir_all(newest.join("model")).unwrap();
    fs::write(newest.join("model/model.safetensors"), "not a tensor file").unwrap();
    manifest::write(&newest, Counters::default(), RunInfo::default(), Default::default()).unwrap();
    assert_eq!(store.newest().err().map(|error| error.kind()), Some(ErrorKind::Input));
}
