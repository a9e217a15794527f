//! What can go wrong between ranks.

use std::net::SocketAddr;

/// The result of a transport operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, with the rank that it concerns.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A rank called [`Mesh::close`](crate::Mesh::close), or one of its collectives failed.
    #[error("rank {rank} closed the mesh: {reason}")]
    #[non_exhaustive]
    Closed {
        /// The rank that closed the mesh.
        rank: usize,
        /// The reason that it gave.
        reason: String,
    },
    /// The peer dropped its mesh, with all its links and rings.
    #[error("rank {peer} has left the job")]
    #[non_exhaustive]
    Left {
        /// The rank that left.
        peer: usize,
    },
    /// The peer went silent, or the connection to it broke.
    #[error("lost the connection to rank {peer}: {cause}")]
    #[non_exhaustive]
    Lost {
        /// The rank that was lost.
        peer: usize,
        /// How the connection ended.
        cause: String,
        /// Whether a QUIC stateless reset ended it. A node with the job's secret then listens at
        /// the peer's address but does not know the connection, as after a restart.
        was_reset: bool,
    },
    /// The peer could not be reached, or one side refused the other.
    #[error("cannot connect to rank {peer}: {cause}")]
    #[non_exhaustive]
    Connect {
        /// The rank that was dialled or waited for.
        peer: usize,
        /// What stopped the handshake.
        cause: String,
    },
    /// Another node has another secret or release, so trying again will not help.
    #[error("cannot work with {address}: {cause}")]
    #[non_exhaustive]
    Refused {
        /// Where that node is.
        address: SocketAddr,
        /// What differs.
        cause: String,
    },
    /// A node answered at none of its addresses.
    #[error("no answer from UDP {tried}")]
    #[non_exhaustive]
    Unreachable {
        /// The addresses, each with what came back from it, if anything did.
        tried: String,
    },
    /// A text is not a complete [`Ticket`](crate::Ticket).
    #[error("this is not a whole ticket")]
    Ticket,
    /// The peer sent something that the protocol does not allow.
    #[error("rank {peer} broke the protocol: {cause}")]
    #[non_exhaustive]
    Protocol {
        /// The rank that sent it.
        peer: usize,
        /// What was wrong with it.
        cause: String,
    },
    /// Two members of a ring disagree on the collective, its dtype or a length.
    #[error("rank {peer} has {theirs} where this rank has {ours}")]
    #[non_exhaustive]
    Mismatch {
        /// The member before this one in the ring.
        peer: usize,
        /// What that member passed.
        theirs: String,
        /// What this member passed.
        ours: String,
    },
    /// The caller's arguments contradict one another.
    #[error("invalid input: {0}")]
    InvalidInput(String),
    /// A socket or a certificate could not be made.
    #[error("cannot {action}: {cause}")]
    #[non_exhaustive]
    Setup {
        /// What was being done.
        action: String,
        /// Why it failed.
        cause: String,
    },
    /// A benchmark's check of its result failed.
    #[error("the all-reduce gave rank {rank} a wrong sum")]
    #[doc(hidden)]
    WrongSum {
        /// The first rank with a wrong result.
        rank: usize,
    },
}

impl Error {
    pub(crate) fn setup(action: impl Into<String>, cause: impl ToString) -> Self {
        Self::Setup { action: action.into(), cause: cause.to_string() }
    }
}
