//! Files in gzip or Zstandard, which are unpacked as they are read.

use std::fs::File;
use std::io::{self, BufReader, Read};

use flate2::read::MultiGzDecoder;

/// The largest window that `zstd --long` writes, and that large public dumps use. Only a file that
/// asks for it takes that memory.
const MAX_WINDOW_LOG: u32 = if usize::BITS > 32 { 31 } else { 30 };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    Gzip,
    Zstandard,
}

impl Compression {
    /// The compression of a file that begins with `head`. Its name is no guide, since browsers unpack
    /// downloads without renaming them.
    pub fn detect(head: &[u8]) -> Option<Self> {
        match head {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            // The second is a frame without content, which pzstd writes first.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                Some(Self::Zstandard)
            }
            _ => None,
        }
    }

    /// Streams the content of all of the file's members or frames, one after another.
    pub fn unpack(self, file: File) -> io::Result<Box<dyn Read + Send>> {
        let decoder: Box<dyn Read + Send> = match self {
            Self::Gzip => Box::new(MultiGzDecoder::new(file)),
            Self::Zstandard => {
                let mut decoder = zstd::Decoder::with_buffer(BufReader::new(file))?;
                decoder.window_log_max(MAX_WINDOW_LOG)?;
                Box::new(decoder)
            }
        };
        Ok(Box::new(Unpacked { compression: self, decoder }))
    }

    fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Zstandard => "Zstandard",
        }
    }
}

/// A file's name without an extension that only says how it is compressed.
pub fn unpacked_name(name: &str) -> &str {
    let is_compressed = |(_, extension): &(&str, &str)| {
        ["gz", "gzip", "zst", "zstd"].iter().any(|known| extension.eq_ignore_ascii_case(known))
    };
    name.rsplit_once('.').filter(is_compressed).map_or(name, |(unpacked, _)| unpacked)
}

/// The extension that says what a file holds, in lower case: `jsonl` for `a.JSONL.gz`.
pub fn content_extension(name: &str) -> String {
    unpacked_name(name).rsplit_once('.').map_or("", |(_, extension)| extension).to_lowercase()
}

/// Explains a decoder's errors, which are as short as "unexpected end of file".
struct Unpacked {
    compression: Compression,
    decoder: Box<dyn Read + Send>,
}

impl Read for Unpacked {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.decoder.read(buffer).map_err(|cause| {
            if cause.raw_os_error().is_some() {
                return cause;
            }
            let name = self.compression.name();
            io::Error::other(format!(
                "its {name} stream is cut off or damaged ({cause}); download or write it again"
            ))
        })
    }
}
