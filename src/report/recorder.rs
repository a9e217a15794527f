//! A thread that keeps a run's status and its marks in its folder, whatever the run is busy with.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::changes::{self, CHANGES};
use super::replace::replace;
use crate::cluster::Machine;
use crate::config::METRICS;
use crate::held_folder::HeldFolder;
use crate::status::{Status, StatusBoard};

pub const STATUS: &str = ".status.json";
/// How often the status is written. That it changes is a sign of life to a reader on another machine.
pub const STATUS_INTERVAL: Duration = Duration::from_secs(2);

/// The content of [`STATUS`].
#[derive(Serialize, Deserialize)]
pub struct StoredStatus {
    /// The fingerprint of the coordinator's machine.
    pub machine: String,
    /// In UTC, as RFC 3339 writes it.
    pub time: String,
    pub status: Status,
}

/// Dropping it writes the last status.
pub struct Recorder {
    end: mpsc::Sender<()>,
    thread: Option<JoinHandle<()>>,
}

/// What the thread works with.
struct Records<F> {
    folder: Arc<HeldFolder>,
    board: StatusBoard,
    status: F,
    /// How many of the board's marks are in the folder.
    written_marks: usize,
}

impl Recorder {
    /// It also gives `board` the marks that the folder has already.
    pub fn start(
        folder: Arc<HeldFolder>,
        board: StatusBoard,
        status: impl Fn() -> Status + Send + 'static,
    ) -> Self {
        let earlier =
            folder.path_if_in_place().map(|path| changes::read(&path)).unwrap_or_default();
        let written_marks = earlier.len();
        board.restore_marks(earlier);
        let mut records = Records { folder, board, status, written_marks };
        records.write();
        let (end, ended) = mpsc::channel();
        let thread = thread::spawn(move || {
            while ended.recv_timeout(STATUS_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                records.write();
            }
            records.write();
        });
        Self { end, thread: Some(thread) }
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        _ = self.end.send(());
        _ = self.thread.take().map(JoinHandle::join);
    }
}

impl<F: Fn() -> Status> Records<F> {
    /// What fails is tried again the next time. The run's other outputs warn of a full disk.
    fn write(&mut self) {
        // It is for the run's own thread to follow a folder that was moved, or to replace it.
        let Some(folder) = self.folder.path_if_in_place() else { return };
        self.write_marks(&folder);
        self.write_status(&folder.join(STATUS));
    }

    fn write_marks(&mut self, folder: &Path) {
        if !folder.join(CHANGES).exists() {
            // A run that ends before its first checkpoint must leave nothing in a new run's way.
            if !folder.join(METRICS).exists() {
                return;
            }
            self.written_marks = 0;
        }
        let marks = self.board.marks_after(self.written_marks);
        if !marks.is_empty() && changes::append(folder, &marks).is_ok() {
            self.written_marks += marks.len();
        }
    }

    fn write_status(&self, path: &Path) {
        let now = SystemTime::now();
        let stored = StoredStatus {
            machine: Machine::own().fingerprint(),
            time: humantime::format_rfc3339_seconds(now).to_string(),
            status: (self.status)(),
        };
        if replace(path, serde_json::to_vec(&stored).expect("a status is plain data")).is_ok() {
            return;
        }
        if stored.status.progress.state.is_live() {
            // This sign of life needs no room.
            _ = File::options().write(true).open(path).and_then(|file| file.set_modified(now));
        } else {
            // The old status would make the run look killed. Its other files tell more truly.
            _ = fs::remove_file(path);
        }
    }
}
