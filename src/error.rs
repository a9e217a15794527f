//! The one error type, whose kind decides the exit code.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// Starts the name of a folder that is being built, or was when its process died.
pub const STAGING: &str = ".unfinished-";

/// A result whose error is Motley's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Who can mend a failure, and how.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting, file or model that the user has to change.
    Input,
    /// A lost or stalled device or link: the same job may succeed when started again.
    Fault,
    /// The numbers left the range of their type, and going on would train on garbage.
    Diverged,
    /// A forward pass left the range that scales can give f16. The same job may succeed in f32.
    Overflow,
    /// Anything else, such as a full disk.
    Other,
}

/// A failure, with a message that says what happened, where, and what to do.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    is_disk_full: bool,
}

impl Error {
    /// An error of any kind.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), is_disk_full: false }
    }

    pub(crate) fn input(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Input, message)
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
    pub(crate) fn reading(path: &Path, cause: impl fmt::Display) -> Self {
        Self::input(format!("cannot read {}: {cause}", path.display()))
    }

    /// A file of ours cannot be written.
    pub(crate) fn writing(path: &Path, cause: impl fmt::Display) -> Self {
        // A folder that is still being built has a name that means nothing to anyone.
        let is_lasting = |part: &std::ffi::OsStr| !part.to_string_lossy().starts_with(STAGING);
        let place: PathBuf = path.iter().take_while(|part| is_lasting(part)).collect();
        Self::other(format!("cannot write to {}: {cause}", place.display()))
    }

    /// The same, remembering whether more room would have helped.
    pub(crate) fn storing(path: &Path, cause: std::io::Error) -> Self {
        use std::io::ErrorKind::{QuotaExceeded, StorageFull};
        let is_disk_full = matches!(cause.kind(), StorageFull | QuotaExceeded);
        Self { is_disk_full, ..Self::writing(path, cause) }
    }

    pub(crate) fn is_disk_full(&self) -> bool {
        self.is_disk_full
    }

    /// Says where the failure happened, in front of the message.
    pub(crate) fn within(self, place: impl fmt::Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }

    /// What kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// For `?` in a caller's hooks.
impl From<std::io::Error> for Error {
    fn from(cause: std::io::Error) -> Self {
        Self::other(cause.to_string())
    }
}
