//! The buffers behind a tensor: one, or several end to end where the driver allows none that large.

use std::ops::Range;
use std::sync::Arc;

use super::pool::PooledBuffer;

/// Some bytes of one buffer.
pub(super) struct Extent<'a> {
    pub buffer: &'a PooledBuffer,
    pub bytes: Range<u64>,
}

impl Extent<'_> {
    pub fn size(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }
}

/// Buffers whose bytes are numbered as if they were one. All but the last have the same size.
#[derive(Clone)]
pub(super) struct Storage(Arc<[PooledBuffer]>);

impl From<PooledBuffer> for Storage {
    fn from(buffer: PooledBuffer) -> Self {
        Self(Arc::new([buffer]))
    }
}

impl FromIterator<PooledBuffer> for Storage {
    fn from_iter<I: IntoIterator<Item = PooledBuffer>>(buffers: I) -> Self {
        Self(buffers.into_iter().collect())
    }
}

impl Storage {
    pub fn size(&self) -> u64 {
        self.0.iter().map(|buffer| buffer.size).sum()
    }

    pub fn is_on_host(&self) -> bool {
        self.0[0].is_on_host()
    }

    pub fn is_one_buffer(&self) -> bool {
        self.0.len() == 1
    }

    /// The first of `bytes`, as far as they lie in one buffer.
    pub fn first_extent(&self, bytes: Range<u64>) -> Extent<'_> {
        if let [buffer] = &*self.0 {
            return Extent { buffer, bytes };
        }
        let each = self.0[0].size;
        let last = self.0.len() as u64 - 1;
        let index = last.min(bytes.start / each);
        let end = bytes.end - index * each;
        let end = if index == last { end } else { end.min(each) };
        Extent { buffer: &self.0[index as usize], bytes: bytes.start - index * each..end }
    }

    /// All of `bytes` in order, cut where one buffer ends and the next begins.
    pub fn extents(&self, mut bytes: Range<u64>) -> impl Iterator<Item = Extent<'_>> {
        std::iter::from_fn(move || {
            let extent = (!bytes.is_empty()).then(|| self.first_extent(bytes.clone()))?;
            bytes.start += extent.size();
            Some(extent)
        })
    }
}
