//! The kinds of traffic in a job's mesh. Each has its own tags, so none can be taken for another.

use motley_transport::Tag;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Channel {
    /// The output of a stage, for the next one.
    Activations,
    /// The gradient of a stage's input, for the stage before it.
    Gradients,
    /// The reduce-scatter of a bucket's gradients.
    Reduce,
    /// The all-gather of a bucket's updated weights.
    Gather,
    /// A worker's requests for starting values.
    WeightRequests,
    /// The coordinator's answers to those requests.
    WeightAnswers,
    /// Copies of a worker's state, for the coordinator.
    Copies,
}

impl Channel {
    pub const fn tag(self, round: u64, index: u64) -> Tag {
        Tag { channel: self as u32, round, index }
    }
}
