//! Making tensors, in as many buffers as the device's limit asks for.

use bytesize::ByteSize;

use super::pool::size_class;
use super::storage::Storage;
use super::{Dtype, ElementType, Residence, Stream, Tensor, host_memory, power_of_two_within};
use crate::error::{Error, Result};
use crate::setting::{MICRO_BATCH_SIZE, SEQ_LEN};

impl Stream {
    /// A short-lived tensor. Its contents are arbitrary.
    pub fn allocate(
        &mut self,
        element: impl Into<ElementType>,
        rows: usize,
        cols: usize,
    ) -> Tensor {
        let element = element.into();
        let storage = self.take_storage(Residence::Device, element, rows, cols, size_class);
        Tensor::new(storage, element, rows, cols)
    }

    /// A tensor with no room to spare, for a size that recurs exactly. Its contents are arbitrary.
    pub fn allocate_exactly(
        &mut self,
        residence: Residence,
        element: impl Into<ElementType>,
        rows: usize,
        cols: usize,
    ) -> Tensor {
        let element = element.into();
        let storage = self.take_storage(residence, element, rows, cols, |bytes| bytes.max(16));
        Tensor::new(storage, element, rows, cols)
    }

    /// A long-lived tensor of zeros, with no room to spare.
    pub fn zeros(&mut self, dtype: Dtype, rows: usize, cols: usize) -> Tensor {
        self.zeros_in(Residence::Device, dtype, rows, cols)
    }

    pub fn zeros_in(
        &mut self,
        residence: Residence,
        element: impl Into<ElementType>,
        rows: usize,
        cols: usize,
    ) -> Tensor {
        let tensor = self.allocate_exactly(residence, element, rows, cols);
        self.clear(&tensor);
        tensor
    }

    /// A short-lived tensor of `values`, in rows of `cols`.
    pub fn tensor_from(&mut self, dtype: Dtype, cols: usize, values: &[f32]) -> Tensor {
        let tensor = self.allocate(dtype, values.len() / cols, cols);
        self.upload(&tensor, &dtype.encode(values));
        tensor
    }

    /// The buffers for a tensor. `round` gives the size of the last from the bytes that it must hold.
    fn take_storage(
        &self,
        residence: Residence,
        element: ElementType,
        rows: usize,
        cols: usize,
        round: fn(u64) -> u64,
    ) -> Storage {
        if self.is_dry() {
            return self.storage.take(16).into();
        }
        let pool = match residence {
            Residence::Device => &self.storage,
            Residence::Host => &self.host_storage,
        };
        let row_bytes = cols * element.bytes();
        let bytes = (rows * row_bytes) as u64;
        let largest = self.gpu.limits.buffer_bytes;
        if bytes <= largest {
            return pool.take(round(bytes).min(largest)).into();
        }
        if let Err(error) = self.check_room(residence, bytes) {
            self.fail(error);
            return self.storage.take(16).into();
        }
        // Launchers work in blocks of a power of two of rows, which then end where the buffers do.
        let each = match power_of_two_within(largest as usize / row_bytes) {
            0 => largest,
            rows => (rows * row_bytes) as u64,
        };
        let starts = (0..bytes).step_by(each as usize);
        starts.map(|start| pool.take(round(bytes - start).min(each))).collect()
    }

    /// Refuses a tensor that could never fit, before its buffers use up all memory one by one.
    fn check_room(&self, residence: Residence, bytes: u64) -> Result<()> {
        let (owner, memory) = match residence {
            Residence::Device => (self.gpu.info.name.as_str(), self.gpu.info.memory_bytes),
            Residence::Host => ("the host", host_memory()),
        };
        match memory {
            Some(memory) if bytes > memory => Err(Error::does_not_fit(format!(
                "a tensor of {} is larger than the memory of {owner}, {}. Lower \
                 {MICRO_BATCH_SIZE} or {SEQ_LEN}",
                ByteSize(bytes),
                ByteSize(memory)
            ))),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;
    use crate::gpu::QUAD;
    use crate::kernels::testing::{cramped_gpu, gpu};

    #[test]
    fn a_tensor_beyond_the_whole_memory_does_not_fit() {
        for residence in [Residence::Device, Residence::Host] {
            let mut stream = Stream::isolated(gpu());
            stream.allocate_exactly(residence, Dtype::F32, 1 << 46, QUAD);
            assert_eq!(stream.finish().unwrap_err().kind(), ErrorKind::DoesNotFit);
        }
    }

    #[test]
    fn a_tensor_in_several_buffers_wastes_nothing_and_finds_them_again() {
        let mut stream = Stream::new(cramped_gpu());
        let before = stream.allocations();
        for _ in 0..2 {
            let tensor = stream.zeros(Dtype::F32, 300, 100);
            assert_eq!(tensor.buffer_bytes(), tensor.bytes() as u64);
            assert_eq!([0, 70, 290].map(|row| tensor.rows_in_one_buffer(row)), [64, 58, 10]);
            assert_eq!(stream.allocations() - before, 5);
        }
    }
}
