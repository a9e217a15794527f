//! Runs on preference pairs, and their reference through stops, resumes and changes.

use std::path::PathBuf;

use super::*;
use crate::config::{ObjectiveKind, Precision};
use crate::error::ErrorKind;
use crate::events::Event;
use crate::optim::Decay;
use crate::report::Standing;
use crate::run::{Run, RunOutcome};

fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(path)
}

fn pairs(numbers: std::ops::Range<u32>) -> Vec<Example> {
    numbers.map(|n| Example::pair(&[n % 11, n / 11], &[(n + 1) % 11, 3], &[(n + 5) % 11])).collect()
}

/// Its learning rate does not depend on how many steps there are.
fn settings(out: &Path, steps: u64) -> RunSettings {
    let mut settings =
        RunSettings { out: Some(out.into()), resume: true, ..RunSettings::default() };
    settings.model = Some(fixture("qwen3/model").display().to_string());
    settings.training.steps = Some(steps);
    settings.training.batch_size = 2;
    settings.training.lr = Some(1e-3);
    settings.training.lr_schedule = Decay::Constant;
    settings.training.warmup_steps = Some(0);
    settings.training.devices = vec![0];
    settings.training.precision = Precision::F32;
    settings
}

fn pair_run(settings: RunSettings) -> Run {
    Run::new(settings).with_examples(pairs(0..30)).with_held_out_examples(pairs(30..33))
}

/// What a run has done.
#[derive(Default)]
struct Seen {
    /// How many pairs it has set out to compute the reference of.
    pairs_to_compute: u64,
    losses: Vec<f64>,
    steps_with_held_out_rewards: Vec<u64>,
}

/// Trains, unless it is stopped once `most_pairs` have their reference. Returns the weights' hash.
fn train_until(run: Run, most_pairs: u64) -> (Seen, Result<String, ErrorKind>) {
    let stop = StopToken::new();
    let seen = Arc::new(Mutex::new(Seen::default()));
    let shared = seen.clone();
    let run = run.with_stop_token(stop.clone()).on_event(move |event| {
        let mut seen = lock(&shared);
        match *event {
            Event::TaskStarted { task: LongTask::Reference, done, total } => {
                seen.pairs_to_compute += total - done;
            }
            Event::TaskAdvanced { done } if seen.pairs_to_compute > 0 && done == most_pairs => {
                stop.stop()
            }
            Event::Step(ref record) => seen.losses.extend(record.rewards.and(record.loss)),
            Event::RewardsEvaluated { step, .. } => seen.steps_with_held_out_rewards.push(step),
            _ => {}
        }
    });
    let hash = run.train().map_err(|error| error.kind()).map(|outcome| match outcome {
        RunOutcome::Trained { weight_hash, .. } => weight_hash,
        other => panic!("{other:?}"),
    });
    (std::mem::take(&mut lock(&seen)), hash)
}

fn train(run: Run) -> Result<String, ErrorKind> {
    train_until(run, u64::MAX).1
}

#[test]
fn the_reference_is_computed_once_for_the_pairs_in_use_through_a_stop_and_an_extension() {
    let folder = tempfile::tempdir().unwrap();
    let run = |name: &str, steps| pair_run(settings(&folder.path().join(name), steps));
    let (unbroken, right_hash) = train_until(run("unbroken", 5), u64::MAX);
    assert_eq!(unbroken.pairs_to_compute, 5 * 2 + 3);
    assert_eq!(unbroken.losses[0], 2_f64.ln());
    assert_eq!(unbroken.steps_with_held_out_rewards, [0, 5]);
    let page = std::fs::read_to_string(folder.path().join("unbroken/report.html")).unwrap();
    assert!(page.contains("<h2>Reward margin</h2>") && page.contains("<h2>Reward accuracy</h2>"));

    assert_eq!(train_until(run("broken", 3), 4).1, Err(ErrorKind::Interrupted));
    assert_eq!(train_until(run("broken", 3), u64::MAX).0.pairs_to_compute, 3 * 2 + 3 - 4);
    // From here on the checkpoints hold it.
    std::fs::remove_file(folder.path().join("broken").join(References::NAME)).unwrap();
    let (extended, hash) = train_until(run("broken", 5), u64::MAX);
    assert_eq!(extended.pairs_to_compute, 2 * 2);
    assert_eq!(extended.losses, unbroken.losses[3..]);
    assert_eq!(hash.unwrap(), right_hash.unwrap());
}

#[test]
fn losses_under_another_beta_do_not_compete_for_the_best_step() {
    let folder = tempfile::tempdir().unwrap();
    let evaluated_steps = |steps, beta| {
        let mut settings = settings(folder.path(), steps);
        settings.training.dpo_beta = Some(beta);
        train_until(pair_run(settings), u64::MAX).0.steps_with_held_out_rewards
    };
    assert_eq!(evaluated_steps(1, 0.1), [0, 1]);
    assert_eq!(evaluated_steps(2, 0.1), [2]);
    assert_eq!(evaluated_steps(3, 0.5), [2, 3]);
    assert_eq!(Standing::read(folder.path(), 3).unwrap().best_steps().min(), Some(2));
}

#[test]
fn new_pairs_get_the_reference_of_the_starting_adapter_or_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let adapter = folder.path().join("start");
    let copy_adapter = |from: &Path| {
        std::fs::create_dir_all(&adapter).unwrap();
        for name in ["adapter_config.json", "adapter_model.safetensors"] {
            std::fs::copy(from.join(name), adapter.join(name)).unwrap();
        }
    };
    copy_adapter(&fixture("qwen3-lora/adapter"));
    let run = |name: &str, steps| {
        let mut settings = settings(&folder.path().join(name), steps);
        settings.adapter = Some(adapter.clone());
        settings.lora_dropout = Some(0.1);
        Run::new(settings).with_examples(pairs(0..30))
    };
    let unbroken = train(run("unbroken", 2)).unwrap();
    let short = train(run("extended", 1)).unwrap();

    copy_adapter(&folder.path().join("extended/adapter"));
    assert_eq!(train(run("extended", 2)), Err(ErrorKind::Input));
    assert_eq!(train(run("extended", 1)), Ok(short));
    copy_adapter(&fixture("qwen3-lora/adapter"));
    assert_eq!(train(run("extended", 2)), Ok(unbroken));
}

#[test]
fn an_objective_is_refused_on_the_other_kind_of_examples_and_cannot_change() {
    let folder = tempfile::tempdir().unwrap();
    let run = |objective| {
        let mut settings = settings(folder.path(), 1);
        settings.training.objective = objective;
        settings.accept_changed_data = true;
        Run::new(settings).with_examples(pairs(0..2))
    };
    let single = vec![Example::new(&[1, 2, 3])];
    for run in [
        run(ObjectiveKind::Sft),
        run(ObjectiveKind::Dpo).with_examples(single.clone()),
        run(ObjectiveKind::Auto).with_held_out_examples(single.clone()),
        run(ObjectiveKind::Auto).with_examples([single.clone(), pairs(0..2)].concat()),
    ] {
        assert_eq!(train(run), Err(ErrorKind::Input));
    }
    train(run(ObjectiveKind::Auto).with_examples(single)).unwrap();
    assert_eq!(train(run(ObjectiveKind::Auto)), Err(ErrorKind::Input));
}
