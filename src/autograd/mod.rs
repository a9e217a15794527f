//! The tape. A layer's forward pass, **F**, records its operations. Walking them back is **I**, the
//! input's gradient. Each operation sets its weight's gradient aside, and running those is **W**.

mod activations;
mod backward;
mod ends;
mod linear;
mod norms;
mod tape;
mod token_rows;

use std::collections::BTreeMap;

pub use backward::{Deferred, Recorded};
pub use linear::LowRank;
use serde::{Deserialize, Serialize};
pub use tape::{Batch, Place, Purpose, Tape, Traced, Value};
pub use token_rows::TokenRows;

use crate::gpu::Tensor;
use crate::kernels::Axis;

/// A trainable matrix or vector of a [`Model`](crate::Model).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Parameter(pub(crate) usize);

/// A parameter on one device.
#[derive(Clone)]
pub struct Weight {
    pub rows: Axis,
    pub cols: Axis,
    /// What layers read: a matrix in the operands' precision, a vector in f32.
    pub working: Tensor,
    /// Always f32. None if it is frozen, or nothing is trained.
    pub gradient: Option<Tensor>,
}

/// The parameters of one worker's layers.
pub type Weights = BTreeMap<Parameter, Weight>;
