//! One typed launcher for each shader.
//!
//! In comments, T is the number of tokens in a microbatch, whose examples lie end to end, and C is
//! a model's width. Launchers split their work to fit the device's limits, so callers never see
//! those.
//!
//! A launcher is a method of [`Kernels`]. Where an operation has several [`variants`], it asks the
//! device's [`tuning`] which to use. The [`tuner`] ranks the variants by timing the launchers, and
//! [`checks`] compares their results with the CPU.

mod attention;
mod attention_spec;
mod axis;
pub mod bench;
mod checks;
mod context;
mod convolution;
mod cut;
mod delta;
pub mod doctor;
mod dropout;
mod elementwise;
mod embedding;
mod encoded;
mod fetch;
mod gate;
mod grouped;
mod head;
mod heads;
pub mod inventory;
mod label;
mod matmul;
mod matvec;
mod norm;
mod optimizer;
mod packed;
mod rotary;
mod routing;
mod rows;
mod scales;
mod self_test;
mod shader_files;
mod sizes;
#[cfg(test)]
pub mod testing;
mod tokens;
mod tuner;
mod tuning;
mod variants;
mod weight_values;

pub use attention::KvCache;
pub use attention_spec::Attention;
pub use axis::Axis;
pub use context::{Kernels, TextLimits};
pub use convolution::{Convolution, MOST_TAPS};
pub use cut::packed_cut_cols;
pub use delta::{DeltaHeads, DeltaRule};
pub use dropout::{Dropout, module_key};
pub use elementwise::{Activation, Function};
pub use encoded::aligned_rows;
pub use gate::Gate;
pub use grouped::{Grouping, decoded_together};
pub use head::{BLOCK_IDS, Head, HeadBlocks, WeightRows, losses_of_examples, total_loss};
pub use heads::Heads;
pub use label::KernelLabel;
pub use matmul::Addend;
pub use matvec::Fusion;
pub use norm::{Gain, Norm};
pub use optimizer::{Moments, UpdateFactors, UpdateTarget};
pub use packed::Packed;
pub use rotary::{Angles, Rotary};
pub use routing::{ExpertTally, ExpertUse, Router, Routing};
pub use scales::{
    Magnitudes, PassCursor, Position, Scales, Site, Sites, note_magnitude, suitable_exponent,
};
pub use tokens::Tokens;
pub use tuner::Tuner;
pub use tuning::{Choice, KernelMode, Tuning};
pub use variants::{MOST_ADDENDS, MatmulOrder, Stacking};
pub use weight_values::{WeightValues, rows_decoded_for_sampling};
