//! Reuse of whole buffers. wgpu tracks use by buffer, so one carved arena would serialise all work.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::lock;
use super::usage::Meter;

/// A buffer on loan from a [`Pool`].
pub(super) struct Buffer {
    pub raw: wgpu::Buffer,
    pub id: u64,
    shelf: Arc<Mutex<Shelf>>,
}

impl Drop for Buffer {
    fn drop(&mut self) {
        lock(&self.shelf).free.insert((self.raw.size(), self.id), self.raw.clone());
    }
}

struct Shelf {
    /// By size and id. Taking the lowest id makes every step use the same buffers in the same
    /// places, which is what lets bind groups be cached.
    free: BTreeMap<(u64, u64), wgpu::Buffer>,
    created: u64,
    bytes: u64,
    meter: Meter,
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
        let shelf = Shelf { free: BTreeMap::new(), created: 0, bytes: 0, meter: meter.clone() };
        Self { device: device.clone(), usage, shelf: Arc::new(Mutex::new(shelf)) }
    }

    /// A buffer of exactly this size, holding anything.
    pub fn take(&self, size: u64) -> Buffer {
        let mut shelf = lock(&self.shelf);
        let lowest = shelf.free.range((size, 0)..=(size, u64::MAX)).next().map(|(key, _)| *key);
        let ((_, id), raw) =
            lowest.and_then(|key| shelf.free.remove_entry(&key)).unwrap_or_else(|| {
                shelf.created += 1;
                shelf.bytes += size;
                shelf.meter.buffer_made(size);
                let descriptor = wgpu::BufferDescriptor {
                    label: None,
                    size,
                    usage: self.usage,
                    mapped_at_creation: false,
                };
                ((size, shelf.created), self.device.create_buffer(&descriptor))
            });
        Buffer { raw, id, shelf: self.shelf.clone() }
    }

    /// Gives the buffers that are not on loan back to the driver.
    pub fn trim(&self) {
        let mut shelf = lock(&self.shelf);
        let freed: u64 = std::mem::take(&mut shelf.free).keys().map(|(size, _)| size).sum();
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
        shelf.bytes - shelf.free.keys().map(|(size, _)| size).sum::<u64>()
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
