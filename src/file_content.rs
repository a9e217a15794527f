//! A file's content as a stream, which knows how far into the file it is even if it is unpacked on
//! the way.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;

use crate::error::{Error, Result};

pub struct FileContent {
    /// A second handle, which shares its position with the one that `stream` reads.
    file: File,
    stream: Box<dyn Read + Send>,
}

impl FileContent {
    pub fn open(path: &Path) -> Result<Self> {
        Self::through(path, |file| Ok(Box::new(file)))
    }

    /// Reads the file through the decoder that `decode` makes.
    pub fn through(
        path: &Path,
        decode: impl FnOnce(File) -> io::Result<Box<dyn Read + Send>>,
    ) -> Result<Self> {
        File::open(path)
            .and_then(|file| Ok(Self { stream: decode(file.try_clone()?)?, file }))
            .map_err(|cause| Error::reading(path, cause))
    }

    /// How many of the bytes on the disk have been read, for reporting progress.
    pub fn position(&self) -> u64 {
        (&self.file).stream_position().unwrap_or(0)
    }
}

impl Read for FileContent {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.read(buffer)
    }
}
