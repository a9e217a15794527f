//! The ways to make the delta rule's many small products.

use super::MatmulVariant;
use crate::gpu::{DeviceKind, Dtype, Launch, Shader};
use crate::kernels::shader_files::shader;

const REGISTER: Shader = shader!("delta_product_register" after "delta_product_common");
const COOPERATIVE: Shader =
    shader!("delta_product_cooperative" after "delta_product_common", "cooperative_common");

/// A shader and its tile sizes. Each shader's header explains the fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DeltaVariant {
    Register { rows: usize, cols: usize },
    Cooperative { tile: usize, subgroup: usize },
}

impl DeltaVariant {
    /// The variant for a device of this `kind` whose large products take `variant`. So the delta
    /// rule needs no ranking of its own, and is on tensor cores whenever those products are.
    pub fn beside(variant: MatmulVariant, kind: DeviceKind) -> Self {
        match variant {
            MatmulVariant::Cooperative { tile, subgroup, .. } => {
                Self::Cooperative { tile, subgroup }
            }
            _ if kind == DeviceKind::Software => Self::Register { rows: 8, cols: 32 },
            _ => Self::Register { rows: 64, cols: 64 },
        }
    }

    /// The rows and columns of the output that one workgroup makes.
    pub fn group_tile(self) -> [usize; 2] {
        match self {
            Self::Register { rows, cols } => [rows, cols],
            Self::Cooperative { tile, .. } => [4 * tile; 2],
        }
    }

    /// A launch of its shader with its tile sizes, to which nothing is bound yet.
    pub fn shader(self, operands: Dtype) -> Launch {
        let launch = match self {
            Self::Register { .. } => Launch::new(REGISTER).choice("family", "register"),
            Self::Cooperative { tile, subgroup } => Launch::new(COOPERATIVE)
                .choice("family", "cooperative")
                .in_short_words()
                .checking_subgroup_size()
                .choice("operands", operands.name())
                .constant("tile", tile)
                .constant("subgroup", subgroup)
                .constant("invocations", 4 * subgroup)
                .constant("paired", 0),
        };
        let [rows, cols] = self.group_tile();
        launch.constant("rows", rows).constant("cols", cols)
    }
}
