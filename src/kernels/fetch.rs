//! Copying weights from the host's memory into one buffer of the device's.

use super::{Kernels, WeightValues};
use crate::gpu::{ElementType, Residence, Tensor};

/// Each tensor starts at a multiple of this many bytes, as a buffer of its own would.
const ALIGNMENT: usize = 256;

/// Device memory that fetched weights fill from its start. Layers of any formats share rooms of one
/// size, where a buffer for each tensor would leave some of every size in the pool.
pub struct FetchRoom {
    bytes: Tensor,
    used: usize,
}

impl WeightValues {
    /// The bytes that it takes in a [`FetchRoom`].
    pub fn room_bytes(&self) -> usize {
        self.tensors().iter().map(|tensor| tensor.bytes().next_multiple_of(ALIGNMENT)).sum()
    }
}

impl Kernels {
    pub fn fetch_room(&mut self, bytes: usize) -> FetchRoom {
        let rows = bytes.div_ceil(ALIGNMENT);
        let words = ALIGNMENT / size_of::<u32>();
        let bytes = self.stream.allocate_exactly(Residence::Device, ElementType::U32, rows, words);
        FetchRoom { bytes, used: 0 }
    }

    /// Copies a weight into `room`, in the format that it has. The copy keeps the whole room alive.
    pub fn fetch_weight(&mut self, weight: &WeightValues, room: &mut FetchRoom) -> WeightValues {
        weight.with_tensors(|from| {
            let to = room.bytes.carve(room.used, from);
            room.used += from.bytes().next_multiple_of(ALIGNMENT);
            self.stream.copy(from, &to);
            to
        })
    }
}
