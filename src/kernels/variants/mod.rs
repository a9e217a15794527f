//! The shaders that can do the same work in different ways, with their tile sizes and what each
//! asks of a device. This describes launches, and runs none.

mod attention;
mod delta;
mod groups;
mod matmul;
mod order;
mod product;
mod team;

pub use attention::{ATTENTION_SHADERS, AttentionForm, AttentionPass, AttentionVariant};
pub use delta::DeltaVariant;
pub use groups::{Groups, Stacking};
#[cfg(test)]
pub use matmul::WorkgroupBlock;
pub use matmul::{MATMUL_SHADERS, MatmulVariant};
pub use order::MatmulOrder;
pub use product::{MOST_ADDENDS, MatmulForm, Product, Split};
pub use team::Team;
