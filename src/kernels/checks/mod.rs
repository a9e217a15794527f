//! A plain CPU version of every kernel, and the comparison with it. The tests, `motley doctor` and
//! the tuner all use these. An error says what disagreed.

pub mod attention;
mod case;
pub mod convolution;
pub mod cut;
pub mod delta;
mod delta_products;
pub mod dropout;
pub mod elementwise;
pub mod embedding;
#[cfg(test)]
mod emulated;
pub mod encoded;
pub mod gate;
pub mod grouped;
pub mod head;
pub mod matmul;
mod matrix;
pub mod norm;
pub mod optimizer;
pub mod rotary;
pub mod routing;
pub mod sampling;
mod stress;

#[cfg(test)]
pub use matrix::take_overflow;
