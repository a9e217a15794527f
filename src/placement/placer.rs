//! Chooses each layout of a job, on whichever hosts are members at the time.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::advice::{Occasion, Room, with_advice};
use super::constraints::{self, Placement};
use super::layout::Layout;
use super::plan_file::{history_of, read_history, stored_precision};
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
use crate::setting::PLAN;
use crate::stop::StopToken;
use crate::text_file;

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
}

pub struct Placer<'a> {
    pub hosts: Hosts,
    pub(super) request: PlanRequest<'a>,
    stop: StopToken,
    /// The first layout settles the precision, and no change of hosts changes it after that.
    has_precision: bool,
}

impl<'a> Placer<'a> {
    /// At first it has only this host.
    pub fn new(request: PlanRequest<'a>, stop: &StopToken) -> Result<Self> {
        let hosts = Hosts::new(request.settings)?;
        Ok(Self { hosts, request, stop: stop.clone(), has_precision: false })
    }

    /// The layout of a job that runs on this host alone, from its start to its end.
    pub fn on_this_host(request: PlanRequest<'a>) -> Result<Layout> {
        if let Some(file) = &request.settings.plan
            && read_history(file)?.has_changes()
        {
            return Err(Error::input(format!(
                "{PLAN} {} changes its layout in mid-run, which only a `Run` repeats. Remove its \
                 key `earlier` to take its last layout",
                file.display()
            )));
        }
        Self::new(request, &StopToken::new())?.choose(None, false)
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

    fn restore(&mut self, checkpoint: &Checkpoint) -> Option<Layout> {
        if checkpoint.run.plan_inputs == self.plan_inputs()
            && let Ok(history) = history_of(&checkpoint.run.plan)
            && let Ok(layout) = Layout::restore(history.newest(), &mut self.hosts, &self.request)
        {
            return Some(layout);
        }
        events::emit(Event::Replanning);
        None
    }

    fn plan_afresh(&mut self, stored: Option<Dtype>, may_drop_pins: bool) -> Result<Layout> {
        let Self { hosts, request, stop, .. } = self;
        if !self.has_precision {
            request.operands = precision::choose(hosts, request, stored, may_drop_pins, stop)?;
        }
        let placed = constraints::place(hosts, request, may_drop_pins).map_err(|error| {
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
        if !dropped_pins.is_empty() {
            let settings = dropped_pins.iter().map(|setting| setting.name()).collect();
            events::warn(Warning::PinsDropped { settings });
        }
        Ok(layout)
    }

    /// Has newcomers profile their devices while training goes on. It never waits.
    pub fn profile_newcomers(&mut self) {
        self.hosts.profile_newcomers(|| self.request.profile_request());
    }

    /// Admits the profiled newcomers. Returns whether a layout with them would keep more pins, or
    /// be enough faster to be worth a restart.
    pub fn gains_from_newcomers(&mut self) -> bool {
        let without = constraints::place(&mut self.hosts, &self.request, true);
        self.hosts.admit(Admit::Profiled);
        let with = self
            .hosts
            .find_routes()
            .and_then(|()| constraints::place(&mut self.hosts, &self.request, true));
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
        let plan_text = settings.plan.as_ref().and_then(|file| text_file::read(file).ok());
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
            files: format!("{:x}", Sha256::digest(schedule_text + &plan_text.unwrap_or_default())),
        })
    }

    /// Whether the plan of `checkpoint` came from the present settings, on whichever hosts.
    pub(super) fn has_settings_of(&self, checkpoint: &Checkpoint) -> bool {
        let stored = &checkpoint.run.plan_inputs;
        let mut inputs = self.plan_inputs();
        inputs["hosts"] = stored["hosts"].clone();
        inputs == *stored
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
