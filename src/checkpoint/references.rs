//! `reference.bin`: what a run's starting model made of each preference pair.
//!
//! ```text
//! magic      8 bytes, which hold the format's number
//! start      the hash of the starting model, 32 bytes
//! entries    for each pair: its key, 16 bytes, and its two log-probabilities, as f64
//! checksum   the SHA-256 of all before it
//! ```
//!
//! Numbers are little-endian. A pair's key is a hash of its tokens, so an entry holds wherever the
//! pair lies in the data, and never serves another.

use std::collections::BTreeMap;
use std::path::Path;

use sha2::{Digest, Sha256};

use crate::error::{Error, ErrorKind, Result};

const MAGIC: &[u8] = b"motleyR1";
const ENTRY_BYTES: usize = 32;

type PairKey = [u8; 16];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct References {
    /// The hash of the model that they were computed with.
    pub start: [u8; 32],
    /// The chosen completion's, and then the rejected one's.
    pub log_probabilities: BTreeMap<PairKey, [f64; 2]>,
}

impl References {
    pub const NAME: &str = "reference.bin";

    pub fn has(&self, key: &PairKey) -> bool {
        self.log_probabilities.contains_key(key)
    }

    /// Reads the file in `folder`, if there is one.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(Self::NAME);
        let bytes = match std::fs::read(&path) {
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            read => read.map_err(|cause| Error::reading(&path, cause))?,
        };
        let damaged = || Error::new(ErrorKind::Damaged, format!("{} is damaged", path.display()));
        Self::decode(&bytes).ok_or_else(damaged).map(Some)
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = [MAGIC, &self.start].concat();
        for (key, log_probabilities) in &self.log_probabilities {
            bytes.extend(key);
            bytes.extend(log_probabilities.map(f64::to_le_bytes).as_flattened());
        }
        let checksum = Sha256::digest(&bytes);
        bytes.extend(checksum);
        bytes
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (content, checksum) = bytes.split_last_chunk::<32>()?;
        let (&start, entries) = content.strip_prefix(MAGIC)?.split_first_chunk()?;
        let (entries, rest) = entries.as_chunks::<ENTRY_BYTES>();
        if !rest.is_empty() || Sha256::digest(content)[..] != *checksum {
            return None;
        }
        let entry = |bytes: &[u8; ENTRY_BYTES]| {
            let (&key, numbers) = bytes.split_first_chunk()?;
            Some((key, [*numbers.first_chunk()?, *numbers.last_chunk()?].map(f64::from_le_bytes)))
        };
        Some(Self { start, log_probabilities: entries.iter().map(entry).collect::<Option<_>>()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn they_read_back_unless_a_byte_is_changed_or_missing() {
        let log_probabilities = [([1; 16], [-0.1, -700.5]), ([2; 16], [0.0, -3.0])].into();
        let references = References { start: [7; 32], log_probabilities };
        let bytes = references.encode();
        assert_eq!(References::decode(&bytes), Some(references));
        for at in 0..bytes.len() {
            let mut changed = bytes.clone();
            changed[at] ^= 1;
            assert_eq!(References::decode(&changed), None);
            assert_eq!(References::decode(&bytes[..at]), None);
        }
    }
}
