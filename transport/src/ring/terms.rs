//! What neighbours tell each other before the data of a collective.

use std::fmt;

use bytes::{Buf, BufMut, Bytes};

use crate::Dtype;

/// A collective, with all that its members must agree on apart from lengths.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Operation {
    ReduceScatter(Dtype),
    ReduceScatterOthers(Dtype),
    AllReduce(Dtype),
    AllGather,
}

impl Operation {
    /// An operation's position here is its code on the wire.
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

impl fmt::Display for Operation {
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
pub(super) struct Terms {
    pub operation: Operation,
    /// Whether a member has seen an overflow. Used only while gathering an all-reduce.
    pub overflow: bool,
    /// In bytes: of every shard before a reduction, of one shard before a gather.
    pub lengths: Vec<usize>,
}

impl Terms {
    pub fn encode(&self) -> Bytes {
        let code = Operation::ALL.iter().position(|&known| known == self.operation);
        let mut bytes = vec![code.expect("every operation is listed") as u8, self.overflow.into()];
        self.lengths.iter().for_each(|&length| bytes.put_u64_le(length as u64));
        bytes.into()
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let operation = *Operation::ALL.get(usize::from(bytes.try_get_u8().ok()?))?;
        let overflow = *[false, true].get(usize::from(bytes.try_get_u8().ok()?))?;
        let (lengths, []) = bytes.as_chunks() else { return None };
        let lengths = lengths.iter().map(|&length| u64::from_le_bytes(length).try_into().ok());
        Some(Self { operation, overflow, lengths: lengths.collect::<Option<_>>()? })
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
        fn terms_survive_the_wire(
            operation in proptest::sample::select(&Operation::ALL[..]),
            overflow: bool,
            lengths in vec(any::<usize>(), 0..9),
        ) {
            let terms = Terms { operation, overflow, lengths };
            prop_assert_eq!(Terms::decode(&terms.encode()), Some(terms));
        }

        #[test]
        fn only_what_could_have_been_encoded_decodes(bytes in vec(0..2u8, 0..20), code in 0..20u8) {
            let bytes = [&[code], &bytes[..]].concat();
            prop_assert!(Terms::decode(&bytes).is_none_or(|terms| terms.encode() == bytes));
        }
    }
}
