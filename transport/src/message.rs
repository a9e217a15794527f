//! A message in the parts in which it arrived, so that a ring copies it once, to where it belongs.

use std::collections::VecDeque;

use bytes::{Buf, BufMut, Bytes};

use crate::buffer::Buffer;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Message {
    /// None is empty.
    parts: VecDeque<Bytes>,
    len: usize,
}

impl Message {
    pub fn push(&mut self, part: Bytes) {
        if !part.is_empty() {
            self.len += part.len();
            self.parts.push_back(part);
        }
    }

    pub fn copy(self) -> Buffer {
        let mut buffer = Buffer::with_capacity(self.len);
        buffer.put(self);
        buffer
    }

    /// It is copied only if it is in several parts.
    pub fn join(mut self) -> Bytes {
        match self.parts.len() {
            0 | 1 => self.parts.pop_front().unwrap_or_default(),
            _ => self.copy().freeze(),
        }
    }

    pub fn parts(&self) -> impl Iterator<Item = &Bytes> {
        self.parts.iter()
    }
}

impl From<Bytes> for Message {
    fn from(whole: Bytes) -> Self {
        let mut message = Self::default();
        message.push(whole);
        message
    }
}

impl Buf for Message {
    fn remaining(&self) -> usize {
        self.len
    }

    fn chunk(&self) -> &[u8] {
        self.parts.front().map_or(&[], |part| part)
    }

    fn advance(&mut self, mut count: usize) {
        self.len -= count;
        while let Some(part) = self.parts.pop_front_if(|part| part.len() <= count) {
            count -= part.len();
        }
        self.parts.front_mut().into_iter().for_each(|part| part.advance(count));
    }
}
