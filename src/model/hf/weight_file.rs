//! A file of weights, read by position so that threads can share it.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use positioned_io::ReadAt;

use super::lfs::refuse_lfs_pointer;
use crate::error::{Error, Result};

#[derive(Debug)]
pub struct WeightFile {
    path: PathBuf,
    file: File,
    size: u64,
    /// The file's modification time when it was opened.
    modified: Option<SystemTime>,
}

/// The bytes of one tensor in a file.
#[derive(Clone, Debug)]
pub struct Region {
    file: Arc<WeightFile>,
    start: u64,
    len: usize,
}

impl WeightFile {
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        let unreadable = |cause| Error::reading(path, cause);
        let file = File::open(path).map_err(unreadable)?;
        let size = file.metadata().map_err(unreadable)?.len();
        let opened = Self { path: path.to_owned(), modified: modified(&file), file, size };
        let mut start = Vec::new();
        opened.reader().take(64).read_to_end(&mut start).map_err(unreadable)?;
        refuse_lfs_pointer(path, &start)?;
        Ok(Arc::new(opened))
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Reads it from its first byte.
    pub fn reader(&self) -> impl Read {
        positioned_io::Cursor::new(&self.file)
    }

    pub fn region(self: &Arc<Self>, start: u64, len: usize) -> Region {
        Region { file: self.clone(), start, len }
    }
}

impl Region {
    pub fn path(&self) -> &Path {
        &self.file.path
    }

    pub fn byte_count(&self) -> usize {
        self.len
    }

    pub fn read(&self, bytes: Range<usize>) -> Result<Vec<u8>> {
        self.gather(std::slice::from_ref(&bytes))
    }

    /// Several ranges of its bytes, end to end.
    pub fn gather(&self, ranges: &[Range<usize>]) -> Result<Vec<u8>> {
        let WeightFile { path, file, modified: when_opened, .. } = &*self.file;
        let mut bytes = vec![0; ranges.iter().map(Range::len).sum()];
        let mut filled = 0;
        for range in ranges {
            assert!(range.end <= self.len, "{range:?} reaches beyond a tensor");
            file.read_exact_at(
                self.start + range.start as u64,
                &mut bytes[filled..][..range.len()],
            )
            .map_err(|cause| Error::reading(path, cause))?;
            filled += range.len();
        }
        // A run reads its base again after every change of hosts, which may be days later.
        if modified(file) != *when_opened {
            return Err(Error::reading(path, "it was changed while it was in use"));
        }
        Ok(bytes)
    }
}

fn modified(file: &File) -> Option<SystemTime> {
    file.metadata().and_then(|metadata| metadata.modified()).ok()
}
