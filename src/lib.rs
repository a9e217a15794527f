//! Motley.
mod error;
mod folders;
mod gpu;
mod ids;
mod kernels;
mod units;
