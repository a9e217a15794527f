//! The hosts of a run. Each is a process, and the one that holds the run is the coordinator.
//!
//! On the coordinator, the `listener` lets hosts in, and each becomes a `peer`. `hosts` lists them
//! with their devices, and `routes` finds the paths between them. `membership` decides, without any
//! I/O, what the run does as they come and go.
//!
//! Every other host runs an `agent`, which keeps in touch while `agent_tasks` does the work.
//! Its `job_view` tells its user of the job, whose `status` anyone with the ticket may ask for.
//! It may keep `copies` of checkpoints, and after a restart its `lineage` names the process before it.
//! `message` has all that the two sides say. A host finds its run through a `ticket` or a `launcher`.
//! Its `offer` has the `local_devices` that a scheduler leaves `visible`, and the hosts of one
//! machine each get an `allotment` of those and of their memory.

mod addresses;
mod agent;
mod agent_tasks;
mod allotment;
mod copies;
mod device;
mod host;
mod hosts;
mod job_view;
mod launcher;
mod lineage;
mod listener;
mod local_devices;
pub mod membership;
mod message;
mod offer;
mod peer;
mod remote_workers;
mod routes;
mod status;
mod ticket;
mod visible;

pub use agent::Agent;
pub use device::{Device, OfferedDevice};
pub use host::Host;
pub use hosts::{Admit, Hosts, HostsSignature};
pub use launcher::Launcher;
pub use listener::Listener;
pub use local_devices::{default_device, open_device};
pub use offer::{Machine, Offer};
pub use peer::Peer;
pub use remote_workers::RemoteStart;
pub use routes::wire_times;
pub use status::ask_status;
