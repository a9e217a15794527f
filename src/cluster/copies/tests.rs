//! Copies between two folders, without a network. `tests/cli/hosts` has those between processes.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use itertools::Itertools;
use serde_json::json;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::protocol::{CHUNK_BYTES, CopyOffer, FileEnd};
use super::source::Outgoing;
use super::*;
use crate::checkpoint::run_id::{self, RunId};
use crate::checkpoint::{Checkpoint, Store};
use crate::config::{CONFIG, JoinSettings, METRICS, PLAN};
use crate::error::{Error, ErrorKind, Result};
use crate::events::{Event, EventSink, Warning};
use crate::held_folder::HeldFolder;

const WEIGHTS: &str = "part/weights";

struct Hosts {
    root: TempDir,
    run: PathBuf,
    held: Arc<HeldFolder>,
    source: CopySource,
    copy: CopyFolder,
}

fn open_copy(path: &Path) -> Result<CopyFolder> {
    CopyFolder::open(path, &JoinSettings::default())
}

/// The lines of the steps up to `last`, which tell each `history` from any other.
fn metrics(last: u64, history: u32) -> String {
    (1..=last).map(|step| format!("{{\"step\":{step},\"seconds\":{history}}}\n")).collect()
}

impl Hosts {
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        let run = root.path().join("run");
        let held = Arc::new(HeldFolder::take(&run).unwrap());
        fs::write(run.join(CONFIG), "seed = 7").unwrap();
        fs::write(run.join(PLAN), "{}").unwrap();
        let source = CopySource::new(&held).unwrap();
        source.note_start();
        let copy = open_copy(&root.path().join("copy")).unwrap();
        Self { root, run, held, source, copy }
    }

    /// Saves `step` with a file of several chunks, and takes two more steps.
    fn save(&self, step: u64, history: u32) {
        self.save_with_milestones(step, history, &[]);
    }

    fn save_with_milestones(&self, step: u64, history: u32, milestones: &[u64]) {
        let weights = vec![(step * u64::from(history)) as u8; 2 * CHUNK_BYTES as usize + 5];
        let hash = |bytes: &[u8]| format!("{:x}", Sha256::digest(bytes));
        let blank = "0".repeat(64);
        let manifest = json!({
            "format": 2, "sha256": blank, "updates": {},
            "files": {WEIGHTS: hash(&weights), "empty": hash(&[])},
            "run": {"identity": {}, "pins": null, "plan": null, "pinned_steps": milestones},
            "counters": {"step": step, "examples": 0, "updates": 0, "futile_skips": 0, "scaler": []},
        })
        .to_string();
        let manifest = manifest.replace(&blank, &hash(manifest.as_bytes()));
        fs::write(self.run.join(METRICS), metrics(step + 2, history)).unwrap();
        let fill = |folder: &Path| {
            fs::create_dir(folder.join("part"))?;
            fs::write(folder.join(WEIGHTS), weights)?;
            fs::write(folder.join("empty"), "")?;
            Ok(fs::write(folder.join("manifest.json"), manifest)?)
        };
        crate::durable::create_folder(&self.checkpoint(step), fill).unwrap();
    }

    fn checkpoint(&self, step: u64) -> PathBuf {
        Store::of_run(&self.run).folder_of(step)
    }

    fn offer(&self, step: u64) -> (CopyOffer, Outgoing) {
        self.source.open(step, &self.copy.metrics_end()).unwrap().unwrap()
    }

    fn send(&self, step: u64) -> Result<()> {
        let (offer, mut outgoing) = self.offer(step);
        self.copy.receive(&offer, || outgoing.next_chunk())
    }

    /// A sender, with what it tells its keeper and its user.
    fn sender(
        &self,
        stall_timeout: Duration,
    ) -> (CopySender, Receiver<CopyReply>, Receiver<Event>) {
        let (to_keeper, replies) = mpsc::channel();
        let (to_user, events) = mpsc::channel();
        let sink = EventSink::new(move |event| _ = to_user.send(event.clone()));
        let reply = move |reply| _ = to_keeper.send(reply);
        let sender =
            CopySender::start(self.source.clone(), "host 1".into(), sink, stall_timeout, reply);
        (sender, replies, events)
    }

    #[track_caller]
    fn assert_copy_is(&self, step: u64, history: u32) {
        let [(_, folder)] = &Store::of_run(self.copy.path()).list().unwrap()[..] else { panic!() };
        assert_eq!(Checkpoint::open(folder).unwrap().counters.step.0, step);
        let kept = fs::read_to_string(self.copy.path().join(METRICS)).unwrap();
        assert_eq!(kept, metrics(step, history));
    }
}

#[test]
fn a_copy_gets_only_the_metrics_that_it_lacks_unless_their_history_differs() {
    let hosts = Hosts::new();
    for (step, history, is_appended) in [(100, 1, false), (200, 1, true), (300, 2, false)] {
        hosts.save(step, history);
        assert_eq!(hosts.offer(step).0.metrics.start > 0, is_appended);
        hosts.send(step).unwrap();
        hosts.assert_copy_is(step, history);
    }
}

#[test]
fn a_copy_that_is_cut_off_or_changed_at_any_chunk_leaves_the_one_before() {
    let hosts = Hosts::new();
    hosts.save(1, 1);
    hosts.send(1).unwrap();
    hosts.save(2, 1);
    // Three of the weights and one of the manifest, and then the metrics, which have no hash.
    let cuts = (0..5).map(|at| (at, true));
    for (broken_at, is_cut) in cuts.chain((0..4).map(|at| (at, false))) {
        let (offer, mut outgoing) = hosts.offer(2);
        let mut numbers = 0..;
        let broken = hosts.copy.receive(&offer, || {
            let mut chunk = outgoing.next_chunk()?;
            match numbers.next() == Some(broken_at) {
                true if is_cut => return Err(Error::fault("cut")),
                true => chunk[3] ^= 1,
                false => {}
            }
            Ok(chunk)
        });
        let kind = if is_cut { ErrorKind::Fault } else { ErrorKind::Damaged };
        assert_eq!(broken.unwrap_err().kind(), kind);
        hosts.assert_copy_is(1, 1);
    }
    hosts.send(2).unwrap();
    hosts.assert_copy_is(2, 1);
}

#[test]
#[cfg(unix)]
fn a_checkpoint_that_is_removed_on_its_way_still_arrives() {
    let hosts = Hosts::new();
    hosts.save(1, 1);
    let (offer, mut outgoing) = hosts.offer(1);
    fs::remove_dir_all(hosts.checkpoint(1)).unwrap();
    hosts.copy.receive(&offer, || outgoing.next_chunk()).unwrap();
    hosts.assert_copy_is(1, 1);
    assert!(hosts.source.open(1, &FileEnd::default()).unwrap().is_none());
}

#[test]
fn no_name_leads_out_of_the_copy() {
    let hosts = Hosts::new();
    hosts.save(1, 1);
    let outside = hosts.root.path().join("outside");
    for name in ["../../../../outside", "a/../../../../../outside", outside.to_str().unwrap(), ""] {
        let offer = CopyOffer { files: vec![(name.into(), 1)], ..hosts.offer(1).0 };
        assert!(hosts.copy.receive(&offer, || panic!("{name} is being written")).is_err());
        assert!(!outside.exists());
    }
}

#[test]
fn only_the_same_run_replaces_a_copy_and_nothing_else_is_written_to() {
    let hosts = Hosts::new();
    (1..=3).for_each(|step| hosts.save(step, 1));
    hosts.send(2).unwrap();
    let of_other_run = CopyOffer { run_id: RunId::random(), ..hosts.offer(3).0 };
    assert!(hosts.copy.receive(&of_other_run, || panic!("it is being written")).is_err());

    let resumed = HeldFolder::take(hosts.copy.path()).unwrap();
    assert!(hosts.send(3).is_err());
    let taken_over = RunId { takeovers: 1, ..hosts.offer(3).0.run_id };
    assert_eq!(run_id::of_run(&resumed).unwrap(), taken_over);
    assert!(run_id::of_copy(hosts.copy.path()).is_some());
    run_id::promote_copy(&resumed).unwrap();
    assert_eq!(run_id::of_run(&resumed).unwrap(), taken_over);
    drop(resumed);
    assert!(hosts.send(3).is_err());
    hosts.assert_copy_is(2, 1);

    for taken in [hosts.root.path(), &hosts.run, hosts.copy.path(), &hosts.run.join(CONFIG)] {
        assert_eq!(open_copy(taken).err().map(|error| error.kind()), Some(ErrorKind::Input));
    }
    let names = fs::read_dir(hosts.root.path()).unwrap().map(|entry| entry.unwrap().file_name());
    assert_eq!(names.sorted().collect_vec(), ["copy", "run"]);
}

#[test]
fn a_copy_follows_a_run_that_goes_back_and_sets_aside_what_it_had() {
    let hosts = Hosts::new();
    for (step, history) in [(5, 1), (5, 2), (3, 3)] {
        _ = fs::remove_dir_all(hosts.checkpoint(5));
        hosts.save(step, history);
        hosts.send(step).unwrap();
        hosts.assert_copy_is(step, history);
        let copied = Store::of_run(hosts.copy.path()).folder_of(step).join(WEIGHTS);
        assert_eq!(fs::read(copied).unwrap()[0], step as u8 * history as u8);
    }
    assert_eq!(fs::read_dir(Store::of_run(hosts.copy.path()).folder()).unwrap().count(), 3);
}

#[test]
fn a_coordinator_that_has_been_replaced_cannot_overwrite_a_copy() {
    let hosts = Hosts::new();
    (1..=2).for_each(|step| hosts.save(step, 1));
    let (mut offer, mut outgoing) = hosts.offer(1);
    offer.run_id.takeovers += 1;
    hosts.copy.receive(&offer, || outgoing.next_chunk()).unwrap();
    assert_eq!(hosts.send(2).unwrap_err().kind(), ErrorKind::Input);
    hosts.assert_copy_is(1, 1);
}

#[test]
fn only_a_later_takeover_of_the_same_run_stops_a_coordinator() {
    let hosts = Hosts::new();
    hosts.save(1, 1);
    let own = hosts.offer(1).0.run_id;
    for harmless in [own.clone(), RunId { takeovers: 9, ..RunId::random() }] {
        hosts.source.note_kept_run("host 1", &harmless);
        assert_eq!(hosts.source.replacement(), None);
    }
    // The keeper's own copy has been resumed.
    hosts.send(1).unwrap();
    run_id::promote_copy(&HeldFolder::take(hosts.copy.path()).unwrap()).unwrap();
    hosts.source.note_kept_run("host 1", &run_id::found_in(hosts.copy.path()).unwrap());
    assert_eq!(hosts.source.replacement().map(|error| error.kind()), Some(ErrorKind::Input));
}

#[test]
fn nothing_is_offered_before_the_run_has_started() {
    let hosts = Hosts::new();
    hosts.save(1, 1);
    let source = CopySource::new(&hosts.held).unwrap();
    assert_eq!(source.newest_step(), 0);
    source.note_start();
    assert_eq!(source.newest_step(), 1);
}

#[test]
fn a_copy_gets_the_milestones_that_it_has_missed_and_keeps_them_while_the_run_does() {
    let hosts = Hosts::new();
    let (sender, replies, _events) = hosts.sender(Duration::MAX);
    let ask = || {
        sender.submit(CopyRequest::NextOffer {
            failure: None,
            metrics: hosts.copy.metrics_end(),
            kept_run: None,
        })
    };
    let receive = || {
        let Ok(CopyReply::Offer(offer)) = replies.recv() else { panic!("no offer") };
        let next_chunk = || {
            sender.submit(CopyRequest::NextChunk);
            let Ok(CopyReply::Chunk(chunk)) = replies.recv() else { panic!("no chunk") };
            Ok(chunk.into_vec())
        };
        hosts.copy.receive(&offer, next_chunk).unwrap();
        let stored = Store::of_run(hosts.copy.path()).list().unwrap();
        stored.into_iter().map(|(step, _)| step).collect_vec()
    };
    hosts.save(1, 1);
    hosts.save_with_milestones(2, 1, &[1]);
    ask();
    assert_eq!(receive(), [2]);
    ask();
    assert_eq!(receive(), [2, 1]);
    assert!(sender.is_on_its_way_to(2));
    assert_eq!(fs::read_to_string(hosts.copy.path().join(METRICS)).unwrap(), metrics(2, 1));
    for (step, milestone) in [(3, 1), (4, 3)] {
        hosts.save_with_milestones(step, 1, &[milestone]);
        ask();
        assert_eq!(receive(), [step, milestone]);
    }
}

#[test]
fn a_keeper_that_keeps_failing_is_one_warning_and_is_offered_each_newer_step() {
    let hosts = Hosts::new();
    let (sender, replies, events) = hosts.sender(Duration::MAX);
    let mut failure = None;
    for step in 1..=3 {
        hosts.save(step, 1);
        sender.submit(CopyRequest::NextOffer {
            failure,
            metrics: FileEnd::default(),
            kept_run: None,
        });
        assert!(matches!(replies.recv(), Ok(CopyReply::Offer(offer)) if offer.step == step));
        assert!(sender.is_on_its_way_to(step) && !sender.is_on_its_way_to(step - 1));
        failure = Some(Error::new(ErrorKind::DiskFull, "full"));
    }
    drop(sender);
    let events = Vec::from_iter(events);
    assert!(matches!(events[..], [Event::Warning(Warning::CopyFailed { step: 1, .. })]));
}

#[test]
fn a_keeper_that_stalls_is_a_warning_and_is_not_waited_for() {
    let hosts = Hosts::new();
    hosts.save(1, 1);
    let (sender, replies, events) = hosts.sender(Duration::ZERO);
    sender.submit(CopyRequest::NextOffer {
        failure: None,
        metrics: FileEnd::default(),
        kept_run: None,
    });
    assert!(matches!(replies.recv(), Ok(CopyReply::Offer(_))));
    while sender.is_on_its_way_to(1) {
        std::thread::sleep(Duration::from_millis(10));
    }
    assert!(matches!(events.try_recv(), Ok(Event::Warning(Warning::CopyFailed { .. }))));
    sender.submit(CopyRequest::NextChunk);
    assert!(matches!(replies.recv(), Ok(CopyReply::Withdrawn)));
}

#[test]
fn a_stored_run_and_its_copy_still_know_each_other() {
    let hosts = Hosts::new();
    hosts.save(1, 1);
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/marks-1");
    fs::copy(stored.join("run-id"), hosts.run.join("run-id")).unwrap();
    assert_eq!(run_id::of_run(&hosts.held).ok(), run_id::of_copy(&stored));
    assert_eq!(run_id::of_copy(&stored).unwrap().takeovers, 1);
}
