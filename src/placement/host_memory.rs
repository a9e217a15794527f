//! The host memory that a checkpoint passes through. Each host's workers send what they own, and
//! the coordinator takes all of it.

use bytesize::ByteSize;

use super::layout::Layout;
use super::request::PlanRequest;
use crate::checkpoint::SaveLimits;
use crate::cluster::{Machine, OfferedDevice};
use crate::error::{Error, Result};
use crate::gpu::usable;
use crate::planner::Forecast;

/// A part of a checkpoint, and the machine that holds it for a while.
struct HeldState<'a> {
    machine: &'a Machine,
    bytes: u64,
}

/// What a save takes on a host that all of the state passes through.
fn whole_save_bytes(request: &PlanRequest) -> u64 {
    let state_bytes = request.model.size() as u64 * (4 + request.settings.moment_bytes());
    SaveLimits::default().host_bytes(state_bytes, state_bytes)
}

/// Takes what a checkpoint may need out of the memory that devices may offload to.
pub fn leave_room_for_checkpoint(request: &PlanRequest, offered: &mut [OfferedDevice]) {
    let save_bytes = whole_save_bytes(request);
    let machines: Vec<_> = offered.iter().map(|own| own.device.machine().clone()).collect();
    for own in offered {
        let workers = machines.iter().filter(|machine| *machine == own.device.machine()).count();
        own.host_memory.bytes = own.host_memory.bytes.saturating_sub(save_bytes / workers as u64);
    }
}

/// Lowers the limits of devices that share their machine's memory, so that no plan within them needs
/// [`fit_checkpoint`].
pub fn limit_for_any_checkpoint(request: &PlanRequest, offered: &mut [OfferedDevice]) {
    let limit = |own: &OfferedDevice| {
        let machine = own.device.machine();
        let memory = machine.memory_bytes.map(usable).filter(|_| own.shares_host_memory)?;
        let on_machine = || offered.iter().filter(|other| other.device.machine() == machine);
        let guests = on_machine().filter(|other| other.device.peer().is_some()).count() as u64;
        let holders = guests + u64::from(machine == Machine::own());
        let sharers = on_machine().filter(|other| other.shares_host_memory).count() as u64;
        Some(memory.saturating_sub(holders * whole_save_bytes(request)) / sharers)
    };
    let limits: Vec<_> = offered.iter().map(limit).collect();
    for (own, limit) in offered.iter_mut().zip(limits) {
        own.memory_bytes = own.memory_bytes.into_iter().chain(limit).min();
    }
}

/// Returns whether every machine has room for a checkpoint beside its workers, and notes its size
/// in `forecast`. Where one has not, the devices that share its memory get less, for the next plan.
pub fn fit_checkpoint(
    layout: &Layout,
    request: &PlanRequest,
    forecast: &mut Forecast,
    offered: &mut [OfferedDevice],
) -> Result<bool> {
    let buckets = layout.buckets(request.model);
    let owned_bytes = |rank: usize| -> u64 {
        let fragments = buckets.iter().flat_map(|bucket| bucket.owned_by(rank));
        let numbers: usize = fragments.map(|fragment| fragment.numbers.len()).sum();
        numbers as u64 * (4 + request.settings.moment_bytes())
    };
    let state_bytes = (0..layout.devices.len()).map(owned_bytes).sum();
    let save_bytes = |passing| SaveLimits::default().host_bytes(state_bytes, passing);
    forecast.checkpoint_bytes = save_bytes(state_bytes);

    let mut states = vec![HeldState { machine: Machine::own(), bytes: forecast.checkpoint_bytes }];
    for (rank, device) in layout.devices.iter().enumerate() {
        if device.peer().is_some() {
            let bytes = save_bytes(owned_bytes(rank));
            states.push(HeldState { machine: device.machine(), bytes });
        }
    }

    let mut all_fit = true;
    for &HeldState { machine, .. } in &states {
        let Some(memory) = machine.memory_bytes.map(usable) else { continue };
        let on_machine = states.iter().filter(|state| state.machine == machine);
        let held: u64 = on_machine.map(|state| state.bytes).sum();
        let Some(room) = memory.checked_sub(held) else {
            return Err(Error::does_not_fit(format!(
                "a checkpoint takes {} of the memory of {}, which has {} to give. Use a host with more",
                ByteSize(held),
                machine.name,
                ByteSize(memory)
            )));
        };
        let shares_memory =
            |own: &OfferedDevice| own.shares_host_memory && own.device.machine() == machine;
        let used = forecast.replicas.iter().flat_map(|replica| &replica.devices);
        let taken: u64 =
            used.filter(|own| shares_memory(&offered[own.device])).map(|own| own.peak_bytes).sum();
        if taken > room {
            // Their peaks were within their limits, so some limit falls, and planning comes to an end.
            let limit = room / offered.iter().filter(|own| shares_memory(own)).count() as u64;
            for own in offered.iter_mut().filter(|own| shares_memory(own)) {
                own.memory_bytes = Some(own.memory_bytes.map_or(limit, |bytes| bytes.min(limit)));
            }
            all_fit = false;
        }
    }
    Ok(all_fit)
}
