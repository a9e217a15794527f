//! The header of one safetensors file.
//!
//! The file is a little-endian u64, that many bytes of JSON header, and then the tensors' data.

use std::path::Path;

use safetensors::tensor::{Metadata, TensorInfo};

use super::weight_file::{Region, WeightFile};
use crate::error::{Error, Result};

const LENGTH_BYTES: usize = size_of::<u64>();
/// The largest header that the safetensors format allows.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// Tensors are converted in chunks, so that none is in memory twice. A chunk is whole blocks of
/// every format.
pub const CHUNK_ELEMENTS: usize = 1 << 18;

/// A tensor as a header lists it.
pub struct ShardEntry {
    pub dtype: safetensors::Dtype,
    pub shape: Vec<usize>,
    pub bytes: Region,
}

/// The tensors of a file whose size agrees with its header, by name.
pub fn open_shard(path: &Path) -> Result<Vec<(String, ShardEntry)>> {
    let broken = |how: &str| Error::reading(path, format!("{how}; download or copy it again"));
    let file = WeightFile::open(path)?;
    let size = file.size();
    let cut_short = || broken(&format!("it is cut short at {size} bytes"));
    let read = |start: usize, len: usize| match (start + len) as u64 <= size {
        true => file.region(start as u64, len).read(0..len),
        false => Err(cut_short()),
    };
    let header_bytes = u64::from_le_bytes(read(0, LENGTH_BYTES)?.try_into().expect("eight bytes"));
    if header_bytes > MAX_HEADER_BYTES {
        return Err(broken("it is not a safetensors file"));
    }
    // Parsing also checks that the tensors tile the data and that each fits its shape.
    let header: Metadata = serde_json::from_slice(&read(LENGTH_BYTES, header_bytes as usize)?)
        .map_err(|cause| broken(&format!("its header is damaged ({cause})")))?;
    let data_start = LENGTH_BYTES as u64 + header_bytes;
    let entry = |(name, info): (String, &TensorInfo)| {
        let (start, end) = info.data_offsets;
        let bytes = file.region(data_start + start as u64, end - start);
        (name, ShardEntry { dtype: info.dtype, shape: info.shape.clone(), bytes })
    };
    match (size - data_start).checked_sub(header.data_len() as u64) {
        Some(0) => Ok(header.tensors().into_iter().map(entry).collect()),
        Some(extra) => Err(broken(&format!("it is {extra} bytes longer than its header says"))),
        None => Err(cut_short()),
    }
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
            assert_refused(open_shard(&path), &format!("cut short at {length} bytes"));
        }
        fs::write(&path, [&whole[..], b"\r\n"].concat()).unwrap();
        assert_refused(open_shard(&path), "2 bytes longer");
    }

    #[test]
    fn other_content_is_named() {
        for (content, words) in [
            ("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
            ("<!doctype html><title>Sign in</title>", "not a safetensors file"),
            ("\x02\0\0\0\0\0\0\0{]", "header is damaged"),
        ] {
            let folder = folder_with(&[("shard", content)]);
            assert_refused(open_shard(&folder.path().join("shard")), words);
        }
    }
}
