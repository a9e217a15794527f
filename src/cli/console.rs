//! Results go to standard output, and messages and progress bars to standard error.

use std::fmt::Display;
use std::io::Write;
use std::sync::Mutex;

use indicatif::{ProgressBar, ProgressStyle, WeakProgressBar};

use crate::error::{Error, Result};
use crate::printable::printable;
use crate::threads::lock;

/// The newest bar.
static SHOWN: Mutex<Option<WeakProgressBar>> = Mutex::new(None);

/// From any thread. In one write, so that the lines of tasks that share a log stay whole.
/// A message may quote another host, so its control characters are escaped.
pub fn note(message: impl Display) {
    let line = printable(&format!("{message}\n"));
    // A closed pipe is no reason to end a run.
    above_bar(|| _ = std::io::stderr().write_all(line.as_bytes()));
}

/// Asks for input, which is typed on the same line.
pub fn prompt(text: &str) {
    _ = std::io::stderr().write_all(text.as_bytes());
}

pub fn warn(message: impl Display) {
    note(format_args!("warning: {message}"));
}

fn above_bar<T>(print: impl FnOnce() -> T) -> T {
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

/// To standard output, at once. A reader that has gone, such as `head`, ends the command quietly.
pub fn print(text: impl Display) -> Result<()> {
    let mut out = std::io::stdout().lock();
    match write!(out, "{text}").and_then(|()| out.flush()) {
        Err(cause) if cause.kind() == std::io::ErrorKind::BrokenPipe => std::process::exit(0),
        written => written.map_err(|cause| Error::other(format!("cannot print: {cause}"))),
    }
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(printable_json(&serde_json::to_string_pretty(value).expect("plain data")))
}

/// To standard output, for a command that must go on whatever becomes of its reader.
pub fn write_json_line(json: &str) -> std::io::Result<()> {
    let line = printable_json(json);
    above_bar(|| {
        let mut out = std::io::stdout().lock();
        out.write_all(line.as_bytes()).and_then(|()| out.flush())
    })
}

/// With a line's end. JSON lets the control characters above 31 stand, which some terminals obey too.
fn printable_json(json: &str) -> String {
    let escaped = |c: char| match c {
        '\x7f'..='\u{9f}' => format!("\\u{:04x}", u32::from(c)),
        _ => c.to_string(),
    };
    json.chars().map(escaped).collect::<String>() + "\n"
}
