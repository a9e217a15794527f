//! Devices, buffers and dispatch. The only module that names wgpu.
//!
//! An [`Adapter`] opens as a [`Gpu`], which the workers on it share. Each worker records
//! [`Launch`]es on its own [`Stream`] and never waits for them, but for a [`Download`].

mod adapter;
mod bind_groups;
mod compile;
mod completion;
mod device;
mod dry;
#[cfg(test)]
mod emulate;
mod flags;
mod guard;
mod host_memory;
mod launch;
mod limits;
mod memory;
mod native;
mod pace;
mod patience;
mod pool;
mod profile;
mod program;
mod selection;
mod spirv;
mod stream;
mod system;
mod tensor;
#[cfg(test)]
mod translate;
mod unseen;
mod usage;

pub use adapter::{Adapter, Cooperative, DeviceInfo, DeviceKind, silence_device_selection, vendor};
pub use compile::ShaderCode;
pub use completion::Download;
pub use device::Gpu;
pub use dry::ShaderKey;
pub use flags::{FLAG_BUFFERS, Flag, Magnitude};
pub use guard::{is_compiler_crash, isolate_shader_compiler};
pub use host_memory::host_memory;
pub use launch::{Launch, Shader};
pub use limits::Limits;
pub use memory::usable;
pub use motley_transport::Dtype;
pub use profile::Profile;
pub use spirv::SpirvTarget;
pub use stream::{Stream, Work};
pub use system::SystemFiles;
pub use tensor::{ElementType, QUAD, Scale, Tensor};
#[cfg(test)]
pub use translate::translate_for_all_backends;
pub use unseen::UnseenCard;
pub use usage::Usage;

use crate::threads::lock;
