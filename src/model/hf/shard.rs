//! One safetensors file, read by position so that threads can share it.
//!
//! The file is a little-endian u64, that many bytes of JSON header, and then the tensors' data.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use positioned_io::ReadAt;
use safetensors::tensor::Metadata;

use super::lfs::refuse_lfs_pointer;
use crate::error::{Error, Result};
use crate::gpu::Dtype;

const LENGTH_BYTES: u64 = size_of::<u64>() as u64;
/// The largest header that the safetensors format allows.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// Tensors are converted in pieces, so that none is in memory twice.
pub const PIECE_ELEMENTS: usize = 1 << 18;

/// An open safetensors file whose size agrees with its header.
#[derive(Debug)]
pub struct Shard {
    path: PathBuf,
    file: File,
    data_start: u64,
    /// The file's modification time when it was opened.
    modified: Option<SystemTime>,
}

impl Shard {
    pub fn open(path: &Path) -> Result<(Self, Metadata)> {
        let unreadable = |cause| Error::reading(path, cause);
        let broken = |how: &str| Error::reading(path, format!("{how}; download or copy it again"));
        let file = File::open(path).map_err(unreadable)?;
        let size = file.metadata().map_err(unreadable)?.len();
        let modified = modified(&file);
        let mut start = Vec::new();
        (&file).take(64).read_to_end(&mut start).map_err(unreadable)?;
        refuse_lfs_pointer(path, &start)?;

        let cut_short = || broken(&format!("it is cut short at {size} bytes"));
        let header_bytes = u64::from_le_bytes(*start.first_chunk().ok_or_else(cut_short)?);
        if header_bytes > MAX_HEADER_BYTES {
            return Err(broken("it is not a safetensors file"));
        }
        let data_start = LENGTH_BYTES + header_bytes;
        let data_bytes = size.checked_sub(data_start).ok_or_else(cut_short)?;
        let mut header = vec![0; header_bytes as usize];
        file.read_exact_at(LENGTH_BYTES, &mut header).map_err(unreadable)?;
        // Parsing also checks that the tensors tile the data and that each fits its shape.
        let header: Metadata = serde_json::from_slice(&header)
            .map_err(|cause| broken(&format!("its header is damaged ({cause})")))?;
        match data_bytes.checked_sub(header.data_len() as u64) {
            Some(0) => Ok((Self { path: path.to_owned(), file, data_start, modified }, header)),
            Some(extra) => Err(broken(&format!("it is {extra} bytes longer than its header says"))),
            None => Err(cut_short()),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The values in a range of the data's bytes.
    pub fn read(&self, bytes: Range<usize>, dtype: Dtype) -> Result<Vec<f32>> {
        let piece_bytes = PIECE_ELEMENTS * dtype.bytes();
        let mut values = Vec::with_capacity(bytes.len() / dtype.bytes());
        let mut piece = Vec::new();
        for offset in bytes.clone().step_by(piece_bytes) {
            piece.resize(piece_bytes.min(bytes.end - offset), 0);
            self.file
                .read_exact_at(self.data_start + offset as u64, &mut piece)
                .map_err(|cause| Error::reading(&self.path, cause))?;
            values.extend(dtype.decode(&piece));
        }
        // A run reads its base again after every change of hosts, which may be days later.
        if modified(&self.file) != self.modified {
            return Err(Error::reading(&self.path, "it was changed while it was in use"));
        }
        Ok(values)
    }
}

fn modified(file: &File) -> Option<SystemTime> {
    file.metadata().and_then(|metadata| metadata.modified()).ok()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::super::testing::{assert_refused, folder_with, write_vectors};
    use super::*;

    #[test]
    fn a_file_of_any_other_length_is_refused_and_the_message_says_why() {
        let folder = folder_with(&[]);
        let path = folder.path().join("shard");
        write_vectors(&path, &[("a", &[1.0, 2.0])]);
        let whole = fs::read(&path).unwrap();
        for length in 0..whole.len() {
            fs::write(&path, &whole[..length]).unwrap();
            assert_refused(Shard::open(&path), &format!("cut short at {length} bytes"));
        }
        fs::write(&path, [&whole[..], b"\r\n"].concat()).unwrap();
        assert_refused(Shard::open(&path), "2 bytes longer");
    }

    #[test]
    fn other_content_is_named() {
        for (content, words) in [
            ("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
            ("<!doctype html><title>Sign in</title>", "not a safetensors file"),
            ("\x02\0\0\0\0\0\0\0{]", "header is damaged"),
        ] {
            let folder = folder_with(&[("shard", content)]);
            assert_refused(Shard::open(&folder.path().join("shard")), words);
        }
    }
}
