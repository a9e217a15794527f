//! The host memory that a checkpoint passes through. Each host holds what its workers own until it
//! is sent, and the coordinator holds all of it until it is written.

use bytesize::ByteSize;

use super::hosts::Machine;
use super::layout::Layout;
use super::problem::{Brief, Seat};
use crate::error::{Error, Result};
use crate::gpu::usable;
use crate::optim::Piece;
use crate::planner::Forecast;

/// Whether every machine has room for a checkpoint beside its workers. If not, the seats that share
/// its memory get less, for another plan.
pub fn fits(
    layout: &Layout,
    brief: &Brief,
    forecast: &mut Forecast,
    seats: &mut [Seat],
) -> Result<bool> {
    let buckets = layout.buckets(brief.model);
    let owned_bytes = |rank: usize| -> u64 {
        let pieces = buckets.iter().flat_map(|bucket| bucket.owned_by(rank));
        let numbers: usize = pieces.map(|Piece { numbers, .. }| numbers.len()).sum();
        numbers as u64 * (4 + brief.moment_bytes())
    };
    forecast.checkpoint_bytes = (0..layout.devices.len()).map(owned_bytes).sum();

    let guests = layout.devices.iter().enumerate().filter(|(_, device)| device.peer().is_some());
    let mut holdings = vec![(Machine::own(), forecast.checkpoint_bytes)];
    holdings.extend(guests.map(|(rank, device)| (device.machine(), owned_bytes(rank))));
    let mut all_fit = true;
    for &(machine, _) in &holdings {
        let Some(memory) = machine.memory_bytes.map(usable) else { continue };
        let held: u64 = holdings.iter().filter(|own| own.0 == machine).map(|own| own.1).sum();
        let Some(room) = memory.checked_sub(held) else {
            return Err(Error::input(format!(
                "a checkpoint takes {} of the memory of {}, which has {} to give. Use a host with \
                 more, or train less with --lora-rank or --optimizer sgd",
                ByteSize(held),
                machine.name,
                ByteSize(memory)
            )));
        };
        let shares = |seat: &Seat| seat.shares_host_memory && seat.device.machine() == machine;
        let used = forecast.replicas.iter().flat_map(|replica| &replica.devices);
        let taken: u64 =
            used.filter(|own| shares(&seats[own.device])).map(|own| own.peak_bytes).sum();
        if taken > room {
            // Their peaks were within their limits, so these fall, and planning comes to an end.
            let each = room / seats.iter().filter(|seat| shares(seat)).count() as u64;
            for seat in seats.iter_mut().filter(|seat| shares(seat)) {
                seat.memory = Some(seat.memory.map_or(each, |bytes| bytes.min(each)));
            }
            all_fit = false;
        }
    }
    Ok(all_fit)
}
