//! `report.html`: one file, with no script and no outside resource.
//!
//! The code here computes the figures and their positions, in percent of a drawing. The template
//! has all markup but the timeline's.

mod axis;
mod chart;
mod format;
mod loss;
mod marks;
mod paths;
mod timeline;

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io};

use bytesize::ByteSize;
use indicatif::HumanCount;
use minijinja::{Environment, UndefinedBehavior, Value, context};

use super::description::RunDescription;
use super::history::History;
use super::replace::replace;
use super::standing::export_command;
use super::usage::TimeUsage;
use format::{duration, number, percent};
use timeline::MeasuredTimeline;

pub const PAGE: &str = "report.html";

/// The least time between two writes of the page.
const SHORTEST_PAUSE: Duration = Duration::from_secs(10);
/// The pause has a limit, so that one stalled write does not freeze the page for hours.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// The pause is this many times as long as the last write took, so that the page costs a thousandth
/// of the run's time, on a slow disk too.
const PAUSE_PER_COST: u32 = 1000;

#[derive(Clone, Copy)]
pub enum PageState {
    Running,
    Ended,
}

pub struct Page {
    description: RunDescription,
    pub timeline: MeasuredTimeline,
    /// The last lines of a run that has its result.
    pub conclusion: Option<Vec<String>>,
    /// When the page should next be written.
    due: Instant,
}

impl Page {
    pub fn new(description: RunDescription) -> Self {
        Self {
            description,
            timeline: MeasuredTimeline::new(),
            conclusion: None,
            due: Instant::now(),
        }
    }

    pub fn is_due(&self) -> bool {
        Instant::now() >= self.due
    }

    /// Replaces the page. A reader sees the old page or the new one, never a part.
    pub fn write(
        &mut self,
        path: &Path,
        history: &History,
        usage: &TimeUsage,
        state: PageState,
    ) -> io::Result<()> {
        let start = Instant::now();
        let html = self.render(history, usage, state).map_err(io::Error::other);
        let replaced = html.and_then(|html| replace(path, html));
        let pause = start.elapsed() * PAUSE_PER_COST;
        self.due = Instant::now() + pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        replaced
    }

    fn render(
        &self,
        history: &History,
        usage: &TimeUsage,
        state: PageState,
    ) -> Result<String, minijinja::Error> {
        let RunDescription { title, facts, workers, steps, done, board, .. } = &self.description;
        let marks = board.marks_after(0);
        let status = match state {
            PageState::Running => "running",
            PageState::Ended if history.last_step < *steps && self.conclusion.is_none() => {
                "stopped"
            }
            PageState::Ended => "finished",
        };
        let page = context! {
            title,
            status,
            step => HumanCount(history.last_step).to_string(),
            steps => HumanCount(*steps).to_string(),
            progress => percent(history.last_step as f64, *steps as f64),
            resumed => done.filter(|done| *done > 0).map(|done| HumanCount(done).to_string()),
            facts => Value::from_iter(facts.iter().map(|(label, text)| context! { label, text })),
            conclusion => self.conclusion.clone().unwrap_or_else(|| best_so_far(history, title)),
            figures => figures(history),
            charts => chart::all(history),
            mark_lines => marks::lines(&marks, history.last_step),
            marks => marks::list(&marks),
            workers => time_of_workers(usage),
            timeline => self.timeline.draw(workers),
        };
        let mut templates = Environment::new();
        templates.set_undefined_behavior(UndefinedBehavior::Strict);
        templates.add_template("report.css", include_str!("report.css"))?;
        // The `.html` at the end of the template's name turns escaping on.
        templates.render_named_str("report.html", include_str!("report.html"), page)
    }
}

/// Whether the page in `folder` was left by a run that had not ended. Every release marks that alike.
pub fn page_says_running(folder: &Path) -> bool {
    fs::read_to_string(folder.join(PAGE))
        .is_ok_and(|page| page.contains(r#"class="status running""#))
}

/// For a run without a result, once its best step lies behind it.
fn best_so_far(history: &History, folder: &str) -> Vec<String> {
    let standing = &history.standing;
    let best =
        standing.best().filter(|best| best.step > 0 && standing.evaluations_since_best() > 0);
    let command = export_command(folder.as_ref());
    Vec::from_iter(
        best.map(|best| format!("The best step so far is {}. For it, run: {command}", best.step)),
    )
}

fn figures(history: &History) -> Value {
    let loss = |loss: f64| format!("{loss:.4}");
    let share = |share: f64| format!("{:.1}%", 100.0 * share);
    let has_steps = history.seconds > 0.0;
    let figures = [
        ("Loss", history.loss.latest().map(loss)),
        ("Validation loss", history.validation_loss.latest().map(loss)),
        ("Reward margin", history.rewards.margin.latest().map(loss)),
        ("Reward accuracy", history.rewards.accuracy.latest().map(share)),
        ("Validation margin", history.validation_rewards.margin.latest().map(loss)),
        ("Validation accuracy", history.validation_rewards.accuracy.latest().map(share)),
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

fn time_of_workers(usage: &TimeUsage) -> Value {
    let rows = usage.workers().map(|worker| {
        let waiting = usage.waiting(worker);
        let parts =
            [("computing", worker.computing), ("sending", worker.sending), ("waiting", waiting)];
        let total = parts.iter().map(|(_, seconds)| seconds).sum();
        let parts = parts.map(|(kind, seconds)| {
            context! { kind, share => percent(seconds, total), time => duration(seconds) }
        });
        context! { name => &worker.name, parts, memory => ByteSize(worker.bytes).to_string() }
    });
    rows.collect()
}
