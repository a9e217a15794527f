//! A forecast as `motley plan` prints it.

use std::fmt;

use bytesize::ByteSize;

use super::forecast::{DeviceForecast, Forecast, SingleDevice, StageForecast};

use super::plural::count;

/// Writes three significant digits, or all the digits before the point if those are more.
fn figure(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize;
    format!("{value:.decimals$}")
}

fn layers(stage: &StageForecast) -> String {
    let names = match &stage.layers[..] {
        [first, .., last] => format!("{first} to {last} ({})", stage.layers.len()),
        only => only.concat(),
    };
    if stage.recompute { names + " recomputed" } else { names }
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
        writeln!(f, "bottleneck: {}", self.bottleneck)?;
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
