//! The ways to compute attention. They agree on what a pass leaves, so each pass has its own.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Pass;
use crate::gpu::{DeviceKind, Dtype, Launch, Limits, QUAD, Shader, Tensor};
use crate::kernels::shader;

const REGISTER: Shader = shader!("attention_register" after "attention_common");
const COOPERATIVE: Shader = shader!("attention_cooperative" after "attention_common");
pub const SHADERS: [Shader; 2] = [REGISTER, COOPERATIVE];

/// A shader and its tile sizes. Each shader's header explains the fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "family", rename_all = "lowercase")]
pub enum Variant {
    Register { each: usize, split: usize },
    Cooperative { tile: usize, stride: usize, subgroup: usize },
}

impl Variant {
    /// Suits every head on every device.
    pub const PLAIN: Self = Self::Register { each: 1, split: 1 };
    /// The fewest [`owned_tokens`](Self::owned_tokens) of any variant.
    pub const FEWEST_OWNED_TOKENS: usize = 32;

    /// The variants that a device may be able to run, the likeliest winners on its kind first.
    pub fn candidates(kind: DeviceKind, limits: &Limits, operands: Dtype) -> Vec<Self> {
        let mut for_gpus = Vec::new();
        let shapes = limits.cooperative.iter().filter(|shape| shape.operands == Dtype::F16);
        for tile in shapes.filter(|_| operands == Dtype::F16).map(|shape| shape.tile as usize) {
            for subgroup in limits.likely_subgroups().into_iter().filter(|&size| size >= tile) {
                for_gpus.extend([32, 16].map(|stride| Self::Cooperative {
                    tile,
                    stride,
                    subgroup,
                }));
            }
        }
        // A driver that may pick subgroups too small for a split is caught by the check.
        let largest = limits.subgroup_sizes.as_ref().map_or(0, |sizes| *sizes.end() as usize);
        let splits = [(2, 8), (1, 4)].into_iter().filter(|&(_, split)| split <= largest);
        for_gpus.extend(splits.map(|(each, split)| Self::Register { each, split }));
        match kind {
            DeviceKind::Software => {
                [&[Self::PLAIN, Self::Register { each: 2, split: 1 }][..], &for_gpus].concat()
            }
            _ => [&for_gpus[..], &[Self::PLAIN]].concat(),
        }
    }

    /// Whether it can run this pass on heads of `head_cols`.
    pub fn suits(self, pass: Pass, head_cols: usize, limits: &Limits) -> bool {
        match self {
            Self::Register { split, .. } => head_cols.is_multiple_of(split * QUAD),
            Self::Cooperative { .. } => {
                self.workgroup_bytes(pass, head_cols) <= limits.workgroup_memory_bytes
            }
        }
    }

    pub fn workgroup_bytes(self, pass: Pass, head_cols: usize) -> usize {
        let Self::Cooperative { tile, stride, subgroup } = self else { return 0 };
        let [products, weights] = match pass {
            Pass::Forward => [1, 1],
            Pass::Queries => [2, 1],
            Pass::Keys => [2, 2],
        };
        let owned = self.owned_tokens();
        let slices = owned.max(2 * stride) * (head_cols.next_multiple_of(tile) + 8) * 2;
        slices
            + owned * (products * (stride + 4) * 4 + weights * (stride + 8) * 2)
            + 4 * subgroup * 8
    }

    /// Of one workgroup.
    pub fn owned_tokens(self) -> usize {
        match self {
            Self::Register { each, .. } => 32 * each,
            Self::Cooperative { tile, .. } => 4 * tile,
        }
    }

    pub(super) fn launch(self, pass: Pass) -> Launch {
        let family =
            |shader, name| Launch::new(shader).choice("family", name).choice("pass", pass.name());
        match self {
            Self::Register { each, split } => {
                family(REGISTER, "register").constant("each", each).constant("split", split)
            }
            Self::Cooperative { tile, stride, subgroup } => family(COOPERATIVE, "cooperative")
                .reporting_overflow()
                .constant("tile", tile)
                .constant("stride", stride)
                .constant("subgroup", subgroup),
        }
    }

    /// Binds an operand as the shader reads it. Heads are always whole pairs of quads.
    pub(super) fn read(self, launch: Launch, name: &'static str, operand: Tensor) -> Launch {
        match self {
            Self::Register { .. } => launch.read(name, operand),
            Self::Cooperative { .. } => launch.read_pairs(name, operand),
        }
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Register { each, split: 1 } => write!(f, "register {each}"),
            Self::Register { each, split } => write!(f, "register {each}, split by {split}"),
            Self::Cooperative { tile, stride, subgroup } => {
                write!(f, "cooperative {tile}, by {stride} in {subgroup}")
            }
        }
    }
}
