//! Parameters, and their tensors on a device.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::gpu::Tensor;
use crate::kernels::{Axis, WeightValues};

/// A trainable matrix or vector of a [`Model`](crate::Model).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Parameter(pub(crate) usize);

/// A parameter on one device.
#[derive(Clone)]
pub struct Weight {
    pub rows: Axis,
    pub cols: Axis,
    /// What layers read.
    pub working: WeightValues,
    /// The gradient, which is always f32. It is None if the parameter is frozen, or nothing is
    /// trained.
    pub gradient: Option<Tensor>,
}

/// The parameters of one worker's layers.
pub type Weights = BTreeMap<Parameter, Weight>;
