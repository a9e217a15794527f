//! One tensor in a model's files, read in ranges and in transformers' order of rows.

use std::ops::Range;
use std::path::Path;

use super::dtype::{from_safetensors, to_safetensors};
use super::nf4::Nf4Matrix;
use super::shard::ShardEntry;
use super::weight_file::Region;
use crate::error::{Error, Result};
use crate::quant::Format;

#[derive(Clone, Debug)]
pub struct StoredTensor {
    pub shape: Vec<usize>,
    layout: Layout,
}

#[derive(Clone, Debug)]
enum Layout {
    Plain {
        format: Format,
        bytes: Region,
    },
    /// The rows of each head are in the order of [`interleaved_row`].
    Interleaved {
        format: Format,
        bytes: Region,
        head_dim: usize,
    },
    Nf4(Nf4Matrix),
    /// A shorter matrix, and then rows of zeros.
    Lengthened(Box<StoredTensor>),
    /// It is refused only if the model needs it, since it may be a buffer that is ignored.
    Unreadable {
        dtype: safetensors::Dtype,
        bytes: Region,
    },
}

/// Where a row of transformers' queries or keys lies in a Llama's GGUF file. transformers rotates
/// each channel with the one half a head away, and llama.cpp with its neighbour.
pub fn interleaved_row(row: usize, head_dim: usize) -> usize {
    let channel = row % head_dim;
    let half = head_dim / 2;
    row - channel + 2 * (channel % half) + channel / half
}

impl From<ShardEntry> for StoredTensor {
    fn from(ShardEntry { dtype, shape, bytes }: ShardEntry) -> Self {
        match from_safetensors(dtype) {
            Some(dtype) => Self::new(shape, Format::Float(dtype), bytes),
            None => Self { shape, layout: Layout::Unreadable { dtype, bytes } },
        }
    }
}

impl From<Nf4Matrix> for StoredTensor {
    fn from(matrix: Nf4Matrix) -> Self {
        Self { shape: matrix.shape.clone(), layout: Layout::Nf4(matrix) }
    }
}

impl StoredTensor {
    pub fn new(shape: Vec<usize>, format: Format, bytes: Region) -> Self {
        Self { shape, layout: Layout::Plain { format, bytes } }
    }

    /// A tensor of whole heads, whose rows are whole blocks in the order of [`interleaved_row`].
    pub fn interleaved(shape: Vec<usize>, format: Format, bytes: Region, head_dim: usize) -> Self {
        Self { shape, layout: Layout::Interleaved { format, bytes, head_dim } }
    }

    /// This matrix with `rows` rows, of which the new ones are zeros.
    pub fn lengthened(self, rows: usize) -> Self {
        Self { shape: vec![rows, self.shape[1]], layout: Layout::Lengthened(Box::new(self)) }
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn path(&self) -> &Path {
        match &self.layout {
            Layout::Plain { bytes, .. }
            | Layout::Interleaved { bytes, .. }
            | Layout::Unreadable { bytes, .. }
            | Layout::Nf4(Nf4Matrix { codes: bytes, .. }) => bytes.path(),
            Layout::Lengthened(shorter) => shorter.path(),
        }
    }

    /// Its type and its bytes, if a safetensors file can take them as they are.
    pub fn raw(&self) -> Option<(safetensors::Dtype, &Region)> {
        match &self.layout {
            Layout::Plain { format: Format::Float(dtype), bytes } => {
                Some((to_safetensors(*dtype), bytes))
            }
            Layout::Unreadable { dtype, bytes } => Some((*dtype, bytes)),
            _ => None,
        }
    }

    /// `name` is for messages.
    pub fn format(&self, name: &str) -> Result<Format> {
        match self.layout {
            Layout::Plain { format, .. } | Layout::Interleaved { format, .. } => Ok(format),
            Layout::Nf4(_) => Ok(Format::Nf4),
            Layout::Lengthened(ref shorter) => shorter.format(name),
            Layout::Unreadable { dtype, .. } => Err(Error::input(format!(
                "{}: {name} is stored as {dtype}; use a model in f32, f16, bf16 or NF4",
                self.path().display()
            ))),
        }
    }

    /// The blocks that hold `numbers`, all finite. The range must start at a block.
    pub fn read_blocks(&self, name: &str, numbers: Range<usize>) -> Result<Vec<u8>> {
        let format = self.format(name)?;
        let numbers = numbers.start..numbers.end.min(self.count());
        if numbers.is_empty() {
            return Ok(Vec::new());
        }
        let wanted = format.byte_range(&numbers);
        let blocks = match &self.layout {
            Layout::Plain { bytes, .. } | Layout::Unreadable { bytes, .. } => bytes.read(wanted)?,
            Layout::Interleaved { bytes, head_dim, .. } => {
                let row_bytes = bytes.byte_count() / self.shape[0];
                let within_row = |row: usize| {
                    let start = row * row_bytes;
                    let stored = interleaved_row(row, *head_dim) * row_bytes;
                    let end = row_bytes.min(wanted.end - start);
                    stored + wanted.start.saturating_sub(start)..stored + end
                };
                let rows = wanted.start / row_bytes..wanted.end.div_ceil(row_bytes);
                bytes.gather(&rows.map(within_row).collect::<Vec<_>>())?
            }
            Layout::Nf4(matrix) => matrix.read(numbers.clone())?,
            Layout::Lengthened(shorter) => {
                let mut blocks = shorter.read_blocks(name, numbers)?;
                // In every format, a block of zero bytes has a scale of zero.
                blocks.resize(wanted.len(), 0);
                return Ok(blocks);
            }
        };
        let Some(block) = format.first_damaged_block(&blocks) else { return Ok(blocks) };
        Err(Error::input(format!(
            "{}: element {} of {name} is {}; the file is damaged, or comes from a run that diverged",
            self.path().display(),
            numbers.start + block * format.block_len(),
            format.decode(&blocks[block * format.block_bytes()..][..format.block_bytes()])[0]
        )))
    }
}
