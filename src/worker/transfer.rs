//! How an activation or its gradient is named on its way between two stages.

use motley_transport::Tag;

use super::channel::Channel;
use crate::ids::{Microbatch, Stage};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct TransferId {
    /// The serial number of the step request.
    pub serial: u64,
    pub channel: Channel,
    /// The stage that receives the tensor.
    pub stage: Stage,
    pub microbatch: Microbatch,
}

impl TransferId {
    pub fn tag(self) -> Tag {
        let index = (self.stage.0 as u64) << 32 | self.microbatch.0 as u64;
        self.channel.tag(self.serial, index)
    }
}

/// Which attempt at a step request made a tensor. A step may start on weights that hold a guessed
/// update. If the guess was wrong, its forward passes run again and send their outputs again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Attempt {
    First,
    Redo,
}
