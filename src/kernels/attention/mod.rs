//! Causal grouped-query attention.

mod backward;
mod block;
mod forward;

pub use backward::SCORE_RUN;
pub use block::AttentionBlock;
pub use forward::{AttentionState, KvCache};
