//! What the coordinator knows of one host: its devices that still work, and their measurements.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::device::Device;
use super::message::{Profiles, Question};
use super::offer::Offer;
use super::peer::{Answered, Peer, PendingAnswer};
use crate::error::Error;
use crate::events::{self, Warning};
use crate::gpu::Dtype;
use crate::kernels::Choice;
use crate::profile::{LostDevice, Measurements, ProfileRequest};

pub struct Host {
    /// None for the coordinator itself.
    pub peer: Option<Arc<Peer>>,
    /// Without the devices that have failed.
    pub offer: Offer,
    /// By the adapter's number.
    pub(super) measurements: BTreeMap<usize, Measurements>,
    /// By the adapter's number, how many times as long as measured its passes take in this run.
    pub(super) slowdowns: BTreeMap<usize, f64>,
    /// The precision that its measurements are for, or will be once they have come.
    pub(super) profiled_in: Option<Dtype>,
    pub(super) pending_profile: Option<PendingAnswer<Profiles>>,
}

impl Host {
    pub(super) fn new(offer: Offer, peer: Option<Arc<Peer>>) -> Self {
        Self {
            peer,
            offer,
            measurements: BTreeMap::new(),
            slowdowns: BTreeMap::new(),
            profiled_in: None,
            pending_profile: None,
        }
    }

    /// The kernels that the last profile chose for an adapter on offer.
    pub fn tuned_kernels(&self, adapter: usize) -> &[Choice] {
        &self.measurements[&adapter].choices
    }

    pub(super) fn adapters(&self) -> Vec<usize> {
        let mut adapters: Vec<_> = self.offer.slots.iter().map(|slot| slot.device.index).collect();
        adapters.sort_unstable();
        adapters.dedup();
        adapters
    }

    pub(super) fn is_host_of(&self, device: &Device) -> bool {
        self.peer.as_ref().map(|peer| peer.id) == device.peer().map(|peer| peer.id)
    }

    pub(super) fn is_profiled(&self) -> bool {
        self.profiled_in.is_some() && self.pending_profile.is_none()
    }

    /// Returns whether it needs a profile. If so, and it is a peer, it is asked for one.
    pub(super) fn begin_profile(&mut self, request: &ProfileRequest) -> bool {
        let is_needed = self.profiled_in.replace(request.operands) != Some(request.operands);
        if is_needed && let Some(peer) = &self.peer {
            let request = Box::new(request.clone());
            self.pending_profile =
                Some(peer.ask(Question::Profile { request, adapters: self.adapters() }));
        }
        is_needed
    }

    /// Keeps the measurements, and returns the devices that could not be measured.
    pub(super) fn end_profile(&mut self, answer: Answered<Profiles>) -> Vec<LostDevice> {
        self.pending_profile = None;
        let profiles = match answer {
            Answered::Received(profiles) => profiles,
            Answered::Failed(cause) => {
                self.adapters().into_iter().map(|adapter| (adapter, Err(cause.clone()))).collect()
            }
        };
        let mut failed = Vec::new();
        for (adapter, profile) in profiles {
            match profile {
                Ok(measurements) => _ = self.measurements.insert(adapter, measurements),
                Err(cause) => failed.push(LostDevice { adapter, cause }),
            }
        }
        failed
    }

    /// Returns how many of them were still on offer. A peer that has no other device is expelled.
    pub(super) fn remove_devices(&mut self, lost: Vec<LostDevice>) -> usize {
        let mut removed = 0;
        for LostDevice { adapter, cause } in lost {
            if !self.adapters().contains(&adapter) {
                continue;
            }
            self.offer.slots.retain(|slot| slot.device.index != adapter);
            removed += 1;
            match &self.peer {
                Some(peer) if self.offer.slots.is_empty() => peer.expel(cause),
                _ => events::warn(Warning::DeviceLost { cause: self.name_in(cause) }),
            }
        }
        removed
    }

    /// Says on which host an error happened, unless that is this one.
    pub(super) fn name_in(&self, error: Error) -> Error {
        match &self.peer {
            Some(peer) => error.within(&peer.name),
            None => error,
        }
    }
}
