//! Reuse of whole buffers. wgpu tracks use by buffer, so carving all tensors out of one large
//! buffer would serialise all work.

use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use super::usage::UsageMeter;
use crate::threads::lock;

/// Which memory a tensor lies in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Residence {
    Device,
    /// Pinned memory of the host. The device reads and writes it across its bus, in the order of
    /// its stream and with no help from the CPU, but tens of times more slowly than its own.
    Host,
}

/// The ids of buffers in the host's memory lie above this, and those of all others below.
const FIRST_HOST_ID: u64 = 1 << 63;

/// A buffer on loan from a [`BufferPool`].
pub(super) struct PooledBuffer {
    pub raw: wgpu::Buffer,
    pub id: u64,
    pub size: u64,
    state: Arc<Mutex<PoolState>>,
}

impl PooledBuffer {
    pub fn is_on_host(&self) -> bool {
        self.id > FIRST_HOST_ID
    }
}

impl Drop for PooledBuffer {
    fn drop(&mut self) {
        let free = &mut lock(&self.state).free;
        let of_size = free.entry(self.size).or_default();
        let place = of_size.partition_point(|other| other.id > self.id);
        of_size.insert(place, FreeBuffer { id: self.id, raw: self.raw.clone() });
    }
}

struct FreeBuffer {
    id: u64,
    raw: wgpu::Buffer,
}

struct PoolState {
    /// The free buffers of each size, in falling order of their ids. Taking the lowest id makes
    /// every step use the same buffers in the same places, which is what lets bind groups be
    /// cached.
    free: FxHashMap<u64, Vec<FreeBuffer>>,
    created: u64,
    /// Ids count up from here, so that the buffers of two pools never share one.
    first_id: u64,
    bytes: u64,
    meter: UsageMeter,
    /// Whether sizes are only counted, and every buffer is really tiny.
    counts_only: bool,
}

impl PoolState {
    fn free_bytes(&self) -> u64 {
        self.free.iter().map(|(size, buffers)| size * buffers.len() as u64).sum()
    }
}

impl Drop for PoolState {
    fn drop(&mut self) {
        self.meter.freed(self.bytes);
    }
}

pub(super) struct BufferPool {
    device: wgpu::Device,
    usage: wgpu::BufferUsages,
    state: Arc<Mutex<PoolState>>,
}

impl BufferPool {
    pub fn new(device: &wgpu::Device, usage: wgpu::BufferUsages, meter: &UsageMeter) -> Self {
        let state = PoolState {
            free: FxHashMap::default(),
            created: 0,
            first_id: if usage.contains(wgpu::BufferUsages::MAP_READ) { FIRST_HOST_ID } else { 0 },
            bytes: 0,
            meter: meter.clone(),
            counts_only: false,
        };
        Self { device: device.clone(), usage, state: Arc::new(Mutex::new(state)) }
    }

    pub fn count_only(&self) {
        lock(&self.state).counts_only = true;
    }

    /// A buffer of exactly this size. Its contents are arbitrary.
    pub fn take(&self, size: u64) -> PooledBuffer {
        let mut state = lock(&self.state);
        let free = state.free.get_mut(&size).and_then(Vec::pop);
        let FreeBuffer { id, raw } = free.unwrap_or_else(|| {
            state.created += 1;
            state.bytes += size;
            state.meter.buffer_made(size);
            let descriptor = wgpu::BufferDescriptor {
                label: None,
                size: if state.counts_only { 16 } else { size },
                usage: self.usage,
                mapped_at_creation: false,
            };
            FreeBuffer {
                id: state.first_id + state.created,
                raw: self.device.create_buffer(&descriptor),
            }
        });
        PooledBuffer { raw, id, size, state: self.state.clone() }
    }

    /// Gives the buffers that are not on loan back to the driver.
    pub fn trim(&self) {
        let mut state = lock(&self.state);
        let freed = state.free_bytes();
        state.free.clear();
        state.bytes -= freed;
        state.meter.freed(freed);
    }

    /// The size of all buffers, on loan or not.
    pub fn bytes(&self) -> u64 {
        lock(&self.state).bytes
    }

    /// The size of the buffers on loan.
    pub fn lent_bytes(&self) -> u64 {
        let state = lock(&self.state);
        state.bytes - state.free_bytes()
    }

    /// How many buffers have ever been made.
    pub fn created(&self) -> u64 {
        lock(&self.state).created
    }
}

/// Rounds up by at most an eighth, so that nearly equal requests share buffers.
pub(super) fn size_class(bytes: u64) -> u64 {
    bytes.max(1).next_multiple_of((bytes.next_power_of_two() / 16).max(256))
}
