//! `motley status`.

use std::path::Path;

use bytesize::ByteSize;
use itertools::Itertools;

use super::console::{print, print_json};
use super::step_progress::figures;
use crate::cluster::ask_status;
use crate::error::{Error, Result};
use crate::printable::{one_line, printable};
use crate::run::status_of;
use crate::status::{HostStatus, RunProgress, RunState, Status, WorkerStatus};

#[derive(clap::Args)]
pub struct Args {
    /// The run's folder, or its ticket, or a file that holds that. By default MOTLEY_TICKET
    // A pasted ticket may have been broken into several words, which clap's error would repeat.
    #[arg(value_name = "RUN|TICKET")]
    run: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let status = match &args.run[..] {
        [folder] if Path::new(folder).is_dir() => status_of(folder.as_ref())?,
        [_, _, ..] if args.run.iter().any(|word| Path::new(word).exists()) => {
            return Err(Error::input("name one run at a time"));
        }
        words => ask_status(&words.concat())?,
    };
    if args.json { print_json(&status) } else { print(describe(&status)) }
}

fn describe(Status { progress, hosts }: &Status) -> String {
    let mut lines = summary(progress);
    for host in hosts {
        lines.push(String::new());
        lines.extend(describe_host(host, progress.state));
    }
    lines.iter().map(|line| format!("{}\n", one_line(line))).collect()
}

fn summary(progress: &RunProgress) -> Vec<String> {
    let RunProgress { state, step, loss, tokens_per_second, seconds_left, .. } = *progress;
    let of_steps = progress.steps.map(|steps| format!("/{steps}")).unwrap_or_default();
    let figures = figures(loss, tokens_per_second, seconds_left);
    let saved = progress.saved_step.map_or("nothing yet".into(), |saved| format!("step {saved}"));
    let detail = progress.detail.as_deref().map(printable).unwrap_or_default();
    let mut rows = vec![("State", Some(state.to_string()))];
    rows.extend(detail.lines().map(|line| ("", Some(line.into()))));
    rows.extend([
        ("Model", progress.model.clone()),
        ("Plan", progress.plan.clone()),
        ("Step", Some(format!("{step}{of_steps}  {figures}").trim_end().into())),
        ("Validation", progress.validation_loss.map(|loss| format!("loss {loss:.4}"))),
        ("Saved", Some(saved)),
    ]);
    rows.into_iter().filter_map(|(label, text)| Some(format!("{label:<12}{}", text?))).collect()
}

fn describe_host(host: &HostStatus, run: RunState) -> Vec<String> {
    let HostStatus { name, state, devices, workers, copied_step } = host;
    // What a host was doing when its run was last heard of says nothing of now.
    let is_current = run.is_live() && run != RunState::Silent;
    let mut lines = vec![if is_current { format!("{name}: {state}") } else { name.clone() }];
    if workers.is_empty() && !devices.is_empty() {
        lines.push(format!("  {}", devices.iter().format(", ")));
    }
    lines.extend(workers.iter().map(describe_worker));
    lines.extend(copied_step.map(|step| format!("  It has a copy of step {step}")));
    lines
}

fn describe_worker(worker: &WorkerStatus) -> String {
    let load = worker.busy.zip(worker.memory_bytes).map(|(busy, bytes)| {
        format!("{:3.0}% busy {:>10}  ", 100.0 * busy, ByteSize(bytes).to_string())
    });
    format!("  {}{worker}", load.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::status::HostState;

    #[test]
    fn the_wording_shows_the_control_characters_of_other_hosts_and_lets_them_forge_no_line() {
        let text = || String::from("a\x1b[2J\u{9b}\r\nState");
        let worker = WorkerStatus { device: text(), layers: text(), ..WorkerStatus::default() };
        let host = |workers| HostStatus {
            name: text(),
            state: HostState::Working,
            devices: vec![text()],
            copied_step: None,
            workers,
        };
        let progress =
            RunProgress { detail: Some(text()), model: Some(text()), ..RunProgress::default() };
        let shown = describe(&Status { progress, hosts: vec![host(vec![worker]), host(vec![])] });
        assert!(shown.chars().all(|c| c == '\n' || !c.is_control()), "{shown:?}");
        assert_eq!(shown.lines().filter(|line| line.starts_with("State")).count(), 1, "{shown}");
        assert_eq!(shown.matches(r"a\u{1b}[2J").count(), 7, "{shown}");
    }
}
