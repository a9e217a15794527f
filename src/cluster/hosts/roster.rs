//! The coordinator's list of hosts, its own first, with the devices that still work on each.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::message::{Lost, Question, Surveyed};
use super::offer::Slot;
use super::peer::Pending;
use super::{Door, Offer, Peer, allotment, paths};
use crate::cluster::Settings;
use crate::cluster::device::Device;
use crate::cluster::problem::Seat;
use crate::cluster::profile::{Figures, Survey};
use crate::cluster::rack::Rack;
use crate::console;
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::{DeviceKind, Dtype};
use crate::kernels::Choice;
use crate::threads::lock;

pub struct Member {
    /// None for the coordinator.
    pub peer: Option<Arc<Peer>>,
    pub offer: Offer,
    /// By adapter, for `surveyed_in`.
    figures: BTreeMap<usize, Figures>,
    surveyed_in: Option<Dtype>,
    surveying: Option<Pending<Surveyed>>,
}

pub struct Hosts {
    rack: Rack,
    door: Option<Arc<Door>>,
    members: Vec<Member>,
    /// Those who have come since the last layout.
    newcomers: Vec<Member>,
    losses: usize,
}

impl Member {
    fn new(offer: Offer, peer: Option<Arc<Peer>>) -> Self {
        Self { peer, offer, figures: BTreeMap::new(), surveyed_in: None, surveying: None }
    }

    /// The kernels that the last survey chose for an adapter on offer.
    pub fn tuned_kernels(&self, adapter: usize) -> &[Choice] {
        &self.figures[&adapter].choices
    }

    fn adapters(&self) -> Vec<usize> {
        let mut adapters: Vec<_> = self.offer.slots.iter().map(|slot| slot.device.index).collect();
        adapters.sort_unstable();
        adapters.dedup();
        adapters
    }

    /// Whether a survey is needed, which a guest is then asked for.
    fn begin_survey(&mut self, survey: &Survey) -> bool {
        let is_needed = self.surveyed_in.replace(survey.operands) != Some(survey.operands);
        if let Some(peer) = self.peer.as_ref().filter(|_| is_needed) {
            let question = Question::Survey(Box::new(survey.clone()), self.adapters());
            self.surveying = Some(peer.ask(question));
        }
        is_needed
    }

    /// Returns the devices that have failed it.
    fn end_survey(&mut self, surveyed: Result<Surveyed>) -> Lost {
        self.surveying = None;
        let all_fail =
            |why: Error| self.adapters().into_iter().map(|own| (own, Err(why.clone()))).collect();
        let surveyed = surveyed.unwrap_or_else(all_fail);
        let file = |(adapter, figures): (usize, Result<Figures>)| {
            figures
                .map(|figures| self.figures.insert(adapter, figures))
                .err()
                .map(|why| (adapter, why))
        };
        surveyed.into_iter().filter_map(file).collect()
    }

    /// Returns how many were still on offer. A guest that has no other goes too.
    fn lose(&mut self, lost: Lost) -> usize {
        let mut count = 0;
        for (adapter, why) in lost {
            if self.offer.slots.extract_if(.., |slot| slot.device.index == adapter).count() == 0 {
                continue;
            }
            count += 1;
            match &self.peer {
                Some(peer) if self.offer.slots.is_empty() => peer.expel(why),
                Some(peer) => console::warn(format_args!("{}: {why}. It is left out", peer.name)),
                None => console::warn(format_args!("{why}. It is left out")),
            }
        }
        count
    }
}

impl Hosts {
    pub fn new(own: Offer, settings: &Settings, door: Option<Arc<Door>>) -> Self {
        let (rack, members) = (Rack::new(settings.host_patience()), vec![Member::new(own, None)]);
        Self { rack, door, members, newcomers: Vec::new(), losses: 0 }
    }

    pub fn members(&self) -> &[Member] {
        &self.members
    }

    pub fn count(&self) -> usize {
        self.members.len() + self.newcomers.len()
    }

    /// Counts the members and devices that have gone.
    pub fn losses(&self) -> usize {
        self.losses
    }

    pub fn has_newcomers(&self) -> bool {
        !self.newcomers.is_empty()
    }

    pub fn has_spare_device(&self) -> bool {
        self.members[0].adapters().len() > 1
    }

    fn is_launched(&self) -> bool {
        self.door.as_ref().is_some_and(|door| door.tasks > 0)
    }

    fn peers(&self) -> impl Iterator<Item = &Arc<Peer>> {
        self.members.iter().chain(&self.newcomers).filter_map(|member| member.peer.as_ref())
    }

    /// Notes who has come and who has gone. Under a launcher, nobody may go.
    pub fn refresh(&mut self) -> Result<()> {
        let arrivals = self.door.iter().flat_map(|door| door.arrivals());
        self.newcomers.extend(arrivals.map(|peer| Member::new(peer.offer.clone(), Some(peer))));
        self.peers().for_each(|peer| peer.release_if_idle());
        if self.is_launched() {
            return self.peers().try_for_each(|peer| peer.check());
        }
        // One that a crew still uses is that crew's to miss.
        let is_gone = |member: &mut Member| {
            member.peer.as_ref().is_some_and(|peer| peer.check().is_err() && !peer.is_working())
        };
        self.losses += self.members.extract_if(.., is_gone).count();
        self.newcomers.extract_if(.., is_gone).for_each(drop);
        Ok(())
    }

    /// Makes members of the newcomers, or only of those whose survey is done.
    pub fn admit_newcomers(&mut self, all: bool) {
        let is_ready =
            |own: &mut Member| all || (own.surveyed_in.is_some() && own.surveying.is_none());
        self.members.extend(self.newcomers.extract_if(.., is_ready));
    }

    /// Once all the expected hosts are there. A launcher's tasks share out their machines' devices.
    pub fn share_out(&mut self) -> Result<()> {
        self.admit_newcomers(true);
        if self.is_launched() {
            self.members.sort_by_key(|member| member.peer.as_ref().map(|peer| peer.rank));
            if !self.ranks().eq((0..self.count()).map(Some)) {
                return Err(Error::fault(
                    "a rank has joined twice, as when only one task is restarted",
                ));
            }
            allotment::share_out(
                &mut self.members.iter_mut().map(|own| &mut own.offer).collect::<Vec<_>>(),
            );
        }
        Ok(())
    }

    fn ranks(&self) -> impl Iterator<Item = Option<usize>> {
        [Some(0)].into_iter().chain(self.peers().map(|peer| peer.rank))
    }

    pub fn missing_tasks(&self, waited: Duration) -> Error {
        let tasks = 0..self.door.as_ref().map_or(0, |door| door.tasks);
        let missing: Vec<_> =
            tasks.filter(|&task| !self.ranks().any(|rank| rank == Some(task))).collect();
        Error::fault(format!(
            "the ranks {missing:?} have not joined within {} s (--stall-timeout). They need UDP to \
             reach rank 0, and the same secret",
            waited.as_secs()
        ))
    }

    /// Has every member tune and measure its devices, all at once. Returns those that failed.
    fn measure(&mut self, survey: &Survey) -> Result<Vec<Lost>> {
        let needed: Vec<_> = self.members.iter_mut().map(|own| own.begin_survey(survey)).collect();
        let finish = |(member, is_needed): (&mut Member, bool)| {
            let measure = |adapter| (adapter, self.rack.survey(adapter, survey));
            let surveyed = match &member.surveying {
                Some(pending) => pending.wait()?,
                None if is_needed => Ok(member.adapters().into_iter().map(measure).collect()),
                None => Ok(Vec::new()),
            };
            Ok(member.end_survey(surveyed))
        };
        self.members.iter_mut().zip(needed).map(finish).collect()
    }

    /// Whether every device passes a survey. None is left out for failing it.
    pub fn all_pass(&mut self, survey: &Survey) -> Result<bool> {
        let failed = self.measure(survey)?;
        let short = self.members.iter_mut().zip(&failed).filter(|(_, lost)| !lost.is_empty());
        short.for_each(|(member, _)| member.surveyed_in = None);
        Ok(failed.iter().all(Vec::is_empty))
    }

    /// Devices that fail are left out, unless that is the user's to mend, or a launcher's.
    pub fn survey(&mut self, survey: &Survey) -> Result<()> {
        let (failed, is_launched, mut fatal) = (self.measure(survey)?, self.is_launched(), None);
        for (member, failed) in self.members.iter_mut().zip(failed) {
            let is_fatal = |(_, why): &&(usize, Error)| {
                is_launched || (member.peer.is_none() && why.kind() != ErrorKind::Fault)
            };
            match failed.iter().find(is_fatal) {
                Some((_, why)) => {
                    member.surveyed_in = None;
                    let peer = member.peer.iter();
                    fatal.get_or_insert(peer.fold(why.clone(), |why, peer| why.within(&peer.name)));
                }
                None => self.losses += member.lose(failed),
            }
        }
        fatal.map_or_else(|| self.refresh(), Err)
    }

    /// Finds and measures the ways between members that have none yet.
    pub fn connect(&mut self) -> Result<()> {
        let peers = self.members.iter().filter_map(|member| member.peer.clone());
        paths::connect(&peers.collect::<Vec<_>>())?;
        self.refresh()
    }

    /// After a fault that may have been a link's, so that the next `connect` looks again.
    pub fn forget_ways(&self) {
        self.peers().for_each(|peer| lock(&peer.ways).clear());
    }

    /// While a crew works: whether a newcomer's survey is done, or a member wants to leave.
    pub fn has_news(&mut self, survey: impl Fn() -> Survey) -> bool {
        _ = self.refresh();
        for newcomer in &mut self.newcomers {
            if newcomer.surveyed_in.is_none() {
                newcomer.begin_survey(&survey());
            }
            if let Some(answer) =
                newcomer.surveying.as_ref().and_then(|own| own.poll(Duration::ZERO))
            {
                let failed = newcomer.end_survey(answer);
                newcomer.lose(failed);
            }
        }
        let is_present = |own: &&Member| own.peer.as_ref().is_some_and(|peer| peer.check().is_ok());
        self.newcomers.iter().filter(is_present).any(|newcomer| newcomer.surveying.is_none())
            || self.peers().any(|peer| peer.is_leaving() && peer.is_working())
    }

    /// After a fault: waits until every member has freed its devices or been given up. Returns
    /// whether any host or device has gone.
    pub fn roll_call(&mut self) -> Result<bool> {
        let before = self.losses;
        let ask = |member: &Member| member.peer.as_ref().map(|peer| peer.ask(Question::RollCall));
        let asked: Vec<Option<Pending<Lost>>> = self.members.iter().map(ask).collect();
        for (member, pending) in self.members.iter_mut().zip(asked) {
            let lost = match pending {
                Some(pending) => pending.wait()?.unwrap_or_default(),
                None => self.rack.lost(),
            };
            self.losses += member.lose(lost);
        }
        self.refresh().map(|()| self.losses > before)
    }

    fn slots(&self) -> impl Iterator<Item = (&Member, &Slot)> {
        self.members
            .iter()
            .flat_map(|member| member.offer.slots.iter().map(move |slot| (member, slot)))
    }

    /// What each worker may take.
    pub fn memory(&self) -> Vec<Option<u64>> {
        allotment::memory_shares(&Vec::from_iter(self.members.iter().map(|member| &member.offer)))
    }

    /// All that the planner may use, after a survey.
    pub fn seats(&self, operands: Dtype) -> Result<Vec<Seat>> {
        let seat = |((member, slot), memory): ((&Member, &Slot), _)| {
            let figures = member.figures[&slot.device.index].clone();
            let device = self.device(member, slot.device.index, operands, &figures.choices)?;
            let shares_host_memory =
                slot.device.kind != DeviceKind::Discrete && slot.memory_bytes.is_none();
            Ok(Seat { device, figures, memory, shares_host_memory })
        };
        self.slots().zip(self.memory()).map(seat).collect()
    }

    /// A guest's `adapter` must be on offer.
    pub fn device(
        &self,
        member: &Member,
        adapter: usize,
        operands: Dtype,
        choices: &[Choice],
    ) -> Result<Device> {
        let Some(peer) = member.peer.clone() else {
            return self.rack.prepared(adapter, operands, choices).map(Device::Here);
        };
        let slot = member.offer.slots.iter().find(|slot| slot.device.index == adapter);
        let info = Arc::new(slot.expect("a device on offer").device.clone());
        Ok(Device::There { peer, info, choices: choices.to_vec() })
    }

    /// How many hosts a [signature](Self::signature) is of.
    pub fn count_in(signature: &Value) -> usize {
        signature["devices"].as_array().map_or(0, Vec::len)
    }

    /// The same for the same devices and kernels, in whatever order the guests came.
    pub fn signature(&self) -> Value {
        let slot = |Slot { device, memory_bytes }: &Slot| {
            json!([device.index, device.name, device.driver, memory_bytes]).to_string()
        };
        let host = |member: &Member| member.offer.slots.iter().map(slot).collect::<Vec<_>>();
        let mut hosts: Vec<_> = self.members.iter().map(host).collect();
        hosts[1..].sort_unstable();
        json!({ "version": env!("CARGO_PKG_VERSION"), "devices": hosts })
    }
}
