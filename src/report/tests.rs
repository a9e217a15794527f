//! A run's outputs together, as their readers find them in the folder.

use std::fs;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Evaluation, OUTPUT_NAMES, Outputs, Recorder, RunDescription, changes, tensorboard};
use crate::events::{Activity, Event, Span, StepRecord, WorkerStats};
use crate::held_folder::HeldFolder;
use crate::ids::Step;
use crate::status::{Status, StatusBoard};

fn description(done: Option<u64>) -> RunDescription {
    let workers = vec!["worker 0".into()];
    RunDescription {
        title: "tales".into(),
        facts: Vec::new(),
        workers,
        steps: 6,
        done,
        trace: true,
        board: StatusBoard::default(),
    }
}

fn open(folder: &Path, description: RunDescription) -> crate::Result<Outputs> {
    Outputs::open(&HeldFolder::take(folder)?.into(), description)
}

fn record(step: u64, loss: Option<f64>) -> StepRecord {
    let plain = StepRecord { loss_scale: 1.0, tokens: 100, seconds: 0.5, ..StepRecord::default() };
    StepRecord { step: Step(step), loss, grad_norm: loss, skipped: loss.is_none(), ..plain }
}

/// Returns the stats of a worker that runs forward passes of a millisecond each, starting now.
fn worker_stats(passes: u64) -> WorkerStats {
    let now = Instant::now();
    let spans = (0..passes).map(|pass| {
        let [start, end] = [pass, pass + 1].map(|at| now + Duration::from_millis(at));
        Span { activity: Activity::Compute, name: format!("0F{pass}"), start, end }
    });
    WorkerStats { spans: spans.collect(), ..WorkerStats::default() }
}

/// Reports these steps, and an evaluation after every second one.
fn train(outputs: &mut Outputs, steps: RangeInclusive<u64>, loss: f64) {
    for step in steps {
        outputs.step(&StepRecord { workers: vec![worker_stats(2)], ..record(step, Some(loss)) });
        if step % 2 == 0 {
            outputs.evaluation(&Evaluation::new(Step(step), loss));
        }
    }
}

fn read(folder: &Path, name: &str) -> String {
    fs::read_to_string(folder.join(name)).unwrap()
}

/// The steps and values under `key` in `metrics.jsonl`.
fn metrics(folder: &Path, key: &str) -> Vec<(u64, f32)> {
    let point = |line| {
        let line: serde_json::Value = serde_json::from_str(line).unwrap();
        Some((line["step"].as_u64()?, line[key].as_f64()? as f32))
    };
    read(folder, "metrics.jsonl").lines().filter_map(point).collect()
}

#[test]
fn a_resumed_run_has_each_step_once_everywhere() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let events = folder.join("tensorboard");
    train(&mut open(folder, description(None)).unwrap(), 1..=5, 3.0);
    let first_trace = read(folder, "trace.json");

    let mut outputs = open(folder, description(Some(2))).unwrap();
    assert_eq!([1, 2, 4].map(|step| outputs.has_evaluation(Step(step))), [false, true, false]);
    train(&mut outputs, 3..=6, 1.0);
    let losses = [(1, 3.0), (2, 3.0), (3, 1.0), (4, 1.0), (5, 1.0), (6, 1.0)];
    assert_eq!(metrics(folder, "loss"), losses);
    assert_eq!(tensorboard::read(&events, "train/loss"), losses);
    let validation_losses = [(2, 3.0), (4, 1.0), (6, 1.0)];
    assert_eq!(metrics(folder, "eval_loss"), validation_losses);
    assert_eq!(tensorboard::read(&events, "eval/loss"), validation_losses);

    outputs.finish().unwrap();
    let page = read(folder, "report.html");
    for text in [">finished<", "step 1: 3<", "step 3: 1<", "<dd>600</dd>", "Timeline of step 6"] {
        assert!(page.contains(text), "{text}");
    }
    assert!(page.contains("validation at step 2: 3<"));
    assert_eq!(read(folder, "trace.json"), first_trace);
    let trace: Vec<serde_json::Value> =
        serde_json::from_str(&read(folder, "trace-2.json")).unwrap();
    assert_eq!(trace[1]["args"]["step"], 3);
}

#[test]
fn a_resume_from_the_start_keeps_the_first_evaluation_even_if_it_was_no_number() {
    let folder = tempfile::tempdir().unwrap();
    let mut outputs = open(folder.path(), description(None)).unwrap();
    outputs.evaluation(&Evaluation::new(Step(0), f64::NAN));
    train(&mut outputs, 1..=2, 3.0);
    drop(outputs);
    assert!(open(folder.path(), description(Some(0))).unwrap().has_evaluation(Step(0)));
    assert_eq!(read(folder.path(), "metrics.jsonl"), "{\"step\":0,\"eval_loss\":null}\n");
}

#[test]
fn a_run_with_little_or_nothing_to_show_has_a_page() {
    for (losses, empty_charts) in [(&[][..], 5), (&[None], 2), (&[Some(0.0)], 0)] {
        let folder = tempfile::tempdir().unwrap();
        let mut outputs = open(folder.path(), description(None)).unwrap();
        assert!(read(folder.path(), "report.html").contains(">running<"));
        losses.iter().for_each(|&loss| outputs.step(&record(1, loss)));
        outputs.finish().unwrap();

        let page = read(folder.path(), "report.html");
        assert!(page.contains(">stopped<") && !page.contains("NaN"));
        assert_eq!(page.matches("No values").count(), empty_charts);
        let names = fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().file_name());
        let others = names.filter(|name| OUTPUT_NAMES.iter().all(|known| name != known));
        assert_eq!(Vec::from_iter(others), [".lock"]);
    }
}

#[test]
fn the_page_of_a_run_that_overfits_marks_its_best_step_and_cuts_off_its_start() {
    let folder = tempfile::tempdir().unwrap();
    let mut outputs = open(folder.path(), description(None)).unwrap();
    for step in 1..=100 {
        outputs.step(&record(step, Some(if step == 1 { 12.0 } else { 1.0 - step as f64 / 101.0 })));
        if step % 20 == 0 {
            let loss = 1.2 + step.abs_diff(60) as f64 / 50.0;
            let loss_by_file = [("a".into(), Some(loss - 0.5)), ("b".into(), Some(1.0))].into();
            outputs.evaluation(&Evaluation { loss_by_file, ..Evaluation::new(Step(step), loss) });
        }
    }
    outputs.finish().unwrap();

    let page = read(folder.path(), "report.html");
    // On a linear axis from 0 to 3.
    for text in ["left:60.0%;bottom:40.0%", "up to 12<", "class=\"key file-1\">b: 1<"] {
        assert!(page.contains(text), "{text}");
    }
    let of_file = tensorboard::read(&folder.path().join("tensorboard"), "eval/loss/a");
    assert_eq!(of_file[2], (60, 0.7));
}

#[test]
fn users_text_stays_text() {
    let folder = tempfile::tempdir().unwrap();
    let text = || String::from("\"><img>{{ 6 * 7 }}");
    let facts = vec![(text(), text())];
    let workers = vec![text()];
    let description = RunDescription { title: text(), facts, workers, ..description(None) };
    let mut outputs = open(folder.path(), description).unwrap();
    train(&mut outputs, 1..=1, 3.0);
    outputs.finish().unwrap();

    let page = read(folder.path(), "report.html");
    assert!(!page.contains("<img"));
    assert_eq!(page.matches("&quot;&gt;&lt;img&gt;{{ 6 * 7 }}").count(), 6);
}

#[test]
fn the_page_of_a_long_run_on_many_workers_is_small_and_shows_a_spike() {
    let folder = tempfile::tempdir().unwrap();
    let workers = (0..32).map(|rank| format!("worker {rank}")).collect();
    let description = RunDescription { workers, steps: 5000, trace: false, ..description(None) };
    let mut outputs = open(folder.path(), description).unwrap();
    for step in 1..5000 {
        outputs.step(&record(step, Some(if step == 1234 { 77.0 } else { 2.0 })));
    }
    let workers = vec![worker_stats(1000); 32];
    outputs.step(&StepRecord { workers, ..record(5000, Some(2.0)) });
    outputs.finish().unwrap();

    let page = read(folder.path(), "report.html");
    assert!(page.contains("from 2 to 77") && page.contains("the start of step 5,000"));
    assert!(page.len() < 600_000, "{}", page.len());
}

#[test]
fn a_run_outlives_outputs_that_cannot_be_written_and_the_page_comes_back() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    fs::write(folder.join("tensorboard"), "in the way").unwrap();
    fs::create_dir(folder.join("report.html")).unwrap();
    let mut outputs = open(folder, description(None)).unwrap();
    train(&mut outputs, 1..=6, 3.0);
    assert!(!folder.join("report.html.partial").exists());

    fs::remove_dir(folder.join("report.html")).unwrap();
    outputs.finish().unwrap();
    assert_eq!(metrics(folder, "loss").len(), 6);
    assert!(read(folder, "report.html").contains(">finished<"));
}

#[test]
fn the_marks_of_earlier_processes_stay_through_a_torn_line_and_reach_the_page_as_text() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let stored = include_str!("../../tests/fixtures/status-1/changes.jsonl");
    fs::write(folder.join("changes.jsonl"), format!("{stored}{{\"step\":17")).unwrap();
    let held = Arc::new(HeldFolder::take(folder).unwrap());
    let board = StatusBoard::default();
    let recorder = Recorder::start(held.clone(), board.clone(), Status::default);
    let description = RunDescription { board: board.clone(), steps: 200, ..description(None) };
    let mut outputs = Outputs::open(&held, description).unwrap();
    train(&mut outputs, 1..=200, 3.0);
    board.note(&Event::HostLeaving { host: "<img>".into() });
    outputs.finish().unwrap();
    drop(recorder);

    let marks = changes::read(folder);
    let steps = marks.iter().map(|mark| mark.step);
    assert_eq!(Vec::from_iter(steps), [0, 32, 47, 70, 70, 154, 159, 178, 200]);
    let page = read(folder, "report.html");
    assert!(page.contains("&lt;img&gt;") && !page.contains("<img"));
    assert_eq!(page.matches("<td><span class=\"key pin").count(), marks.len());
    // On each chart. Step 0 has no line, and the two marks of step 70 share one.
    assert_eq!(page.matches("class=\"mark\"").count(), 5 * 7);
    assert_eq!(page.matches(r#"left:35.0%"><b class="lost""#).count(), 5);
}
