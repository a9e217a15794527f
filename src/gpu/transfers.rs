//! Moving a tensor's bytes without a shader: from the host, to the host, and between tensors. All of
//! it crosses from one of a tensor's buffers to the next.

use super::stream::{FLOPS_PER_BYTE, FLOPS_PER_HOST_BYTE, UPLOAD_CHUNK_BYTES};
use super::{Download, Stream, Tensor};
use crate::error::{Error, Result};

const UPLOAD_BYTES_PER_SUBMISSION: usize = 32 << 20;
const UPLOAD_ALIGNMENT: wgpu::BufferSize =
    wgpu::BufferSize::new(wgpu::COPY_BUFFER_ALIGNMENT).unwrap();

impl Stream {
    pub fn clear(&mut self, tensor: &Tensor) {
        assert!(tensor.is_contiguous());
        if self.check().is_err() {
            return;
        }
        let encoder = self.recording.encoder(&self.gpu);
        for extent in tensor.storage.extents(tensor.span()) {
            encoder.clear_buffer(&extent.buffer.raw, extent.bytes.start, Some(extent.size()));
        }
    }

    /// Copies the stored bytes of `from` into `to`, which has the same shape and type and other
    /// buffers. Either may lie in the host's memory.
    pub fn copy(&mut self, from: &Tensor, to: &Tensor) {
        assert!(from.is_contiguous() && to.is_contiguous());
        assert_eq!((from.shape(), from.element), (to.shape(), to.element));
        self.copy_span(from, to);
    }

    /// Copies all bytes from the first of `from` to its last, including the gaps between its rows.
    pub(super) fn copy_span(&mut self, from: &Tensor, to: &Tensor) {
        if self.check().is_err() {
            return;
        }
        let encoder = self.recording.encoder(&self.gpu);
        let mut next = to.span().start;
        for source in from.storage.extents(from.span()) {
            let mut start = source.bytes.start;
            for target in to.storage.extents(next..next + source.size()) {
                encoder.copy_buffer_to_buffer(
                    &source.buffer.raw,
                    start,
                    &target.buffer.raw,
                    target.bytes.start,
                    target.size(),
                );
                start += target.size();
            }
            next += source.size();
        }
        let uses_host = from.storage.is_on_host() || to.storage.is_on_host();
        let byte_flops = if uses_host { FLOPS_PER_HOST_BYTE } else { 2 * FLOPS_PER_BYTE };
        self.recording.work += from.span_bytes() as usize * byte_flops;
    }

    pub fn upload(&mut self, tensor: &Tensor, mut bytes: &[u8]) {
        assert!(tensor.is_contiguous() && tensor.bytes() == bytes.len());
        for extent in tensor.storage.extents(tensor.span()) {
            let (own, rest) = bytes.split_at(extent.size() as usize);
            self.upload_to_buffer(&extent.buffer.raw, extent.bytes.start, own);
            bytes = rest;
        }
    }

    fn upload_to_buffer(&mut self, to: &wgpu::Buffer, mut offset: u64, bytes: &[u8]) {
        for chunk in bytes.chunks(UPLOAD_CHUNK_BYTES) {
            let size = wgpu::BufferSize::new(chunk.len() as u64).expect("chunks are not empty");
            if self.check().is_err() {
                return;
            }
            // The belt's own `write_buffer` panics on a device that is lost or full.
            let staged = self.uploads.allocate(size, UPLOAD_ALIGNMENT);
            match staged.get_mapped_range_mut() {
                Ok(mut view) => view.copy_from_slice(chunk),
                Err(cause) => {
                    // A lack of memory has been reported by now, but a loss may be reported later.
                    let lost =
                        Error::fault(format!("{} was lost: it takes no upload", self.gpu.info));
                    return self.fail(self.gpu.failure.set(lost.with_source(cause)));
                }
            }
            let encoder = self.recording.encoder(&self.gpu);
            encoder.copy_buffer_to_buffer(staged.buffer(), staged.offset(), to, offset, size.get());
            offset += size.get();
            self.recording.uploaded_bytes += chunk.len();
            if self.recording.uploaded_bytes >= UPLOAD_BYTES_PER_SUBMISSION {
                self.flush();
            }
        }
    }

    /// Waits for the tensor and returns its true values, with any scale undone.
    pub fn read(&mut self, tensor: &Tensor) -> Result<Vec<f32>> {
        let mut values =
            tensor.dtype().decode(&self.download(std::slice::from_ref(tensor)).wait()?);
        if tensor.scale().exponent != 0 {
            values.iter_mut().for_each(|value| *value /= tensor.scale().factor());
        }
        Ok(values)
    }

    /// Submits what is recorded, and behind it a copy of `tensors` to the host, end to end. What is
    /// too much for one staging buffer takes several submissions.
    pub fn download(&mut self, tensors: &[Tensor]) -> Download {
        let most = self.most_readback_bytes();
        let mut parts = Vec::new();
        let mut extents = Vec::new();
        let mut room = most;
        for tensor in tensors {
            assert!(tensor.is_contiguous());
            let mut left = tensor.span();
            while !left.is_empty() {
                if room == 0 {
                    parts.push(self.submit(&std::mem::take(&mut extents)));
                    room = most;
                }
                let extent =
                    tensor.storage.first_extent(left.start..left.end.min(left.start + room));
                left.start += extent.size();
                room -= extent.size();
                extents.push(extent);
            }
        }
        parts.push(self.submit(&extents));
        Download::joined(parts)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::{Dtype, Residence};
    use crate::kernels::testing::cramped_gpu;

    #[test]
    fn bytes_move_across_buffers_that_end_in_different_places() {
        let stream = &mut Stream::new(cramped_gpu());
        let values: Vec<_> = (0..36_000).map(|value| value as f32).collect();
        let rows = stream.tensor_from(Dtype::F32, 100, &values);
        // Each of its rows is larger than a buffer.
        let wide = stream.zeros_in(Residence::Host, Dtype::F32, 3, 12_000);
        stream.copy(&rows.flat(&(1000..35_000)), &wide.flat(&(40..34_040)));
        stream.clear(&wide.flat(&(9000..21_000)));
        stream.upload(&rows.flat(&(6000..13_000)), &Dtype::F32.encode(&values[..7000]));

        let mut in_wide = vec![0.0; values.len()];
        in_wide[40..34_040].copy_from_slice(&values[1000..35_000]);
        in_wide[9000..21_000].fill(0.0);
        let mut in_rows = values.clone();
        in_rows.copy_within(..7000, 6000);
        let nothing = rows.slice_rows(&(360..360));
        let both = stream.download(&[wide, nothing, rows]).wait().unwrap();
        assert!(Dtype::F32.decode(&both) == [in_wide, in_rows].concat());
    }
}
