//! Which variant a device uses for which work: the fastest that gives the right answer there.

mod case;
mod choice;
mod demand;
mod mode;
mod operation;
mod rankings;
mod shape;

pub use case::Case;
pub use choice::Choice;
pub use demand::Demand;
pub use mode::KernelMode;
pub use operation::{Operation, Variant};
pub use rankings::Tuning;
pub use shape::{WorkShape, WorkSize};
