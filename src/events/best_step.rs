//! Which step of a run was the best, and where its weights are.

use std::fmt;

use serde::Serialize;

/// The validation loss after a step, where 0 is the run's start.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the struct's comment explains its fields")]
pub struct Score {
    pub step: u64,
    pub loss: f64,
}

/// How a run's best step compares with its last.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct BestStep {
    /// The first step with the lowest validation loss.
    pub best: Score,
    /// The latest step that was evaluated.
    pub last: Score,
    /// Where the best step's weights are.
    pub place: BestPlace,
}

/// Where the weights of a run's best step are. Unless they are the result, that holds the last step.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
pub enum BestPlace {
    /// In the result's folder.
    Result,
    /// In a checkpoint.
    Checkpoint {
        /// The command that exports them.
        command: String,
    },
    /// In the model that the run started from, which no step has beaten.
    StartingModel,
    /// Nowhere in the run's folder, as when the run went on from another host's copy.
    Gone,
}

impl fmt::Display for BestStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Score { step, loss } = self.best;
        let Score { step: last_step, loss: last_loss } = self.last;
        if step == last_step {
            return write!(f, "The last step is the best, with a validation loss of {loss:.4}");
        }
        match step {
            0 => write!(f, "No step lowered the validation loss from {loss:.4} at the start")?,
            _ => write!(f, "The best step is {step}, with a validation loss of {loss:.4}")?,
        }
        write!(f, ". Step {last_step} has {last_loss:.4}. ")?;
        match &self.place {
            BestPlace::Result => write!(f, "The result holds the best step"),
            BestPlace::Checkpoint { command } => {
                write!(f, "The result holds the last step. For the best, run: {command}")
            }
            BestPlace::StartingModel => write!(f, "The result holds the last step"),
            BestPlace::Gone => write!(
                f,
                "The result holds the last step, since the run's folder has no checkpoint of the best"
            ),
        }
    }
}
