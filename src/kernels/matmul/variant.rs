//! The ways to multiply matrices. No one of them is fastest on all devices.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Product;
use crate::gpu::{Dtype, Launch, Limits, QUAD, Shader};
use crate::kernels::shader;

const NAIVE: Shader = shader!("matmul_naive" after "matmul_common");
const REGISTER: Shader = shader!("matmul_register" after "matmul_common");
const STAGED: Shader = shader!("matmul_staged" after "matmul_common");
const COOPERATIVE: Shader = shader!("matmul_cooperative" after "matmul_common");
pub const SHADERS: [Shader; 4] = [NAIVE, REGISTER, STAGED, COOPERATIVE];

/// A shader and its tile sizes. Each shader's header explains the fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "family", rename_all = "lowercase")]
pub enum Variant {
    Naive,
    Register { rows: usize, quads: usize, width: usize, height: usize },
    Staged { side: usize },
    Cooperative { tile: usize, each: usize, subgroup: usize },
}

impl Variant {
    /// Quick to compile and fair everywhere.
    pub const PLAIN: Self = Self::Register { rows: 8, quads: 1, width: 8, height: 8 };

    /// The variants that a device with these limits may be able to run.
    pub fn candidates(limits: &Limits, operands: Dtype) -> Vec<Self> {
        let mut all = vec![
            Self::PLAIN,
            Self::Register { rows: 16, quads: 1, width: 16, height: 1 },
            Self::Register { rows: 32, quads: 1, width: 16, height: 1 },
            Self::Staged { side: 64 },
            Self::Staged { side: 128 },
        ];
        let subgroups =
            [8, 16, 32, 64].into_iter().filter(|size| limits.subgroup_sizes.contains(size));
        for subgroup in subgroups.map(|size| size as usize) {
            for shape in limits.cooperative.iter().filter(|shape| shape.operands == operands) {
                let tile = shape.tile as usize;
                all.extend([2, 4].map(|each| Self::Cooperative { tile, each, subgroup }));
            }
        }
        all.retain(|variant| variant.workgroup_bytes(operands) <= limits.workgroup_memory_bytes);
        all
    }

    /// The rows and columns of the output that one workgroup makes.
    pub(super) fn group_tile(self) -> [usize; 2] {
        match self {
            Self::Naive => [16, 16 * QUAD],
            Self::Register { rows, quads, width, height } => [rows * height, quads * QUAD * width],
            Self::Staged { side } => [side; 2],
            Self::Cooperative { tile, each, .. } => [2 * each * tile; 2],
        }
    }

    fn workgroup_bytes(self, operands: Dtype) -> usize {
        match self {
            Self::Naive | Self::Register { .. } => 0,
            Self::Staged { .. } => 2 * 2048 * 4,
            Self::Cooperative { tile, each, .. } => {
                2 * (2 * each * tile) * (2 * tile + 8) * operands.bytes() + 4 * tile * tile * 4
            }
        }
    }

    pub(super) fn launch(self, product: &Product) -> Launch {
        let family = |shader, name| Launch::new(shader).choice("family", name);
        let launch = match self {
            Self::Naive => family(NAIVE, "naive"),
            Self::Register { rows, quads, width, height } => family(REGISTER, "register")
                .constant("rows", rows)
                .constant("quads", quads)
                .constant("width", width)
                .constant("height", height),
            Self::Staged { side } => family(STAGED, "staged").constant("side", side),
            Self::Cooperative { tile, each, subgroup } => family(COOPERATIVE, "cooperative")
                .choice("operands", product.a.dtype().name())
                .constant("tile", tile)
                .constant("each", each)
                .constant("subgroup", subgroup),
        };
        let ([m, n, k], [rows, cols]) = (product.sizes(), self.group_tile());
        launch
            .choice("order", product.order.name())
            .constant("accumulate", usize::from(product.accumulate))
            .read("a", product.a.clone())
            .read("b", product.b.clone())
            .read_some("residual", product.residual.clone())
            .write("c", product.c.clone())
            .uint("m", m)
            .uint("n", n)
            .uint("k", k)
            .groups([n.div_ceil(cols), m.div_ceil(rows), 1])
            .flops(2 * m * n * k)
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Naive => write!(f, "naive"),
            Self::Register { rows, quads, width, height } => {
                write!(f, "register {rows}x{} in {width}x{height}", quads * QUAD)
            }
            Self::Staged { side } => write!(f, "staged {side}x{side}"),
            Self::Cooperative { tile, each, subgroup } => {
                write!(f, "cooperative {tile}, {each}x{each} in {subgroup}")
            }
        }
    }
}
