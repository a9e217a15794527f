//! The stored state of a run. It is keyed by tensor name, never by rank, so it opens on any layout.
//!
//! ```text
//! checkpoints/step-00000040/
//!     model/ or adapter/     master weights in f32: a folder that transformers or PEFT loads
//!     first/, second/        Adam's moments, under the same names
//!     reference.bin          for preference pairs, their log-probabilities under the starting model
//!     manifest.json          counters, what the run is, its plan, and every file's hash
//! ```

mod contents;
mod limits;
mod manifest;
mod progress;
mod reader;
mod references;
mod retention;
pub mod run_id;
mod scales;
mod state;
mod store;
#[cfg(test)]
mod tests;
mod writer;

pub use limits::SaveLimits;
pub use manifest::{Counters, Identity, RunInfo};
pub use reader::{Checkpoint, weights_folder};
pub use references::References;
pub use retention::{Milestones, Retention};
pub use scales::{load_scales, store_scales};
pub use state::{
    FragmentSource, Quantity, SavedFragment, Selection, Snapshot, TrainedState, overlaps,
};
pub use store::{DamagedCheckpoint, Store};
pub use writer::Writer;
