//! Which layout a run takes next, as hosts come and go.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::hosts::{Door, Hosts, Offer, TICKET};
use super::layout::Layout;
use super::plan_file::precision_of;
use super::policy::{Company, Fault, Policy, Roll};
use super::problem::{Brief, Lengths};
use super::run_folder::RunFolder;
use super::{Job, Settings, precision, relax, saver, signals};
use crate::checkpoint::Checkpoint;
use crate::console;
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::Dtype;
use crate::kernels::KernelMode;
use crate::schedule::{self, ScheduleChoice};
use crate::text_file;

const GLANCE: Duration = Duration::from_millis(50);
/// A newcomer must make steps this much faster to be worth a save and a load.
const WORTHWHILE: f64 = 1.03;

/// The settings that a plan follows from.
const PINS: [&str; 11] = [
    "devices",
    "pp",
    "dp",
    "micro-batch-size",
    "schedule",
    "optimizer-barrier",
    "recompute",
    "memory",
    "plan",
    "bucket-size",
    "precision",
];

pub struct Muster<'a> {
    hosts: Hosts,
    pub policy: Policy,
    brief: Brief<'a>,
    /// No change of hosts then changes the precision.
    has_laid_out: bool,
    news_from: Instant,
    is_change_due: bool,
}

impl<'a> Muster<'a> {
    /// Opens the `door` if the settings ask for one, and waits for the hosts that they expect.
    pub fn gather(
        job: &'a Job,
        lengths: Lengths,
        door: &mut Option<Arc<Door>>,
        folder: &mut RunFolder,
        resumed: Option<&Checkpoint>,
    ) -> Result<Self> {
        let (model, settings, wanted) = (&job.model, &job.settings.training, &job.settings.hosts);
        let offer = Offer::own(&settings.devices, &settings.memory)?;
        let brief = Brief { model, settings, lengths, operands: Dtype::F32, saves: true };
        if door.is_some() || wanted.invites() {
            // Nobody should walk to another desk for a job that no number of hosts could run.
            let plenty = [None; schedule::MAX_DEVICES];
            crate::planner::check_feasible(&brief.workload(&[]), &plenty, &settings.pins()?)?;
        }
        let policy = match door {
            Some(door) => {
                let patience = Duration::from_secs(settings.stall_timeout);
                Policy::new(Company::Launched, door.tasks, Some(patience))
            }
            None if wanted.invites() => {
                let ticket = folder.claim()?.path()?.join(TICKET);
                *door = Some(Door::invite(&job.settings, &ticket)?);
                let patience = resumed.map(|_| settings.host_patience());
                Policy::new(Company::Invited, wanted.hosts.unwrap_or(1), patience)
            }
            None => Policy::new(Company::Alone, 1, None),
        };
        let hosts = Hosts::new(offer, settings, door.clone());
        let news_from = Instant::now();
        let mut muster =
            Self { hosts, policy, brief, has_laid_out: false, news_from, is_change_due: false };
        muster.wait_for_hosts()?;
        // A job that had grown past --hosts may need the others again.
        let had = resumed.map_or(0, |checkpoint| Hosts::count_in(&checkpoint.run.pins["hosts"]));
        if muster.policy.company == Company::Invited && had > muster.hosts.count() {
            muster.policy.on_change();
        }
        Ok(muster)
    }

    fn wait_for_hosts(&mut self) -> Result<()> {
        let (expected, mut waited, mut told) = (self.policy.expected_hosts, Duration::ZERO, 0);
        if self.policy.company != Company::Alone {
            signals::watch()?;
        }
        loop {
            self.hosts.refresh()?;
            let present = self.hosts.count();
            let count = format!("{present} of {expected} hosts are here");
            match self.policy.on_roll(present, waited) {
                Roll::Start if present < expected => {
                    console::warn(format_args!("only {count}. The others may join later"));
                    return Ok(());
                }
                Roll::Start => return self.hosts.share_out(),
                Roll::GiveUp => return Err(self.hosts.missing_tasks(waited)),
                Roll::Wait if std::mem::replace(&mut told, present) != present => {
                    console::note(format_args!("Waiting: {count}"));
                }
                Roll::Wait => {}
            }
            signals::check()?;
            std::thread::sleep(GLANCE);
            waited += GLANCE;
        }
    }

    /// The layout to go on with from `resumed`. If the job does not fit, it waits for more hosts.
    pub fn lay_out(&mut self, resumed: Option<&Checkpoint>) -> Result<Layout> {
        let (at_first, mut takes_newcomers) = (self.hosts.losses(), !self.policy.is_wary());
        self.is_change_due = false;
        loop {
            self.hosts.refresh()?;
            let losses = self.hosts.losses();
            if losses > at_first {
                self.policy.on_change();
            }
            let chosen = self.meet(takes_newcomers).and_then(|()| self.choose(resumed));
            signals::check()?;
            if self.hosts.losses() > losses && self.policy.company != Company::Launched {
                continue;
            }
            let error = match chosen {
                Ok(layout) => {
                    (self.brief.operands, self.has_laid_out) = (layout.operands, true);
                    return Ok(layout);
                }
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::Input | ErrorKind::DoesNotFit | ErrorKind::OutOfMemory
                    ) && self.policy.may_relax_pins() =>
                {
                    error.within("the job does not fit on what is left")
                }
                Err(error) => return Err(error),
            };
            if self.policy.company != Company::Invited {
                return Err(Error::fault(error.to_string()));
            }
            takes_newcomers = true;
            if !self.hosts.has_newcomers() {
                console::warn(format_args!("{error}. Waiting for another host to join"));
            }
            while !self.hosts.has_newcomers() {
                signals::check()?;
                std::thread::sleep(GLANCE);
                self.hosts.refresh()?;
            }
        }
    }

    /// Measures the hosts and their links.
    fn meet(&mut self, takes_newcomers: bool) -> Result<()> {
        if takes_newcomers {
            self.hosts.admit_newcomers(true);
        }
        if self.policy.company != Company::Alone {
            if self.has_laid_out {
                self.hosts.survey(&self.brief.survey())?;
            }
            self.hosts.connect()?;
        }
        Ok(())
    }

    /// The checkpoint's own plan while it suits, which keeps a resumed run bit-exact.
    fn choose(&mut self, resumed: Option<&Checkpoint>) -> Result<Layout> {
        let stored = resumed.and_then(|checkpoint| precision_of(&checkpoint.run.plan));
        let has_other_precision = self.has_laid_out && stored != Some(self.brief.operands);
        if let Some(checkpoint) = resumed.filter(|_| !has_other_precision) {
            if checkpoint.run.pins == self.pins()
                && let Ok(layout) =
                    Layout::restore(&checkpoint.run.plan, &mut self.hosts, &self.brief)
            {
                return Ok(layout);
            }
            console::note(
                "The devices or the layout flags have changed, so the job is planned afresh",
            );
        }
        if !self.has_laid_out {
            let may_relax = self.policy.may_relax_pins();
            self.brief.operands =
                precision::choose(&mut self.hosts, &self.brief, stored, may_relax)?;
        }
        let (layout, freed) = self.plan()?;
        if !freed.is_empty() {
            let flags = freed.join(" and ");
            console::warn(format_args!(
                "{flags} cannot be kept on these hosts, so the planner chooses"
            ));
        }
        Ok(layout)
    }

    fn plan(&mut self) -> Result<(Layout, Vec<&'static str>)> {
        relax::plan(&mut self.hosts, &self.brief, self.policy.may_relax_pins())
    }

    /// The settings and devices that the plan follows from. While they stay, so does the plan.
    pub fn pins(&self) -> Value {
        let settings = json!(self.brief.settings);
        let pinned = PINS.into_iter().map(|key| (key, settings[key].clone()));
        // A file that has been edited keeps its name.
        let Settings { schedule, plan, .. } = self.brief.settings;
        let given = match schedule.resolve() {
            Ok(ScheduleChoice::Given(_, schedule)) => schedule.to_csv(),
            _ => String::new(),
        };
        let plan = plan.as_ref().and_then(|file| text_file::read(file).ok()).unwrap_or_default();
        let files = format!("{:x}", Sha256::digest(given + &plan));
        // Left out by default, as it is from the checkpoints of before there was such a setting.
        let kernels = self.brief.settings.kernels;
        let kernels = (kernels != KernelMode::Auto).then(|| ("kernels", json!(kernels)));
        pinned
            .chain(kernels)
            .chain([("hosts", self.hosts.signature()), ("files", files.into())])
            .collect()
    }

    pub fn explain(&self, layout: &Layout) {
        let model = self.brief.model;
        match &layout.forecast {
            Some(forecast) if self.hosts.count() > 1 => {
                console::note(forecast.to_string().trim_end())
            }
            Some(forecast) => forecast.left_out.iter().for_each(console::note),
            None if self.hosts.count() > 1 => {
                layout.worker_names(model).iter().for_each(console::note)
            }
            None => {}
        }
    }

    /// Whether a host is ready to join, or wants to leave. Newcomers are measured meanwhile.
    pub fn has_news(&mut self) -> bool {
        self.policy.company == Company::Invited
            && Instant::now() >= self.news_from
            && (self.hosts.has_news(|| self.brief.survey()) || self.is_change_due)
    }

    pub fn postpone_news(&mut self, delay: Duration) {
        self.news_from = Instant::now() + delay;
    }

    /// A change of layout needs a checkpoint, and that could not be saved.
    pub fn retry_change(&mut self) {
        self.is_change_due = true;
        self.postpone_news(saver::RETRY);
    }

    /// Between two steps: whether the news is worth a checkpoint and a new start.
    pub fn wants_another_layout(&mut self, current: &Layout) -> bool {
        self.policy.on_change();
        if self.is_change_due || current.peers().iter().any(|peer| peer.is_leaving()) {
            return true;
        }
        let merit = |(layout, freed): (Layout, Vec<_>)| (freed.len(), layout.step_seconds());
        let (was_freed, was_seconds) = self.plan().map_or((usize::MAX, f64::INFINITY), merit);
        self.hosts.admit_newcomers(false);
        match self.hosts.connect().and_then(|()| self.plan()).map(merit) {
            Ok((freed, seconds)) if (freed, WORTHWHILE * seconds) < (was_freed, was_seconds) => {
                return true;
            }
            Ok(_) => console::note("No layout would be faster with the new host, so it stands by"),
            Err(error) => console::warn(format_args!("the layout stays: {error}")),
        }
        false
    }

    pub fn may_recover(&self) -> bool {
        match self.policy.company {
            Company::Alone => self.hosts.has_spare_device(),
            Company::Invited => true,
            Company::Launched => false,
        }
    }

    /// A fault's exit code asks for a restart, which whoever stopped the job does not want. But a
    /// launcher also signals its tasks because one of them has died.
    pub fn final_if_interrupted(&self, error: Error) -> Error {
        let was_stopped = signals::asked() && self.policy.company != Company::Launched;
        match error.kind() {
            ErrorKind::Fault if was_stopped => Error::other(format!("interrupted, and {error}")),
            _ => error,
        }
    }

    /// Finds out what has gone. Returns `error` if the job cannot go on from its checkpoint.
    pub fn recover(&mut self, error: Error, saved: Option<u64>) -> Result<()> {
        let is_numeric = matches!(error.kind(), ErrorKind::Diverged | ErrorKind::Overflow);
        if signals::asked() || !self.may_recover() || is_numeric {
            return Err(error);
        }
        let has_culprit = self.hosts.roll_call()?;
        if !self.policy.goes_on_after(Fault { kind: error.kind(), has_culprit, saved }) {
            return Err(error);
        }
        if !has_culprit {
            self.hosts.forget_ways();
            console::warn(format_args!(
                "{error}\nNo host or device is to blame, so all start again"
            ));
        }
        if self.policy.is_wary() && self.policy.company == Company::Invited {
            console::warn(
                "faults keep coming, so the job saves after one step, and new hosts wait a little",
            );
        }
        Ok(())
    }
}
