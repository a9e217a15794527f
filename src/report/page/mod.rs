//! `report.html`: one file, with no script and no outside resource.
//!
//! The code here decides what stands where, in percent of a drawing. The template has all markup.

mod axis;
mod chart;
mod format;
mod timeline;

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io};

use bytesize::ByteSize;
use indicatif::HumanCount;
use minijinja::{Environment, UndefinedBehavior, Value, context};

use super::About;
use super::history::History;
use super::usage::Usage;
use format::{duration, number, percent};
use timeline::Timeline;

const SHORTEST_PAUSE: Duration = Duration::from_secs(10);
/// So that one stalled write does not freeze the page for hours.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// Keeps the page to a thousandth of the run's time, on a slow disk too.
const PAUSE_PER_COST: u32 = 1000;

#[derive(Clone, Copy)]
pub enum Phase {
    Running,
    Ended,
}

pub struct Page {
    about: About,
    pub timeline: Timeline,
    due: Instant,
}

impl Page {
    pub fn new(about: About) -> Self {
        Self { about, timeline: Timeline::new(), due: Instant::now() }
    }

    pub fn is_due(&self) -> bool {
        Instant::now() >= self.due
    }

    /// A reader sees the old page or the new one, never a part.
    pub fn write(
        &mut self,
        path: &Path,
        history: &History,
        usage: &Usage,
        phase: Phase,
    ) -> io::Result<()> {
        // One fixed name, so that killed runs leave no heap of drafts.
        let (start, draft) = (Instant::now(), path.with_extension("html.partial"));
        let html = self.render(history, usage, phase).map_err(io::Error::other);
        let written = html.and_then(|html| fs::write(&draft, html));
        let replaced = written.and_then(|()| fs::rename(&draft, path));
        if replaced.is_err() {
            _ = fs::remove_file(&draft);
        }
        let pause = start.elapsed() * PAUSE_PER_COST;
        self.due = Instant::now() + pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        replaced
    }

    fn render(
        &self,
        history: &History,
        usage: &Usage,
        phase: Phase,
    ) -> Result<String, minijinja::Error> {
        let About { title, facts, workers, steps, done, .. } = &self.about;
        let status = match phase {
            Phase::Running => "running",
            Phase::Ended if history.last_step < *steps => "stopped",
            Phase::Ended => "finished",
        };
        let page = context! {
            title,
            status,
            step => HumanCount(history.last_step).to_string(),
            steps => HumanCount(*steps).to_string(),
            progress => percent(history.last_step as f64, *steps as f64),
            resumed => done.filter(|done| *done > 0).map(|done| HumanCount(done).to_string()),
            facts => Value::from_iter(facts.iter().map(|(label, text)| context! { label, text })),
            figures => figures(history),
            charts => chart::all(history),
            workers => time_of_workers(usage),
            timeline => self.timeline.draw(workers),
        };
        let mut templates = Environment::new();
        templates.set_undefined_behavior(UndefinedBehavior::Strict);
        templates.add_template("report.css", include_str!("report.css"))?;
        // The name's ending is what turns escaping on.
        templates.render_named_str("report.html", include_str!("report.html"), page)
    }
}

fn figures(history: &History) -> Value {
    let loss = |loss: f64| format!("{loss:.4}");
    let has_steps = history.seconds > 0.0;
    let figures = [
        ("Loss", history.loss.latest().map(loss)),
        ("Validation loss", history.validation_loss.latest().map(loss)),
        ("Tokens", has_steps.then(|| number(history.tokens as f64))),
        ("Tokens a second", has_steps.then(|| number(history.tokens as f64 / history.seconds))),
        ("Time in steps", has_steps.then(|| duration(history.seconds))),
        ("Skipped steps", has_steps.then(|| HumanCount(history.skipped_steps()).to_string())),
    ];
    figures
        .into_iter()
        .filter_map(|(label, text)| Some(context! { label, text => text? }))
        .collect()
}

fn time_of_workers(usage: &Usage) -> Value {
    let rows = usage.workers().map(|(name, account, waiting)| {
        let parts =
            [("computing", account.computing), ("sending", account.sending), ("waiting", waiting)];
        let total = parts.iter().map(|(_, seconds)| seconds).sum();
        let parts = parts.map(|(kind, seconds)| {
            context! { kind, share => percent(seconds, total), time => duration(seconds) }
        });
        context! { name, parts, memory => ByteSize(account.bytes).to_string() }
    });
    rows.collect()
}
