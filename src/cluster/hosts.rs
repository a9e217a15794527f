//! The coordinator's list of hosts, its own first, with the devices that still work on each.
//!
//! A host that arrives is a newcomer. It becomes a member when it is admitted, and only members'
//! devices are offered to the planner.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::device::{Device, OfferedDevice};
use super::host::Host;
use super::listener::Listener;
use super::membership::{Census, LaunchMode};
use super::message::{Profiles, Question};
use super::offer::{Offer, Slot};
use super::peer::{Answered, Peer, PendingAnswer};
use super::{allotment, routes, status};
use crate::config::Settings;
use crate::error::{Error, Result};
use crate::gpu::{DeviceKind, Dtype};
use crate::kernels::Choice;
use crate::planner::HostMemory;
use crate::profile::{DevicePool, LostDevice, ProfileRequest};
use crate::setting::STALL_TIMEOUT;
use crate::statistics::median_high;
use crate::status::{Status, StatusBoard};
use crate::threads::lock;

/// Which newcomers become members.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Admit {
    All,
    /// Those whose devices have been measured, so that nobody has to wait for them.
    Profiled,
}

/// The same for the same devices and release, in whatever order the hosts came. Checkpoints store it.
#[derive(Serialize, Deserialize)]
pub struct HostsSignature {
    version: String,
    /// For each host, a text for each of its workers.
    pub devices: Vec<Vec<String>>,
}

pub struct Hosts {
    local_devices: DevicePool,
    listener: Option<Arc<Listener>>,
    members: Vec<Host>,
    newcomers: Vec<Host>,
    losses: usize,
}

impl Hosts {
    /// At first there is only this host, with the devices that `settings` give it.
    pub fn new(settings: &Settings) -> Result<Self> {
        let own = Host::new(Offer::own(&settings.devices, &settings.memory)?, None);
        Ok(Self {
            local_devices: DevicePool::new(settings.host_timeout()),
            listener: None,
            members: vec![own],
            newcomers: Vec::new(),
            losses: 0,
        })
    }

    /// From now on, the hosts that `listener` lets in are newcomers.
    pub fn accept_from(&mut self, listener: Arc<Listener>) {
        listener.set_own_offer(&self.members[0].offer);
        self.listener = Some(listener);
    }

    /// What gives the run's status from any thread, with the hosts that are there at the time.
    pub fn status_source(&self, board: &StatusBoard) -> impl Fn() -> Status + Send + use<> {
        let listener = self.listener.clone();
        let board = board.clone();
        let own = self.members[0].offer.clone();
        move || match &listener {
            Some(listener) => listener.status(),
            None => status::assemble(&board, Some(&own), &[]),
        }
    }

    /// Once the run has started: lets keepers copy its checkpoints.
    pub fn offer_copies(&self) {
        if let Some(source) = self.listener.as_ref().and_then(|listener| listener.copy_source()) {
            source.note_start();
        }
    }

    /// Why this coordinator must stop, if a keeper has shown that the run went on without it.
    pub fn replacement(&self) -> Option<Error> {
        self.listener.as_ref()?.copy_source()?.replacement()
    }

    /// Once a layout is settled: tells the members that it has no worker for.
    pub fn tell_idle_members(&self) {
        let peers = self.members.iter().filter_map(|member| member.peer.as_ref());
        peers.for_each(|peer| peer.stand_by_if_idle());
    }

    pub fn mode(&self) -> LaunchMode {
        self.listener.as_ref().map_or(LaunchMode::Alone, |listener| listener.mode)
    }

    pub fn members(&self) -> &[Host] {
        &self.members
    }

    /// Members and newcomers together.
    pub fn count(&self) -> usize {
        self.members.len() + self.newcomers.len()
    }

    /// How many members, and devices of members, have gone so far.
    pub fn losses(&self) -> usize {
        self.losses
    }

    fn peers(&self) -> impl Iterator<Item = &Arc<Peer>> {
        self.members.iter().chain(&self.newcomers).filter_map(|host| host.peer.as_ref())
    }

    /// Who is there now.
    pub fn census(&mut self) -> Census {
        self.refresh();
        let is_ready = |host: &Host| {
            host.is_profiled() && host.peer.as_ref().is_some_and(|peer| peer.is_present())
        };
        Census {
            present: self.count(),
            has_newcomer: !self.newcomers.is_empty(),
            has_profiled_newcomer: self.newcomers.iter().any(is_ready),
            has_leaver: self.peers().any(|peer| peer.wants_to_leave() && peer.has_workers()),
            has_spare_local_device: self.members[0].adapters().len() > 1,
            losses: self.losses,
        }
    }

    /// Notes who has come and who has gone.
    fn refresh(&mut self) {
        let arrivals = self.listener.iter().flat_map(|listener| listener.take_arrivals());
        self.newcomers.extend(arrivals.map(|peer| Host::new(peer.offer.clone(), Some(peer))));
        self.peers().for_each(|peer| peer.release_if_idle());
        if self.mode().is_launcher() {
            // A lost task stays in the list, for `check_tasks` to name.
            return;
        }
        // A host with workers stays until their group has noticed its loss, and has stopped.
        let is_gone = |host: &mut Host| {
            host.peer.as_ref().is_some_and(|peer| !peer.is_present() && !peer.has_workers())
        };
        self.losses += self.members.extract_if(.., is_gone).count();
        self.newcomers.retain_mut(|host| !is_gone(host));
    }

    /// Notes who has come and gone, and fails if that is a launcher's task, which none may lose.
    pub fn check_tasks(&mut self) -> Result<()> {
        self.refresh();
        if self.mode().is_launcher() {
            self.peers().try_for_each(|peer| peer.check())?;
        }
        Ok(())
    }

    pub fn admit(&mut self, which: Admit) {
        let is_admitted = |host: &mut Host| which == Admit::All || host.is_profiled();
        self.members.extend(self.newcomers.extract_if(.., is_admitted));
    }

    /// Once all tasks of a launcher are members: orders them by rank, and gives each device that
    /// several of them see to one.
    pub fn share_out_among_tasks(&mut self) -> Result<()> {
        self.members.sort_by_key(|member| member.peer.as_ref().map(|peer| peer.task_rank));
        if !self.task_ranks().eq((0..self.count()).map(Some)) {
            return Err(Error::fault(
                "a rank has joined twice, as when only one task is restarted",
            ));
        }
        let mut offers: Vec<_> = self.members.iter_mut().map(|member| &mut member.offer).collect();
        allotment::share_out(&mut offers);
        Ok(())
    }

    fn task_ranks(&self) -> impl Iterator<Item = Option<usize>> {
        [Some(0)].into_iter().chain(self.peers().map(|peer| peer.task_rank))
    }

    /// The error that names those of a launcher's `tasks` that have not come.
    pub fn missing_tasks(&self, tasks: usize, waited: Duration) -> Error {
        let missing: Vec<_> =
            (0..tasks).filter(|&task| !self.task_ranks().any(|rank| rank == Some(task))).collect();
        Error::fault(format!(
            "the ranks {missing:?} have not joined within {} s ({STALL_TIMEOUT}). They need UDP to \
             reach rank 0, and the same secret",
            waited.as_secs()
        ))
    }

    /// Has all members tune and measure their devices at once. Returns each one's failed devices.
    fn profile_members(&mut self, request: &ProfileRequest) -> Result<Vec<Vec<LostDevice>>> {
        let needs: Vec<_> =
            self.members.iter_mut().map(|host| host.begin_profile(request)).collect();
        let mut failed = Vec::new();
        for (member, is_needed) in self.members.iter_mut().zip(needs) {
            let profile = |adapter| (adapter, self.local_devices.profile(adapter, request));
            let answer = match &member.pending_profile {
                Some(pending) => pending.wait()?,
                None if is_needed => {
                    Answered::Received(member.adapters().into_iter().map(profile).collect())
                }
                None => Answered::Received(Profiles::new()),
            };
            failed.push(member.end_profile(answer));
        }
        Ok(failed)
    }

    /// Whether every device can be profiled for `request`. Unlike `profile`, it removes no device that fails.
    pub fn try_profile(&mut self, request: &ProfileRequest) -> Result<bool> {
        let failed = self.profile_members(request)?;
        for (member, failed) in self.members.iter_mut().zip(&failed) {
            if !failed.is_empty() {
                member.profiled_in = None;
            }
        }
        Ok(failed.iter().all(Vec::is_empty))
    }

    /// Profiles every member, and leaves out the devices that fail. It fails instead if the user
    /// must mend something on this host, or if a launcher must restart its tasks.
    pub fn profile(&mut self, request: &ProfileRequest) -> Result<()> {
        let is_launcher = self.mode().is_launcher();
        let failed = self.profile_members(request)?;
        let mut first_fatal = None;
        for (member, failed) in self.members.iter_mut().zip(failed) {
            let is_fatal = |lost: &&LostDevice| {
                is_launcher || (member.peer.is_none() && !lost.cause.kind().is_transient())
            };
            match failed.iter().find(is_fatal) {
                Some(lost) => {
                    member.profiled_in = None;
                    first_fatal.get_or_insert(member.name_in(lost.cause.clone()));
                }
                None => self.losses += member.remove_devices(failed),
            }
        }
        match first_fatal {
            Some(error) => Err(error),
            None => self.check_tasks(),
        }
    }

    /// Has newcomers profile their devices while training goes on. It never waits.
    pub fn profile_newcomers(&mut self, request: impl Fn() -> ProfileRequest) {
        self.refresh();
        for newcomer in &mut self.newcomers {
            if newcomer.profiled_in.is_none() {
                newcomer.begin_profile(&request());
            }
            let pending = newcomer.pending_profile.as_ref();
            if let Some(answer) = pending.and_then(|pending| pending.poll(Duration::ZERO)) {
                let failed = newcomer.end_profile(answer);
                newcomer.remove_devices(failed);
            }
        }
    }

    /// Finds and measures the routes between members that have none yet.
    pub fn find_routes(&mut self) -> Result<()> {
        let peers: Vec<_> = self.members.iter().filter_map(|member| member.peer.clone()).collect();
        routes::find_all(&peers)?;
        self.check_tasks()
    }

    /// After a fault that may have been a link's, so that the routes are looked for again.
    pub fn forget_routes(&self) {
        self.peers().for_each(|peer| lock(&peer.routes).clear());
    }

    /// After a fault: waits until every member has freed its devices or been given up, and removes
    /// the hosts and devices that have gone. If it may `reopen_full` ones, a device that has only run
    /// out of memory stays.
    pub fn find_losses(&mut self, reopen_full: bool) -> Result<()> {
        let ask = |member: &Host| {
            member.peer.as_ref().map(|peer| peer.ask(Question::LostDevices { reopen_full }))
        };
        let answers: Vec<_> = self.members.iter().map(ask).collect();
        for (member, answer) in self.members.iter_mut().zip(answers) {
            let lost = match answer.as_ref().map(PendingAnswer::wait).transpose()? {
                Some(Answered::Received(lost)) => lost,
                // The host itself has gone, which the refresh below counts.
                Some(Answered::Failed(_)) => Vec::new(),
                None => self.local_devices.lost_devices(reopen_full),
            };
            self.losses += member.remove_devices(lost);
        }
        self.check_tasks()
    }

    /// The memory that each member's workers may take, in the order of their slots.
    pub fn memory_limits(&self) -> Vec<Option<u64>> {
        let offers: Vec<_> = self.members.iter().map(|member| &member.offer).collect();
        allotment::memory_shares(&offers)
    }

    /// What each of those workers may take of its host's memory.
    pub fn host_memory_limits(&self) -> Vec<HostMemory> {
        let offers: Vec<_> = self.members.iter().map(|member| &member.offer).collect();
        allotment::host_memory_shares(&offers)
    }

    /// All that the planner may use. The members must have been profiled in `operands`.
    pub fn offered_devices(&self, operands: Dtype) -> Result<Vec<OfferedDevice>> {
        let mut memory_limits = self.memory_limits().into_iter();
        let mut host_memory_limits = self.host_memory_limits().into_iter();
        let usual_slowdown = self.median_slowdown();
        let mut offered = Vec::new();
        for member in &self.members {
            for Slot { device: info, memory_bytes: given_bytes } in &member.offer.slots {
                let measurements = member.measurements[&info.index].clone();
                offered.push(OfferedDevice {
                    device: self.device(member, info.index, operands, &measurements.choices)?,
                    measurements,
                    slowdown: member.slowdowns.get(&info.index).copied().unwrap_or(usual_slowdown),
                    memory_bytes: memory_limits.next().expect("a limit for each slot"),
                    host_memory: host_memory_limits.next().expect("a limit for each slot"),
                    shares_host_memory: info.kind != DeviceKind::Discrete && given_bytes.is_none(),
                });
            }
        }
        Ok(offered)
    }

    /// The adapters that the members offer, however many workers each has.
    pub fn adapter_count(&self) -> usize {
        self.members.iter().map(|member| member.adapters().len()).sum()
    }

    /// What is assumed of a device that has not worked yet.
    fn median_slowdown(&self) -> f64 {
        let known = self.members.iter().flat_map(|member| member.slowdowns.values().copied());
        median_high(known).unwrap_or(1.0)
    }

    /// Whether a slowdown has been set for `device`.
    pub fn has_slowdown(&self, device: &Device) -> bool {
        let host = self.members.iter().find(|member| member.is_host_of(device));
        host.is_some_and(|host| host.slowdowns.contains_key(&device.info().index))
    }

    /// Later plans count on `device` taking this many times as long as its profile says.
    pub fn set_slowdown(&mut self, device: &Device, slowdown: f64) {
        if let Some(member) = self.members.iter_mut().find(|member| member.is_host_of(device)) {
            member.slowdowns.insert(device.info().index, slowdown);
        }
    }

    /// A member's adapter with the given kernels. On another host, it must be on offer.
    pub fn device(
        &self,
        member: &Host,
        adapter: usize,
        operands: Dtype,
        choices: &[Choice],
    ) -> Result<Device> {
        let Some(peer) = member.peer.clone() else {
            return self.local_devices.with_kernels(adapter, operands, choices).map(Device::Local);
        };
        let slot = member.offer.slots.iter().find(|slot| slot.device.index == adapter);
        let info = Arc::new(slot.expect("a device on offer").device.clone());
        Ok(Device::Remote { peer, info, choices: choices.to_vec() })
    }

    pub fn signature(&self) -> HostsSignature {
        let of_slot = |Slot { device, memory_bytes }: &Slot| {
            json!([device.index, device.name, device.driver, memory_bytes]).to_string()
        };
        let of_host = |member: &Host| member.offer.slots.iter().map(of_slot).collect::<Vec<_>>();
        let mut devices: Vec<_> = self.members.iter().map(of_host).collect();
        devices[1..].sort_unstable();
        HostsSignature { version: env!("CARGO_PKG_VERSION").into(), devices }
    }
}
