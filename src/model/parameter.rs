//! A parameter's shape, in files and on a device.

use std::ops::Range;

use crate::error::{Error, Result};
use crate::gpu::Dtype;
use crate::kernels::Axis;
use crate::quant::Format;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Matrix,
    /// A vector that starts from ones.
    Gain,
    /// A vector that starts from zeros.
    Bias,
}

/// One or more named tensors, which a device holds as one matrix, one above the other, or
/// as one vector, end to end.
#[derive(Clone, Debug)]
pub struct ParameterSpec {
    pub role: Role,
    /// The number of columns, which is 1 for a vector.
    pub cols: Axis,
    pub frozen: bool,
    /// Whether files hold a matrix as `[cols, rows]`, as GPT-2's do.
    pub transposed: bool,
    /// The standard deviation of a matrix's random initial values.
    pub init_std: f32,
    /// If this is set, a vector starts from the logarithms of numbers drawn evenly between these two.
    pub log_of_uniform: Option<[f32; 2]>,
    /// A row that starts from zeros: that of the padding token.
    pub zero_row: Option<usize>,
    /// Whether it is an embedding or a head, with a row for each token or position.
    pub is_table: bool,
    /// Whether it is a matrix of a convolution's taps, with a row for each channel. Files hold that as
    /// `[rows, 1, cols]`, and a device always in f32.
    pub is_filter: bool,
    /// How many experts' matrices it stacks, if it is that of a layer's experts.
    pub experts: Option<usize>,
    /// The format of each of its tensors, if a device keeps it encoded while it is not trained.
    pub formats: Option<Vec<Format>>,
    parts: Vec<StackedTensor>,
}

/// One of the named tensors that make up a parameter.
#[derive(Clone, Debug)]
struct StackedTensor {
    name: String,
    rows: Axis,
}

impl ParameterSpec {
    pub fn new(role: Role, parts: Vec<(String, Axis)>, cols: Axis) -> Self {
        let parts = parts.into_iter().map(|(name, rows)| StackedTensor { name, rows }).collect();
        Self {
            role,
            cols,
            frozen: false,
            transposed: false,
            init_std: 0.02,
            log_of_uniform: None,
            zero_row: None,
            is_table: false,
            is_filter: false,
            experts: None,
            formats: None,
            parts,
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.parts.iter().map(|part| part.name.as_str())
    }

    /// The names of its tensors in one string, for messages.
    pub fn name(&self) -> String {
        self.names().collect::<Vec<_>>().join(" + ")
    }

    /// The name and the rows of each of its tensors, from the top.
    pub fn parts(&self) -> impl Iterator<Item = (&str, Axis)> {
        self.parts.iter().map(|part| (part.name.as_str(), part.rows))
    }

    pub fn rows(&self) -> Axis {
        self.stacked_rows().unwrap_or(0.into())
    }

    fn stacked_rows(&self) -> Option<Axis> {
        let mut axes = self.parts.iter().map(|part| part.rows);
        let first = axes.next()?;
        axes.try_fold(first, Axis::then)
    }

    pub fn check(&self) -> Result<()> {
        match self.rows().size() * self.cols.size() {
            0 => Err(Error::input(format!(
                "the parameter {} is empty, or stacks parts that are neither equal nor heads of \
                 one size",
                self.name()
            ))),
            _ => Ok(()),
        }
    }

    pub fn tensors(&self) -> impl Iterator<Item = (String, Vec<usize>)> {
        self.parts.iter().map(|StackedTensor { name, rows }| match self.role {
            Role::Matrix if self.is_filter => {
                (name.clone(), vec![rows.size(), 1, self.cols.size()])
            }
            Role::Matrix if self.transposed => (name.clone(), vec![self.cols.size(), rows.size()]),
            Role::Matrix => (name.clone(), vec![rows.size(), self.cols.size()]),
            Role::Gain | Role::Bias => (name.clone(), vec![rows.size()]),
        })
    }

    /// Its rows and columns on a device.
    pub fn stored_shape(&self) -> [usize; 2] {
        match self.role {
            Role::Matrix => [self.rows().stored(), self.cols.stored()],
            Role::Gain | Role::Bias => [1, self.rows().stored()],
        }
    }

    /// How many numbers a device stores for each row.
    pub(super) fn stride(&self) -> usize {
        if self.role == Role::Matrix { self.cols.stored() } else { 1 }
    }

    /// How many numbers a device stores.
    pub fn stored_len(&self) -> usize {
        self.stored_shape().iter().product()
    }

    /// Whether matrix products read it.
    pub fn is_operand(&self) -> bool {
        self.role == Role::Matrix && !self.is_filter
    }

    pub fn working_dtype(&self, operands: Dtype) -> Dtype {
        if self.is_operand() { operands } else { Dtype::F32 }
    }

    /// The stored numbers that belong to the tensor `name`, padding included.
    pub fn stored_range(&self, name: &str) -> Range<usize> {
        let width = self.stride();
        let mut start = 0;
        for StackedTensor { name: own, rows } in &self.parts {
            let end = start + rows.stored() * width;
            if own == name {
                return start..end;
            }
            start = end;
        }
        panic!("{name} is no part of {}", self.name())
    }
}

/// Transposes a row-major matrix that has `rows` rows.
pub fn transpose(values: &[f32], rows: usize) -> Vec<f32> {
    let cols = values.len() / rows;
    (0..cols).flat_map(|col| values[col..].iter().step_by(cols).copied()).collect()
}
