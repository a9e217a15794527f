//! The ways to multiply matrices. No one of them is fastest on all devices.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::MatmulOrder;
use crate::gpu::{DeviceKind, Dtype, Launch, Limits, QUAD, Shader};
use crate::kernels::shader_files::shader;

const NAIVE: Shader = shader!("matmul_naive" after "matmul_common");
const REGISTER: Shader = shader!("matmul_register" after "matmul_common");
const STAGED: Shader = shader!("matmul_staged" after "matmul_common");
const COOPERATIVE: Shader =
    shader!("matmul_cooperative" after "matmul_common", "cooperative_common");
pub const MATMUL_SHADERS: [Shader; 3] = [REGISTER, STAGED, COOPERATIVE];

/// A shader and its tile sizes. Each shader's header explains the fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "family", rename_all = "lowercase")]
pub enum MatmulVariant {
    Naive,
    Register { rows: usize, quads: usize, width: usize, height: usize },
    Staged { side: usize, buffers: usize },
    Cooperative { tile: usize, subgroup: usize, block: WorkgroupBlock, transposes: bool },
}

/// The part of the output that a workgroup of the cooperative shader makes, and the subgroups and
/// staging buffers that it uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct WorkgroupBlock {
    pub rows: usize,
    pub cols: usize,
    pub subgroups: usize,
    pub buffers: usize,
}

impl WorkgroupBlock {
    /// The blocks to try with tiles of `tile`, the likeliest winners first.
    fn candidates(kind: DeviceKind, tile: usize) -> Vec<Self> {
        let block = |[down, across]: [usize; 2], subgroups, buffers| Self {
            rows: down * tile,
            cols: across * tile,
            subgroups,
            buffers,
        };
        match kind {
            // A CPU never gains by cooperative variants, and takes seconds to compile each.
            DeviceKind::Software => vec![block([4, 4], 4, 2), block([4, 8], 8, 1)],
            _ => vec![
                block([8, 8], 4, 2),
                // This has half the sums in a subgroup, so that twice as many subgroups fit a core.
                block([8, 8], 8, 1),
                block([8, 16], 8, 1),
                block([8, 8], 4, 1),
                // This is for small outputs, where larger blocks would leave most cores idle.
                block([4, 4], 4, 2),
            ],
        }
    }
}

impl MatmulVariant {
    /// The variant that is quick to compile and fairly fast everywhere.
    pub const PLAIN: Self = Self::Register { rows: 8, quads: 1, width: 8, height: 8 };

    /// The variants that a device may be able to run, the likeliest winners on its kind first.
    pub fn candidates(
        kind: DeviceKind,
        limits: &Limits,
        operands: Dtype,
        order: MatmulOrder,
    ) -> Vec<Self> {
        let for_cpus = [(32, 2, 8), (16, 4, 8), (32, 1, 16), (16, 1, 16)]
            .map(|(rows, quads, width)| Self::Register { rows, quads, width, height: 1 });
        let mut for_gpus = Vec::new();
        for (tile, subgroup) in limits.tiles_and_subgroups(operands) {
            for block in WorkgroupBlock::candidates(kind, tile) {
                let variant = |transposes| Self::Cooperative { tile, subgroup, block, transposes };
                if order != MatmulOrder::Nt && limits.can_transpose_tiles(operands) {
                    for_gpus.push(variant(true));
                }
                for_gpus.push(variant(false));
            }
        }
        let staged = [(128, 2), (128, 1), (64, 1)];
        for_gpus.extend(staged.map(|(side, buffers)| Self::Staged { side, buffers }));
        let mut all = match kind {
            DeviceKind::Software => [&for_cpus[..], &[Self::PLAIN], &for_gpus].concat(),
            _ => [&for_gpus[..], &[Self::PLAIN], &for_cpus[3..]].concat(),
        };
        all.retain(|variant| variant.workgroup_bytes(operands) <= limits.workgroup_memory_bytes);
        all
    }

    /// The rows and columns of the output that one workgroup makes.
    pub fn group_tile(self) -> [usize; 2] {
        match self {
            Self::Naive => [16, 16 * QUAD],
            Self::Register { rows, quads, width, height } => [rows * height, QUAD * quads * width],
            Self::Staged { side, .. } => [side; 2],
            Self::Cooperative { block, .. } => [block.rows, block.cols],
        }
    }

    /// Whether it reads 16-bit operands 16 bytes at a time, where they lie so.
    pub fn reads_pairs(self) -> bool {
        matches!(self, Self::Cooperative { .. })
    }

    /// Its workgroup memory, in the form that takes most.
    pub fn workgroup_bytes(self, operands: Dtype) -> usize {
        match self {
            Self::Naive | Self::Register { .. } => 0,
            Self::Staged { buffers, .. } => buffers * 2 * 2048 * 4,
            Self::Cooperative { tile, block, .. } => {
                let slices = (block.rows + block.cols) * (2 * tile + 8) * operands.bytes();
                block.buffers * slices + block.subgroups * tile * tile * 4
            }
        }
    }

    /// A launch of its shader with its tile sizes, to which nothing is bound yet.
    pub(super) fn shader(self, operands: Dtype) -> Launch {
        let family = |shader, name| Launch::new(shader).choice("family", name);
        match self {
            Self::Naive => family(NAIVE, "naive").in_short_words(),
            Self::Register { rows, quads, width, height } => family(REGISTER, "register")
                .constant("rows", rows)
                .constant("quads", quads)
                .constant("width", width)
                .constant("height", height),
            Self::Staged { side, buffers } => {
                family(STAGED, "staged").constant("side", side).constant("buffers", buffers)
            }
            Self::Cooperative { tile, subgroup, block, transposes } => {
                family(COOPERATIVE, "cooperative")
                    .in_short_words()
                    .checking_subgroup_size()
                    .choice("operands", operands.name())
                    .constant("tile", tile)
                    .constant("subgroup", subgroup)
                    .constant("rows", block.rows)
                    .constant("cols", block.cols)
                    .constant("subgroups", block.subgroups)
                    .constant("invocations", block.subgroups * subgroup)
                    .constant("buffers", block.buffers)
                    .constant("transposes", usize::from(transposes))
            }
        }
    }
}

impl fmt::Display for MatmulVariant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let doubled = |buffers| if buffers == 2 { ", doubled" } else { "" };
        match *self {
            Self::Naive => write!(f, "naive"),
            Self::Register { rows, quads, width, height } => {
                write!(f, "register {rows}x{} in {width}x{height}", quads * QUAD)
            }
            Self::Staged { side, buffers } => write!(f, "staged {side}x{side}{}", doubled(buffers)),
            Self::Cooperative { tile, subgroup, block, transposes } => {
                let WorkgroupBlock { rows, cols, subgroups, buffers } = block;
                write!(f, "cooperative {tile}, {rows}x{cols} in {subgroups}x{subgroup}")?;
                write!(f, "{}{}", doubled(buffers), if transposes { ", transposing" } else { "" })
            }
        }
    }
}
