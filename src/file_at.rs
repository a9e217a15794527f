//! Reading one open file from several threads.

use std::fs::File;
use std::io::{self, Read};

/// Reads from a position of its own, so that threads can share one open file without a lock.
pub struct FileAt<'a> {
    pub file: &'a File,
    pub offset: u64,
}

impl Read for FileAt<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        #[cfg(unix)]
        let read = std::os::unix::fs::FileExt::read_at(self.file, buffer, self.offset)?;
        #[cfg(windows)]
        let read = std::os::windows::fs::FileExt::seek_read(self.file, buffer, self.offset)?;
        self.offset += read as u64;
        Ok(read)
    }
}
