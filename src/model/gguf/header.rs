//! The start of a GGUF file: its metadata, and where each tensor lies.
//!
//! The file is `GGUF`, a version, the numbers of tensors and of keys, the keys with their values,
//! an entry for each tensor, padding, and the tensors' data. All numbers are little-endian.

use std::io::{self, BufReader, Read};

use super::metadata::{Metadata, Value};
use crate::error::{Error, Result};
use crate::gpu::Dtype;
use crate::model::hf::GGUF_MAGIC;
use crate::quant::Format;

pub const VERSION: u32 = 3;
/// Where tensors start, unless `general.alignment` says otherwise.
pub const ALIGNMENT: usize = 32;

// These limits are several times what any real model needs. They bound the time and the memory that
// a damaged file can take.
const MAX_HEADER_BYTES: u64 = 64 << 20;
const MAX_ENTRIES: u64 = 1 << 16;
const MAX_LISTED_VALUES: u64 = 1 << 22;
const MAX_DIMENSIONS: u32 = 4;

/// The numbers that stand for the types of values.
pub mod value_type {
    pub const U8: u32 = 0;
    pub const I8: u32 = 1;
    pub const U16: u32 = 2;
    pub const I16: u32 = 3;
    pub const U32: u32 = 4;
    pub const I32: u32 = 5;
    pub const F32: u32 = 6;
    pub const BOOL: u32 = 7;
    pub const TEXT: u32 = 8;
    pub const LIST: u32 = 9;
    pub const U64: u32 = 10;
    pub const I64: u32 = 11;
    pub const F64: u32 = 12;
}

/// The numbers that stand for the types of tensors.
pub const TENSOR_TYPES: [(u32, Format); 9] = [
    (0, Format::Float(Dtype::F32)),
    (1, Format::Float(Dtype::F16)),
    (30, Format::Float(Dtype::Bf16)),
    (2, Format::Q4_0),
    (6, Format::Q5_0),
    (8, Format::Q8_0),
    (12, Format::Q4K),
    (13, Format::Q5K),
    (14, Format::Q6K),
];

#[rustfmt::skip]
const REFUSED_TYPES: [(u32, &str); 25] = [
    (3, "Q4_1"), (7, "Q5_1"), (9, "Q8_1"), (10, "Q2_K"), (11, "Q3_K"), (15, "Q8_K"),
    (16, "IQ2_XXS"), (17, "IQ2_XS"), (18, "IQ3_XXS"), (19, "IQ1_S"), (20, "IQ4_NL"), (21, "IQ3_S"),
    (22, "IQ2_S"), (23, "IQ4_XS"), (24, "I8"), (25, "I16"), (26, "I32"), (27, "I64"), (28, "F64"),
    (29, "IQ1_M"), (34, "TQ1_0"), (35, "TQ2_0"), (39, "MXFP4"), (40, "NVFP4"), (41, "Q1_0"),
];

pub struct Header {
    pub metadata: Metadata,
    pub tensors: Vec<TensorEntry>,
}

/// A tensor that lies within its file, and whose rows are whole blocks.
pub struct TensorEntry {
    pub name: String,
    /// The outermost size first, which is the reverse of the file's order.
    pub shape: Vec<usize>,
    pub format: Format,
    /// Its first byte in the file.
    pub start: u64,
    pub byte_count: usize,
}

impl Header {
    /// Reads the start of a file of `size` bytes. Errors do not name the file.
    pub fn read(file: impl Read, size: u64) -> Result<Self> {
        let mut parser = Parser { input: BufReader::new(file), position: 0, size, listed: 0 };
        parser.magic_and_version()?;
        let tensor_count = parser.entry_count("tensors")?;
        let mut metadata = Metadata::default();
        for _ in 0..parser.entry_count("keys")? {
            let key = parser.name()?;
            let kind = parser.u32()?;
            if metadata.0.insert(key.clone(), parser.value(kind)?).is_some() {
                return Err(damaged(&format!("it has the key {key:.200} twice")));
            }
        }
        let mut tensors = (0..tensor_count).map(|_| parser.tensor()).collect::<Result<Vec<_>>>()?;

        let alignment = metadata.count("general.alignment")?.unwrap_or(ALIGNMENT);
        if !alignment.is_power_of_two() {
            return Err(metadata.invalid("general.alignment", "must be a power of two"));
        }
        let data_start = parser.position.next_multiple_of(alignment as u64);
        tensors.sort_by_key(|tensor| tensor.start);
        let mut end = data_start;
        for tensor in &mut tensors {
            tensor.start = tensor.start.saturating_add(data_start);
            if tensor.start < end {
                return Err(damaged(&format!("{:.200} overlaps another tensor", tensor.name)));
            }
            end = tensor.start.saturating_add(tensor.byte_count as u64);
            if end > size {
                return Err(parser.cut_short());
            }
        }
        Ok(Self { metadata, tensors })
    }
}

struct Parser<R> {
    input: BufReader<R>,
    position: u64,
    size: u64,
    /// How many values all lists so far have.
    listed: u64,
}

impl<R: Read> Parser<R> {
    fn magic_and_version(&mut self) -> Result<()> {
        if self.bytes()? != GGUF_MAGIC {
            return Err(damaged("it is not a GGUF file"));
        }
        match self.u32()? {
            2..=VERSION => Ok(()),
            other if (1..=VERSION).contains(&other.swap_bytes()) => {
                Err(Error::input("it is big-endian; convert it with gguf-convert-endian"))
            }
            other => Err(Error::input(format!(
                "it is in version {other} of GGUF, and Motley reads only 2 and {VERSION}"
            ))),
        }
    }

    fn entry_count(&mut self, what: &str) -> Result<u64> {
        match self.u64()? {
            count @ ..=MAX_ENTRIES => Ok(count),
            count => Err(damaged(&format!("its header claims {count} {what}"))),
        }
    }

    fn value(&mut self, kind: u32) -> Result<Value> {
        use value_type::*;
        Ok(match kind {
            U8 => Value::Integer(u8::from_le_bytes(self.bytes()?).into()),
            I8 => Value::Integer(i8::from_le_bytes(self.bytes()?).into()),
            U16 => Value::Integer(u16::from_le_bytes(self.bytes()?).into()),
            I16 => Value::Integer(i16::from_le_bytes(self.bytes()?).into()),
            U32 => Value::Integer(self.u32()?.into()),
            I32 => Value::Integer(i32::from_le_bytes(self.bytes()?).into()),
            U64 => self.u64()?.try_into().map_or(Value::Unreadable, Value::Integer),
            I64 => Value::Integer(i64::from_le_bytes(self.bytes()?)),
            F32 => Value::Float(f32::from_le_bytes(self.bytes()?)),
            F64 => Value::Float(f64::from_le_bytes(self.bytes()?) as f32),
            BOOL => Value::Bool(self.bytes()? != [0]),
            TEXT => self.text()?.map_or(Value::Unreadable, Value::Text),
            LIST => Value::List(self.list()?),
            _ => {
                return Err(damaged(&format!("its header has a value of the unknown type {kind}")));
            }
        })
    }

    fn list(&mut self) -> Result<Vec<Value>> {
        let kind = self.u32()?;
        let count = self.u64()?;
        self.listed = self.listed.saturating_add(count);
        if kind == value_type::LIST {
            return Err(damaged("its header has a list of lists"));
        }
        if self.listed > MAX_LISTED_VALUES {
            return Err(damaged(&format!("its header claims a list of {count} values")));
        }
        (0..count).map(|_| self.value(kind)).collect()
    }

    /// The entry's `start` counts from the start of the data.
    fn tensor(&mut self) -> Result<TensorEntry> {
        let name = self.name()?;
        let impossible = || damaged(&format!("{name:.200} has an impossible shape"));
        let dimensions = self.u32()?;
        if !(1..=MAX_DIMENSIONS).contains(&dimensions) {
            return Err(impossible());
        }
        let size = |_| usize::try_from(self.u64()?).map_err(|_| impossible());
        let mut shape = (0..dimensions).map(size).collect::<Result<Vec<_>>>()?;
        let format = format_of(&name, self.u32()?)?;
        let start = self.u64()?;

        let has_whole_blocks = shape[0].is_multiple_of(format.block_len());
        let count = shape.iter().try_fold(1, |count: usize, &size| count.checked_mul(size));
        let count = count.filter(|count| has_whole_blocks && (1..usize::MAX / 8).contains(count));
        let byte_count = format.bytes(count.ok_or_else(impossible)?);
        shape.reverse();
        Ok(TensorEntry { name, shape, format, start, byte_count })
    }

    fn name(&mut self) -> Result<String> {
        self.text()?.ok_or_else(|| damaged("its header has a name that is not UTF-8"))
    }

    /// None if it is not UTF-8.
    fn text(&mut self) -> Result<Option<String>> {
        let len = self.u64()?;
        self.advance(len)?;
        let mut bytes = vec![0; len as usize];
        self.input.read_exact(&mut bytes).map_err(unreadable)?;
        Ok(String::from_utf8(bytes).ok())
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.advance(N as u64)?;
        let mut bytes = [0; N];
        self.input.read_exact(&mut bytes).map_err(unreadable)?;
        Ok(bytes)
    }

    /// Makes sure that the header can have so many more bytes, before any room is made for them.
    fn advance(&mut self, bytes: u64) -> Result<()> {
        self.position = self.position.saturating_add(bytes);
        if self.position > MAX_HEADER_BYTES {
            return Err(damaged("its header claims to be over 64 MiB long"));
        }
        if self.position > self.size { Err(self.cut_short()) } else { Ok(()) }
    }

    fn cut_short(&self) -> Error {
        damaged(&format!("it is cut short at {} bytes", self.size))
    }
}

fn format_of(tensor: &str, kind: u32) -> Result<Format> {
    if let Some(&(_, format)) = TENSOR_TYPES.iter().find(|(number, _)| *number == kind) {
        return Ok(format);
    }
    let name = REFUSED_TYPES.iter().find(|(number, _)| *number == kind);
    let name = name.map_or(format!("type {kind}"), |(_, name)| name.to_string());
    let known = TENSOR_TYPES.map(|(_, format)| format.name().to_uppercase()).join(", ");
    Err(Error::input(format!(
        "{tensor:.200} is stored as {name}, and Motley reads only {known}; use another \
         quantisation of the model, such as Q4_K_M or Q8_0"
    )))
}

pub fn damaged(how: &str) -> Error {
    Error::input(format!("{how}; download or copy it again"))
}

fn unreadable(cause: io::Error) -> Error {
    Error::input(cause.to_string()).with_source(cause)
}
