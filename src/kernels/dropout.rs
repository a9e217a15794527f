//! Dropout, with masks that are computed wherever they are needed and never stored.

use std::ops::Range;

use super::shader_files::shader;
use super::{Kernels, Packed};
use crate::gpu::{ElementType, Launch, QUAD, Residence, Shader, Tensor};
use crate::ids::Step;

const DROPOUT: Shader = shader!("dropout" after "quads_common");

/// The dropout of one microbatch.
#[derive(Clone)]
pub struct Dropout {
    /// The share of the numbers that is dropped.
    pub rate: f64,
    /// For each token, the random words that its masks follow from.
    keys: Tensor,
}

impl Dropout {
    /// The same masks, for some of the tokens.
    pub fn of_tokens(&self, tokens: &Range<usize>) -> Self {
        Self { rate: self.rate, keys: self.keys.slice_rows(tokens) }
    }
}

/// Mixes `word` into `state`, with the output function of SplitMix64.
fn mixed(state: u64, word: u64) -> u64 {
    let mut bits = (state ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

/// What tells the masks of the module `name` from those of all others.
pub fn module_key(name: &str) -> u32 {
    name.bytes().map(u64::from).fold(0, mixed) as u32
}

impl Kernels {
    /// A token's masks follow from the seed, the step, the number of its example and its position
    /// in that. So they are the same in whichever microbatch it lies.
    pub fn dropout(&mut self, rate: f64, seed: u64, step: Step, packed: &Packed) -> Dropout {
        let mut keys: Vec<[u32; QUAD]> = Vec::new();
        for (example, &number) in packed.examples().iter().zip(packed.numbers()) {
            let of_example = [seed, step.0, number as u64].into_iter().fold(0, mixed);
            let of_tokens = (0..example.len() as u64).map(|position| mixed(of_example, position));
            keys.extend(of_tokens.map(|key| [key as u32, (key >> 32) as u32, 0, 0]));
        }
        let on_device = self.per_token(ElementType::U32, keys.len(), QUAD);
        self.stream.upload(&on_device, bytemuck::cast_slice(&keys));
        Dropout { rate, keys: on_device }
    }

    /// `x` with zeros where the module with this [key](module_key) drops it. The rest is not scaled,
    /// so in f16 the result shares the scale of `x`, and may be made outside a pass.
    pub fn drop_out(&mut self, dropout: &Dropout, module_key: u32, x: &Tensor) -> Tensor {
        let rows = x.rows().max(self.token_capacity);
        let room = self.stream.allocate_exactly(Residence::Device, x.dtype(), rows, x.cols());
        let y = room.slice_rows(&(0..x.rows())).with_scale(x.scale());
        let threshold = (dropout.rate * 2_f64.powi(32)) as u32;
        self.for_each_quad(y.quads(), &[x, &dropout.keys, &y], |rows| {
            Launch::new(DROPOUT)
                .uint("module_key", module_key as usize)
                .uint("threshold", threshold as usize)
                .read("x", x.slice_rows(rows))
                .read("keys", dropout.keys.slice_rows(rows))
                .write("y", y.slice_rows(rows))
        });
        y
    }
}
