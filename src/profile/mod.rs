//! What the planner needs to know about hardware: measured on real devices, or estimated for
//! described ones.
//!
//! The `device_pool` opens and tunes this host's devices, and answers a `request` with their
//! measurements: of each kind of layer (`layer_timing`), of the optimizer and the gradient exchange
//! (`throughput`), and of transfers (`links`). The `cache` keeps them, so the same job gets the same
//! plan again. `estimate` stands in for all this when a file describes the hardware. `layer_memory`
//! needs no device at all.

mod cache;
mod device_pool;
mod estimate;
mod layer_kind;
mod layer_memory;
mod layer_timing;
mod links;
mod request;
mod throughput;

pub use device_pool::{DevicePool, LostDevice, tune};
pub use estimate::DescribedCluster;
pub use layer_memory::{layer_sizes, layer_sizes_without_activations};
pub use links::{TransferTimes, local_wire_times};
pub use request::{Measurements, ProfileRequest};
