//! The form in which values travel between hosts: MessagePack, which unlike JSON carries the NaN of
//! a diverged loss.

use bytes::Bytes;
use motley_transport::{Link, Tag};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};

pub fn encode(value: &impl Serialize) -> Bytes {
    rmp_serde::to_vec_named(value).expect("a message is plain data").into()
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    rmp_serde::from_slice(bytes).map_err(|cause| {
        Error::fault(format!("a message is unreadable ({cause}). Run one build on all hosts"))
    })
}

pub async fn receive<T: DeserializeOwned>(link: &Link, tag: Tag) -> Result<T> {
    decode(&link.recv(tag).await?)
}

/// For `#[serde(with)]` on an `Arc<[T]>`.
pub mod shared {
    use std::sync::Arc;

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<T: Serialize, S: Serializer>(items: &[T], to: S) -> Result<S::Ok, S::Error> {
        items.serialize(to)
    }

    pub fn deserialize<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
        from: D,
    ) -> Result<Arc<[T]>, D::Error> {
        Vec::deserialize(from).map(Arc::from)
    }
}

impl From<motley_transport::Error> for Error {
    fn from(error: motley_transport::Error) -> Self {
        use motley_transport::Error::{Refused, Setup, Ticket};
        match error {
            Refused { .. } | Setup { .. } | Ticket => Self::input(error.to_string()),
            _ => Self::fault(error.to_string()),
        }
    }
}
