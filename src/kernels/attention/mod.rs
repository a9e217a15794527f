//! Causal grouped-query attention.

mod backward;
mod block;
mod cache;
mod forward;
mod one_query;

pub use backward::SCORE_RUN;
pub use block::AttentionBlock;
pub use cache::KvCache;
pub use forward::AttentionState;
