//! The ways to multiply matrices. No one of them is fastest on all devices.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{MOST_ADDENDS, Product};
use crate::gpu::{DeviceKind, Dtype, Launch, Limits, QUAD, Shader, Tensor};
use crate::kernels::shader;

const NAIVE: Shader = shader!("matmul_naive" after "matmul_common");
const REGISTER: Shader = shader!("matmul_register" after "matmul_common");
const STAGED: Shader = shader!("matmul_staged" after "matmul_common");
const COOPERATIVE: Shader = shader!("matmul_cooperative" after "matmul_common");
pub const SHADERS: [Shader; 3] = [REGISTER, STAGED, COOPERATIVE];

const ADDEND_NAMES: [&str; MOST_ADDENDS] = ["addend0", "addend1"];

/// A shader and its tile sizes. Each shader's header explains the fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "family", rename_all = "lowercase")]
pub enum Variant {
    Naive,
    Register { rows: usize, quads: usize, width: usize, height: usize },
    Staged { side: usize, buffers: usize },
    Cooperative { tile: usize, each: usize, buffers: usize, subgroup: usize },
}

impl Variant {
    /// Quick to compile and fair everywhere.
    pub const PLAIN: Self = Self::Register { rows: 8, quads: 1, width: 8, height: 8 };

    /// The variants that a device may be able to run, the likeliest winners on its kind first.
    pub fn candidates(kind: DeviceKind, limits: &Limits, operands: Dtype) -> Vec<Self> {
        let for_cpus = [(32, 2, 8), (16, 4, 8), (32, 1, 16), (16, 1, 16)]
            .map(|(rows, quads, width)| Self::Register { rows, quads, width, height: 1 });
        let mut for_gpus = Vec::new();
        for (each, buffers) in [(4, 2), (4, 1), (2, 2)] {
            for shape in limits.cooperative.iter().filter(|shape| shape.operands == operands) {
                let tile = shape.tile as usize;
                let variant = |subgroup| Self::Cooperative { tile, each, buffers, subgroup };
                for_gpus.extend(limits.likely_subgroups().into_iter().map(variant));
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
            Self::Cooperative { tile, each, .. } => [2 * each * tile; 2],
        }
    }

    /// Whether it reads 16-bit operands 16 bytes at a time, where they lie so.
    pub fn reads_pairs(self) -> bool {
        matches!(self, Self::Cooperative { .. })
    }

    pub fn workgroup_bytes(self, operands: Dtype) -> usize {
        match self {
            Self::Naive | Self::Register { .. } => 0,
            Self::Staged { buffers, .. } => buffers * 2 * 2048 * 4,
            Self::Cooperative { tile, each, buffers, .. } => {
                let slice = (2 * each * tile) * (2 * tile + 8) * operands.bytes();
                buffers * 2 * slice + 4 * tile * tile * 4
            }
        }
    }

    pub fn launch(self, product: &Product) -> Launch {
        self.launch_onto(product, product.c.clone())
    }

    /// `c` is the product's own, or room for all parts of one that is split.
    pub fn launch_onto(self, product: &Product, c: Tensor) -> Launch {
        let (form, [m, n, k], [rows, cols]) =
            (product.form(self), product.sizes(), self.group_tile());
        let terms = product.split.map_or(k, |split| split.terms);
        let read = if form.paired { Launch::read_pairs } else { Launch::read };
        let mut launch = self.shader(product.a.dtype());
        for (name, operand) in [("a", &product.a), ("b", &product.b)] {
            launch = read(launch, name, operand.clone());
        }
        for (name, addend) in ADDEND_NAMES.into_iter().zip(&product.addends) {
            launch = launch.read(name, addend.clone());
        }
        launch
            .choice("order", form.order.name())
            .constant("accumulate", usize::from(form.accumulate && !form.split))
            .constant("split", usize::from(form.split))
            .constant("paired", usize::from(form.paired))
            .write("c", c)
            .uint("m", m)
            .uint("n", n)
            .uint("k", k)
            .uint("terms", terms)
            .groups([n.div_ceil(cols), m.div_ceil(rows), k.div_ceil(terms)])
            .flops(2 * m * n * k)
    }

    fn shader(self, operands: Dtype) -> Launch {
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
            Self::Cooperative { tile, each, buffers, subgroup } => {
                family(COOPERATIVE, "cooperative")
                    .choice("operands", operands.name())
                    .constant("tile", tile)
                    .constant("each", each)
                    .constant("buffers", buffers)
                    .constant("subgroup", subgroup)
            }
        }
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let doubled = |buffers| if buffers == 2 { ", doubled" } else { "" };
        match *self {
            Self::Naive => write!(f, "naive"),
            Self::Register { rows, quads, width, height } => {
                write!(f, "register {rows}x{} in {width}x{height}", quads * QUAD)
            }
            Self::Staged { side, buffers } => write!(f, "staged {side}x{side}{}", doubled(buffers)),
            Self::Cooperative { tile, each, buffers, subgroup } => {
                write!(f, "cooperative {tile}, {each}x{each} in {subgroup}{}", doubled(buffers))
            }
        }
    }
}
