//! The plan file that a job was given, and whether the job can follow it.

use std::path::{Path, PathBuf};

use super::history::{PlanHistory, parse_history};
use super::layout::Layout;
use super::pins::broken_pins;
use super::plan_file::StoredPlan;
use super::request::PlanRequest;
use crate::cluster::Hosts;
use crate::error::{Error, Result};
use crate::events::{self, Warning};
use crate::kernels::KernelMode;
use crate::setting::{CUT_DTYPE, DEVICES, DP, KERNELS, MICRO_BATCH_SIZE, PP, Setting};
use crate::{durable, text_file};

/// The file is read only once, since it may change while the job runs, even by the job's own hand.
pub struct Replay {
    pub path: PathBuf,
    pub text: String,
    pub history: PlanHistory,
}

impl Replay {
    pub fn read(path: &Path) -> Result<Self> {
        let text = text_file::read(path)?;
        let history = parse_history(&text).map_err(|error| error.within(path.display()))?;
        Ok(Self { path: path.into(), text, history })
    }

    /// Refuses the file unless every layout that is still to run suits the job and its settings.
    /// Returns the pins that the next one has [dropped](Self::dropped_pins).
    pub fn check(&self, request: &PlanRequest) -> Result<Vec<Setting>> {
        let dropped = self.dropped_pins(request.steps_done, request);
        let dropped = dropped.map_err(|error| error.within(self.path.display()))?;
        self.check_later(request, |step| self.dropped_pins(step, request).map(drop))?;
        Ok(dropped)
    }

    /// The layout for the next step. It is refused now if a later one lacks its hosts.
    pub fn next_layout(&self, hosts: &mut Hosts, request: &PlanRequest) -> Result<Layout> {
        let layout = Layout::restore(self.history.layout_after(request.steps_done), hosts, request)
            .map_err(|error| error.within(self.path.display()))?;
        self.check_later(request, |step| self.stored_after(step, request)?.check_hosts(hosts))?;
        Ok(layout)
    }

    /// The pins that the layout after `done` does not keep. That is an error, unless they may have
    /// given way to a loss: the first layout keeps them, and this one lacks a device of an earlier one.
    pub fn dropped_pins(&self, done: u64, request: &PlanRequest) -> Result<Vec<Setting>> {
        let settings = request.settings;
        let stored = self.stored_after(done, request)?;
        let first = self.stored_after(0, request)?;
        if stored.precision != first.precision {
            return Err(Error::input("a run cannot change its precision"));
        }
        let f16_cuts_under = |is_f16| if is_f16 { stored.plan.cuts() } else { Default::default() };
        let pinned_cuts = settings.cut_dtype.pinned_f16().map(f16_cuts_under);
        // A later plan may count the devices without one that was lost.
        let is_first = self.history.change_steps().all(|step| step > done);
        let has_devices =
            !is_first || settings.devices.is_empty() || stored.is_on_devices(&settings.devices);
        for (setting, is_kept) in [
            (DEVICES, has_devices),
            (KERNELS, [KernelMode::Auto, stored.kernels].contains(&settings.kernels)),
            (CUT_DTYPE, pinned_cuts.is_none_or(|pinned| pinned == stored.plan.f16_cuts)),
        ] {
            if !is_kept {
                return Err(disagreement(setting, &stored));
            }
        }

        let pins = settings.pins()?;
        let broken = broken_pins(&stored.plan, &pins);
        let broken_at_first = broken_pins(&first.plan, &pins);
        let last_steps = self.history.change_steps().filter(|&step| step <= done);
        let mut earlier = last_steps.filter_map(|step| self.stored_after(step - 1, request).ok());
        let follows_loss = !broken.is_empty() && earlier.any(|own| stored.lacks_device_of(&own));
        match broken.iter().find(|pin| !follows_loss || broken_at_first.contains(pin)) {
            Some(&setting) => Err(disagreement(setting, &stored)),
            None => Ok(broken),
        }
    }

    /// Whether the job must leave `target` as it is, because that is this very file. Once the job
    /// `has_departed` from it, a copy is kept instead.
    pub fn must_keep(&self, target: &Path, has_departed: bool) -> bool {
        let is_this_file = same_file::is_same_file(&self.path, target).unwrap_or(false)
            && text_file::read(target).is_ok_and(|text| text == self.text);
        if !(is_this_file && has_departed) {
            return is_this_file;
        }
        let copy = durable::free_name(target, "given");
        let copied = durable::replace_file(&copy, self.text.as_bytes());
        events::warn(match copied.clone() {
            Ok(()) => Warning::PlanFileKept { copy },
            Err(cause) => Warning::NotWritten { cause },
        });
        copied.is_err()
    }

    fn stored_after(&self, done: u64, request: &PlanRequest) -> Result<StoredPlan> {
        StoredPlan::parse(self.history.layout_after(done), request)
    }

    /// Calls `check` with each step to come after which the layout changes.
    fn check_later(&self, request: &PlanRequest, check: impl Fn(u64) -> Result<()>) -> Result<()> {
        let last_step = request.settings.steps.unwrap_or(u64::MAX);
        let is_to_come = |&step: &u64| request.steps_done < step && step < last_step;
        self.history.change_steps().filter(is_to_come).try_for_each(|step| {
            check(step).map_err(|error| {
                error.within(format_args!("after step {step}")).within(self.path.display())
            })
        })
    }
}

fn disagreement(setting: Setting, stored: &StoredPlan) -> Error {
    let plan = &stored.plan;
    let value = match setting {
        DP => plan.replicas.len(),
        PP => plan.replicas.iter().map(|replica| replica.ranks.len()).max().unwrap_or(0),
        MICRO_BATCH_SIZE => plan.micro_batch_size,
        _ => {
            return Error::input(format!(
                "it does not agree with {setting}. Leave out one of the two"
            ));
        }
    };
    Error::input(format!("it is for {setting} {value}. Leave out one of the two"))
}
