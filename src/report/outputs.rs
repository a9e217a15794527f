//! The files that record a run. Once it has started, a failure to write one must not end the run.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::changes::CHANGES;
use super::description::RunDescription;
use super::history::History;
use super::metrics::{Evaluation, Metrics, MetricsLine};
use super::page::{PAGE, Page, PageState};
use super::standing::Standing;
use super::tensorboard::EventFile;
use super::trace::{self, Trace};
use super::usage::TimeUsage;
use crate::config::METRICS;
use crate::error::{Error, Result};
use crate::events::{self, Event, StepRecord, Warning};
use crate::held_folder::HeldFolder;
use crate::ids::Step;
use crate::status::StatusBoard;

const EVENTS: &str = "tensorboard";
const TRACE: &str = "trace.json";

/// The files of a run folder that record the run.
pub const OUTPUT_NAMES: [&str; 5] = [METRICS, EVENTS, PAGE, TRACE, CHANGES];

/// A stream that ends at its first failure, because nothing after a torn record can be read.
struct Expendable<T> {
    path: PathBuf,
    stream: Option<T>,
}

impl<T> Expendable<T> {
    fn create(path: PathBuf, create: impl FnOnce(&Path) -> io::Result<T>) -> Self {
        let mut created = Self { path, stream: None };
        match create(&created.path) {
            Ok(stream) => created.stream = Some(stream),
            Err(cause) => created.give_up(cause),
        }
        created
    }

    fn write(&mut self, write: impl FnOnce(&mut T) -> io::Result<()>) {
        if let Some(Err(cause)) = self.stream.as_mut().map(write) {
            self.give_up(cause);
        }
    }

    fn give_up(&mut self, cause: io::Error) {
        self.stream = None;
        let error = Error::writing(&self.path, cause);
        events::warn(Warning::OutputAbandoned { cause: error });
    }
}

pub struct Outputs {
    folder: Arc<HeldFolder>,
    /// For messages. The file stays open wherever its folder goes.
    metrics_path: PathBuf,
    metrics: Metrics,
    events: Expendable<EventFile>,
    trace: Option<Expendable<Trace>>,
    page: Page,
    history: History,
    usage: TimeUsage,
    board: StatusBoard,
    /// Whether the last write failed, so that one outage is one warning.
    are_metrics_failing: bool,
    is_page_failing: bool,
}

impl Outputs {
    /// What the folder holds of steps after `about.done` is dropped.
    pub fn open(held: &Arc<HeldFolder>, about: RunDescription) -> Result<Self> {
        let folder = held.path()?;
        let mut events = Expendable::create(folder.join(EVENTS), EventFile::create);
        let mut history = History::default();

        // Lines hold no time of day, so earlier steps are laid end to end from the run's start.
        let path = folder.join(METRICS);
        let now = SystemTime::now();
        let started = path.metadata().and_then(|file| file.created()).unwrap_or(now);
        let metrics = Metrics::open(&path, about.done.map(Step), |line| {
            history.push(line);
            let elapsed = Duration::try_from_secs_f64(history.seconds).unwrap_or_default();
            let at = started.checked_add(elapsed).map_or(now, |at| at.min(now));
            events.write(|events| events.append(line, at));
        });
        let metrics = metrics.map_err(|cause| Error::writing(&path, cause))?;
        events.write(EventFile::flush);

        let trace = about.trace.then(|| {
            let path = trace::free_path(folder.join(TRACE));
            Expendable::create(path, |path| Trace::create(path, &about.workers))
        });
        about.board.set_losses(history.loss.latest(), history.validation_loss.latest());
        let mut outputs = Self {
            folder: held.clone(),
            metrics_path: path,
            metrics,
            events,
            trace,
            usage: TimeUsage::new(&about.workers),
            board: about.board.clone(),
            page: Page::new(about),
            history,
            are_metrics_failing: false,
            is_page_failing: false,
        };
        outputs.write_page(PageState::Running);
        outputs.resume();
        Ok(outputs)
    }

    /// Steps start again now, after a pause.
    pub fn resume(&mut self) {
        self.usage.resume();
        self.page.timeline.resume();
    }

    pub fn step(&mut self, record: &StepRecord) {
        self.board.step(record, self.usage.step(record));
        self.page.timeline.step(record);
        if let Some(trace) = &mut self.trace {
            trace.write(|trace| trace.step(record));
        }
        self.append(MetricsLine::Step(record));
    }

    pub fn evaluation(&mut self, evaluation: &Evaluation) {
        self.append(MetricsLine::Evaluation(evaluation));
    }

    pub fn standing(&self) -> &Standing {
        &self.history.standing
    }

    /// The run has its result, and the report is to tell of these events.
    pub fn conclude(&mut self, events: &[Event]) {
        self.page.conclusion = Some(events.iter().map(Event::to_string).collect());
    }

    /// Whether `metrics.jsonl` has a validation loss for `step`, from before a resume or since.
    pub fn has_evaluation(&self, step: Step) -> bool {
        self.history.evaluated.contains(&step)
    }

    /// Of the first batch, before any update.
    pub fn first_loss(&self) -> Option<f64> {
        self.history.first_loss
    }

    /// Before the first step, and at the latest evaluation.
    pub fn validation_losses(&self) -> Option<(f64, f64)> {
        self.history.first_validation_loss.zip(self.history.validation_loss.latest())
    }

    /// Makes `metrics.jsonl` durable. A checkpoint taken after this failed may leave a gap in it.
    pub fn sync(&mut self) -> Result<()> {
        self.metrics.sync().map_err(|cause| Error::writing(&self.metrics_path, cause))
    }

    /// A trace holds the workers of one layout. The next layout gets a file of its own.
    pub fn finish_trace(&mut self) {
        if let Some(mut trace) = self.trace.take() {
            trace.write(Trace::finish);
        }
    }

    /// Ends a run, complete or not. Fails only if lines of `metrics.jsonl` are lost.
    pub fn finish(mut self) -> Result<()> {
        let synced = self.sync();
        self.finish_trace();
        self.write_page(PageState::Ended);
        if self.usage.workers().next().is_some() {
            events::emit(Event::TimeSummarized { table: self.usage.to_string() });
        }
        let steps = self.history.last_step;
        let skipped = self.history.skipped_steps();
        if 2 * skipped > steps && skipped < steps {
            events::warn(Warning::MostStepsSkipped { applied: steps - skipped, steps });
        }
        synced
    }

    fn append(&mut self, line: MetricsLine<'_>) {
        let written = self.metrics.append(line);
        if let Some(cause) = new_failure(written, &mut self.are_metrics_failing) {
            let error = Error::writing(&self.metrics_path, cause);
            events::warn(Warning::MetricsDelayed { cause: error });
        }
        self.events.write(|events| {
            events.append(line, SystemTime::now())?;
            events.flush()
        });
        self.history.push(line);
        if self.page.is_due() {
            self.write_page(PageState::Running);
        }
    }

    fn write_page(&mut self, state: PageState) {
        let Ok(path) = self.folder.path().map(|folder| folder.join(PAGE)) else { return };
        let written = self.page.write(&path, &self.history, &self.usage, state);
        if let Some(cause) = new_failure(written, &mut self.is_page_failing) {
            let error = Error::writing(&path, cause);
            events::warn(Warning::ReportDelayed { cause: error });
        }
    }
}

/// The cause of a failure, unless the attempt before failed too.
fn new_failure(attempt: io::Result<()>, is_failing: &mut bool) -> Option<io::Error> {
    let was_failing = std::mem::replace(is_failing, attempt.is_err());
    attempt.err().filter(|_| !was_failing)
}
