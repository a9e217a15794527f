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

/// The namespace of a tag. Each ring has its own and plain messages have another, so all of them can
/// share a link and still use the same tags.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TagScope(pub u64);

impl TagScope {
    pub const POINT_TO_POINT: Self = Self(0);

    /// The scope is an FNV-1a hash of the members. Unlike std's hasher, it is the same in every build.
    pub fn of_ring(members: &[usize]) -> Self {
        let bytes = members.iter().flat_map(|&rank| (rank as u64).to_le_bytes());
        Self(bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        }))
    }
}

/// The unit of ordering and of flow control on a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct MessageKey {
    pub scope: TagScope,
    pub tag: Tag,
}

#[cfg(test)]
impl MessageKey {
    pub fn numbered(index: u64) -> Self {
        Self { scope: TagScope(1), tag: Tag { channel: 2, round: 3, index } }
    }
}
