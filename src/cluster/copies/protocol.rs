//! What a keeper asks, and what it is answered. It has one request open at most.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::checkpoint::run_id::RunId;
use crate::error::Error;

/// This is all of a copy that a command or a tensor can find ahead of it on a link.
pub const CHUNK_BYTES: u64 = 256 << 10;

#[derive(Serialize, Deserialize)]
pub enum CopyRequest {
    /// Ends any copy under way. It is answered once there is a checkpoint that has not been offered.
    NextOffer {
        /// Why the last offer was not kept.
        failure: Option<Error>,
        metrics: FileEnd,
        /// The run that the keeper's folder holds, if any.
        kept_run: Option<RunId>,
    },
    NextChunk,
}

#[derive(Serialize, Deserialize)]
pub enum CopyReply {
    Offer(Box<CopyOffer>),
    /// The next bytes of the offer's files, and then of its metrics. A chunk is of one file only.
    Chunk(ByteBuf),
    /// The rest of this offer will not come.
    Withdrawn,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct CopyOffer {
    pub run_id: RunId,
    pub step: u64,
    /// It tells the checkpoint from another of the same step.
    pub digest: String,
    /// The earlier steps that the copy keeps beside this one. They are offered next.
    pub milestones: Vec<u64>,
    /// False for a milestone, of which only the checkpoint is wanted.
    pub is_newest: bool,
    /// The text of the run's stored settings.
    pub config: String,
    /// The text of its plan.
    pub plan: String,
    /// Each file of the checkpoint, by its path in there, with its length.
    pub files: Vec<(String, u64)>,
    /// The bytes of the run's metrics that the copy lacks. They start at its end, or at 0.
    pub metrics: Range<u64>,
}

impl CopyOffer {
    pub fn bytes(&self) -> u64 {
        let metrics = self.metrics.end.saturating_sub(self.metrics.start);
        self.files.iter().fold(metrics, |sum, (_, len)| sum.saturating_add(*len))
    }
}

/// How a file of metrics ends at some length. Its lines hold times, so two files that agree there
/// have the same history.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct FileEnd {
    pub len: u64,
    last_bytes: ByteBuf,
}

impl FileEnd {
    /// Enough for several lines.
    const BYTES: u64 = 2048;

    /// A file that cannot be read counts as empty.
    pub fn of(path: &Path) -> Self {
        let read = || {
            let mut file = File::open(path)?;
            let len = file.metadata()?.len();
            Self::at(&mut file, len)
        };
        read().unwrap_or_default()
    }

    pub fn at(file: &mut File, len: u64) -> io::Result<Self> {
        let start = file.seek(SeekFrom::Start(len.saturating_sub(Self::BYTES)))?;
        let mut last_bytes = ByteBuf::new();
        file.take(len - start).read_to_end(&mut last_bytes)?;
        Ok(Self { len, last_bytes })
    }
}
