//! Devices, buffers and dispatch. The only module that names wgpu.
//!
//! An [`Adapter`] opens as a [`Gpu`], which the workers on it share. Each worker records
//! [`Launch`]es on its own [`Stream`], and waits for the device only when it needs a [`Download`].

mod adapter;
mod allocation;
mod bind_groups;
mod bridge;
mod compile;
mod completion;
mod device;
mod device_info;
mod driver;
#[cfg(test)]
mod emulate;
mod failure;
mod flag;
mod flag_buffers;
mod guard;
mod host_memory;
mod launch;
mod limits;
mod memory;
mod native;
mod pool;
mod profile;
mod program;
mod selection;
mod spirv;
mod stall;
mod storage;
mod stream;
mod submission_budget;
mod system;
mod tensor;
mod transfers;
#[cfg(test)]
mod translate;
mod unseen;
mod usage;

pub use adapter::{Adapter, CooperativeShape, silence_device_selection};
pub use completion::Download;
pub use device::Gpu;
pub use device_info::{DeviceInfo, DeviceKind, vendor};
pub use flag::{Flag, Magnitude};
pub use flag_buffers::FLAG_BUFFERS;
pub use guard::{is_compiler_crash, isolate_shader_compiler};
pub use host_memory::host_memory;
pub use launch::{Launch, Shader, ShaderKey};
pub use limits::Limits;
pub use memory::usable;
pub use motley_transport::Dtype;
pub use pool::Residence;
pub use profile::Profile;
pub use program::ShaderCode;
pub use spirv::SpirvTarget;
pub use stream::{Stream, WorkTotals};
pub use system::SystemFiles;
pub use tensor::{ElementType, QUAD, Scale, Tensor, power_of_two_within};
#[cfg(test)]
pub use translate::translate_for_all_backends;
pub use unseen::UnseenCard;
pub use usage::Usage;
