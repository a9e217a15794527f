//! The wire format, without I/O: messages cut into frames, and put together again.
//!
//! A frame is a header of little-endian fields, and for a part of a message that many bytes:
//!
//! ```text
//! kind: u8 | scope: u64 | channel: u32 | round: u64 | index: u64 | bytes: u32
//! ```

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};

use bytes::{Buf, BufMut, Bytes};

use crate::Tag;
use crate::buffer::SLICE_BYTES;
use crate::link_end::{MessageSink, WINDOW_BYTES};
use crate::message::ChunkedMessage;
use crate::tag::{MessageKey, TagScope};

const HEADER_BYTES: usize = 33;

/// The most that one key sends before the next key gets to send. A ring's slice fits in one frame.
const MAX_PART_BYTES: u32 = SLICE_BYTES as u32;

/// The size of a batch of received packets. A chunk keeps its whole batch in memory, so a message that
/// is shorter than a batch is copied out of it.
const BATCH_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
enum FrameKind {
    /// A part of a message, with more to come.
    Part = 0,
    LastPart = 1,
    /// Reopens the key's window by `bytes`. It has no body.
    Credit = 2,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct FrameHeader {
    kind: FrameKind,
    key: MessageKey,
    bytes: u32,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum MalformedFrame {
    #[error("a frame of unknown kind {0}")]
    UnknownKind(u8),
    #[error("a frame of {bytes} bytes, over the limit of {limit}")]
    TooLong { bytes: u32, limit: u32 },
    #[error("a stream that ends within a message")]
    Truncated,
}

impl FrameHeader {
    fn encode(self) -> Bytes {
        let MessageKey { scope, tag } = self.key;
        let mut out = Vec::with_capacity(HEADER_BYTES);
        out.put_u8(self.kind as u8);
        out.put_u64_le(scope.0);
        out.put_u32_le(tag.channel);
        out.put_u64_le(tag.round);
        out.put_u64_le(tag.index);
        out.put_u32_le(self.bytes);
        out.into()
    }

    fn decode(mut input: &[u8]) -> Result<Self, MalformedFrame> {
        let (kind, limit) = match input.get_u8() {
            0 => (FrameKind::Part, MAX_PART_BYTES),
            1 => (FrameKind::LastPart, MAX_PART_BYTES),
            2 => (FrameKind::Credit, WINDOW_BYTES),
            other => return Err(MalformedFrame::UnknownKind(other)),
        };
        let scope = TagScope(input.get_u64_le());
        let channel = input.get_u32_le();
        let round = input.get_u64_le();
        let index = input.get_u64_le();
        let key = MessageKey { scope, tag: Tag { channel, round, index } };
        match input.get_u32_le() {
            bytes if bytes > limit => Err(MalformedFrame::TooLong { bytes, limit }),
            bytes => Ok(Self { kind, key, bytes }),
        }
    }
}

pub(super) fn credit(key: MessageKey, bytes: u32) -> Bytes {
    FrameHeader { kind: FrameKind::Credit, key, bytes }.encode()
}

/// Cuts messages into frames. It serves the keys round-robin, so a long message does not hold up a
/// short one.
#[derive(Default)]
pub(super) struct FrameEncoder {
    unsent: HashMap<MessageKey, VecDeque<Bytes>>,
    /// The keys that have unsent messages, in the order in which they will be served.
    ready_keys: VecDeque<MessageKey>,
}

impl FrameEncoder {
    pub fn push(&mut self, key: MessageKey, payload: Bytes) {
        let messages = self.unsent.entry(key).or_default();
        if messages.is_empty() {
            self.ready_keys.push_back(key);
        }
        messages.push_back(payload);
    }

    /// Returns the next frame's header and body. The body is a view of the message, not a copy.
    pub fn next_frame(&mut self) -> Option<[Bytes; 2]> {
        let key = self.ready_keys.pop_front()?;
        let Entry::Occupied(mut messages) = self.unsent.entry(key) else {
            unreachable!("a key is ready only while it has messages");
        };
        let message = &mut messages.get_mut()[0];
        let body = message.split_to(message.len().min(MAX_PART_BYTES as usize));
        let kind = if message.is_empty() { FrameKind::LastPart } else { FrameKind::Part };
        if kind == FrameKind::LastPart {
            messages.get_mut().pop_front();
        }
        if messages.get().is_empty() {
            messages.remove();
        } else {
            self.ready_keys.push_back(key);
        }
        Some([FrameHeader { kind, key, bytes: body.len() as u32 }.encode(), body])
    }
}

/// Turns a stream, in pieces of any size, back into messages and credits. It only keeps what has
/// arrived, so a length that the peer announces never makes it allocate.
#[derive(Default)]
pub(super) struct FrameDecoder {
    header: Vec<u8>,
    /// The frame whose body is being read.
    body: Option<PartialFrame>,
    /// The messages of which some frames have come, but not the last.
    unfinished: HashMap<MessageKey, ChunkedMessage>,
}

struct PartialFrame {
    header: FrameHeader,
    missing_bytes: usize,
    /// What has come of the frame's message, in this frame and in earlier ones.
    message: ChunkedMessage,
}

impl FrameDecoder {
    pub fn feed(
        &mut self,
        mut input: Bytes,
        sink: &impl MessageSink,
    ) -> Result<(), MalformedFrame> {
        loop {
            if let Some(frame) = &mut self.body {
                let chunk = input.split_to(input.len().min(frame.missing_bytes));
                frame.missing_bytes -= chunk.len();
                frame.message.push(chunk);
                if frame.missing_bytes > 0 {
                    return Ok(());
                }
                self.finish_body(sink);
            }
            let taken = input.len().min(HEADER_BYTES - self.header.len());
            self.header.put(input.split_to(taken));
            if self.header.len() < HEADER_BYTES {
                return Ok(());
            }
            let header = FrameHeader::decode(&self.header)?;
            self.header.clear();
            match header.kind {
                FrameKind::Credit => sink.credit(header.key, header.bytes),
                FrameKind::Part | FrameKind::LastPart => {
                    let message = self.unfinished.remove(&header.key).unwrap_or_default();
                    let missing_bytes = header.bytes as usize;
                    self.body = Some(PartialFrame { header, missing_bytes, message });
                }
            }
        }
    }

    /// Checks that the stream may end here.
    pub fn finish(self) -> Result<(), MalformedFrame> {
        let clean = self.header.is_empty() && self.body.is_none() && self.unfinished.is_empty();
        clean.then_some(()).ok_or(MalformedFrame::Truncated)
    }

    fn finish_body(&mut self, sink: &impl MessageSink) {
        let PartialFrame { header, message, .. } = self.body.take().expect("a body is being read");
        if header.kind == FrameKind::Part {
            self.unfinished.insert(header.key, message);
        } else if message.remaining() < BATCH_BYTES {
            sink.deliver(header.key, message.copy().freeze().into());
        } else {
            sink.deliver(header.key, message);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    const PART: usize = MAX_PART_BYTES as usize;

    #[derive(Default)]
    struct RecordingSink {
        messages: Mutex<Vec<(MessageKey, Bytes)>>,
        credits: Mutex<Vec<(MessageKey, u32)>>,
    }

    impl MessageSink for RecordingSink {
        fn deliver(&self, key: MessageKey, payload: ChunkedMessage) {
            self.messages.lock().unwrap().push((key, payload.join()));
        }
        fn credit(&self, key: MessageKey, bytes: u32) {
            self.credits.lock().unwrap().push((key, bytes));
        }
    }

    fn encode(messages: &[(MessageKey, Bytes)]) -> Vec<u8> {
        let mut encoder = FrameEncoder::default();
        messages.iter().for_each(|(key, payload)| encoder.push(*key, payload.clone()));
        let frames: Vec<_> = std::iter::from_fn(|| encoder.next_frame()).flatten().collect();
        assert!(encoder.unsent.is_empty());
        frames.concat()
    }

    fn decode(stream: &[u8], piece_bytes: usize) -> Result<RecordingSink, MalformedFrame> {
        let mut decoder = FrameDecoder::default();
        let record = RecordingSink::default();
        stream
            .chunks(piece_bytes)
            .try_for_each(|piece| decoder.feed(Bytes::copy_from_slice(piece), &record))?;
        decoder.finish().map(|()| record)
    }

    fn key() -> impl Strategy<Value = MessageKey> {
        any::<(u64, u32, u64, u64)>().prop_map(|(scope, channel, round, index)| MessageKey {
            scope: TagScope(scope),
            tag: Tag { channel, round, index },
        })
    }

    /// A few messages on a few keys, each a different stretch of one pattern.
    fn messages(
        length: impl Strategy<Value = usize>,
    ) -> impl Strategy<Value = Vec<(MessageKey, Bytes)>> {
        let pattern = Bytes::from((0..=250).collect::<Vec<u8>>().repeat(3 * PART / 250));
        let message = move |(index, start, length): (u64, usize, usize)| {
            (MessageKey::numbered(index), pattern.slice(start..start + length))
        };
        vec((0..3u64, 0..250usize, length).prop_map(message), 1..6)
    }

    fn round_trips(mut sent: Vec<(MessageKey, Bytes)>, piece_bytes: usize) -> bool {
        let mut got = decode(&encode(&sent), piece_bytes).unwrap().messages.into_inner().unwrap();
        // The sort is stable, because only the order within a key is promised.
        sent.sort_by_key(|(key, _)| key.tag.index);
        got.sort_by_key(|(key, _)| key.tag.index);
        got == sent
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn short_messages_survive_any_split(sent in messages(0..50usize), piece in 1..100usize) {
            prop_assert!(round_trips(sent, piece));
        }

        #[test]
        fn long_messages_survive_interleaving(
            sent in messages(prop_oneof![0..2usize, PART - 1..PART + 2, 2 * PART..2 * PART + 2]),
            piece in 5000..2 * PART,
        ) {
            prop_assert!(round_trips(sent, piece));
        }

        #[test]
        fn credits_survive_any_split(
            sent in vec((key(), 0..=WINDOW_BYTES), 0..5),
            piece in 1..100usize,
        ) {
            let frames: Vec<_> = sent.iter().map(|&(key, bytes)| credit(key, bytes)).collect();
            let got = decode(&frames.concat(), piece).unwrap().credits.into_inner().unwrap();
            prop_assert_eq!(got, sent);
        }

        #[test]
        fn an_overlong_frame_is_refused_unread(key in key(), bytes in MAX_PART_BYTES + 1..) {
            let header = FrameHeader { kind: FrameKind::Part, key, bytes }.encode();
            let refusal = MalformedFrame::TooLong { bytes, limit: MAX_PART_BYTES };
            prop_assert_eq!(decode(&header, HEADER_BYTES).err(), Some(refusal));
        }

        #[test]
        fn a_cut_within_a_message_is_noticed(payload in vec(any::<u8>(), 0..50), cut: usize) {
            let stream = encode(&[(MessageKey::numbered(0), payload.into())]);
            let kept = &stream[..1 + cut % (stream.len() - 1)];
            prop_assert_eq!(decode(kept, 7).err(), Some(MalformedFrame::Truncated));
        }

        #[test]
        fn damage_never_panics_or_keeps_more_than_has_arrived(
            sent in messages(0..50usize),
            damage in vec(any::<(usize, u8)>(), 1..8),
        ) {
            let mut stream = encode(&sent);
            let length = stream.len();
            damage.into_iter().for_each(|(at, byte)| stream[at % length] = byte);
            let mut decoder = FrameDecoder::default();
            let _ = decoder.feed(stream.into(), &RecordingSink::default());
            prop_assert!(decoder.body.is_none_or(|frame| frame.message.remaining() <= length));
        }
    }

    #[test]
    fn a_short_message_overtakes_a_long_one_of_another_key() {
        let long = (MessageKey::numbered(0), Bytes::from(vec![1; 2 * PART]));
        let short = (MessageKey::numbered(1), Bytes::from_static(b"short"));
        let got = decode(&encode(&[long.clone(), short.clone()]), PART).unwrap();
        assert!(got.messages.into_inner().unwrap() == [short, long]);
    }
}
