//! Reuse of whole buffers. wgpu tracks use by buffer, so one carved arena would serialise all work.

use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use super::lock;
use super::usage::Meter;

/// A buffer on loan from a [`Pool`].
pub(super) struct Buffer {
    pub raw: wgpu::Buffer,
    pub id: u64,
    pub size: u64,
    shelf: Arc<Mutex<Shelf>>,
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let free = &mut lock(&self.shelf).free;
        let of_size = free.entry(self.size).or_default();
        let place = of_size.partition_point(|(id, _)| *id > self.id);
        of_size.insert(place, (self.id, self.raw.clone()));
    }
}

struct Shelf {
    /// By size, in falling order of their ids. Taking the lowest id makes every step use the same
    /// buffers in the same places, which is what lets bind groups be cached.
    free: FxHashMap<u64, Vec<(u64, wgpu::Buffer)>>,
    created: u64,
    bytes: u64,
    meter: Meter,
}

impl Shelf {
    fn free_bytes(&self) -> u64 {
        self.free.iter().map(|(size, buffers)| size * buffers.len() as u64).sum()
    }
}

impl Drop for Shelf {
    fn drop(&mut self) {
        self.meter.freed(self.bytes);
    }
}

pub(super) struct Pool {
    device: wgpu::Device,
    usage: wgpu::BufferUsages,
    shelf: Arc<Mutex<Shelf>>,
}

impl Pool {
    pub fn new(device: &wgpu::Device, usage: wgpu::BufferUsages, meter: &Meter) -> Self {
        let shelf =
            Shelf { free: FxHashMap::default(), created: 0, bytes: 0, meter: meter.clone() };
        Self { device: device.clone(), usage, shelf: Arc::new(Mutex::new(shelf)) }
    }

    /// A buffer of exactly this size, holding anything.
    pub fn take(&self, size: u64) -> Buffer {
        let mut shelf = lock(&self.shelf);
        let (id, raw) = shelf.free.get_mut(&size).and_then(Vec::pop).unwrap_or_else(|| {
            shelf.created += 1;
            shelf.bytes += size;
            shelf.meter.buffer_made(size);
            let descriptor = wgpu::BufferDescriptor {
                label: None,
                size,
                usage: self.usage,
                mapped_at_creation: false,
            };
            (shelf.created, self.device.create_buffer(&descriptor))
        });
        Buffer { raw, id, size, shelf: self.shelf.clone() }
    }

    /// Gives the buffers that are not on loan back to the driver.
    pub fn trim(&self) {
        let mut shelf = lock(&self.shelf);
        let freed = shelf.free_bytes();
        shelf.free.clear();
        shelf.bytes -= freed;
        shelf.meter.freed(freed);
    }

    /// The size of all buffers, on loan or not.
    pub fn bytes(&self) -> u64 {
        lock(&self.shelf).bytes
    }

    /// The size of the buffers on loan.
    pub fn lent_bytes(&self) -> u64 {
        let shelf = lock(&self.shelf);
        shelf.bytes - shelf.free_bytes()
    }

    /// How many buffers have ever been made.
    pub fn created(&self) -> u64 {
        lock(&self.shelf).created
    }
}

/// Rounds up by at most an eighth, so that nearly equal requests share buffers.
pub(super) fn size_class(bytes: u64) -> u64 {
    bytes.max(1).next_multiple_of((bytes.next_power_of_two() / 16).max(256))
}
