//! The gated delta rule, in chunks. `docs/delta-nets.md` derives it, and has the symbols.

mod backward;
mod forward;
mod heads;
mod products;
mod slab;

pub use heads::DeltaHeads;
pub(super) use products::ChunkProducts;
pub use slab::DeltaRule;
