//! How a device fails.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use derive_more::Display;

use crate::error::{Error, Result};
use crate::setting::HOST_TIMEOUT;

/// The first thing that went wrong on a device. After it, launches are dropped and the next wait
/// returns this error, so that launchers need no error paths.
#[derive(Clone, Default)]
pub(super) struct FirstFailure(Arc<OnceLock<Error>>);

impl FirstFailure {
    /// Keeps `error` unless there is an earlier failure, and returns the one that is kept. The
    /// first failure is the cause of any later one.
    pub fn set(&self, error: Error) -> Error {
        self.0.get_or_init(|| error).clone()
    }

    pub fn check(&self) -> Result<()> {
        self.0.get().cloned().map_or(Ok(()), Err)
    }
}

/// Why submitted work gave no result. It displays as the rest of a sentence that starts with the
/// device's name.
#[derive(Clone, Debug, Display, PartialEq, Eq)]
pub(super) enum SubmissionError {
    #[display("was lost")]
    Lost,
    #[display("was lost: {_0}")]
    LostBecause(String),
    #[display("stalled: it finished no work for {_0:?} ({HOST_TIMEOUT})")]
    Stalled(Duration),
    #[display("dropped work, most likely because its driver was reset")]
    DroppedWork,
    #[display("is out of memory")]
    OutOfMemory,
}

impl std::error::Error for SubmissionError {}
