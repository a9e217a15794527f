//! The one error type. Code tells errors apart by their kind, never by their text.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// Starts the name of a folder that is being built, or was when its process died.
pub const STAGING: &str = ".unfinished-";

/// A result whose error is Motley's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The error of another library, or a cause in words.
type Cause = Box<dyn std::error::Error + Send + Sync>;

/// What went wrong, as far as it decides what to do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting, file or model that the user has to change.
    Input,
    /// No plan fits the job on these devices under these settings. Others may have room for it.
    DoesNotFit,
    /// A device ran out of memory although the plan should have fitted.
    OutOfMemory,
    /// A lost or stalled device or link: the same job may succeed when started again.
    Fault,
    /// Another host died, fell silent or was cut off. The same job may succeed when started again.
    HostLost,
    /// The run was asked to stop before its end.
    Interrupted,
    /// The numbers left the range of their type, and going on would train on garbage.
    Diverged,
    /// A forward pass left the range that scales can give f16. The same job may succeed in f32.
    Overflow,
    /// A file could not be written for want of room.
    DiskFull,
    /// A checkpoint's files are not those that were written. An older checkpoint may do.
    Damaged,
    /// Anything else.
    Other,
}

impl ErrorKind {
    /// Whether the same job, unchanged, may succeed when it is started again.
    pub fn is_transient(self) -> bool {
        matches!(self, Self::Fault | Self::HostLost)
    }
}

/// A failure, with a message that says what happened, where, and what to do.
///
/// The message is complete by itself. [`source`](std::error::Error::source) gives the underlying
/// error, such as an `io::Error`, unless the failure happened on another host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    #[serde(skip)]
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// An error of any kind.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), source: None }
    }

    /// What kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn input(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Input, message)
    }

    pub(crate) fn does_not_fit(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::DoesNotFit, message)
    }

    pub(crate) fn fault(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Fault, message)
    }

    pub(crate) fn diverged(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Diverged, message)
    }

    pub(crate) fn other(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Other, message)
    }

    /// A file that the user named cannot be read.
    pub(crate) fn reading(path: &Path, cause: impl Into<Cause>) -> Self {
        let cause = cause.into();
        Self::input(format!("cannot read {}: {cause}", path.display())).with_source(cause)
    }

    /// A file of ours cannot be written.
    pub(crate) fn writing(path: &Path, cause: impl Into<Cause>) -> Self {
        use std::io::ErrorKind::{QuotaExceeded, StorageFull};
        let cause = cause.into();
        let kind = match cause.downcast_ref().map(std::io::Error::kind) {
            Some(StorageFull | QuotaExceeded) => ErrorKind::DiskFull,
            _ => ErrorKind::Other,
        };
        // A folder that is still being built has a name that means nothing to the user.
        let is_lasting = |part: &std::ffi::OsStr| !part.to_string_lossy().starts_with(STAGING);
        let place: PathBuf = path.iter().take_while(|part| is_lasting(part)).collect();
        Self::new(kind, format!("cannot write to {}: {cause}", place.display())).with_source(cause)
    }

    /// Keeps the error that caused this one.
    pub(crate) fn with_source(self, cause: impl Into<Cause>) -> Self {
        Self { source: Some(cause.into().into()), ..self }
    }

    /// The same failure, for a caller that knows better what kind it is.
    pub(crate) fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    /// Says where the failure happened, in front of the message.
    pub(crate) fn within(self, place: impl fmt::Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }

    /// Adds a sentence that says what to do.
    pub(crate) fn with_advice(self, advice: impl fmt::Display) -> Self {
        Self { message: format!("{}. {advice}", self.message), ..self }
    }

    /// Adds a line, for a message that may have several already.
    pub(crate) fn with_line(self, line: impl fmt::Display) -> Self {
        Self { message: format!("{}\n{line}", self.message), ..self }
    }
}

impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        self.kind == other.kind && self.message == other.message
    }
}

impl Eq for Error {}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.source.as_deref()?)
    }
}

/// For `?` in a caller's hooks.
impl From<std::io::Error> for Error {
    fn from(cause: std::io::Error) -> Self {
        Self::other(cause.to_string()).with_source(cause)
    }
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;
    use std::io;

    use super::*;

    #[test]
    fn a_full_disk_has_its_own_kind_and_keeps_its_source_under_context() {
        let error = Error::writing("file".as_ref(), io::Error::from(io::ErrorKind::StorageFull));
        let error = error.within("step 3").with_advice("Make room");
        assert_eq!(error.kind(), ErrorKind::DiskFull);
        let source = error.source().unwrap().downcast_ref::<io::Error>().unwrap();
        assert_eq!(source.kind(), io::ErrorKind::StorageFull);
    }
}
