//! A message that is kept in the chunks in which it arrived. A ring can then copy it just once, straight
//! to its destination.

use std::collections::VecDeque;

use bytes::{Buf, BufMut, Bytes};

use crate::buffer::SliceBuffer;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct ChunkedMessage {
    /// No chunk is empty.
    chunks: VecDeque<Bytes>,
    len: usize,
}

impl ChunkedMessage {
    pub fn push(&mut self, chunk: Bytes) {
        if !chunk.is_empty() {
            self.len += chunk.len();
            self.chunks.push_back(chunk);
        }
    }

    pub fn copy(self) -> SliceBuffer {
        let mut buffer = SliceBuffer::with_capacity(self.len);
        buffer.put(self);
        buffer
    }

    /// Returns the message in one piece. It is copied only if it has several chunks.
    pub fn join(mut self) -> Bytes {
        match self.chunks.len() {
            0 | 1 => self.chunks.pop_front().unwrap_or_default(),
            _ => self.copy().freeze(),
        }
    }

    pub fn chunks(&self) -> impl Iterator<Item = &Bytes> {
        self.chunks.iter()
    }
}

impl From<Bytes> for ChunkedMessage {
    fn from(whole: Bytes) -> Self {
        let mut message = Self::default();
        message.push(whole);
        message
    }
}

impl Buf for ChunkedMessage {
    fn remaining(&self) -> usize {
        self.len
    }

    fn chunk(&self) -> &[u8] {
        self.chunks.front().map_or(&[], |chunk| chunk)
    }

    fn advance(&mut self, mut count: usize) {
        self.len -= count;
        while let Some(chunk) = self.chunks.pop_front_if(|chunk| chunk.len() <= count) {
            count -= chunk.len();
        }
        if let Some(chunk) = self.chunks.front_mut() {
            chunk.advance(count);
        }
    }
}
