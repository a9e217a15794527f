//! Automatic differentiation on a tape. A layer's forward pass, **F**, records its operations.
//! Walking them back is **I**, which computes the gradient of the layer's input. Each operation
//! sets the work for its weight's gradient aside, and doing that work is **W**.

mod activations;
mod backward;
mod batch;
mod delta_net;
mod dropout;
mod ends;
mod experts;
mod fused;
mod linear;
mod norms;
mod pieces;
mod scaling;
mod tape;
mod token_rows;
mod weight;

pub use backward::{Deferred, Recorded};
pub use batch::{Balance, Batch, PassInfo, Purpose};
pub use delta_net::Decay;
pub use experts::{ExpertLowRank, Routed};
pub use fused::{LayerInput, RmsNorm};
pub use linear::{LowRank, LowRankUp};
pub use norms::HeadNorms;
pub use pieces::TokenWise;
pub use tape::{Tape, Traced, Value};
pub use token_rows::TokenRows;
pub use weight::{Parameter, Weight, Weights};
