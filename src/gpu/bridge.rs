//! Binding a view that lies in two buffers, which no shader can do directly.
//!
//! Launchers avoid such views wherever cutting them changes no result. What is left is at most one
//! block at the end of each buffer, which a shader needs whole to keep the order of its sums. That
//! block is copied into a buffer of its own, its bridge, for the length of the launch.

use super::{Launch, Stream, Tensor};

/// A view that a launch writes, and the copy that it writes instead.
pub(super) struct Bridge {
    view: Tensor,
    copy: Tensor,
}

impl Stream {
    /// Replaces each tensor of `launch` that crosses buffers by a copy. Returns those that it writes.
    pub(super) fn bridge(&mut self, launch: &mut Launch) -> Vec<Bridge> {
        let mut written = Vec::new();
        if !launch.tensors.iter().any(Tensor::crosses_buffers) {
            return written;
        }
        let binding_bytes = self.gpu.limits.binding_bytes as u64;
        for (tensor, writable) in launch.tensors.iter_mut().zip(launch.signature.writable()) {
            // One that is too large to bind is refused when the launch is recorded.
            if !tensor.crosses_buffers() || tensor.span_bytes() > binding_bytes {
                continue;
            }
            // Coarse sizes keep the pool from filling with bridges as microbatches vary.
            let size = tensor.span_bytes().next_power_of_two().min(self.gpu.limits.buffer_bytes);
            let copy = tensor.placed_in(self.storage.take(size));
            // A shader may write only some of it, so even an output starts as a copy.
            self.copy_span(tensor, &copy);
            let view = std::mem::replace(tensor, copy.clone());
            written.extend(writable.then_some(Bridge { view, copy }));
        }
        written
    }

    /// Copies what a launch wrote to where it belongs.
    pub(super) fn write_back(&mut self, bridges: Vec<Bridge>) {
        for Bridge { view, copy } in bridges {
            self.copy_span(&copy, &view);
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::gpu::{Dtype, QUAD, Tensor};
    use crate::kernels::testing::{cramped_gpu, shared_tuning};
    use crate::kernels::{Addend, Kernels, MatmulOrder};

    fn kernels() -> Kernels {
        Kernels::new(&shared_tuning(cramped_gpu(), Dtype::F32))
    }

    /// Numbers whose sums depend on their order, `skipped` rows into their buffers.
    fn view(kernels: &mut Kernels, skipped: usize, [rows, cols]: [usize; 2]) -> Tensor {
        let values: Vec<_> = (0..rows * cols).map(|place| (place as f32).sin()).collect();
        let whole = kernels.stream.zeros(Dtype::F32, skipped + rows, cols);
        let view = whole.slice_rows(&(skipped..skipped + rows));
        kernels.stream.upload(&view, &Dtype::F32.encode(&values));
        view
    }

    #[test]
    fn a_product_has_the_same_bits_wherever_its_buffers_end() {
        let kernels = &mut kernels();
        for order in MatmulOrder::ALL {
            let [aligned, shifted] = [[0; 3], [3, 30, 57]].map(|skipped| {
                let [a, b] = order.operands([132, 140, 100]);
                let a = view(kernels, skipped[0], a);
                let b = view(kernels, skipped[1], b);
                let c = view(kernels, skipped[2], [132, 140]);
                assert!([&a, &b, &c].into_iter().all(Tensor::crosses_buffers));
                // The columns that the product leaves out must survive the way back.
                let b = match order {
                    MatmulOrder::Nt => b.slice_rows(&(4..136)),
                    MatmulOrder::Nn | MatmulOrder::Tn => b.slice_cols(&(4..136)),
                };
                kernels.matmul(order, &a, &b, Addend::Output, &c.slice_cols(&(4..136)));
                kernels.stream.read(&c).unwrap()
            });
            assert!(aligned == shifted, "{order:?}");
        }
    }

    #[test]
    fn a_gradients_norm_has_the_same_bits_wherever_its_buffers_end() {
        let kernels = &mut kernels();
        let [aligned, shifted] = [0, 777].map(|skipped| {
            let gradient = view(kernels, skipped, [5500, QUAD]);
            let sums = kernels.squared_norm(&[gradient], 1.0);
            kernels.stream.read(&sums).unwrap()
        });
        assert_eq!(aligned, shifted);
    }
}
