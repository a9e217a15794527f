//! What an agent tells its user of the job, from the progress that its coordinator sends.

use crate::events::{self, Event, Subject};
use crate::status::{RunProgress, RunState};

pub(super) struct JobView {
    latest: RunProgress,
    /// The tasks of a launcher share a log, in which the first has said it all.
    is_quiet: bool,
}

impl JobView {
    pub fn new(is_quiet: bool) -> Self {
        Self { latest: RunProgress::default(), is_quiet }
    }

    /// Emits what is new in `now`.
    pub fn update(&mut self, now: RunProgress) {
        if !self.is_quiet {
            news(&self.latest, &now).into_iter().for_each(events::emit);
        }
        self.latest = now;
    }

    /// Why this host has been sent away without an error.
    pub fn farewell(&self) -> Event {
        match self.latest.state {
            RunState::Finished => Event::JobFinished,
            _ => Event::Released,
        }
    }
}

/// A connection may be lost in the middle of training, which then ends for this host.
impl Drop for JobView {
    fn drop(&mut self) {
        self.update(RunProgress::default());
    }
}

fn news(before: &RunProgress, now: &RunProgress) -> Vec<Event> {
    let mut news = Vec::new();
    let was_training = before.state == RunState::Training;
    for (subject, before, now) in
        [(Subject::Model, &before.model, &now.model), (Subject::Plan, &before.plan, &now.plan)]
    {
        if let Some(description) = now.clone().filter(|_| now != before) {
            news.push(Event::Described { subject, description });
        }
    }
    let has_advanced = match now.state {
        RunState::Training if !was_training => true,
        // The last steps may come with the news of an end, but a resume's step is no advance.
        state => now.step > before.step && (was_training || !state.is_live()),
    };
    if let Some(steps) = now.steps.filter(|_| has_advanced) {
        let RunProgress { step, loss, tokens_per_second, seconds_left, .. } = *now;
        news.push(Event::JobAdvanced { step, steps, loss, tokens_per_second, seconds_left });
    }
    if (was_training || has_advanced) && now.state != RunState::Training {
        news.push(Event::TrainingEnded { done: now.step.max(before.step) });
    }
    if now.state == RunState::Waiting && now.detail != before.detail {
        news.extend(now.detail.clone().map(|reason| Event::JobWaits { reason }));
    }
    news
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(state: RunState, step: u64) -> RunProgress {
        RunProgress { state, step, steps: Some(9), ..RunProgress::default() }
    }

    #[test]
    fn the_last_step_is_told_though_it_comes_with_the_end_and_that_of_a_checkpoint_is_not() {
        let ((), events) = events::record(|| {
            let mut view = JobView::new(false);
            view.update(at(RunState::Starting, 4));
            view.update(at(RunState::Training, 5));
            assert!(matches!(view.farewell(), Event::Released));
            view.update(at(RunState::Finished, 9));
            assert!(matches!(view.farewell(), Event::JobFinished));
        });
        use Event::{JobAdvanced, TrainingEnded};
        assert!(
            matches!(
                events[..],
                [
                    JobAdvanced { step: 5, .. },
                    JobAdvanced { step: 9, .. },
                    TrainingEnded { done: 9 }
                ]
            ),
            "{events:?}"
        );
    }
}
