//! One worker's commands for a device, in order.

use std::sync::{Arc, mpsc};
use std::time::Instant;

use super::bind_groups::{BindGroups, window};
use super::completion::{Readback, Submission};
use super::failure::FirstFailure;
use super::flag_buffers::{FlagBuffers, RaisedFlags};
use super::pool::{BufferPool, size_class};
use super::profile::LaunchTimer;
use super::storage::Extent;
use super::{Download, ElementType, Gpu, Launch, QUAD, Shader, Tensor};
use crate::error::{Error, Result};
use crate::threads::lock;

/// How many submissions may wait behind the one that runs. This many keep the device busy while the
/// next one is recorded, and more would only make a transfer wait longer behind compute.
const SUBMISSIONS_AHEAD: usize = 2;
const DISPATCHES_PER_SUBMISSION: usize = 256;
pub(super) const UPLOAD_CHUNK_BYTES: usize = 4 << 20;
/// A GPU does about this much arithmetic in the time it takes to move a byte.
pub(super) const FLOPS_PER_BYTE: usize = 16;
/// The same for a byte of the host's memory, which crosses the bus.
pub(super) const FLOPS_PER_HOST_BYTE: usize = 32 * FLOPS_PER_BYTE;

const COUNT_SUBMISSION: Shader = Shader {
    name: "count_submission",
    template: include_str!("../../shaders/count_submission.wgsl"),
};

/// What has been recorded since the last submission.
#[derive(Default)]
pub(super) struct Recording {
    // Declared first, because a pass must end before its encoder.
    pass: Option<wgpu::ComputePass<'static>>,
    encoder: Option<wgpu::CommandEncoder>,
    timer: Option<LaunchTimer>,
    started: Option<Instant>,
    dispatches: usize,
    /// Its arithmetic, or the equal of that in memory traffic.
    pub work: usize,
    pub uploaded_bytes: usize,
}

impl Recording {
    pub fn encoder(&mut self, gpu: &Gpu) -> &mut wgpu::CommandEncoder {
        self.pass = None;
        self.started.get_or_insert_with(Instant::now);
        self.encoder.get_or_insert_with(|| gpu.device.create_command_encoder(&Default::default()))
    }

    fn pass(&mut self, gpu: &Gpu, launch: &Launch) -> &mut wgpu::ComputePass<'static> {
        if launch.signature.shader != COUNT_SUBMISSION && lock(&gpu.profile).is_some() {
            let new = || LaunchTimer::new(&gpu.device, DISPATCHES_PER_SUBMISSION);
            let mut timer = self.timer.take().unwrap_or_else(new);
            self.pass = Some(timer.pass(self.encoder(gpu), launch));
            self.timer = Some(timer);
        }
        if self.pass.is_none() {
            let pass = self.encoder(gpu).begin_compute_pass(&Default::default());
            self.pass = Some(pass.forget_lifetime());
        }
        self.pass.as_mut().expect("begun above")
    }
}

/// The least work that some launches had to do.
#[derive(Clone, Copy, Debug, Default)]
pub struct WorkTotals {
    /// The arithmetic of the launches that are not bound by memory.
    pub flops: u64,
    pub bytes: u64,
}

/// A worker's queue of commands for a device, with the buffers that they use.
pub struct Stream {
    pub(super) recording: Recording,
    pub(super) storage: BufferPool,
    pub(super) host_storage: BufferPool,
    readbacks: BufferPool,
    pub(super) uploads: wgpu::util::StagingBelt,
    bind_groups: BindGroups,
    /// The arguments of the last launch, whose memory is reused for the next.
    arguments: Vec<u32>,
    flags: FlagBuffers,
    /// The device adds one to this in every submission, which shows whether it has dropped any.
    counter: Tensor,
    submitted: u32,
    in_flight: usize,
    /// The watcher sends a message here for each submission that ends.
    done_sender: mpsc::Sender<()>,
    done: mpsc::Receiver<()>,
    /// This is shared with the device, unless the stream is [isolated](Self::isolated).
    failure: FirstFailure,
    work: WorkTotals,
    /// The launches that a [dry](Self::dry) stream has kept. None for any other stream.
    dry_launches: Option<Vec<Launch>>,
    pub(super) gpu: Arc<Gpu>,
}

impl Stream {
    pub fn new(gpu: &Arc<Gpu>) -> Self {
        use wgpu::BufferUsages;
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let storage = BufferPool::new(&gpu.device, usage | BufferUsages::QUERY_RESOLVE, &gpu.meter);
        // New buffers hold zeros.
        let words =
            |count: usize| Tensor::new(storage.take(4 * count as u64), ElementType::U32, 1, count);
        let (done_sender, done) = mpsc::channel();
        Self {
            recording: Recording::default(),
            flags: FlagBuffers::new(gpu),
            counter: words(QUAD),
            storage,
            host_storage: BufferPool::new(
                &gpu.device,
                usage | BufferUsages::MAP_READ,
                &gpu.host_meter,
            ),
            readbacks: BufferPool::new(
                &gpu.device,
                BufferUsages::MAP_READ | BufferUsages::COPY_DST,
                &gpu.meter,
            ),
            uploads: wgpu::util::StagingBelt::new(gpu.device.clone(), UPLOAD_CHUNK_BYTES as u64),
            bind_groups: BindGroups::new(gpu),
            arguments: Vec::new(),
            submitted: 0,
            in_flight: 0,
            done_sender,
            done,
            failure: gpu.failure.clone(),
            work: WorkTotals::default(),
            dry_launches: None,
            gpu: gpu.clone(),
        }
    }

    /// A stream whose failures, such as a shader that the driver refuses, leave the device working.
    pub fn isolated(gpu: &Arc<Gpu>) -> Self {
        Self { failure: FirstFailure::default(), ..Self::new(gpu) }
    }

    /// A stream that only keeps its launches, to find out which shaders some work needs. Its tensors
    /// have shapes but no memory, and every wait on it fails at once.
    pub fn dry(gpu: &Arc<Gpu>) -> Self {
        let mut stream = Self::isolated(gpu);
        stream.fail(Error::other("a dry run has no results"));
        stream.dry_launches = Some(Vec::new());
        stream
    }

    pub(super) fn is_dry(&self) -> bool {
        self.dry_launches.is_some()
    }

    /// A stream that runs nothing, and only counts the memory that its tensors would take.
    pub fn counting(gpu: &Arc<Gpu>) -> Self {
        let stream = Self::isolated(gpu);
        stream.fail(Error::other("a count of memory has no results"));
        stream.storage.count_only();
        stream.host_storage.count_only();
        stream
    }

    /// The launches of a dry stream since the last call.
    pub fn take_launches(&mut self) -> Vec<Launch> {
        std::mem::take(self.dry_launches.as_mut().expect("a dry stream"))
    }

    /// The work of all launches since the last call.
    pub fn take_work(&mut self) -> WorkTotals {
        std::mem::take(&mut self.work)
    }

    pub fn gpu(&self) -> &Arc<Gpu> {
        &self.gpu
    }

    /// Frees the buffers that no tensor holds.
    pub fn trim(&mut self) {
        self.bind_groups.clear();
        self.storage.trim();
        self.host_storage.trim();
        self.readbacks.trim();
    }

    /// The size of this stream's buffers on the device.
    pub fn allocated_bytes(&self) -> u64 {
        self.storage.bytes()
    }

    /// The size of this stream's buffers for tensors in the host's memory.
    pub fn host_bytes(&self) -> u64 {
        self.host_storage.bytes()
    }

    /// The size of those of its buffers that tensors hold.
    pub fn held_bytes(&self) -> u64 {
        self.storage.lent_bytes()
    }

    /// How many buffers this stream has ever made for tensors.
    pub fn allocations(&self) -> u64 {
        self.storage.created() + self.host_storage.created()
    }

    /// The flags that the work so far raises. Later work starts with none raised.
    pub fn take_flags(&mut self) -> RaisedFlags {
        let in_use = self.flags.take_rows_in_use();
        let download = self.download(&in_use);
        for flags in &in_use {
            self.clear(flags);
        }
        let rows = in_use.iter().map(Tensor::rows).collect();
        RaisedFlags { download, rows, device: self.gpu.info.to_string() }
    }

    /// Starts a new pass. The barriers for each buffer's first use in a pass are made together before
    /// it, so dispatches that share no written buffer then have none between them.
    pub fn end_pass(&mut self) {
        self.recording.pass = None;
    }

    /// Stops the device: nothing more runs, and every wait returns its first failure.
    pub fn fail(&self, error: Error) {
        self.failure.set(error);
    }

    pub(super) fn check(&self) -> Result<()> {
        self.gpu.check().and(self.failure.check())
    }

    pub fn run(&mut self, mut launch: Launch) {
        if let Some(launches) = &mut self.dry_launches {
            return launches.push(launch);
        }
        let uses_host = launch.tensors.iter().any(|tensor| tensor.storage.is_on_host());
        let byte_flops = if uses_host { FLOPS_PER_HOST_BYTE } else { FLOPS_PER_BYTE };
        let work = launch.flops.max(launch.bytes * byte_flops);
        let budget = self.gpu.watcher.budget.get();
        if self.recording.work > 0 && self.recording.work + work > budget {
            self.flush();
        }
        let bridges = self.bridge(&mut launch);
        if let Err(error) = self.record(&launch) {
            return self.fail(error);
        }
        self.write_back(bridges);
        self.recording.work += work;
        self.work.flops += launch.flops as u64;
        self.work.bytes += launch.bytes as u64;
        if self.recording.dispatches >= DISPATCHES_PER_SUBMISSION || self.recording.work >= budget {
            self.flush();
        }
    }

    /// Hands what is recorded to the device.
    pub fn flush(&mut self) {
        if self.recording.encoder.is_some() {
            drop(self.submit(&[]));
        }
    }

    /// Waits until the device has done everything so far.
    pub fn finish(&mut self) -> Result<()> {
        self.submit(&[]).wait().map(drop)
    }

    /// The most bytes that one submission can copy to the host.
    pub(super) fn most_readback_bytes(&self) -> u64 {
        self.gpu.limits.buffer_bytes - self.counter.bytes() as u64
    }

    /// Submits what is recorded, and behind it a copy of `extents` to the host, end to end.
    pub(super) fn submit(&mut self, extents: &[Extent]) -> Download {
        self.add_timings_to_profile();
        if let Err(error) =
            self.record(&Launch::new(COUNT_SUBMISSION).write("count", self.counter.clone()))
        {
            return Download::failed(self.failure.set(error));
        }
        let bytes = extents.iter().map(Extent::size).sum::<u64>() as usize;
        let room = size_class((bytes + self.counter.bytes()) as u64);
        let staging = self.readbacks.take(room.min(self.gpu.limits.buffer_bytes));
        let encoder = self.recording.encoder(&self.gpu);
        let mut offset = 0;
        for extent in extents.iter().chain([&self.counter.extent()]) {
            let from = &extent.buffer.raw;
            encoder.copy_buffer_to_buffer(
                from,
                extent.bytes.start,
                &staging.raw,
                offset,
                extent.size(),
            );
            offset += extent.size();
        }
        let (on_mapped, mapped) = mpsc::channel();
        encoder.map_buffer_on_submit(&staging.raw, wgpu::MapMode::Read, .., move |result| {
            _ = on_mapped.send(result);
        });
        self.uploads.finish_and_recall_on_submit(encoder);
        let Recording { encoder, started, dispatches, work, .. } =
            std::mem::take(&mut self.recording);
        let commands = encoder.map(|encoder| encoder.finish());
        self.gpu
            .meter
            .recorded(dispatches, started.map_or(0.0, |start| start.elapsed().as_secs_f64()));

        self.in_flight -= self.done.try_iter().count();
        if self.in_flight > SUBMISSIONS_AHEAD {
            // The watcher has a deadline, and answers for a failed device too.
            _ = self.done.recv();
            self.in_flight -= 1;
        }
        let submitted = Instant::now();
        let Some(index) = self.gpu.queue.submit(commands) else {
            let refused = Error::fault(format!("{} was lost: it takes no work", self.gpu.info));
            return Download::failed(self.gpu.failure.set(refused));
        };
        self.in_flight += 1;
        self.submitted = self.submitted.wrapping_add(1);
        let readback = Readback { staging, bytes, submissions: self.submitted, mapped };
        let done = self.done_sender.clone();
        self.gpu.watcher.watch(Submission { index, submitted, work, readback, done })
    }

    /// If launches have been timed, waits for their timestamps and adds them to the device's profile.
    fn add_timings_to_profile(&mut self) {
        let Some(timer) = self.recording.timer.take() else { return };
        let ticks = self.allocate(ElementType::U32, timer.launches(), QUAD);
        timer.resolve(self.recording.encoder(&self.gpu), &ticks);
        if let Ok(ticks) = self.download(&[ticks]).wait()
            && let Some(profile) = &mut *lock(&self.gpu.profile)
        {
            timer.add_to(profile, &ticks, self.gpu.queue.get_timestamp_period());
        }
    }

    fn record(&mut self, launch: &Launch) -> Result<()> {
        self.check()?;
        if launch.groups.contains(&0) {
            return Ok(());
        }
        let limits = &self.gpu.limits;
        let too_wide = |tensor: &Tensor| tensor.span_bytes() > limits.binding_bytes as u64;
        if launch.tensors.iter().any(too_wide) || launch.groups.iter().any(|&n| n > limits.groups) {
            return Err(Error::does_not_fit(format!(
                "the model is too wide for {}: one row of {} passes the device's limits",
                self.gpu.info.name, launch.signature.shader.name
            )));
        }
        let pipeline = self.gpu.pipeline(launch)?;
        let flags = launch.highest_flag().map(|flag| self.flags.buffer_for(flag));

        self.arguments.clear();
        for tensor in &launch.tensors {
            let quad_bytes = (QUAD * tensor.element.bytes()) as u64;
            let extent = tensor.extent();
            let offset = (extent.bytes.start - window(&self.gpu, &extent).start) / quad_bytes;
            self.arguments.extend([offset as u32, (tensor.stride / QUAD) as u32]);
            self.arguments.extend(tensor.element.is_scaled().then(|| tensor.scale().packed()));
        }
        self.arguments.extend(&launch.scalars);

        let pass = self.recording.pass(&self.gpu, launch);
        pass.set_pipeline(&pipeline.raw);
        self.bind_groups.bind(pass, &pipeline, launch.tensors.iter().chain(&flags));
        pass.set_immediates(0, bytemuck::cast_slice(&self.arguments));
        let [x, y, z] = launch.groups.map(|count| count as u32);
        pass.dispatch_workgroups(x, y, z);

        self.recording.dispatches += 1;
        Ok(())
    }
}
