//! All that a host needs to join a job, as one word.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use bytes::{Buf, BufMut};
use ring::digest::{SHA256, digest};

use crate::{Error, Secret};

const CHECKSUM_BYTES: usize = 4;

/// A job's secret, and where its first node may be reached. Parse one from its text.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Ticket {
    /// The secret, which makes its holder a member of the job.
    pub secret: Secret,
    /// The addresses of the first node. From any one host, only some of them may be reachable.
    pub addresses: Vec<SocketAddr>,
}

impl Ticket {
    /// How the text of every ticket starts.
    pub const PREFIX: &str = "motley1-";

    /// A ticket for the node at `addresses`.
    pub fn new(secret: Secret, addresses: Vec<SocketAddr>) -> Self {
        Self { secret, addresses }
    }

    /// Returns the text of the ticket, which needs no quoting in a shell. A ticket has no `Display`, so
    /// that its secret cannot reach a log by accident.
    pub fn reveal(&self) -> String {
        let mut bytes = self.secret.0.to_vec();
        for address in &self.addresses {
            match address.ip() {
                IpAddr::V4(ip) => bytes.extend([4].into_iter().chain(ip.octets())),
                IpAddr::V6(ip) => bytes.extend([6].into_iter().chain(ip.octets())),
            }
            bytes.put_u16(address.port());
        }
        bytes.extend(checksum(&bytes));
        format!("{}{}", Self::PREFIX, URL_SAFE_NO_PAD.encode(bytes))
    }

    fn decode(text: &str) -> Option<Self> {
        let bytes = URL_SAFE_NO_PAD.decode(text.strip_prefix(Self::PREFIX)?).ok()?;
        let (body, _) = bytes.split_last_chunk().filter(|(body, sum)| checksum(body) == **sum)?;
        let (secret, mut rest) = body.split_first_chunk()?;
        let mut addresses = Vec::new();
        while let Ok(family) = rest.try_get_u8() {
            let ip = match family {
                4 => IpAddr::V4(rest.try_get_u32().ok()?.into()),
                6 => IpAddr::V6(rest.try_get_u128().ok()?.into()),
                _ => return None,
            };
            addresses.push(SocketAddr::new(ip, rest.try_get_u16().ok()?));
        }
        Some(Self::new(Secret(*secret), addresses))
    }
}

impl FromStr for Ticket {
    type Err = Error;

    /// White space is ignored, because mail and chat programs wrap long words.
    fn from_str(text: &str) -> Result<Self, Error> {
        Self::decode(&text.split_whitespace().collect::<String>()).ok_or(Error::Ticket)
    }
}

fn checksum(bytes: &[u8]) -> [u8; CHECKSUM_BYTES] {
    *digest(&SHA256, bytes).as_ref().first_chunk().expect("a hash is longer than a checksum")
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn ticket() -> impl Strategy<Value = Ticket> {
        let address = any::<(IpAddr, u16)>().prop_map(SocketAddr::from);
        (any::<[u8; 32]>(), vec(address, 0..4))
            .prop_map(|(secret, addresses)| Ticket::new(Secret(secret), addresses))
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_ticket_survives_being_wrapped(ticket in ticket(), at: usize) {
            let mut text = ticket.reveal();
            text.insert_str(at % text.len(), "\r\n  ");
            let read: Ticket = text.parse().unwrap();
            prop_assert_eq!((read.secret.0, read.addresses), (ticket.secret.0, ticket.addresses));
        }

        #[test]
        fn a_ticket_that_is_cut_or_mistyped_is_refused(ticket in ticket(), at: usize) {
            let text = ticket.reveal();
            let at = at % text.len();
            let other = if &text[at..=at] == "A" { "Q" } else { "A" };
            for damaged in [&text[..at], &format!("{}{other}{}", &text[..at], &text[at + 1..])] {
                prop_assert_eq!(damaged.parse::<Ticket>().err(), Some(Error::Ticket));
            }
        }
    }

    #[test]
    fn debugging_shows_no_secret() {
        let ticket = Ticket::new(Secret([171; 32]), Vec::new());
        assert_eq!(format!("{ticket:?}"), "Ticket { secret: Secret(..), addresses: [] }");
    }
}
