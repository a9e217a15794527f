//! The progress of training: a bar on a terminal, and plain lines anywhere else.

use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar};
use itertools::Itertools;

use super::console::{bar, note};
use crate::events::StepRecord;
use crate::status::Pace;

/// Keeps a log of fast steps short.
const BETWEEN_LINES: Duration = Duration::from_secs(5);
/// On a host that only lends its devices, the pause doubles with each line, up to this.
const MOST_BETWEEN_LINES: Duration = Duration::from_secs(80);

pub struct StepProgress {
    bar: ProgressBar,
    total: u64,
    pace: Pace,
    last_line: Option<Instant>,
    lines: u32,
}

impl StepProgress {
    pub fn new(done: u64, total: u64) -> Self {
        let bar = bar(total, "step {pos}/{len} {wide_bar} {msg}").with_position(done);
        bar.tick();
        Self { bar, total, pace: Pace::default(), last_line: None, lines: 0 }
    }

    /// A step of this process's own run.
    pub fn step(&mut self, record: &StepRecord) {
        self.pace.push(record, Vec::new());
        let seconds_left = self.pace.seconds_for(self.total.saturating_sub(record.step.0));
        let of_step = figures(record.loss, None, None);
        let rewards = record.rewards.map_or(String::new(), |rewards| rewards.to_string());
        let pace = figures(None, self.pace.tokens_per_second(), seconds_left);
        let figures = [of_step, rewards, pace].iter().filter(|part| !part.is_empty()).join("  ");
        let status = match record.loss {
            None => format!("nothing to train on  {figures}"),
            Some(_) if record.skipped => {
                format!("{figures}  (skipped: overflow at scale {})", record.loss_scale)
            }
            Some(_) => figures,
        };
        let pause = if record.skipped { Duration::ZERO } else { BETWEEN_LINES };
        self.show(record.step.0, status, pause);
    }

    /// Where the run on another host stands.
    pub fn follow(&mut self, step: u64, figures: String) {
        let pause = BETWEEN_LINES.saturating_mul(2u32.saturating_pow(self.lines.saturating_sub(1)));
        self.show(step, figures, pause.min(MOST_BETWEEN_LINES));
    }

    /// A log gets a line if it has had none for `pause`, and for the last step.
    fn show(&mut self, step: u64, status: String, pause: Duration) {
        let is_due = self.last_line.is_none_or(|last| last.elapsed() >= pause);
        if self.bar.is_hidden() && (is_due || step == self.total) {
            note(format_args!("step {step}/{}  {status}", self.total));
            self.last_line = Some(Instant::now());
            self.lines += 1;
        }
        self.bar.set_position(step);
        self.bar.set_message(status);
    }
}

impl Drop for StepProgress {
    fn drop(&mut self) {
        self.bar.abandon();
    }
}

/// Those of the figures that are known, as they follow the step.
pub fn figures(
    loss: Option<f64>,
    tokens_per_second: Option<f64>,
    seconds_left: Option<f64>,
) -> String {
    let speed = |speed: f64| {
        let decimals = if speed < 10.0 { 2 } else { 0 };
        format!("{speed:.decimals$} tokens/s")
    };
    let time_left = |seconds| {
        let time = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX / 2);
        format!("{} left", HumanDuration(time))
    };
    let loss = loss.map(|loss| format!("loss {loss:.4}"));
    [loss, tokens_per_second.map(speed), seconds_left.map(time_left)].iter().flatten().join("  ")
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
