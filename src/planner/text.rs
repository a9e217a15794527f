//! A forecast as `motley plan` prints it.

use std::cmp::Reverse;
use std::fmt;
use std::time::Duration;

use bytesize::ByteSize;
use humantime::format_duration;
use itertools::Itertools;

use super::forecast::{DeviceForecast, Forecast, RunLength, SingleDevice, StageForecast};

use super::plural::count;
use super::speed_share::SpeedShare;

/// Writes three significant digits, or all the digits before the point if those are more.
fn figure(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize;
    format!("{value:.decimals$}")
}

/// Writes the parts as whole percentages that add up to 100, and leaves out the losses of none.
fn speed_share(share: &SpeedShare) -> String {
    let exact = share.parts().map(|(_, part)| 100.0 * part);
    let mut percents = exact.map(|percent| percent as usize);
    // Those that lost most in rounding down get the points that are missing.
    let by_remainder =
        (0..exact.len()).sorted_by_key(|&part| Reverse((1e6 * exact[part].fract()).round() as u32));
    for part in by_remainder.take(100_usize.saturating_sub(percents.iter().sum())) {
        percents[part] += 1;
    }
    let losses =
        share.parts().into_iter().zip(percents).skip(1).filter(|&(_, percent)| percent > 0);
    let losses = losses.enumerate().map(|(index, ((words, _), percent))| match index {
        0 => format!("; {percent}% goes to {words}"),
        _ => format!(", {percent}% to {words}"),
    });
    format!("{}% reached{}", percents[0], losses.format(""))
}

fn layers(stage: &StageForecast) -> String {
    let names = match &stage.layers[..] {
        [first, .., last] => format!("{first} to {last} ({})", stage.layers.len()),
        only => only.concat(),
    };
    match stage {
        StageForecast { in_pieces: true, .. } => names + " recomputed, MLPs in pieces",
        StageForecast { recompute: true, .. } => names + " recomputed",
        _ => names,
    }
}

/// What a device offloads, as a list.
fn offloaded(device: &DeviceForecast) -> String {
    let stages = || device.stages.iter().map(|stage| stage.offload);
    let frozen_layers = stages().map(|offload| offload.frozen_layers).sum();
    let kinds = [
        (stages().any(|offload| offload.embedding), "the embedding".into()),
        (stages().any(|offload| offload.inputs), "the layers' inputs".into()),
        (stages().any(|offload| offload.optimizer), "the optimizer's state".into()),
        (frozen_layers > 0, count(frozen_layers, "frozen layer", "frozen layers")),
    ];
    kinds.into_iter().filter_map(|(is_moved, words)| is_moved.then_some(words)).join(", ")
}

fn cells(device: &DeviceForecast) -> [String; 5] {
    let limit =
        device.memory_bytes.map_or(String::new(), |bytes| format!(" of {}", ByteSize(bytes)));
    [
        device.device.to_string(),
        device.name.clone(),
        format!("{}{limit}", ByteSize(device.peak_bytes)),
        format!("{:.0}%", 100.0 * device.busy_share),
        device.stages.iter().map(layers).collect::<Vec<_>>().join("; "),
    ]
}

impl Forecast {
    /// A sentence for each device that offloads, with what it moves and what that costs.
    pub fn offload_lines(&self) -> impl Iterator<Item = String> {
        let devices = self.replicas.iter().flat_map(|replica| &replica.devices);
        devices.filter(|device| device.offloaded_bytes > 0).map(|device| {
            let cost = match 100.0 * device.offload_seconds / self.step_seconds {
                ..1.0 => "under 1% of a step".into(),
                percent => {
                    format!("{} s, or {percent:.0}% of a step", figure(device.offload_seconds))
                }
            };
            format!(
                "Device {} keeps {} in its host's memory ({}), which takes {cost}",
                device.device,
                ByteSize(device.offloaded_bytes),
                offloaded(device)
            )
        })
    }

    fn write_replicas(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let heading = ["device", "name", "memory", "busy", "layers"].map(String::from);
        let all = self.replicas.iter().flat_map(|replica| &replica.devices).map(cells);
        let [number, name, memory, busy, _] =
            all.chain([heading.clone()]).fold([0; 5], |widths, row| {
                std::array::from_fn(|column| widths[column].max(row[column].chars().count()))
            });
        for (index, replica) in self.replicas.iter().enumerate() {
            let examples = count(replica.examples, "example", "examples");
            let microbatches = count(replica.microbatches, "microbatch", "microbatches");
            writeln!(
                f,
                "\nreplica {index}: {examples} in {microbatches}, schedule {}",
                replica.schedule
            )?;
            for [a, b, c, d, e] in
                [heading.clone()].into_iter().chain(replica.devices.iter().map(cells))
            {
                writeln!(f, "  {a:>number$}  {b:name$}  {c:>memory$}  {d:>busy$}  {e}")?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Forecast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let devices = self.replicas.iter().map(|replica| replica.devices.len()).sum();
        writeln!(
            f,
            "{} in {}, microbatches of {}, optimizer barrier {}",
            count(devices, "device", "devices"),
            count(self.replicas.len(), "replica", "replicas"),
            self.micro_batch_size,
            if self.barrier { "on" } else { "off" }
        )?;
        self.write_replicas(f)?;
        let seconds = figure(self.step_seconds);
        let tokens = figure(self.tokens_per_second);
        writeln!(f, "\npredicted step: {seconds} s, {tokens} tokens/s")?;
        if let Some(RunLength { steps, seconds }) = self.run {
            let time = match seconds {
                ..60.0 => format!("{} s", figure(seconds)),
                _ => format_duration(Duration::from_secs(seconds.round() as u64)).to_string(),
            };
            writeln!(f, "whole run: {} in {time}", count(steps as usize, "step", "steps"))?;
        }
        writeln!(f, "summed speed: {}", speed_share(&self.speed_share))?;
        writeln!(f, "bottleneck: {}", self.bottleneck)?;
        if !self.f16_cuts.is_empty() {
            let pairs = self.f16_cuts.iter().map(|[a, b]| format!("{a} and {b}")).join(", ");
            writeln!(f, "cuts in f16: between devices {pairs}")?;
        }
        self.offload_lines().try_for_each(|line| writeln!(f, "{line}"))?;
        if self.checkpoint_bytes > 0 {
            writeln!(f, "a checkpoint takes {} of host memory", ByteSize(self.checkpoint_bytes))?;
        }
        match &self.single_device {
            Some(SingleDevice { name, step_seconds }) => writeln!(
                f,
                "best single device: {name}, {} s; this plan is {:.2} times as fast",
                figure(*step_seconds),
                step_seconds / self.step_seconds
            )?,
            None => writeln!(f, "best single device: none can hold the model")?,
        }
        self.left_out.iter().try_for_each(|sentence| writeln!(f, "{sentence}"))
    }
}
