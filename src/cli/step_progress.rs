//! The progress of training: a bar on a terminal, and plain lines anywhere else.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar};

use super::console::{bar, note};
use crate::events::StepRecord;

/// Keeps a log of fast steps short.
const BETWEEN_LINES: Duration = Duration::from_secs(5);
/// The steps that speed and time left are averaged over.
const RECENT_STEPS: usize = 20;

pub struct StepProgress {
    bar: ProgressBar,
    total: u64,
    /// The steps from before a resume.
    done: u64,
    /// Tokens and seconds.
    recent: VecDeque<(u64, f64)>,
    last_line: Option<Instant>,
}

impl StepProgress {
    pub fn new(done: u64, total: u64) -> Self {
        let bar = bar(total, "step {pos}/{len} {wide_bar} {msg}").with_position(done);
        bar.tick();
        Self { bar, total, done, recent: VecDeque::new(), last_line: None }
    }

    pub fn step(&mut self, record: &StepRecord) {
        // The first step also compiles shaders, so it counts only while it is the only one.
        if record.step.0 == self.done + 2 {
            self.recent.clear();
        }
        self.recent.push_front((record.tokens, record.seconds));
        self.recent.truncate(RECENT_STEPS);
        let tokens: u64 = self.recent.iter().map(|(tokens, _)| tokens).sum();
        let seconds: f64 = self.recent.iter().map(|(_, seconds)| seconds).sum();
        let steps_left = self.total.saturating_sub(record.step.0);
        let left =
            Duration::try_from_secs_f64(seconds / self.recent.len() as f64 * steps_left as f64);
        let speed = tokens as f64 / seconds.max(1e-9);
        let decimals = if speed < 10.0 { 2 } else { 0 };
        let status = format!(
            "{}  {speed:.decimals$} tokens/s  {} left{}",
            record.loss.map_or("nothing to train on".into(), |loss| format!("loss {loss:.4}")),
            HumanDuration(left.unwrap_or(Duration::MAX / 2)),
            match record.skipped && record.loss.is_some() {
                true => format!("  (skipped: overflow at scale {})", record.loss_scale),
                false => String::new(),
            }
        );
        let is_due = self.last_line.is_none_or(|last| last.elapsed() >= BETWEEN_LINES);
        if self.bar.is_hidden() && (is_due || steps_left == 0 || record.skipped) {
            note(format_args!("step {}/{}  {status}", record.step, self.total));
            self.last_line = Some(Instant::now());
        }
        self.bar.set_message(status);
        self.bar.set_position(record.step.0);
    }
}

impl Drop for StepProgress {
    fn drop(&mut self) {
        self.bar.abandon();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::Step;

    #[test]
    fn a_resumed_bar_starts_at_the_checkpoint_and_forgets_its_slow_first_step() {
        let mut progress = StepProgress::new(90, 100);
        assert_eq!(progress.bar.position(), 90);
        for (step, seconds) in [(Step(91), 60.0), (Step(92), 2.0)] {
            progress.step(&StepRecord { step, seconds, tokens: 1000, ..StepRecord::default() });
        }
        let message = progress.bar.message();
        assert!(message.ends_with("500 tokens/s  16 seconds left"), "{message}");
    }
}
