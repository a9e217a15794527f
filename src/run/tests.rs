//! Runs as a program starts them, judged by their events and their files. `tests/cli` has those that
//! need several processes.

mod adapters;
#[path = "../../tests/cli/hosts/relay.rs"]
mod relay;
mod replay;
mod sources;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use itertools::Itertools;

use self::relay::{PERFECT_LINK, Relay};
use super::{Run, RunOutcome};
use crate::cluster::Agent;
use crate::config::{Interval, JoinSettings, Optimizer, Precision, RunSettings};
use crate::data::Example;
use crate::error::{ErrorKind, Result};
use crate::events::{Event, StepRecord, Subject, Warning};
use crate::model::{Lora, Model};
use crate::stop::StopToken;
use crate::threads::lock;

const VOCABULARY: u32 = 11;

fn own_model() -> Model {
    let mut model = Model::new(VOCABULARY as usize, 8);
    let table = model.matrix("table", VOCABULARY as usize, 8);
    let head = model.matrix("head", VOCABULARY as usize, 8);
    model.input_layer("in", &[table], move |tape| tape.embed(table, None));
    model.output_layer("out", &[head], move |tape, x| tape.cross_entropy(&x, head));
    model
}

/// Each counts up from another token.
fn examples(count: u32) -> Vec<Example> {
    let counting =
        |first| Example::new(&Vec::from_iter((first..first + 5).map(|id| id % VOCABULARY)));
    (0..count).map(counting).collect()
}

fn settings(out: &Path) -> RunSettings {
    let mut settings =
        RunSettings { out: Some(out.into()), resume: true, ..RunSettings::default() };
    // Automatic saves would fall on other steps on a slower machine.
    settings.checkpoint_every = Interval::Steps(u64::MAX);
    settings.training.steps = Some(8);
    settings.training.batch_size = 2;
    settings.training.lr = Some(0.02);
    settings.training.devices = vec![0];
    settings.training.precision = Precision::F32;
    settings
}

fn own_run(settings: RunSettings) -> Run {
    Run::new(settings).with_model(own_model()).with_examples(examples(7))
}

fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(path)
}

struct Ended {
    outcome: Result<RunOutcome>,
    events: Vec<Event>,
}

/// Trains, while `react` sees each event and may stop the run.
fn watch(run: Run, react: impl Fn(&Event, &StopToken) + Send + Sync + 'static) -> Ended {
    let stop = StopToken::new();
    let events = Arc::new(Mutex::new(Vec::new()));
    let heard = events.clone();
    let run = run.with_stop_token(stop.clone()).on_event(move |event| {
        react(event, &stop);
        lock(&heard).push(event.clone());
    });
    Ended { outcome: run.train(), events: std::mem::take(&mut lock(&events)) }
}

fn finish(run: Run) -> Ended {
    watch(run, |_, _| {})
}

fn is_step(event: &Event, step: u64) -> bool {
    matches!(event, Event::Step(record) if record.step.0 == step)
}

fn stop_after(run: Run, step: u64) -> Ended {
    watch(run, move |event, stop| {
        if is_step(event, step) {
            stop.stop();
        }
    })
}

impl Ended {
    #[track_caller]
    fn weight_hash(&self) -> &str {
        match &self.outcome {
            Ok(RunOutcome::Trained { weight_hash, .. }) => weight_hash,
            other => panic!("no result: {other:?}"),
        }
    }

    #[track_caller]
    fn result(&self) -> &Path {
        match &self.outcome {
            Ok(RunOutcome::Trained { result, .. }) => result,
            other => panic!("no result: {other:?}"),
        }
    }

    #[track_caller]
    fn error_kind(&self) -> ErrorKind {
        self.outcome.as_ref().unwrap_err().kind()
    }

    fn each<T>(&self, pick: impl Fn(&Event) -> Option<T>) -> Vec<T> {
        self.events.iter().filter_map(pick).collect()
    }

    fn losses(&self) -> Vec<Option<f64>> {
        self.each(|event| if let Event::Step(record) = event { Some(record.loss) } else { None })
    }

    fn validation_losses(&self) -> Vec<(u64, f64)> {
        self.each(|event| {
            if let Event::Evaluated { step, loss } = *event { Some((step, loss)) } else { None }
        })
    }

    fn saved_steps(&self) -> Vec<u64> {
        self.each(
            |event| if let Event::CheckpointSaved { step } = *event { Some(step) } else { None },
        )
    }
}

#[test]
fn a_model_of_ones_own_is_stopped_and_resumed_with_the_bits_of_an_unbroken_run() {
    let folder = tempfile::tempdir().unwrap();
    let run = |name: &str| {
        let settings = RunSettings { eval_every: Some(2), ..settings(&folder.path().join(name)) };
        own_run(settings).with_held_out_examples(examples(3))
    };
    let unbroken = finish(run("unbroken"));
    let validation = unbroken.validation_losses();
    assert_eq!(Vec::from_iter(validation.iter().map(|&(step, _)| step)), [0, 2, 4, 6, 8]);
    assert!(validation.is_sorted_by(|earlier, later| later.1 < earlier.1), "{validation:?}");

    let stopped = stop_after(run("broken"), 3);
    assert_eq!(stopped.error_kind(), ErrorKind::Interrupted);
    let done = stopped.losses().len() as u64;
    assert!(done < 8);
    // Step 2 was the best so far.
    assert_eq!(stopped.saved_steps(), [2, done]);

    let resumed = finish(run("broken"));
    assert!(
        resumed
            .events
            .iter()
            .any(|event| matches!(*event, Event::Resumed { step } if step == done))
    );
    assert_eq!([stopped.losses(), resumed.losses()].concat(), unbroken.losses());
    assert_eq!([stopped.validation_losses(), resumed.validation_losses()].concat(), validation);
    assert_eq!(resumed.weight_hash(), unbroken.weight_hash());

    own_model().with_weights(resumed.result()).unwrap();
}

#[test]
fn a_resume_on_other_examples_or_another_model_is_refused_and_costs_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let run = || own_run(settings(folder.path()));
    assert_eq!(stop_after(run(), 2).error_kind(), ErrorKind::Interrupted);

    let mut larger = own_model();
    let extra = larger.matrix("extra", 4, 8);
    larger.layers[0].parameters.push(extra);
    assert_eq!(finish(run().with_model(larger)).error_kind(), ErrorKind::Input);
    assert_eq!(finish(run().with_examples(examples(6))).error_kind(), ErrorKind::Input);

    let accepting = RunSettings { accept_changed_data: true, ..settings(folder.path()) };
    let resumed = finish(own_run(accepting).with_examples(examples(6)));
    assert!(resumed.outcome.is_ok() && resumed.losses().len() < 8);
    assert!(resumed.events.iter().any(|event| matches!(event, Event::DataChanged)));
}

#[test]
fn a_folder_that_is_still_locked_is_worth_a_retry() {
    let folder = tempfile::tempdir().unwrap();
    let run = || own_run(settings(folder.path()));
    stop_after(run(), 2);
    let earlier_process = crate::held_folder::HeldFolder::take(folder.path()).unwrap();
    assert!(finish(run()).error_kind().is_transient());
    drop(earlier_process);
    finish(run()).result();
}

#[test]
fn an_extended_run_keeps_the_warm_up_that_it_derived_at_its_start() {
    let folder = tempfile::tempdir().unwrap();
    let run = |steps| {
        let mut settings = settings(folder.path());
        settings.training.steps = Some(steps);
        stop_after(own_run(settings), 3)
    };
    run(40);
    let extended = run(4000);
    let changed = extended.each(|event| match event {
        Event::SettingChanged { setting, .. } => Some(setting.clone()),
        _ => None,
    });
    assert_eq!(changed, ["steps"]);
}

#[test]
fn a_model_that_the_program_has_opened_trains_as_one_that_the_settings_name() {
    let folder = tempfile::tempdir().unwrap();
    let on_files = |name: &str| {
        let mut settings = settings(&folder.path().join(name));
        settings.data = vec![fixture("tied/data.jsonl")];
        settings.training.steps = Some(2);
        settings
    };
    let path = fixture("tied/model");
    let named = RunSettings {
        model: Some(path.display().to_string()),
        lora_rank: Some(2),
        ..on_files("named")
    };
    let opened = Model::open(&path).unwrap().with_lora(&Lora::new(2)).unwrap();
    let given = Run::new(on_files("given")).with_model(opened);
    assert_eq!(finish(given).weight_hash(), finish(Run::new(named)).weight_hash());
}

/// An agent on a thread of this process, whose link to its run can be cut.
struct OtherHost {
    link: Relay,
    agent: JoinHandle<Result<()>>,
}

impl OtherHost {
    fn join(ticket: &Path, run: StopToken) -> Self {
        let ticket = std::fs::read_to_string(ticket).unwrap().parse().unwrap();
        let link = Relay::start(ticket, PERFECT_LINK);
        let settings = JoinSettings {
            ticket: link.ticket.reveal(),
            devices: vec![0],
            ..JoinSettings::default()
        };
        let agent = thread::spawn(move || {
            // The run would wait for ever for an agent that cannot join.
            Agent::new(settings).serve().inspect_err(|error| {
                if error.kind() != ErrorKind::HostLost {
                    run.stop();
                }
            })
        });
        Self { link, agent }
    }
}

fn recorded_steps(run: &Path) -> Vec<StepRecord> {
    let metrics = std::fs::read_to_string(run.join("metrics.jsonl")).unwrap();
    metrics.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The Euclidean distance between the weights of two models.
fn distance(a: &Path, b: &Path) -> f32 {
    let weights = |folder| {
        let model = Model::open(folder).unwrap();
        let names = model.parameters.iter().flat_map(|spec| spec.names());
        Vec::from_iter(names.flat_map(|name| model.initial_tensor(name, 0).unwrap()))
    };
    weights(a).iter().zip_eq(weights(b)).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt()
}

#[test]
fn a_run_that_loses_a_host_plans_again_resumes_from_its_checkpoint_and_records_each_step_once() {
    const LAST_BEFORE_CUT: u64 = 5;
    let folder = tempfile::tempdir().unwrap();
    let [broken, unbroken] = ["broken", "unbroken"].map(|name| folder.path().join(name));
    let base = fixture("tied/model");
    let on_one_host = |out| {
        let mut settings = settings(out);
        settings.model = Some(base.display().to_string());
        settings.data = vec![fixture("tied/data.jsonl")];
        // Adam would hide a gradient of the wrong size.
        settings.training.optimizer = Optimizer::Sgd;
        settings.training.lr = Some(0.05);
        settings
    };
    let mut on_two_hosts = on_one_host(&broken);
    on_two_hosts.checkpoint_every = Interval::Steps(2);
    on_two_hosts.training.pp = Some(2);
    on_two_hosts.training.host_timeout = 5.0;
    on_two_hosts.cluster.hosts = Some(2);
    on_two_hosts.cluster.listen = Some(([127, 0, 0, 1], 0).into());

    let other_host = Arc::new(Mutex::new(None));
    let shared = other_host.clone();
    // The run waits for its sink, so the cut comes at this step however slow the machine is.
    let ended = watch(Run::new(on_two_hosts), move |event, stop| {
        if let Event::TicketWritten { file } = event {
            *lock(&shared) = Some(OtherHost::join(file, stop.clone()));
        } else if is_step(event, LAST_BEFORE_CUT) {
            lock(&shared).as_ref().unwrap().link.set_down(true);
        }
    });
    let result = ended.result();
    let alone = finish(Run::new(on_one_host(&unbroken)));
    let OtherHost { agent, .. } = lock(&other_host).take().unwrap();
    assert_eq!(agent.join().unwrap().map_err(|error| error.kind()), Err(ErrorKind::HostLost));

    // A loaded machine may add silences that end by themselves.
    let mut of_host = ended.events.iter().filter(|event| {
        matches!(
            event,
            Event::HostJoined { .. }
                | Event::Warning(Warning::HostSilent { .. } | Warning::HostLost { .. })
        )
    });
    let (
        Some(Event::HostJoined { host: joined, .. }),
        Some(Event::Warning(Warning::HostLost { host: lost, cause })),
        Some(Event::Warning(Warning::HostSilent { host: silent, .. })),
    ) = (of_host.next(), of_host.next_back(), of_host.next_back())
    else {
        panic!("{:?}", ended.events);
    };
    assert_eq!([silent, lost], [joined; 2]);
    assert_eq!(cause.kind(), ErrorKind::HostLost);

    let is_milestone = |event: &&Event| {
        matches!(
            event,
            Event::Described { subject: Subject::Plan, .. }
                | Event::TrainingStarted { .. }
                | Event::TrainingEnded { .. }
                | Event::Replanning
                | Event::Warning(Warning::PinsDropped { .. })
                | Event::Resumed { .. }
        )
    };
    let milestones = Vec::from_iter(ended.events.iter().filter(is_milestone));
    let [
        Event::Described { .. },
        Event::TrainingStarted { done: 0, steps: 8 },
        Event::TrainingEnded { .. },
        Event::Replanning,
        Event::Warning(Warning::PinsDropped { settings: dropped }),
        Event::Described { .. },
        Event::Resumed { step: resumed },
        Event::TrainingStarted { done: restarted, steps: 8 },
        Event::TrainingEnded { done: 8 },
    ] = milestones[..]
    else {
        panic!("{milestones:?}");
    };
    assert_eq!(dropped, &["pp"]);
    // The cut may have caught the checkpoint of step 4 on its way.
    assert!([2, 4].contains(resumed) && restarted == resumed, "{milestones:?}");
    assert_eq!(ended.saved_steps(), [2, 4, 6, 8]);
    let taken = ended
        .each(|event| if let Event::Step(record) = event { Some(record.step.0) } else { None });
    // The report of the next step may have been through the link already.
    let expected = [LAST_BEFORE_CUT, LAST_BEFORE_CUT + 1]
        .map(|reached| Vec::from_iter((1..=reached).chain(resumed + 1..=8)));
    assert!(expected.contains(&taken), "{taken:?}");

    let recorded = recorded_steps(&broken);
    assert_eq!(Vec::from_iter(recorded.iter().map(|record| record.step.0)), Vec::from_iter(1..=8));
    for (found, right) in recorded.iter().zip_eq(recorded_steps(&unbroken)) {
        let is_near = |a: Option<f64>, b: Option<f64>| (a.unwrap() / b.unwrap() - 1.0).abs() < 1e-4;
        assert!(
            is_near(found.loss, right.loss) && is_near(found.grad_norm, right.grad_norm),
            "{found:?}, not {right:?}"
        );
    }
    assert!(distance(result, alone.result()) < 1e-4 * distance(&base, alone.result()));
}

#[test]
fn a_failed_save_leaves_the_older_checkpoint_and_the_next_one_works() {
    let folder = tempfile::tempdir().unwrap();
    let obstacle = folder.path().join("checkpoints/step-00000002");
    let mut settings = settings(folder.path());
    settings.training.steps = Some(3);
    settings.checkpoint_every = Interval::Steps(1);
    let ended = watch(own_run(settings), move |event, _| {
        if is_step(event, 2) {
            std::fs::write(&obstacle, "").unwrap();
        }
    });
    assert!(ended.outcome.is_ok());
    assert_eq!(ended.saved_steps(), [1, 3]);
    let kept = ended.each(|event| match *event {
        Event::Warning(Warning::SaveFailed { saved, .. }) => Some(saved),
        _ => None,
    });
    assert_eq!(kept, [1]);
    assert!(folder.path().join("checkpoints/step-00000001").is_dir());
}

#[test]
fn a_run_that_is_abandoned_stops_waiting_for_its_disk() {
    let folder = tempfile::tempdir().unwrap();
    let obstacle = folder.path().join("checkpoints/step-00000001");
    let mut settings = settings(folder.path());
    settings.checkpoint_every = Interval::Steps(1);
    let ended = watch(own_run(settings), move |event, stop| match event {
        Event::Step(_) => {
            std::fs::write(&obstacle, "").unwrap();
            stop.stop();
        }
        Event::Warning(Warning::WaitingToSave { .. }) => stop.abandon(),
        _ => {}
    });
    assert!(ended.outcome.is_err() && ended.saved_steps().is_empty());
    assert!(
        ended
            .events
            .iter()
            .any(|event| matches!(event, Event::Warning(Warning::WaitingToSave { .. })))
    );
}

#[test]
fn what_cannot_work_is_refused_before_anything_is_written() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("run");
    let with = |change: fn(&mut RunSettings)| {
        let mut settings = settings(&out);
        change(&mut settings);
        own_run(settings)
    };
    let mut on_files = settings(&out);
    on_files.data = vec![fixture("tied/data.jsonl")];
    let gpt2 = Model::open(fixture("gpt2/model")).unwrap();
    let beyond_positions = vec![0; gpt2.most_positions() + 2];
    let runs = [
        with(|settings| settings.cluster.hosts = Some(2)),
        with(|settings| settings.model = Some("another".into())),
        with(|settings| settings.lora_rank = Some(4)),
        with(|settings| settings.data = vec![fixture("tied/data.jsonl")]),
        with(|settings| settings.eval_fraction = Some(0.5)),
        with(|settings| settings.eval_every = Some(2)),
        with(|settings| settings.training.seq_len = Some(2)),
        with(|_| {}).with_examples(Vec::new()),
        with(|_| {}).with_held_out_examples(vec![Example::new(&[0, VOCABULARY])]),
        Run::new(on_files).with_model(own_model()),
        with(|_| {}).with_model(gpt2).with_examples(vec![Example::new(&beyond_positions)]),
    ];
    for (index, run) in runs.into_iter().enumerate() {
        assert_eq!(finish(run).error_kind(), ErrorKind::Input, "case {index}");
        assert!(!out.exists(), "case {index}");
    }
}
