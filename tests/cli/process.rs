//! A running `motley`, which ends with its test.

use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use tempfile::NamedTempFile;

/// Turns a hang into a failure. It is far beyond what any test needs.
const TIMEOUT: Duration = Duration::from_secs(400);

pub struct Process {
    child: Child,
    log: NamedTempFile,
    /// How much of the log has been waited for.
    read: usize,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let file = || log.as_file().try_clone().unwrap();
        Self { child: command.stdout(file()).stderr(file()).spawn().unwrap(), log, read: 0 }
    }

    pub fn output(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.log.path()).unwrap()).into()
    }

    #[track_caller]
    pub fn wait_until(&mut self, what: &str, mut is_done: impl FnMut(&mut Self) -> bool) {
        let start = Instant::now();
        loop {
            let has_ended = self.has_ended();
            if is_done(self) {
                return;
            }
            assert!(!has_ended && start.elapsed() < TIMEOUT, "no {what} in:\n{}", self.output());
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    /// Returns the next line that holds `text`.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) -> String {
        let find = |process: &Self| {
            let log = process.output();
            let mut end = process.read;
            let mut lines = log[process.read..].split_inclusive('\n');
            let line = lines.find(|line| {
                end += line.len();
                line.contains(text) && line.ends_with('\n')
            });
            line.map(|line| (line.to_owned(), end))
        };
        self.wait_until(text, |process| find(process).is_some());
        let (line, end) = find(self).unwrap();
        self.read = end;
        line
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    #[track_caller]
    pub fn status(&mut self) -> ExitStatus {
        self.wait_until("exit", Self::has_ended);
        self.child.wait().unwrap()
    }

    #[track_caller]
    pub fn expect_exit(&mut self, code: i32, text: &str) {
        let status = self.status();
        let log = self.output();
        assert_eq!(status.code(), Some(code), "{log}");
        assert!(log.contains(text) && !log.contains("panicked"), "no {text} in:\n{log}");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
