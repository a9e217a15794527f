//! `motley doctor`.

use std::env::consts::{ARCH, OS};

use serde::Serialize;
use serde_json::json;

use super::{print, print_json};
use crate::console::Task;
use crate::error::{Error, Result};
use crate::gpu::{Adapter, DeviceInfo, Gpu, Limits};
use crate::kernels::doctor::{Check, Finding, Status};

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(clap::Args)]
pub struct Args {
    /// Adapters as `motley devices` numbers them; all by default
    #[arg(long, value_name = "0,1", value_delimiter = ',')]
    devices: Vec<usize>,
    /// Only the checks whose line holds all of these, as in --only attention f16
    #[arg(long, value_name = "WORD", num_args = 1..)]
    only: Vec<String>,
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
    let adapters: Vec<_> = match args.devices.as_slice() {
        [] => Adapter::all()?.iter().collect(),
        chosen => chosen.iter().map(|&index| Adapter::numbered(index)).collect::<Result<_>>()?,
    };
    super::devices::warn_of_unseen_cards()?;
    // Line by line, so that a driver that crashes the process still leaves a report.
    let say = |line: String| if args.json { Ok(()) } else { print(line + "\n") };
    say(format!("motley {VERSION} on {OS} {ARCH}"))?;
    let examine = |adapter| examine(adapter, args, &say);
    let devices = adapters.into_iter().map(examine).collect::<Result<Vec<_>>>()?;
    if args.json {
        print_json(&json!({ "version": VERSION, "os": OS, "arch": ARCH, "devices": devices }))?;
    }
    if let Some(Examination { device, .. }) = devices.iter().find(|device| !device.is_sound()) {
        return Err(Error::other(format!(
            "device {} ({}) failed a check. Training passes over a variant that fails if there is \
             another. Update the driver, and if that does not help, file this report as a bug",
            device.index, device.name
        )));
    }
    match devices.iter().all(|device| device.checks.is_empty()) {
        true => Err(Error::input(format!("no check's line holds all of {:?}", args.only))),
        false => Ok(()),
    }
}

fn examine(
    adapter: &Adapter,
    args: &Args,
    say: &dyn Fn(String) -> Result<()>,
) -> Result<Examination> {
    let (device, limits) = (adapter.info.clone(), Limits::of(adapter));
    let DeviceInfo { index, name, kind, backend, driver, .. } = &device;
    say(format!("\ndevice {index}: {name}\n{kind:?}, {backend}, {driver}\n{limits}\n"))?;
    let mut checks = Vec::new();
    let mut gpu = Gpu::open(adapter);
    let all = gpu.as_ref().map_or(Vec::new(), |gpu| Check::all(gpu, &args.only));
    let task = args.json.then(|| Task::start(format!("Checking {name}"), all.len()));
    for check in all {
        let Ok(open) = &gpu else { break };
        let finding = check.run(open);
        say(line(&finding))?;
        checks.push(finding);
        task.iter().for_each(|task| task.set_done(checks.len()));
        if open.check().is_err() {
            gpu = Gpu::open(adapter);
        }
    }
    let examined =
        Examination { device, limits, checks, error: gpu.err().map(|error| error.to_string()) };
    let [ok, unusable, failed] =
        [Status::Ok, Status::Unusable, Status::Failed].map(|status| examined.count(status));
    examined.error.iter().try_for_each(|error| say(format!("FAILED: {error}")))?;
    say(format!("\n{ok} passed, {failed} failed, {unusable} for another subgroup size"))?;
    Ok(examined)
}

fn line(Finding { label, status, detail }: &Finding) -> String {
    let detail = detail.as_deref().unwrap_or_default();
    match status {
        Status::Ok => format!("{label}ok"),
        Status::Unusable => format!("{label}for another subgroup size: {detail}"),
        Status::Failed => format!("{label}FAILED: {detail}"),
    }
}
