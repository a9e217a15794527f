//! The identifier of a node.

/// Tells a node from all others, whatever address it answers at. A restarted host has a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId(pub u64);
