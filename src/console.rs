//! Messages and progress bars, on standard error.

use std::fmt::Display;
use std::io::Write;
use std::sync::Mutex;

use indicatif::{ProgressBar, ProgressStyle, WeakProgressBar};

use crate::threads::lock;

/// The newest bar.
static SHOWN: Mutex<Option<WeakProgressBar>> = Mutex::new(None);

/// From any thread. In one write, so that the lines of tasks that share a log stay whole.
pub fn note(message: impl Display) {
    // A closed pipe is no reason to end a run.
    above_bar(|| _ = std::io::stderr().write_all(format!("{message}\n").as_bytes()));
}

pub fn warn(message: impl Display) {
    note(format_args!("warning: {message}"));
}

fn above_bar(print: impl FnOnce()) {
    let shown = lock(&SHOWN).as_ref().and_then(WeakProgressBar::upgrade);
    match shown {
        Some(bar) => bar.suspend(print),
        None => print(),
    }
}

pub fn bar(total: u64, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("a valid template");
    let bar = ProgressBar::new(total).with_style(style.progress_chars("=> "));
    *lock(&SHOWN) = Some(bar.downgrade());
    bar
}

/// Some preparation that takes a while. Its bar goes when it is dropped.
pub struct Task(ProgressBar);

impl Task {
    pub fn start(title: String, total: usize) -> Self {
        note(title);
        Self(bar(total as u64, "[{bar:30}] {pos}/{len}"))
    }

    pub fn set_done(&self, done: usize) {
        self.0.set_position(done as u64);
    }
}
