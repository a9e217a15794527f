//! Buffers for slices and frames, used over again. An allocator hands memory of that size back to
//! the system, and touching fresh pages costs more than encrypting them.

use std::ops::{Deref, DerefMut};
use std::sync::Mutex;

use bytes::Bytes;

use crate::lock;

/// A ring's slice, and the largest frame: long enough to hide the cost of a message, and short
/// enough to stay in cache while it is summed. A multiple of every dtype's size.
pub(crate) const SLICE_BYTES: usize = 1 << 20;
const MOST_SPARE: usize = 32;

static SPARE: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

/// Packets are in quinn's own buffers, which glibc gives back to the system after every burst. It
/// keeps twice the largest block that it has mapped and freed (mallopt(3), `M_MMAP_THRESHOLD`), so
/// this frees one, untouched, that is as large as the bursts.
pub(crate) fn keep_freed_packets() {
    drop(std::hint::black_box(Vec::<u8>::with_capacity(16 << 20)));
}

#[derive(Default)]
pub(crate) struct Buffer(Vec<u8>);

impl Buffer {
    pub fn with_capacity(bytes: usize) -> Self {
        match (SLICE_BYTES / 2..=SLICE_BYTES).contains(&bytes) {
            true => Self(lock(&SPARE).pop().unwrap_or_else(|| Vec::with_capacity(SLICE_BYTES))),
            false => Self(Vec::with_capacity(bytes)),
        }
    }

    pub fn copy_of(bytes: &[u8]) -> Self {
        let mut buffer = Self::with_capacity(bytes.len());
        buffer.extend_from_slice(bytes);
        buffer
    }

    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.0.capacity() == SLICE_BYTES {
            self.0.clear();
            let mut spare = lock(&SPARE);
            if spare.len() < MOST_SPARE {
                spare.push(std::mem::take(&mut self.0));
            }
        }
    }
}

impl Deref for Buffer {
    type Target = Vec<u8>;

    fn deref(&self) -> &Vec<u8> {
        &self.0
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut Vec<u8> {
        &mut self.0
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
