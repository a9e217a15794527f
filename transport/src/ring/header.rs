//! The header that a member sends to the next one before the data of a collective.

use std::fmt;

use bytes::{Buf, BufMut, Bytes};

use crate::Dtype;

/// A collective, with all that its members must agree on apart from lengths.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Collective {
    ReduceScatter(Dtype),
    ReduceScatterOthers(Dtype),
    AllReduce(Dtype),
    AllGather,
}

impl Collective {
    /// A collective's position in this list is its code on the wire.
    const ALL: [Self; 10] = [
        Self::AllGather,
        Self::ReduceScatter(Dtype::F32),
        Self::ReduceScatter(Dtype::F16),
        Self::ReduceScatter(Dtype::Bf16),
        Self::ReduceScatterOthers(Dtype::F32),
        Self::ReduceScatterOthers(Dtype::F16),
        Self::ReduceScatterOthers(Dtype::Bf16),
        Self::AllReduce(Dtype::F32),
        Self::AllReduce(Dtype::F16),
        Self::AllReduce(Dtype::Bf16),
    ];
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ReduceScatter(dtype) => write!(f, "reduce_scatter in {dtype}"),
            Self::ReduceScatterOthers(dtype) => write!(f, "reduce_scatter_others in {dtype}"),
            Self::AllReduce(dtype) => write!(f, "all_reduce in {dtype}"),
            Self::AllGather => f.write_str("all_gather"),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct CollectiveHeader {
    pub collective: Collective,
    /// Whether a member has seen an overflow. Only the gathering half of an all-reduce uses it.
    pub overflow: bool,
    /// Lengths in bytes. A reduction lists those of all shards, and a gather that of one shard.
    pub lengths: Vec<usize>,
}

impl CollectiveHeader {
    pub fn encode(&self) -> Bytes {
        let code = Collective::ALL.iter().position(|&known| known == self.collective);
        let mut bytes = vec![code.expect("every collective is listed") as u8, self.overflow.into()];
        for &length in &self.lengths {
            bytes.put_u64_le(length as u64);
        }
        bytes.into()
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let collective = *Collective::ALL.get(usize::from(bytes.try_get_u8().ok()?))?;
        let overflow = *[false, true].get(usize::from(bytes.try_get_u8().ok()?))?;
        let (lengths, []) = bytes.as_chunks() else { return None };
        let lengths = lengths.iter().map(|&length| u64::from_le_bytes(length).try_into().ok());
        Some(Self { collective, overflow, lengths: lengths.collect::<Option<_>>()? })
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn headers_survive_the_wire(
            collective in proptest::sample::select(&Collective::ALL[..]),
            overflow: bool,
            lengths in vec(any::<usize>(), 0..9),
        ) {
            let header = CollectiveHeader { collective, overflow, lengths };
            prop_assert_eq!(CollectiveHeader::decode(&header.encode()), Some(header));
        }

        #[test]
        fn only_what_could_have_been_encoded_decodes(bytes in vec(0..2u8, 0..20), code in 0..20u8) {
            let bytes = [&[code], &bytes[..]].concat();
            prop_assert!(CollectiveHeader::decode(&bytes).is_none_or(|header| header.encode() == bytes));
        }
    }
}
