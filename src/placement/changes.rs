//! A run's changes of plan: it gets them from the controller or from a plan file, turns them into
//! layouts, and keeps the history that `plan.json` and the checkpoints store.

use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Instant;

use serde_json::Value;

use super::history::{PlanHistory, history_of};
use super::layout::Layout;
use super::pins::broken_pins;
use super::placer::Placer;
use super::rebalance::{Controller, Decision, Problem};
use super::{constraints, host_memory, plan_file};
use crate::checkpoint::Checkpoint;
use crate::cluster::membership::{PlanOptions, WAIT_INTERVAL};
use crate::cluster::{Device, Hosts, OfferedDevice};
use crate::error::{Error, Result};
use crate::events::{self, ChangeCause, Event, PlanChange, StepRecord, Warning};
use crate::planner;
use crate::schedule::Plan;
use crate::stop::StopToken;

/// A layout for the steps after `done`. It must be [accepted](Rebalancer::accept) or
/// [abandoned](Rebalancer::abandon).
pub struct ProposedChange {
    pub layout: Layout,
    pub change: PlanChange,
    done: u64,
}

/// A layout that waits for the old workers to stop.
struct PendingMove {
    layout: Layout,
    done: u64,
    member_list: MemberList,
}

/// A change after which no step has ended yet.
struct UntriedChange {
    change: PlanChange,
    done: u64,
    /// As it is stored, since its devices may have to be opened anew.
    layout_before: Value,
}

/// Each member's peer id, if it has one, and its number of devices.
#[derive(PartialEq)]
struct MemberList(Vec<(Option<usize>, usize)>);

impl MemberList {
    fn of(hosts: &Hosts) -> Self {
        let members = hosts.members().iter();
        Self(
            members
                .map(|own| (own.peer.as_ref().map(|peer| peer.id), own.offer.slots.len()))
                .collect(),
        )
    }
}

/// The devices that a controller's plans count, and the members that offered them.
struct Offered {
    devices: Vec<Device>,
    member_list: MemberList,
}

pub struct Rebalancer {
    /// Whether measured steps may change the plan.
    is_on: bool,
    last_step: u64,
    may_drop_pins: bool,
    history: PlanHistory,
    /// The steps after which a plan file changes the layout, less those where that has failed.
    replayed_steps: Vec<u64>,
    /// It stays after its devices have changed, so that the next one can inherit its patience.
    controller: Option<Controller>,
    /// None unless the controller is for the present devices, and may change the plan.
    offered: Option<Offered>,
    running: Option<Layout>,
    pending_move: Option<PendingMove>,
    /// Whether the workers that start next are those of a move.
    is_moving: bool,
    /// When the last move, or else the last start, began.
    pause_began: Instant,
    move_seconds: f64,
    /// The next step's record will name this change.
    untried: Option<UntriedChange>,
    has_undone_change: bool,
}

impl Rebalancer {
    pub fn new(placer: &Placer, is_on: bool, last_step: u64) -> Self {
        let replayed_steps = placer.replay.iter().flat_map(|file| file.history.change_steps());
        Self {
            is_on,
            last_step,
            may_drop_pins: false,
            history: PlanHistory::new(Value::Null),
            replayed_steps: replayed_steps.collect(),
            controller: None,
            offered: None,
            running: None,
            pending_move: None,
            is_moving: false,
            pause_began: Instant::now(),
            move_seconds: 0.0,
            untried: None,
            has_undone_change: false,
        }
    }

    /// The layout in which the members go on from `checkpoint`. That is the one that the workers
    /// were stopped for, if there is one and nothing has happened since, or the one before a
    /// change that is to be undone, and else the placer's choice.
    pub fn choose(
        &mut self,
        placer: &mut Placer,
        checkpoint: Option<&Checkpoint>,
        options: PlanOptions,
    ) -> Result<Layout> {
        self.running = None;
        self.may_drop_pins = options.may_drop_pins;
        self.is_moving = false;
        if let Some(PendingMove { layout, done, member_list }) = self.pending_move.take()
            && done == steps_done(checkpoint)
            && member_list == MemberList::of(&placer.hosts)
        {
            self.is_moving = true;
            return Ok(layout);
        }
        self.offered = None;
        if let Some(untried) = self.untried.take() {
            self.abandon();
            if options.undo_change
                && let Some(layout) = self.undo(placer, untried, steps_done(checkpoint))
            {
                return Ok(layout);
            }
        }
        placer.choose(checkpoint, options.may_drop_pins)
    }

    /// Returns the layout before the change, unless the run goes back to an earlier step than that.
    fn undo(&mut self, placer: &mut Placer, failed: UntriedChange, saved: u64) -> Option<Layout> {
        self.has_undone_change = true;
        self.replayed_steps.retain(|&step| step != failed.done);
        let Placer { hosts, request, .. } = placer;
        (saved == failed.done)
            .then(|| Layout::restore(&failed.layout_before, hosts, request).ok())?
    }

    /// Whether the plan has changed, and no step has ended since.
    pub fn has_untried_change(&self) -> bool {
        self.untried.is_some()
    }

    /// Whether some change has failed, so that the next should put no steps at risk.
    pub fn has_undone_change(&self) -> bool {
        self.has_undone_change
    }

    /// Whether the workers that start next only go on with their layers moved.
    pub fn is_moving(&self) -> bool {
        self.is_moving
    }

    /// Call it before workers start under `layout`, since it may have to time their devices.
    pub fn begin(
        &mut self,
        placer: &mut Placer,
        layout: &Layout,
        checkpoint: Option<&Checkpoint>,
    ) -> Result<()> {
        let done = steps_done(checkpoint);
        // After a resume with other settings, no one command could repeat the steps before it.
        let continued = checkpoint.filter(|saved| {
            (placer.has_settings_of(saved) || placer.replays_steps_of(saved))
                && plan_file::is_for_job_of(&saved.run.plan, layout)
        });
        self.history = continued
            .and_then(|saved| history_of(&saved.run.plan).ok())
            .unwrap_or_else(|| PlanHistory::new(layout.to_json()));
        self.history.continue_with(done, layout.to_json());
        self.running = Some(layout.clone());
        if self.is_moving {
            return Ok(());
        }
        if placer.replay.is_none() {
            self.start_controller(placer, done)?;
        }
        self.pause_began = Instant::now();
        Ok(())
    }

    /// The workers have loaded their layers.
    pub fn note_started(&mut self) {
        // Until a move has been timed, its save is taken to last as long as a start.
        let factor = if std::mem::take(&mut self.is_moving) { 1.0 } else { 2.0 };
        self.move_seconds = factor * self.pause_began.elapsed().as_secs_f64();
    }

    /// The run's layouts so far, as checkpoints hold them.
    pub fn stored_plan(&self) -> Value {
        self.history.to_json()
    }

    /// What the run's `plan.json`, which is at `path`, is to hold after the step `done`. If the run
    /// replays that very file, the file keeps the changes that are still to come.
    pub fn plan_text(&self, placer: &Placer, path: &Path, done: u64) -> String {
        let kept = placer.replay.as_ref().filter(|file| {
            // A change that is due after this step may have been made, or be about to be.
            let steps = if self.replayed_steps.contains(&done) { done } else { done + 1 };
            file.must_keep(path, !file.history.agrees_with(&self.history, steps))
        });
        kept.map_or_else(|| format!("{:#}\n", self.stored_plan()), |file| file.text.clone())
    }

    /// Learns from a step, and notes in its record any change that came just before it.
    pub fn observe(&mut self, record: &mut StepRecord) {
        record.plan_change = self.untried.take().map(|untried| untried.change);
        if let Some(controller) = self.controller.as_mut().filter(|_| self.offered.is_some()) {
            controller.observe(record);
        }
    }

    /// Whether training should pause after `step`, for a call of [`propose`](Self::propose).
    pub fn wants_pause(&self, step: u64) -> bool {
        step < self.last_step
            && (self.replayed_steps.contains(&step)
                || self.offered.is_some()
                    && self.controller.as_ref().is_some_and(Controller::is_due))
    }

    /// The change that is due between the step `done` and the next, if any.
    pub fn propose(&mut self, placer: &mut Placer, done: u64) -> Option<ProposedChange> {
        if !self.wants_pause(done) {
            return None;
        }
        let proposed = match placer.replay {
            Some(_) => self.replayed_change(placer, done),
            None => self.measured_change(placer, done),
        };
        proposed.unwrap_or_else(|cause| {
            events::warn(Warning::LayoutKept { cause });
            None
        })
    }

    /// New shares must be given to the workers now. For a move, they must have been saved, and be stopped.
    pub fn accept(&mut self, placer: &Placer, proposed: ProposedChange) {
        let ProposedChange { layout, change, done } = proposed;
        let layout_before = self.running().to_json();
        if change.moves_layers {
            self.pending_move =
                Some(PendingMove { layout, done, member_list: MemberList::of(&placer.hosts) });
        } else {
            self.history.continue_with(done, layout.to_json());
            self.running = Some(layout);
        }
        self.untried = Some(UntriedChange { change: change.clone(), done, layout_before });
        events::emit(Event::PlanChanged { step: done, change });
    }

    /// The last change that was proposed cannot be made.
    pub fn abandon(&mut self) {
        if let Some(controller) = &mut self.controller {
            controller.abandon();
        }
    }

    fn running(&self) -> &Layout {
        self.running.as_ref().expect("workers have started")
    }

    fn replayed_change(&self, placer: &mut Placer, done: u64) -> Result<Option<ProposedChange>> {
        let replay = placer.replay.as_ref().expect("a plan file");
        let stored = replay.history.layout_after(done);
        let layout = Layout::restore(stored, &mut placer.hosts, &placer.request)
            .map_err(|error| error.within(format_args!("the plan for the steps after {done}")))?;
        let running = self.running();
        if layout.to_json() == running.to_json() {
            return Ok(None);
        }
        let broken_before = broken_pins(&running.plan, &placer.request.settings.pins()?);
        let mut dropped = replay.dropped_pins(done, &placer.request)?;
        dropped.retain(|pin| !broken_before.contains(pin));
        constraints::warn_of_dropped(&dropped);
        let reshared = Layout { plan: layout.plan.clone(), ..running.clone() };
        let moves_layers =
            !layout.plan.keeps_layers_of(&running.plan) || reshared.to_json() != layout.to_json();
        let change = PlanChange {
            cause: ChangeCause::Replayed,
            moves_layers,
            examples: layout.plan.full_shares(),
            speedup: None,
            speeds: Vec::new(),
        };
        let layout = if moves_layers { layout } else { reshared };
        Ok(Some(ProposedChange { layout, change, done }))
    }

    fn measured_change(
        &mut self,
        placer: &mut Placer,
        done: u64,
    ) -> Result<Option<ProposedChange>> {
        let Some(offered) = &self.offered else { return Ok(None) };
        if offered.member_list != MemberList::of(&placer.hosts) {
            // A host that stands by has come or gone.
            self.start_controller(placer, done)?;
            self.controller.iter_mut().for_each(Controller::review_plan);
            return Ok(None);
        }
        let began = Instant::now();
        let mut controller = self.controller.take().expect("devices are offered to a controller");
        controller.set_move_seconds(self.move_seconds);
        let decide = move || (controller.decide(), controller);
        let Some((decision, controller)) = search_unless_stopped(&placer.stop, decide) else {
            self.offered = None;
            return Ok(None);
        };
        let controller = self.controller.insert(controller);
        controller.note_deciding_time(began.elapsed().as_secs_f64());
        for (device, slowdown) in controller.measured_slowdowns() {
            placer.hosts.set_slowdown(&offered.devices[device], slowdown);
        }
        let Some(Decision { plan, change }) = decision else { return Ok(None) };

        self.pause_began = Instant::now();
        let running = self.running.clone().expect("workers have started");
        let layout = if change.moves_layers {
            let problem = controller.problem();
            let hardware = problem.hardware_at(controller.slowdowns());
            Layout {
                devices: plan.devices.iter().map(|&index| offered.devices[index].clone()).collect(),
                forecast: Some(planner::forecast(&problem.workload, &hardware, &plan)),
                plan,
                ..running
            }
        } else {
            Layout { plan: Plan { replicas: plan.replicas, ..running.plan }, ..running }
        };
        Ok(Some(ProposedChange { layout, change, done }))
    }

    /// Puts the running layout under a new controller, if it could come to a change.
    fn start_controller(&mut self, placer: &mut Placer, done: u64) -> Result<()> {
        self.offered = None;
        let layout = self.running();
        let Placer { hosts, request, .. } = placer;
        // A stored layout has started without a profile.
        if !self.is_on
            || !Controller::has_time_for_change(self.last_step.saturating_sub(done))
            || hosts.adapter_count() < 2
            || !hosts.try_profile(&request.profile_request())?
        {
            return Ok(());
        }
        hosts.find_routes()?;
        let mut offered = hosts.offered_devices(request.operands)?;
        host_memory::leave_room_for_checkpoint(request, &mut offered);
        host_memory::limit_for_any_checkpoint(request, &mut offered);
        let first_on_adapter = |own: &OfferedDevice| {
            let first = offered.iter().position(|other| other.device.is_adapter_of(&own.device));
            first.expect("a device is on its own adapter")
        };
        let pins = request.settings.pins()?;
        let problem = Problem {
            workload: request.workload_with(offered.iter().flat_map(|own| own.device.choices()))?,
            hardware: request.hardware(&offered)?,
            adapters: offered.iter().map(first_on_adapter).collect(),
            pins: if self.may_drop_pins {
                constraints::pins_kept_by(&layout.plan, pins)
            } else {
                pins
            },
        };
        let slowdowns: Vec<_> = offered.iter().map(|own| own.slowdown).collect();
        let may_be_for_other_speeds = layout.forecast.is_none()
            && (self.history.has_changes() || slowdowns.iter().any(|&slowdown| slowdown != 1.0));
        let plan = Plan { devices: indices_among(layout, &offered)?, ..layout.plan.clone() };

        let mut controller = Controller::new(problem, plan, slowdowns, self.last_step);
        controller
            .set_measured(offered.iter().map(|own| hosts.has_slowdown(&own.device)).collect());
        if may_be_for_other_speeds {
            controller.review_plan();
        }
        if let Some(earlier) = &self.controller {
            controller.inherit_patience(earlier);
        }
        if controller.has_work() {
            let devices = offered.into_iter().map(|own| own.device).collect();
            self.offered = Some(Offered { devices, member_list: MemberList::of(hosts) });
            self.controller = Some(controller);
        }
        Ok(())
    }
}

/// A search may take longer than a scheduler waits for a stop. Its thread is then left to finish.
fn search_unless_stopped<T: Send + 'static>(
    stop: &StopToken,
    search: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let (sender, decided) = mpsc::channel();
    thread::spawn(move || _ = sender.send(search()));
    while !stop.is_stopped() {
        match decided.recv_timeout(WAIT_INTERVAL) {
            Ok(decided) => return Some(decided),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => panic!("the search for a plan has panicked"),
        }
    }
    None
}

fn steps_done(checkpoint: Option<&Checkpoint>) -> u64 {
    checkpoint.map_or(0, |checkpoint| checkpoint.counters.step.0)
}

/// For each rank, the index of its device among `offered`. A stored plan's own indices are from a
/// time when hosts may have come in another order.
fn indices_among(layout: &Layout, offered: &[OfferedDevice]) -> Result<Vec<usize>> {
    let mut indices = Vec::new();
    for device in &layout.devices {
        let is_free =
            |at: &usize| offered[*at].device.is_adapter_of(device) && !indices.contains(at);
        let index = (0..offered.len()).find(is_free);
        indices.push(index.ok_or_else(|| Error::fault(format!("{device} is no longer on offer")))?);
    }
    Ok(indices)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stop_does_not_wait_for_a_search() {
        let stop = StopToken::new();
        assert_eq!(search_unless_stopped(&stop, || 7), Some(7));

        let (_held_to_the_end, never) = mpsc::channel::<()>();
        let signal = stop.clone();
        let endless = move || {
            signal.stop();
            never.recv()
        };
        assert_eq!(search_unless_stopped(&stop, endless), None);
    }
}
