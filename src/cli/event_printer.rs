//! Shows the library's events: most as a line, and progress as a bar.

use std::io::IsTerminal;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use super::console::note;
use super::step_progress::{StepProgress, figures};
use super::task_bar::TaskBar;
use crate::events::{Event, Warning};
use crate::text_file;
use crate::threads::lock;

#[derive(Default)]
pub struct EventPrinter {
    /// The bars of the tasks that are under way, the newest last.
    tasks: Mutex<Vec<TaskBar>>,
    steps: Mutex<Option<StepProgress>>,
    /// Whether the user has been told that the run is saving in order to stop.
    is_saving_to_stop: AtomicBool,
}

impl EventPrinter {
    pub fn print(&self, event: &Event) {
        match *event {
            Event::TaskStarted { ref task, done, total } => {
                note(event);
                lock(&self.tasks).push(TaskBar::new(task, done, total));
            }
            Event::TaskAdvanced { done } => {
                if let Some(bar) = lock(&self.tasks).last_mut() {
                    bar.set_done(done);
                }
            }
            Event::TaskFinished => drop(lock(&self.tasks).pop()),

            Event::TrainingStarted { done, steps } => {
                *lock(&self.steps) = Some(StepProgress::new(done, steps));
            }
            Event::Step(ref record) => {
                if let Some(progress) = &mut *lock(&self.steps) {
                    progress.step(record);
                }
            }
            Event::JobAdvanced { step, steps, loss, tokens_per_second, seconds_left } => {
                let mut shown = lock(&self.steps);
                let progress = shown.get_or_insert_with(|| StepProgress::new(step, steps));
                // Before a layout's first step has ended, there is nothing to say of it.
                if seconds_left.is_some() || step == steps {
                    progress.follow(step, figures(loss, tokens_per_second, seconds_left));
                }
            }
            Event::TrainingEnded { .. } => *lock(&self.steps) = None,
            Event::CheckpointSaved { .. } => {}

            Event::StopDelayed if self.is_saving_to_stop.load(Ordering::Relaxed) => {}
            Event::StopDelayed | Event::SavingToStop { .. } | Event::LeavingAfterSave => {
                if matches!(event, Event::SavingToStop { .. }) {
                    self.is_saving_to_stop.store(true, Ordering::Relaxed);
                }
                note(format_args!("{event}. Another Ctrl-C quits at once"));
            }
            Event::Warning(Warning::WaitingToSave { .. }) => {
                note(format_args!("{event}. Two Ctrl-C give them up"));
            }
            Event::TicketWritten { ref file } => match ticket_for_terminal(file) {
                Some(ticket) => note(format_args!(
                    "On each other host, run this. It is secret, and also in {}:\n\n  motley join {ticket}",
                    file.display()
                )),
                None => note(event),
            },
            _ => note(event),
        }
    }
}

/// The secret never goes to a log.
fn ticket_for_terminal(file: &Path) -> Option<String> {
    std::io::stderr().is_terminal().then(|| text_file::read(file).ok())?
}
