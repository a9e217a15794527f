//! A download's progress on standard error: a bar on a terminal, and otherwise plain lines.

use std::time::{Duration, Instant};

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

use crate::console::note;

const BAR: &str = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
const LINE_INTERVAL: Duration = Duration::from_secs(10);
/// Smaller files arrive before anyone wonders.
const SILENT_BELOW_BYTES: u64 = 1 << 20;

pub struct Progress {
    bar: ProgressBar,
    size: u64,
    last_line: Instant,
}

impl Progress {
    pub fn start(label: String, done: u64, size: u64) -> Self {
        if size >= SILENT_BELOW_BYTES {
            let resumed = if done > 0 { format!(", from {}", HumanBytes(done)) } else { "".into() };
            note(format_args!("downloading {label} ({}{resumed})", HumanBytes(size)));
        }
        let style = ProgressStyle::with_template(BAR).expect("the template is valid");
        let bar = ProgressBar::new(size).with_style(style).with_finish(ProgressFinish::AndClear);
        let bar = bar.with_message(label).with_position(done);
        bar.reset_eta();
        Self { bar, size, last_line: Instant::now() }
    }

    pub fn advance(&mut self, bytes: u64) {
        self.bar.inc(bytes);
        if self.bar.is_hidden() && self.last_line.elapsed() >= LINE_INTERVAL {
            self.last_line = Instant::now();
            let (done, size) = (HumanBytes(self.bar.position()), HumanBytes(self.size));
            note(format_args!("{}: {done} of {size}", self.bar.message()));
        }
    }
}
