//! The ways to compute attention. They agree on what a pass leaves, so each pass has its own.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Pass;
use crate::gpu::{DeviceKind, Dtype, Launch, Limits, QUAD, Shader, Tensor};
use crate::kernels::shader;

const REGISTER: Shader = shader!("attention_register" after "attention_common");
const FORWARD: Shader = shader!("attention_cooperative_forward" after "attention_common", "cooperative_common", "attention_cooperative");
const KEYS: Shader = shader!("attention_cooperative_keys" after "attention_common", "cooperative_common", "attention_cooperative");
const QUERIES: Shader = shader!("attention_cooperative_queries" after "attention_common", "cooperative_common", "attention_cooperative");
pub const SHADERS: [Shader; 4] = [REGISTER, FORWARD, KEYS, QUERIES];

/// The columns of a head whose tiles fit the registers of one subgroup.
const COLS_PER_SUBGROUP: usize = 128;
/// A larger workgroup leaves each invocation too few registers for its tiles.
const MOST_INVOCATIONS: usize = 512;

/// A shader and its tile sizes. Each shader's header explains the fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "family", rename_all = "lowercase")]
pub enum Variant {
    Register { each: usize, split: usize },
    Cooperative { tile: usize, subgroup: usize, owned: usize, stride: usize, transposes: bool },
}

impl Variant {
    /// Suits every head on every device.
    pub const PLAIN: Self = Self::Register { each: 1, split: 1 };
    /// The fewest [`owned_tokens`](Self::owned_tokens) of any variant.
    pub const FEWEST_OWNED_TOKENS: usize = 32;

    /// The variants that a device may be able to run, the likeliest winners on its kind first.
    pub fn candidates(kind: DeviceKind, limits: &Limits, operands: Dtype) -> Vec<Self> {
        let mut for_gpus = Vec::new();
        // The tokens that a workgroup owns, and those that it walks in a round. A CPU never gains by
        // these variants, and takes seconds to compile each.
        let shapes: &[_] = match kind {
            DeviceKind::Software => &[(32, 16)],
            _ => &[(64, 32), (32, 32), (64, 64), (64, 16), (32, 16)],
        };
        let sizes = limits.tiles_and_subgroups(Dtype::F16);
        for (tile, subgroup) in sizes.into_iter().filter(|_| operands == Dtype::F16) {
            for &(owned, stride) in shapes {
                let variant =
                    |transposes| Self::Cooperative { tile, subgroup, owned, stride, transposes };
                if limits.can_transpose_tiles(operands) {
                    for_gpus.push(variant(true));
                }
                for_gpus.push(variant(false));
            }
        }
        // A driver that may pick subgroups too small for a split is caught by the check.
        let largest = limits.subgroup_sizes.as_ref().map_or(0, |sizes| *sizes.end() as usize);
        let splits = [(2, 8), (1, 4), (1, 8)].into_iter().filter(|&(_, split)| split <= largest);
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
                self.invocations(pass, head_cols) <= MOST_INVOCATIONS
                    && self.workgroup_bytes(pass, head_cols) <= limits.workgroup_memory_bytes
            }
        }
    }

    /// Of a cooperative workgroup.
    fn invocations(self, pass: Pass, head_cols: usize) -> usize {
        let Self::Cooperative { tile, subgroup, owned, .. } = self else { return 0 };
        owned / tile * subgroups_per_tile(pass, head_cols) * subgroup
    }

    pub fn workgroup_bytes(self, pass: Pass, head_cols: usize) -> usize {
        let Self::Cooperative { tile, owned, stride, transposes, .. } = self else { return 0 };
        let cols = head_cols.next_multiple_of(head_split(head_cols) * tile);
        let padded_f16 = |rows: usize, cols: usize| rows * (cols + 8) * 2;
        let right =
            |cols| if transposes { padded_f16(cols, stride) } else { padded_f16(stride, cols) };
        let slices_and_weights = padded_f16(stride, cols) + right(cols) + padded_f16(owned, stride);
        let products = subgroups_per_tile(pass, head_cols) * owned * (stride + QUAD) * 4;
        products
            + match pass {
                Pass::Forward => slices_and_weights + (self.invocations(pass, head_cols) + 1) * 4,
                Pass::Keys => 2 * slices_and_weights + self.invocations(pass, head_cols) * 8,
                Pass::Queries => right(cols) + right(owned),
            }
    }

    /// Of one workgroup.
    pub fn owned_tokens(self) -> usize {
        match self {
            Self::Register { each, .. } => 32 * each,
            Self::Cooperative { owned, .. } => owned,
        }
    }

    pub(super) fn launch(self, pass: Pass, head_cols: usize) -> Launch {
        let family =
            |shader, name| Launch::new(shader).choice("family", name).choice("pass", pass.name());
        match self {
            Self::Register { each, split } => {
                family(REGISTER, "register").constant("each", each).constant("split", split)
            }
            Self::Cooperative { tile, subgroup, owned, stride, transposes } => {
                let shader = match pass {
                    Pass::Forward => FORWARD,
                    Pass::Keys => KEYS,
                    Pass::Queries => QUERIES,
                };
                family(shader, "cooperative")
                    .in_short_words()
                    .checking_subgroup_size()
                    .choice("operands", Dtype::F16.name())
                    // A head is always whole pairs of quads.
                    .constant("paired", 1)
                    .constant("tile", tile)
                    .constant("subgroup", subgroup)
                    .constant("owned_tokens", owned)
                    .constant("stride", stride)
                    .constant("invocations", self.invocations(pass, head_cols))
                    .constant("transposes", usize::from(transposes))
                    .constant("split", head_split(head_cols))
            }
        }
    }

    /// Binds an operand as the shader reads it.
    pub(super) fn read(self, launch: Launch, name: &'static str, operand: Tensor) -> Launch {
        match self {
            Self::Cooperative { transposes: false, .. } => launch.read_pairs(name, operand),
            _ => launch.read(name, operand),
        }
    }
}

/// The subgroups that share the columns of a head.
fn head_split(head_cols: usize) -> usize {
    head_cols.div_ceil(COLS_PER_SUBGROUP)
}

/// The subgroups that work on one tile of owned tokens. Keys and values each have their own.
fn subgroups_per_tile(pass: Pass, head_cols: usize) -> usize {
    head_split(head_cols) * if pass == Pass::Keys { 2 } else { 1 }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Register { each, split: 1 } => write!(f, "register {each}"),
            Self::Register { each, split } => write!(f, "register {each}, split by {split}"),
            Self::Cooperative { tile, subgroup, owned, stride, transposes } => {
                write!(f, "cooperative {tile}, {owned} by {stride} in {subgroup}")?;
                f.write_str(if transposes { ", transposing" } else { "" })
            }
        }
    }
}
