//! `motley doctor`.

mod shaders;

use std::env::consts::{ARCH, OS};
use std::path::PathBuf;
use std::sync::Arc;

use serde::Serialize;
use serde_json::json;
use shaders::Dump;

use crate::cli::choices;
use crate::cli::console::{print, print_json};
use crate::error::{Error, Result};
use crate::events::{LongTask, TaskProgress};
use crate::gpu::{Adapter, DeviceInfo, Gpu, Limits, ShaderCode};
use crate::kernels::KernelMode;
use crate::kernels::doctor::{Check, Finding, Status};
use crate::kernels::inventory::InventoryEntry;
use crate::model::Model;

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("runs_nothing").args(["compile_only", "any_gpu"]))]
pub struct Args {
    /// Adapters as `motley devices` numbers them; all by default
    #[arg(long, value_name = "0,1", value_delimiter = ',')]
    devices: Vec<usize>,
    /// Only the checks whose line holds all of these, as in --only attention f16
    #[arg(long, value_name = "WORD", num_args = 1..)]
    only: Vec<String>,
    /// Only the variants for tensor cores, or only the others
    #[arg(
        long,
        default_value = "auto",
        value_parser = choices::kernels(),
        hide_possible_values = true,
        value_name = "auto|cooperative|plain"
    )]
    kernels: KernelMode,
    /// Compile every shader that a job could use, and run none
    #[arg(long)]
    compile_only: bool,
    /// Compile nothing, and dump the variants of every kind of GPU, for a validator
    #[arg(long, requires = "dump")]
    any_gpu: bool,
    /// That job's model: a hub id or a folder. By default a small Llama
    #[arg(long, value_name = "M", requires = "runs_nothing")]
    model: Option<String>,
    /// Write each shader there as the driver gets it, with shaders.json as an index
    #[arg(long, value_name = "DIR", requires = "runs_nothing")]
    dump: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Examination {
    device: DeviceInfo,
    limits: Limits,
    checks: Vec<Finding>,
    /// Why the checks did not start, or ended early.
    error: Option<String>,
}

impl Examination {
    fn count(&self, status: Status) -> usize {
        self.checks.iter().filter(|finding| finding.status == status).count()
    }

    fn is_sound(&self) -> bool {
        self.error.is_none() && self.count(Status::Failed) == 0
    }
}

pub fn run(args: &Args) -> Result<()> {
    let jobs = match args.compile_only || args.any_gpu {
        true => Some(shaders::jobs_on(args.model.as_deref())?),
        false => None,
    };
    let mut adapters: Vec<_> = match args.devices.as_slice() {
        [] => Adapter::all()?.iter().collect(),
        chosen => chosen.iter().map(|&index| Adapter::numbered(index)).collect::<Result<_>>()?,
    };
    adapters.sort_by_key(|adapter| adapter.info.index);
    adapters.dedup_by_key(|adapter| adapter.info.index);
    adapters.truncate(if args.any_gpu { 1 } else { usize::MAX });
    super::devices::warn_of_unseen_cards()?;
    let dump = args.dump.as_deref().map(Dump::create).transpose()?;
    let mut doctor = Doctor { args, jobs, dump };

    doctor.say(format!("motley {VERSION} on {OS} {ARCH}"))?;
    let examine = |adapter| doctor.examine(adapter);
    let devices = adapters.into_iter().map(examine).collect::<Result<Vec<_>>>()?;
    if args.json {
        print_json(&json!({ "version": VERSION, "os": OS, "arch": ARCH, "devices": devices }))?;
    }
    if let Some(Examination { device, .. }) = devices.iter().find(|device| !device.is_sound()) {
        return Err(Error::other(format!(
            "{device} failed a check. Training passes over a variant that fails if there is \
             another. Update the driver, and if that does not help, file this report as a bug"
        )));
    }
    match devices.iter().all(|device| device.checks.is_empty()) {
        true if args.only.is_empty() => {
            Err(Error::input("--kernels cooperative needs tensor cores, and no device has any"))
        }
        true => Err(Error::input(format!("no check's line holds all of {:?}", args.only))),
        false => Ok(()),
    }
}

struct Doctor<'a> {
    args: &'a Args,
    /// Some if their shaders are only to be compiled.
    jobs: Option<Vec<Model>>,
    dump: Option<Dump>,
}

impl Doctor<'_> {
    /// Line by line, so that a driver that crashes the process still leaves a report.
    fn say(&self, line: String) -> Result<()> {
        if self.args.json { Ok(()) } else { print(line + "\n") }
    }

    fn examine(&mut self, adapter: &Adapter) -> Result<Examination> {
        let device = adapter.info.clone();
        let limits = Limits::of(adapter);
        let DeviceInfo { index, name, kind, backend, driver, .. } = &device;
        self.say(match self.args.any_gpu {
            true => {
                "\nThe shaders of every kind of GPU, translated but given to no driver\n".into()
            }
            false => format!("\ndevice {index}: {name}\n{kind:?}, {backend}, {driver}\n{limits}\n"),
        })?;
        let mut examined = Examination { device, limits, checks: Vec::new(), error: None };
        let failure = match self.open(adapter) {
            Err(error) => Some(error),
            Ok(gpu) if self.jobs.is_some() => self.compile_all(&gpu, &mut examined.checks)?,
            Ok(gpu) => self.check_all(adapter, gpu, &mut examined.checks)?,
        };
        if let Some(error) = failure {
            self.say(format!("FAILED: {error}"))?;
            examined.error = Some(error.to_string());
        }
        let [ok, unusable, failed] =
            [Status::Ok, Status::Unusable, Status::Failed].map(|status| examined.count(status));
        self.say(format!("\n{ok} passed, {failed} failed, {unusable} for another subgroup size"))?;
        Ok(examined)
    }

    fn open(&self, adapter: &Adapter) -> Result<Arc<Gpu>> {
        if !self.args.any_gpu {
            return Gpu::open(adapter);
        }
        // Launchers work within a GPU's limits, and the device is asked for nothing that it may lack.
        let limits = Limits {
            cooperative: Vec::new(),
            subgroup_sizes: None,
            spirv: None,
            ..Limits::of_any_gpu()
        };
        Gpu::open_within(adapter, limits)
    }

    /// Returns why the checks ended early, if they did.
    fn check_all(
        &self,
        adapter: &Adapter,
        mut gpu: Arc<Gpu>,
        findings: &mut Vec<Finding>,
    ) -> Result<Option<Error>> {
        let checks = Check::all(&gpu, self.args.kernels, &self.args.only);
        let task = self.start_task(&gpu, checks.len());
        for check in checks {
            self.report(check.run(&gpu), findings, task.as_ref())?;
            if gpu.check().is_err() {
                match Gpu::open(adapter) {
                    Ok(again) => gpu = again,
                    Err(error) => return Ok(Some(error)),
                }
            }
        }
        Ok(None)
    }

    /// The same for compiling.
    fn compile_all(
        &mut self,
        gpu: &Arc<Gpu>,
        findings: &mut Vec<Finding>,
    ) -> Result<Option<Error>> {
        let Args { any_gpu, kernels, only, .. } = self.args;
        let limits = if *any_gpu { Limits::of_any_gpu() } else { gpu.limits.clone() };
        let jobs = self.jobs.as_deref().unwrap_or_default();
        if *kernels == KernelMode::Cooperative && limits.cooperative.is_empty() {
            return Ok(None);
        }
        let mut entries = shaders::entries(gpu, &limits, *kernels, jobs)?;
        entries.retain(|entry| entry.label.holds_all(only));
        let task = self.start_task(gpu, entries.len());
        for InventoryEntry { label, launch } in entries {
            let code =
                if *any_gpu { ShaderCode::for_any_gpu(&launch) } else { gpu.shader_code(&launch) };
            if let (Some(dump), Ok(code)) = (&mut self.dump, &code) {
                dump.add(gpu.info.index, &label, code)?;
            }
            let compiled =
                code.and_then(|_| if *any_gpu { Ok(()) } else { gpu.compile_only(&launch) });
            let status = if compiled.is_ok() { Status::Ok } else { Status::Failed };
            let detail = compiled.err().map(|error| error.to_string());
            self.report(Finding { label, status, detail }, findings, task.as_ref())?;
            if let Err(lost) = gpu.check() {
                return Ok(Some(lost));
            }
        }
        Ok(None)
    }

    fn start_task(&self, gpu: &Gpu, total: usize) -> Option<TaskProgress> {
        let task = LongTask::Check { device: gpu.info.name.clone() };
        self.args.json.then(|| TaskProgress::start(task, 0, total as u64))
    }

    fn report(
        &self,
        finding: Finding,
        all: &mut Vec<Finding>,
        task: Option<&TaskProgress>,
    ) -> Result<()> {
        let Finding { label, status, detail } = &finding;
        let detail = detail.as_deref().unwrap_or_default();
        self.say(match status {
            Status::Ok => format!("{label}ok"),
            Status::Unusable => format!("{label}for another subgroup size: {detail}"),
            Status::Failed => format!("{label}FAILED: {detail}"),
        })?;
        all.push(finding);
        task.iter().for_each(|task| task.set_done(all.len() as u64));
        Ok(())
    }
}
