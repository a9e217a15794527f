//! The names of messages.

/// Names a sequence of messages on a link, or a collective on a ring.
///
/// The caller chooses the fields; the transport only compares them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tag {
    /// The kind of traffic, such as activations or gradients.
    pub channel: u32,
    /// When it is sent, such as the step and its attempt.
    pub round: u64,
    /// Which one it is within the round, such as the microbatch or the bucket.
    pub index: u64,
}

/// Who a tag belongs to, so that rings and plain messages can share a link and still reuse tags.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scope(pub u64);

impl Scope {
    pub const POINT_TO_POINT: Self = Self(0);

    /// An FNV-1a hash of the members: unlike std's hasher, it is the same in every build.
    pub fn of_ring(members: &[usize]) -> Self {
        let bytes = members.iter().flat_map(|&rank| (rank as u64).to_le_bytes());
        Self(bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        }))
    }
}

/// The unit of ordering and of flow control on a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    pub scope: Scope,
    pub tag: Tag,
}

#[cfg(test)]
impl Key {
    pub fn numbered(index: u64) -> Self {
        Self { scope: Scope(1), tag: Tag { channel: 2, round: 3, index } }
    }
}
