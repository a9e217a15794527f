//! A pool of buffers for slices and frames. An allocator hands memory of that size back to
//! the system, and touching fresh pages costs more than encrypting them.

use std::ops::{Deref, DerefMut};
use std::sync::Mutex;

use bytes::Bytes;

use crate::lock;

/// The size of a ring's slice, and of the largest frame. It is long enough to hide the cost of a
/// message, short enough to stay in cache while it is summed, and a multiple of every dtype's size.
pub(crate) const SLICE_BYTES: usize = 1 << 20;
const MAX_POOLED_BUFFERS: usize = 32;

static POOL: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

/// Makes glibc keep the memory of freed packets. They are in quinn's own buffers, which glibc would give
/// back to the system after every burst. glibc keeps up to twice the size of the largest block that it
/// has mapped and freed (mallopt(3), `M_MMAP_THRESHOLD`), so this allocates and frees one block as
/// large as a burst, without touching it.
pub(crate) fn keep_freed_packets() {
    drop(std::hint::black_box(Vec::<u8>::with_capacity(16 << 20)));
}

/// A buffer that returns to the pool when it is dropped, if it has the size of a slice.
#[derive(Default)]
pub(crate) struct SliceBuffer(Vec<u8>);

impl SliceBuffer {
    pub fn with_capacity(bytes: usize) -> Self {
        if (SLICE_BYTES / 2..=SLICE_BYTES).contains(&bytes) {
            Self(lock(&POOL).pop().unwrap_or_else(|| Vec::with_capacity(SLICE_BYTES)))
        } else {
            Self(Vec::with_capacity(bytes))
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

impl Drop for SliceBuffer {
    fn drop(&mut self) {
        if self.0.capacity() == SLICE_BYTES {
            self.0.clear();
            let mut pool = lock(&POOL);
            if pool.len() < MAX_POOLED_BUFFERS {
                pool.push(std::mem::take(&mut self.0));
            }
        }
    }
}

impl Deref for SliceBuffer {
    type Target = Vec<u8>;

    fn deref(&self) -> &Vec<u8> {
        &self.0
    }
}

impl DerefMut for SliceBuffer {
    fn deref_mut(&mut self) -> &mut Vec<u8> {
        &mut self.0
    }
}

impl AsRef<[u8]> for SliceBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
