//! The form in which values travel between hosts: MessagePack, which unlike JSON carries the NaN of
//! a diverged loss.

use bytes::Bytes;
use motley_transport::{Link, Tag};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, ErrorKind, Result};

pub fn encode(value: &impl Serialize) -> Bytes {
    rmp_serde::to_vec_named(value).expect("a message is plain data").into()
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    rmp_serde::from_slice(bytes).map_err(|cause| {
        Error::fault(format!("a message is unreadable ({cause}). Run one build on all hosts"))
            .with_source(cause)
    })
}

pub async fn receive<T: DeserializeOwned>(link: &Link, tag: Tag) -> Result<T> {
    decode(&link.recv(tag).await?)
}

impl From<motley_transport::Error> for Error {
    fn from(error: motley_transport::Error) -> Self {
        use motley_transport::Error::{InvalidInput, Refused, Setup, Ticket, WrongSum};
        let kind = match error {
            Refused { .. } | Setup { .. } | Ticket => ErrorKind::Input,
            // Starting again would not help.
            InvalidInput(_) | WrongSum { .. } => ErrorKind::Other,
            _ => ErrorKind::Fault,
        };
        Self::new(kind, error.to_string()).with_source(error)
    }
}
