//! Time by kernel, from the device's own timestamps.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{Launch, Tensor};

/// What all launches of one kernel came to.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct KernelTotals {
    pub launches: u64,
    pub seconds: f64,
    /// The fewest bytes that the launches had to read and write.
    pub bytes: u64,
    pub flops: u64,
}

/// The totals of each kernel, by its name.
pub type Profile = BTreeMap<String, KernelTotals>;

/// The timed launches of one submission.
pub(super) struct LaunchTimer {
    queries: wgpu::QuerySet,
    launches: Vec<TimedLaunch>,
}

struct TimedLaunch {
    label: String,
    bytes: u64,
    flops: u64,
}

impl LaunchTimer {
    pub fn new(device: &wgpu::Device, launches: usize) -> Self {
        let descriptor = wgpu::QuerySetDescriptor {
            label: None,
            ty: wgpu::QueryType::Timestamp,
            count: 2 * launches as u32,
        };
        Self { queries: device.create_query_set(&descriptor), launches: Vec::new() }
    }

    /// Begins a pass for this launch alone, since not every device can take a timestamp inside a
    /// pass.
    pub fn pass(
        &mut self,
        encoder: &mut wgpu::CommandEncoder,
        launch: &Launch,
    ) -> wgpu::ComputePass<'static> {
        let first = 2 * self.launches.len() as u32;
        self.launches.push(TimedLaunch {
            label: launch.label(),
            bytes: launch.bytes as u64,
            flops: launch.flops as u64,
        });
        let timestamp_writes = Some(wgpu::ComputePassTimestampWrites {
            query_set: &self.queries,
            beginning_of_pass_write_index: Some(first),
            end_of_pass_write_index: Some(first + 1),
        });
        encoder
            .begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes })
            .forget_lifetime()
    }

    /// How many launches have been timed.
    pub fn launches(&self) -> usize {
        self.launches.len()
    }

    /// Writes the timestamps to `ticks`, which has a quad of words for each launch: its start and
    /// its end.
    pub fn resolve(&self, encoder: &mut wgpu::CommandEncoder, ticks: &Tensor) {
        encoder.resolve_query_set(
            &self.queries,
            0..2 * self.launches.len() as u32,
            &ticks.extent().buffer.raw,
            0,
        );
    }

    pub fn add_to(self, profile: &mut Profile, ticks: &[u8], nanoseconds_per_tick: f32) {
        for (launch, [start, end]) in
            self.launches.into_iter().zip(bytemuck::pod_collect_to_vec::<u8, [u64; 2]>(ticks))
        {
            let totals = profile.entry(launch.label).or_default();
            totals.launches += 1;
            totals.seconds +=
                end.saturating_sub(start) as f64 * f64::from(nanoseconds_per_tick) * 1e-9;
            totals.bytes += launch.bytes;
            totals.flops += launch.flops;
        }
    }
}
