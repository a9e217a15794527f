//! The ways to compute attention. All leave the same results after each pass, so each pass can have
//! a variant of its own.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::gpu::{DeviceKind, Dtype, Launch, Limits, QUAD, Shader, Tensor};
use crate::kernels::Heads;
use crate::kernels::shader_files::shader;

const REGISTER: Shader = shader!("attention_register" after "attention_common");
const FORWARD: Shader = shader!("attention_cooperative_forward" after "attention_common", "cooperative_common", "attention_cooperative");
const KEYS: Shader = shader!("attention_cooperative_keys" after "attention_common", "cooperative_common", "attention_cooperative");
const QUERIES: Shader = shader!("attention_cooperative_queries" after "attention_common", "cooperative_common", "attention_cooperative");
pub const ATTENTION_SHADERS: [Shader; 4] = [REGISTER, FORWARD, KEYS, QUERIES];

/// The columns of a head whose tiles fit the registers of one subgroup.
const COLS_PER_SUBGROUP: usize = 128;
/// The most numbers of wide heads that an invocation of a register variant keeps of one tensor. The
/// keys' pass keeps four tensors, and a GPU has at most 256 registers for each invocation.
const MOST_KEPT_NUMBERS: usize = 32;
/// The largest workgroup of a register variant. A larger one has fewer registers for each invocation.
const MOST_REGISTER_INVOCATIONS: usize = 256;
/// The largest workgroup. A larger one leaves each invocation too few registers for its tiles.
const MOST_INVOCATIONS: usize = 512;

/// The three launches of attention, as `shaders/attention_common.wgsl` describes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AttentionPass {
    Forward,
    Keys,
    Queries,
}

impl AttentionPass {
    pub const ALL: [Self; 3] = [Self::Forward, Self::Keys, Self::Queries];

    pub fn name(self) -> &'static str {
        match self {
            Self::Forward => "forward",
            Self::Queries => "queries",
            Self::Keys => "keys",
        }
    }

    /// The arithmetic for one query and one key over all heads, which is two operations for each
    /// number in each of the pass's products.
    pub fn flops_per_score(self, heads: Heads) -> usize {
        let products = match self {
            Self::Forward => 2,
            Self::Keys => 4,
            Self::Queries => 1,
        };
        2 * products * heads.query_axis().stored()
    }
}

/// All that makes attention compile to different shaders, besides the variant and the precision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AttentionForm {
    pub pass: AttentionPass,
    pub head_cols: usize,
    /// Whether some launches continue from the results of others.
    pub in_blocks: bool,
}

/// A shader and its tile sizes. Each shader's header explains the fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "family", rename_all = "lowercase")]
pub enum AttentionVariant {
    Register {
        each: usize,
        split: usize,
    },
    Cooperative {
        tile: usize,
        subgroup: usize,
        owned: usize,
        stride: usize,
        transposes: bool,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        single_buffer: bool,
    },
}

impl AttentionVariant {
    /// The variant that suits every head on every device.
    pub const PLAIN: Self = Self::Register { each: 1, split: 1 };
    /// The fewest [`owned_tokens`](Self::owned_tokens) of any variant.
    pub const FEWEST_OWNED_TOKENS: usize = 8;

    /// The variants that a device may be able to run, the likeliest winners on its kind first.
    pub fn candidates(kind: DeviceKind, limits: &Limits, operands: Dtype) -> Vec<Self> {
        let mut for_gpus = Vec::new();
        // Each pair is the tokens that a workgroup owns, and those that it walks in a round. A CPU
        // never gains by these variants, and takes seconds to compile each.
        let shapes: &[_] = match kind {
            DeviceKind::Software => &[(32, 16)],
            _ => &[(64, 32), (32, 32), (64, 64), (64, 16), (32, 16)],
        };
        let sizes = limits.tiles_and_subgroups(Dtype::F16);
        for (tile, subgroup) in sizes.into_iter().filter(|_| operands == Dtype::F16) {
            for &(owned, stride) in shapes {
                let variant = |transposes| Self::Cooperative {
                    tile,
                    subgroup,
                    owned,
                    stride,
                    transposes,
                    single_buffer: false,
                };
                if limits.can_transpose_tiles(operands) {
                    for_gpus.push(variant(true));
                }
                for_gpus.push(variant(false));
            }
            // This one stages as little as can be, so that the widest heads fit.
            for_gpus.push(Self::Cooperative {
                tile,
                subgroup,
                owned: 16,
                stride: tile,
                transposes: false,
                single_buffer: true,
            });
        }
        // A driver that may pick subgroups too small for a split is caught by the check.
        let largest = limits.subgroup_sizes.as_ref().map_or(0, |sizes| *sizes.end() as usize);
        let splits = [(2, 32), (1, 16), (1, 32), (2, 8), (1, 4), (1, 8)]
            .into_iter()
            .filter(|&(_, split)| split <= largest);
        for_gpus.extend(splits.map(|(each, split)| Self::Register { each, split }));
        match kind {
            DeviceKind::Software => {
                [&[Self::PLAIN, Self::Register { each: 2, split: 1 }][..], &for_gpus].concat()
            }
            _ => [&for_gpus[..], &[Self::PLAIN]].concat(),
        }
    }

    /// Whether it can run this pass on heads of `head_cols`.
    pub fn suits(self, pass: AttentionPass, head_cols: usize, limits: &Limits) -> bool {
        match self {
            _ if self.is_for_wide_heads() && head_cols <= COLS_PER_SUBGROUP => false,
            Self::Register { split, .. } => head_cols.is_multiple_of(split * QUAD),
            Self::Cooperative { .. } => {
                self.invocations(pass, head_cols) <= MOST_INVOCATIONS
                    && self.workgroup_bytes(pass, head_cols) <= limits.workgroup_memory_bytes
            }
        }
    }

    /// Whether it is only for heads of more than 128. On narrower ones it could not win.
    pub fn is_for_wide_heads(self) -> bool {
        match self {
            Self::Register { split, .. } => split > 8,
            Self::Cooperative { single_buffer, .. } => single_buffer,
        }
    }

    /// Whether its share of a wide head is more than the registers of such a device hold. A CPU
    /// keeps what is left over in its cache, at little cost.
    pub fn spills(self, head_cols: usize, kind: DeviceKind) -> bool {
        let Self::Register { each, split } = self else { return false };
        kind != DeviceKind::Software
            && head_cols > COLS_PER_SUBGROUP
            && each * head_cols / split > MOST_KEPT_NUMBERS
    }

    /// The size of a cooperative variant's workgroup, or 0 for another variant.
    fn invocations(self, pass: AttentionPass, head_cols: usize) -> usize {
        let Self::Cooperative { tile, subgroup, owned, .. } = self else { return 0 };
        owned / tile * subgroups_per_tile(pass, head_cols) * subgroup
    }

    pub fn workgroup_bytes(self, pass: AttentionPass, head_cols: usize) -> usize {
        let Self::Cooperative { tile, owned, stride, transposes, single_buffer, .. } = self else {
            return 0;
        };
        let cols = head_cols.next_multiple_of(head_split(head_cols) * tile);
        let padded_f16 = |rows: usize, cols: usize| rows * (cols + 8) * 2;
        let right =
            |cols| if transposes { padded_f16(cols, stride) } else { padded_f16(stride, cols) };
        let slices_and_weights = padded_f16(stride, cols) + right(cols) + padded_f16(owned, stride);
        let products = subgroups_per_tile(pass, head_cols) * owned * (stride + QUAD) * 4;
        products
            + match pass {
                AttentionPass::Forward => {
                    slices_and_weights + (self.invocations(pass, head_cols) + 1) * 4
                }
                AttentionPass::Keys => {
                    let spared = if single_buffer { right(cols) } else { 0 };
                    2 * (slices_and_weights - spared) + self.invocations(pass, head_cols) * 8
                }
                AttentionPass::Queries => right(cols) + right(owned),
            }
    }

    /// How many tokens one workgroup makes the results for.
    pub fn owned_tokens(self) -> usize {
        match self {
            Self::Register { each, split } => each * (MOST_REGISTER_INVOCATIONS / split).min(32),
            Self::Cooperative { owned, .. } => owned,
        }
    }

    pub fn launch(self, pass: AttentionPass, head_cols: usize) -> Launch {
        let family =
            |shader, name| Launch::new(shader).choice("family", name).choice("pass", pass.name());
        match self {
            Self::Register { each, split } => family(REGISTER, "register")
                .constant("each", each)
                .constant("split", split)
                .constant("owned_tokens", self.owned_tokens()),
            Self::Cooperative { tile, subgroup, owned, stride, transposes, single_buffer } => {
                let shader = match pass {
                    AttentionPass::Forward => FORWARD,
                    AttentionPass::Keys => KEYS,
                    AttentionPass::Queries => QUERIES,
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
                    .constant("single_buffer", usize::from(single_buffer))
                    .constant("split", head_split(head_cols))
            }
        }
    }

    /// Binds an operand as the shader reads it.
    pub fn read(self, launch: Launch, name: &'static str, operand: Tensor) -> Launch {
        match self {
            Self::Cooperative { transposes: false, .. } => launch.read_pairs(name, operand),
            _ => launch.read(name, operand),
        }
    }
}

/// How many subgroups share the columns of a head.
fn head_split(head_cols: usize) -> usize {
    head_cols.div_ceil(COLS_PER_SUBGROUP)
}

/// How many subgroups work on one tile of owned tokens. Keys and values each have their own.
fn subgroups_per_tile(pass: AttentionPass, head_cols: usize) -> usize {
    head_split(head_cols) * if pass == AttentionPass::Keys { 2 } else { 1 }
}

impl fmt::Display for AttentionVariant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Register { each, split: 1 } => write!(f, "register {each}"),
            Self::Register { each, split } => write!(f, "register {each}, split by {split}"),
            Self::Cooperative { tile, subgroup, owned, stride, transposes, single_buffer } => {
                write!(f, "cooperative {tile}, {owned} by {stride} in {subgroup}")?;
                f.write_str(if transposes { ", transposing" } else { "" })?;
                f.write_str(if single_buffer { ", one buffer" } else { "" })
            }
        }
    }
}
