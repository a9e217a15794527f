//! Chooses each layout of a job, on whichever hosts are members at the time.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::advice::{Occasion, Room, with_advice};
use super::constraints::{self, Placement};
use super::history::history_of;
use super::layout::Layout;
use super::pins::broken_pins;
use super::plan_file::stored_precision;
use super::replay::Replay;
use super::request::{PlanRequest, TIMING_UNCERTAINTY};
use super::{precision, search};
use crate::checkpoint::Checkpoint;
use crate::cluster::membership::LaunchMode;
use crate::cluster::{Admit, Hosts, HostsSignature};
use crate::config::{CutDtype, Precision, ScheduleSource, Switch};
use crate::error::{Error, Result};
use crate::events::{self, Event, Warning};
use crate::gpu::Dtype;
use crate::kernels::KernelMode;
use crate::planner::{self, DeviceProfile, Forecast, Hardware};
use crate::profile::DescribedCluster;
use crate::quant::Quantize;
use crate::schedule::{MAX_DEVICES, ScheduleChoice};
use crate::setting::{PLAN, SCHEDULE};
use crate::stop::StopToken;

/// A newcomer must make steps this much faster to be worth a save and a load.
const WORTHWHILE_SPEEDUP: f64 = 1.03;

/// All that a plan follows from. A checkpoint stores it, and keeps its plan while this stays equal.
#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
struct PlanInputs<'a> {
    devices: &'a [usize],
    pp: Option<usize>,
    dp: Option<usize>,
    micro_batch_size: Option<usize>,
    schedule: &'a ScheduleSource,
    optimizer_barrier: Switch,
    recompute: Switch,
    memory: &'a [u64],
    plan: &'a Option<PathBuf>,
    bucket_size: u64,
    precision: Precision,
    /// Left out if it is `auto`, as it is from checkpoints of format 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    kernels: Option<KernelMode>,
    /// Likewise.
    #[serde(skip_serializing_if = "Option::is_none")]
    offload: Option<Switch>,
    #[serde(skip_serializing_if = "Option::is_none")]
    quantize: Option<Quantize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cut_dtype: Option<CutDtype>,
    hosts: HostsSignature,
    /// A hash of the schedule's and the plan's files, which keep their names when they are edited.
    files: String,
    /// The step after which the plan's file makes its last change, if it has any.
    #[serde(skip_serializing_if = "Option::is_none")]
    last_change: Option<u64>,
}

pub struct Placer<'a> {
    pub hosts: Hosts,
    pub(super) request: PlanRequest<'a>,
    /// The plan file that the job repeats, if there is one.
    pub(super) replay: Option<Replay>,
    pub(super) stop: StopToken,
    /// The first layout settles the precision, and no change of hosts changes it after that.
    has_precision: bool,
}

impl<'a> Placer<'a> {
    /// At first it has only this host.
    pub fn new(request: PlanRequest<'a>, stop: &StopToken) -> Result<Self> {
        let hosts = Hosts::new(request.settings)?;
        let replay = request.settings.plan.as_deref().map(Replay::read).transpose()?;
        Ok(Self { hosts, request, replay, stop: stop.clone(), has_precision: false })
    }

    /// The layout of a job that runs on this host alone, from its start to its end.
    pub fn on_this_host(request: PlanRequest<'a>) -> Result<Layout> {
        let mut placer = Self::new(request, &StopToken::new())?;
        if let Some(file) = placer.replay.as_ref().filter(|file| file.history.has_changes()) {
            return Err(Error::input(format!(
                "{PLAN} {} changes its layout in mid-run, which only a `Run` repeats. Remove its \
                 key `earlier` to take its last layout",
                file.path.display()
            )));
        }
        placer.choose(None, false)
    }

    /// What the planner predicts for that layout, or for the last of a plan file, and the precision
    /// that it is in.
    pub fn forecast_on_this_host(request: PlanRequest<'a>) -> Result<(Forecast, Dtype)> {
        let at_end = PlanRequest { steps_done: u64::MAX, ..request };
        let layout = Self::new(at_end, &StopToken::new())?.choose(None, false)?;
        let operands = layout.operands;
        Ok((search::forecast(layout, &request)?, operands))
    }

    /// Refuses a job that no number of hosts could run, before the user is asked to start any.
    pub fn check_feasible_on_any_hosts(&self) -> Result<()> {
        let workload = self.request.workload_without_activations();
        planner::check_feasible(&workload, &[None; MAX_DEVICES], &self.request.settings.pins()?)
    }

    /// The layout in which the members go on from `checkpoint`. That is the checkpoint's own while it
    /// suits, which keeps a resumed run bit-exact.
    pub fn choose(
        &mut self,
        checkpoint: Option<&Checkpoint>,
        may_drop_pins: bool,
    ) -> Result<Layout> {
        if let Some(checkpoint) = checkpoint {
            self.request.steps_done = checkpoint.counters.step.0;
        }
        if !self.has_precision {
            self.check_plan_file(checkpoint)?;
        }
        if self.hosts.mode() != LaunchMode::Alone {
            if self.has_precision {
                // First, so that no route is looked for to a host whose devices fail.
                self.hosts.profile(&self.request.profile_request())?;
            }
            self.hosts.find_routes()?;
        }
        let stored = checkpoint.and_then(|checkpoint| stored_precision(&checkpoint.run.plan));
        let has_other_precision = self.has_precision && stored != Some(self.request.operands);
        let restored = match checkpoint {
            Some(checkpoint) if !has_other_precision => self.restore(checkpoint),
            _ => None,
        };
        let layout = match restored {
            Some(layout) => layout,
            None => self.plan_afresh(stored, may_drop_pins)?,
        };
        self.request.operands = layout.operands;
        self.has_precision = true;
        Ok(layout)
    }

    /// Before the first layout: refuses a plan file that overrules a setting, and warns if the run goes
    /// on without one that had more to say.
    fn check_plan_file(&self, checkpoint: Option<&Checkpoint>) -> Result<()> {
        if let Some(replay) = &self.replay {
            constraints::warn_of_dropped(&replay.check(&self.request)?);
        } else if let Some(inputs) = checkpoint.map(|checkpoint| &checkpoint.run.plan_inputs)
            && let (Some(file), Some(last)) =
                (inputs["plan"].as_str(), inputs["last-change"].as_u64())
            && last >= self.request.steps_done
        {
            events::warn(Warning::PlanChangesLost { file: file.into() });
        }
        Ok(())
    }

    fn restore(&mut self, checkpoint: &Checkpoint) -> Option<Layout> {
        let has_its_hosts = checkpoint.run.plan_inputs["hosts"] == json!(self.hosts.signature());
        if has_its_hosts
            && self.has_settings_of(checkpoint)
            && let Ok(history) = history_of(&checkpoint.run.plan)
            && let Ok(layout) = Layout::restore(history.newest(), &mut self.hosts, &self.request)
            && !(self.has_left_plan_file_of(checkpoint) && self.has_other_schedule_than(&layout))
        {
            return Some(layout);
        }
        if !(has_its_hosts && self.replays_steps_of(checkpoint)) {
            events::emit(Event::Replanning);
        }
        None
    }

    fn has_other_schedule_than(&self, layout: &Layout) -> bool {
        let pins = self.request.settings.pins();
        pins.is_ok_and(|pins| broken_pins(&layout.plan, &pins).contains(&SCHEDULE))
    }

    fn plan_afresh(&mut self, stored: Option<Dtype>, may_drop_pins: bool) -> Result<Layout> {
        let Self { hosts, request, replay, stop, .. } = self;
        let mut found = None;
        if !self.has_precision {
            (request.operands, found) =
                precision::choose(hosts, request, stored, may_drop_pins, stop)?;
        }
        let place = || constraints::place(hosts, request, replay.as_ref(), may_drop_pins);
        let placed = found.map_or_else(place, Ok).map_err(|error| {
            // A run that has lost hosts waits for others, and has given up its pins already.
            if may_drop_pins {
                return error;
            }
            let occasion = if stored.is_some() { Occasion::Resume } else { Occasion::Start };
            let limits = hosts.memory_limits().into_iter().zip(hosts.host_memory_limits());
            let rooms: Vec<_> = limits
                .map(|(device_bytes, host_memory)| Room { device_bytes, host_memory })
                .collect();
            with_advice(error, request, &rooms, occasion)
        });
        let Placement { layout, dropped_pins } = placed?;
        constraints::warn_of_dropped(&dropped_pins);
        Ok(layout)
    }

    /// Has newcomers profile their devices while training goes on. It never waits.
    pub fn profile_newcomers(&mut self) {
        self.hosts.profile_newcomers(|| self.request.profile_request());
    }

    /// Admits the profiled newcomers. Returns whether a layout with them would keep more pins, or
    /// be enough faster to be worth a restart.
    pub fn gains_from_newcomers(&mut self) -> bool {
        let replay = self.replay.as_ref();
        let without = constraints::place(&mut self.hosts, &self.request, replay, true);
        self.hosts.admit(Admit::Profiled);
        let with = self
            .hosts
            .find_routes()
            .and_then(|()| constraints::place(&mut self.hosts, &self.request, replay, true));
        match (with, without) {
            (Ok(with), Ok(without)) if !is_worth_restart(&with, &without) => {
                events::emit(Event::HostStandsBy);
                false
            }
            (Ok(_), _) => true,
            (Err(cause), _) => {
                events::warn(Warning::LayoutKept { cause });
                false
            }
        }
    }

    /// What a checkpoint stores of the settings and devices that its plan came from.
    pub fn plan_inputs(&self) -> Value {
        let settings = self.request.settings;
        let schedule_text = match settings.schedule.resolve() {
            Ok(ScheduleChoice::Given(_, schedule)) => schedule.to_csv(),
            _ => String::new(),
        };
        let plan_text = self.replay.as_ref().map_or("", |file| &file.text);
        json!(PlanInputs {
            devices: &settings.devices,
            pp: settings.pp,
            dp: settings.dp,
            micro_batch_size: settings.micro_batch_size,
            schedule: &settings.schedule,
            optimizer_barrier: settings.optimizer_barrier,
            recompute: settings.recompute,
            memory: &settings.memory,
            plan: &settings.plan,
            bucket_size: settings.bucket_size,
            precision: settings.precision,
            kernels: Some(settings.kernels).filter(|&mode| mode != KernelMode::Auto),
            offload: Some(settings.offload).filter(|&switch| switch != Switch::Auto),
            quantize: Some(settings.quantize).filter(|&choice| choice != Quantize::Auto),
            cut_dtype: Some(settings.cut_dtype).filter(|&choice| choice != CutDtype::Auto),
            hosts: self.hosts.signature(),
            files: format!("{:x}", Sha256::digest(schedule_text + plan_text)),
            last_change: self.replay.as_ref().and_then(|file| file.history.change_steps().last()),
        })
    }

    /// Whether the plan of `checkpoint` came from the present settings, on whichever hosts. A
    /// checkpoint holds its plan itself, so a plan file that has gone is not missed.
    pub(super) fn has_settings_of(&self, checkpoint: &Checkpoint) -> bool {
        let ignored: &[_] = if self.has_left_plan_file_of(checkpoint) {
            &["hosts", "plan", "files", "last-change"]
        } else {
            &["hosts", "last-change"]
        };
        let compared = |mut inputs: Value| {
            if let Some(keys) = inputs.as_object_mut() {
                keys.retain(|key, _| !ignored.contains(&key.as_str()));
            }
            inputs
        };
        compared(self.plan_inputs()) == compared(checkpoint.run.plan_inputs.clone())
    }

    fn has_left_plan_file_of(&self, checkpoint: &Checkpoint) -> bool {
        self.replay.is_none() && !checkpoint.run.plan_inputs["plan"].is_null()
    }

    /// Whether the plan file has the layouts that all steps of `checkpoint` were taken under.
    pub(super) fn replays_steps_of(&self, checkpoint: &Checkpoint) -> bool {
        self.replay.as_ref().is_some_and(|file| {
            history_of(&checkpoint.run.plan)
                .is_ok_and(|taken| taken.agrees_with(&file.history, checkpoint.counters.step.0))
        })
    }

    /// How many hosts the run had when it saved `checkpoint`.
    pub fn host_count_in(checkpoint: &Checkpoint) -> usize {
        let signature = HostsSignature::deserialize(&checkpoint.run.plan_inputs["hosts"]);
        signature.map_or(0, |signature| signature.devices.len())
    }

    /// Tells the user which device does what if there are several hosts, what any offloads, and why
    /// any is left out.
    pub fn explain(&self, layout: &Layout) {
        let has_other_hosts = self.hosts.count() > 1;
        let lines = match &layout.forecast {
            Some(forecast) if has_other_hosts => vec![forecast.to_string().trim_end().into()],
            Some(forecast) => {
                forecast.offload_lines().chain(forecast.left_out.iter().cloned()).collect()
            }
            None if has_other_hosts => layout.worker_names(self.request.model),
            None => Vec::new(),
        };
        if !lines.is_empty() {
            events::emit(Event::PlanExplained { details: lines.join("\n") });
        }
    }
}

fn is_worth_restart(new: &Placement, old: &Placement) -> bool {
    if new.dropped_pins.len() != old.dropped_pins.len() {
        return new.dropped_pins.len() < old.dropped_pins.len();
    }
    WORTHWHILE_SPEEDUP * new.layout.step_seconds() < old.layout.step_seconds()
}

/// What the planner predicts for the hardware that `file` describes, and the precision assumed.
pub fn forecast_described(file: &Path, request: PlanRequest) -> Result<(Forecast, Dtype)> {
    let PlanRequest { model, settings, lengths, .. } = request;
    let operands = settings.precision.pinned().unwrap_or(Dtype::F16);
    let wire = settings.wire_dtype(operands);
    let estimate = DescribedCluster::read(file)?.estimate(model, wire, lengths.mean);
    let request = request.with_operands(operands);
    let hardware = Hardware {
        devices: estimate.devices,
        links: estimate.links,
        margin_exponent: TIMING_UNCERTAINTY,
    };
    let room = |device: &DeviceProfile| Room {
        device_bytes: device.memory_bytes,
        host_memory: device.host_memory,
    };
    let rooms: Vec<_> = hardware.devices.iter().map(room).collect();
    let (_, forecast) = planner::plan(&request.workload()?, &hardware, &settings.pins()?)
        .map_err(|error| with_advice(error, &request, &rooms, Occasion::Forecast))?;
    Ok((forecast, operands))
}
