//! Folders as runs leave them. The status of a live run is tested with processes, in `tests/cli`.

use std::sync::atomic::{AtomicBool, Ordering};

use tempfile::TempDir;

use super::*;
use crate::held_folder::HeldFolder;

/// A run on another machine has stored this at step 3 of 1,000. It must never be made again.
const STORED: &str = include_str!("../../../tests/fixtures/status-1/status.json");
/// Far beyond what any test needs.
const FOREVER: Duration = Duration::from_secs(400);

/// A folder with the checkpoint of step 3, and metrics up to step 6.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        let metrics = include_str!("../../../tests/fixtures/format-1/adamw-f32/metrics.jsonl");
        folder.write("metrics.jsonl", metrics);
        folder.write("checkpoints/step-00000003/manifest.json", "");
        folder
    }

    fn write(&self, name: &str, text: &str) {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn date_status(&self, time: SystemTime) {
        let file = fs::File::options().write(true).open(self.0.path().join(STATUS));
        file.unwrap().set_modified(time).unwrap();
    }

    fn hold(&self) -> HeldFolder {
        HeldFolder::take(self.0.path()).unwrap()
    }

    fn release(&self, held: HeldFolder) {
        drop(held);
        // A process that another test is starting shares the lock for a moment.
        while is_held(self.0.path()) {
            std::thread::yield_now();
        }
    }

    fn status(&self, patience: Duration) -> Status {
        status_within(self.0.path(), patience).unwrap()
    }

    fn state(&self) -> RunState {
        self.status(Duration::ZERO).progress.state
    }
}

#[test]
fn a_stored_status_is_believed_only_while_its_run_lives() {
    let folder = Folder::new();
    folder.write(STATUS, STORED);
    folder
        .date_status(folder.0.path().join("metrics.jsonl").metadata().unwrap().modified().unwrap());
    let held = folder.hold();
    let Status { progress, hosts } = folder.status(FOREVER);
    assert_eq!(
        (progress.state, progress.step, progress.steps),
        (RunState::Training, 3, Some(1000))
    );
    assert_eq!(hosts[1].workers[0].layers, "model.layers.1 to lm_head");
    assert_eq!(folder.state(), RunState::Silent);

    folder.release(held);
    let RunProgress { state, step, saved_step, .. } = folder.status(Duration::ZERO).progress;
    assert_eq!((state, step, saved_step), (RunState::Killed, 6, Some(3)));
    folder.write("model/step.txt", "6");
    assert_eq!(folder.state(), RunState::Killed);
    folder.write("model/step.txt", "1000");
    assert_eq!(folder.state(), RunState::Finished);
}

#[test]
fn a_run_whose_lock_cannot_be_seen_lives_while_its_status_changes_whatever_its_clock_says() {
    let folder = Folder::new();
    folder.write(STATUS, &STORED.replace(r#""step":3"#, r#""step":6"#));
    let mut slow_clock = SystemTime::now() - Duration::from_secs(3600);
    folder.date_status(slow_clock);
    let is_read = AtomicBool::new(false);
    let status = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_read.load(Ordering::Relaxed) {
                slow_clock += STATUS_INTERVAL;
                folder.date_status(slow_clock);
                std::thread::sleep(Duration::from_millis(20));
            }
        });
        let status = status_within(folder.0.path(), FOREVER);
        is_read.store(true, Ordering::Relaxed);
        status
    });
    assert_eq!(status.unwrap().progress.state, RunState::Training);
    assert_eq!(folder.state(), RunState::Killed);
}

#[test]
fn the_last_word_of_a_run_stands_until_another_process_takes_it_up() {
    let folder = Folder::new();
    let failed = STORED.replace("training", "failed");
    folder.write(STATUS, &failed.replace(r#""step":3"#, r#""step":6"#));
    assert_eq!(folder.state(), RunState::Failed);
    let held = folder.hold();
    assert_eq!(folder.state(), RunState::Starting);
    folder.release(held);

    // An older release has gone on from step 3, and has left the status as it was.
    folder.write(STATUS, &failed);
    assert_eq!(folder.state(), RunState::Ended);
    folder.write(STATUS, STORED);
    folder.date_status(SystemTime::UNIX_EPOCH);
    assert_eq!(folder.state(), RunState::Ended);
}

#[test]
fn the_folder_of_an_older_release_is_judged_by_its_lock_its_report_and_its_result() {
    let folder = Folder::new();
    folder.write(CONFIG, "steps = 6");
    folder.write("report.html", r#"<b class="status running">running</b>"#);
    let held = folder.hold();
    assert_eq!(folder.state(), RunState::Training);
    folder.release(held);
    assert_eq!(folder.state(), RunState::Killed);
    folder.write("report.html", r#"<b class="status stopped">stopped</b>"#);
    assert_eq!(folder.state(), RunState::Ended);
    folder.write("adapter/step.txt", "6");
    assert_eq!(folder.state(), RunState::Finished);
    folder.write(CONFIG, "steps = 9");
    assert_eq!(folder.state(), RunState::Ended);
    run_id::mark_as_copy(folder.0.path(), &run_id::RunId::random()).unwrap();
    assert_eq!(folder.state(), RunState::Copy);

    let empty = tempfile::tempdir().unwrap();
    assert_eq!(status_of(empty.path()).unwrap_err().kind(), crate::ErrorKind::Input);
    assert_eq!(fs::read_dir(empty.path()).unwrap().count(), 0);
}
