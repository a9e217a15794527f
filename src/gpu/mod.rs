//! Devices, buffers and dispatch. The only module that names wgpu.
//!
//! An [`Adapter`] opens as a [`Gpu`], which the workers on it share. Each worker records
//! [`Launch`]es on its own [`Stream`] and never waits for them, but for a [`Download`].

mod adapter;
mod compile;
mod completion;
mod device;
#[cfg(test)]
mod emulate;
mod flags;
mod launch;
mod limits;
mod patience;
mod pool;
mod profile;
mod stream;
mod tensor;
#[cfg(test)]
mod translate;
mod usage;

pub use adapter::{
    Adapter, Cooperative, DeviceInfo, DeviceKind, host_memory, silence_device_selection,
};
pub use completion::Download;
pub use device::Gpu;
pub use flags::{FLAG_BUFFERS, Flag, Magnitude};
pub use launch::{Launch, Shader};
pub use limits::Limits;
pub use profile::Profile;
pub use stream::{Stream, Work};
pub use tensor::{Dtype, QUAD, Scale, Tensor};
#[cfg(test)]
pub use translate::translate_for_all_backends;
pub use usage::Usage;

use crate::threads::lock;
