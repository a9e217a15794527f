//! A matrix in device memory.

use std::ops::Range;

use half::f16;
use motley_transport::Dtype;

use super::Flag;
use super::storage::{Extent, Storage};

/// Shaders move four numbers at a time, so every width and offset is a multiple of this.
pub const QUAD: usize = 4;

/// The type of a tensor's elements, or of a scalar argument of a shader.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ElementType {
    Float(Dtype),
    /// Unsigned integers, for token ids, indices and flags.
    U32,
}

impl ElementType {
    pub fn bytes(self) -> usize {
        match self {
            Self::Float(dtype) => dtype.bytes(),
            Self::U32 => size_of::<u32>(),
        }
    }

    /// The name by which shader templates know it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Float(dtype) => dtype.name(),
            Self::U32 => "u32",
        }
    }

    /// Whether a tensor of this type is stored under a [`Scale`].
    pub fn is_scaled(self) -> bool {
        self == Self::Float(Dtype::F16)
    }
}

impl From<Dtype> for ElementType {
    fn from(dtype: Dtype) -> Self {
        Self::Float(dtype)
    }
}

/// What keeps an f16 tensor in range: it stores its true values times a power of two. Shaders apply
/// and undo that as they store and load, while uploads and downloads move the stored numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Scale {
    pub exponent: i32,
    /// The flag that an overflow raises.
    pub flag: Flag,
    /// Whether the tensor's magnitude is reported to the flag even if it fits f16. Every invocation
    /// then writes to the flag, which is too slow to do in every step.
    pub measured: bool,
}

impl Scale {
    pub fn power_of_two(exponent: i32) -> Self {
        Self { exponent, ..Self::default() }
    }

    /// The factor that turns true values into stored ones.
    pub fn factor(self) -> f32 {
        f32::from_bits(((127 + self.exponent) as u32) << 23)
    }

    /// The stored form of true `values`, rounded and clamped as the shaders do it.
    pub fn encode(self, values: &[f32]) -> Vec<u8> {
        let factor = self.factor();
        let limit = f16::MAX.to_f32();
        let mut bytes = Vec::with_capacity(values.len() * Dtype::F16.bytes());
        for part in values.chunks(1 << 14) {
            let scaled: Vec<_> = part.iter().map(|x| (x * factor).clamp(-limit, limit)).collect();
            bytes.extend(Dtype::F16.encode(&scaled));
        }
        bytes
    }

    /// The argument that `shaders/prelude.wgsl` unpacks.
    pub(super) fn packed(self) -> u32 {
        u32::from(self.measured) << 31 | ((127 - self.exponent) as u32) << 23 | self.flag.0
    }
}

/// A view of rows and columns in a buffer, or in several if the device has none large enough. They
/// are reused once their last view is dropped.
#[derive(Clone)]
pub struct Tensor {
    pub(super) storage: Storage,
    pub(super) offset: usize,
    pub(super) stride: usize,
    pub(super) element: ElementType,
    scale: Scale,
    rows: usize,
    cols: usize,
}

impl Tensor {
    pub(super) fn new(
        storage: impl Into<Storage>,
        element: ElementType,
        rows: usize,
        cols: usize,
    ) -> Self {
        assert!(cols.is_multiple_of(QUAD), "a width of {cols} is not whole quads");
        let scale = Scale::default();
        Self { storage: storage.into(), offset: 0, stride: cols, element, scale, rows, cols }
    }

    /// The same stored numbers under another scale. Only f16 has scales.
    pub fn with_scale(self, scale: Scale) -> Self {
        assert!(self.element.is_scaled() || scale == Scale::default());
        assert!(scale.exponent.abs() <= 63, "the product of two scales must fit f32");
        Self { scale, ..self }
    }

    pub fn scale(&self) -> Scale {
        self.scale
    }

    /// A tensor with the type, shape and scale of `like`, in this one's bytes from `start` on.
    pub fn carve(&self, start: usize, like: &Self) -> Self {
        assert!(self.is_contiguous() && start + like.bytes() <= self.bytes());
        let first_byte = self.offset * self.element.bytes() + start;
        assert!(first_byte.is_multiple_of(QUAD * size_of::<u32>()));
        let offset = first_byte / like.element.bytes();
        Self { storage: self.storage.clone(), offset, stride: like.cols, ..like.clone() }
    }

    /// The bits of an f32 tensor, as integers.
    pub fn as_words(&self) -> Self {
        assert_eq!(self.dtype(), Dtype::F32);
        Self { element: ElementType::U32, ..self.clone() }
    }

    /// The format of its numbers. It panics for a tensor of integers.
    pub fn dtype(&self) -> Dtype {
        match self.element {
            ElementType::Float(dtype) => dtype,
            ElementType::U32 => panic!("a tensor of integers has no floating-point format"),
        }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    pub fn shape(&self) -> [usize; 2] {
        [self.rows, self.cols]
    }

    /// The numbers from the start of one row to that of the next.
    pub fn stride(&self) -> usize {
        self.stride
    }

    /// The number of quads in one row.
    pub fn quads(&self) -> usize {
        self.cols / QUAD
    }

    pub fn bytes(&self) -> usize {
        self.rows * self.cols * self.element.bytes()
    }

    /// The size of the buffers behind it.
    pub fn buffer_bytes(&self) -> u64 {
        self.storage.size()
    }

    /// How many of its rows span at most `bytes`, rounded down to a power of two. Buffers hold a
    /// power of two of rows as well, so blocks of this size from a tensor's start never cross one's end.
    pub fn rows_within(&self, bytes: usize) -> usize {
        let rows = bytes.checked_div(self.stride * self.element.bytes());
        power_of_two_within(rows.unwrap_or(usize::MAX))
    }

    /// How many rows from `first` on lie wholly in the buffer where that one starts.
    pub fn rows_in_one_buffer(&self, first: usize) -> usize {
        let rows = self.rows - first;
        if self.storage.is_one_buffer() || self.stride == 0 {
            return rows;
        }
        let numbers =
            self.slice_rows(&(first..self.rows)).extent().size() as usize / self.element.bytes();
        numbers.checked_sub(self.cols).map_or(0, |later| rows.min(1 + later / self.stride))
    }

    /// A view that shows this tensor's only row `rows` times. It must only be read.
    pub fn repeat(&self, rows: usize) -> Self {
        assert_eq!(self.rows, 1);
        Self { rows, stride: 0, ..self.clone() }
    }

    pub fn slice_rows(&self, rows: &Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows, "{rows:?} of {} rows", self.rows);
        Self { offset: self.offset + rows.start * self.stride, rows: rows.len(), ..self.clone() }
    }

    pub fn slice_cols(&self, cols: &Range<usize>) -> Self {
        let whole = cols.start.is_multiple_of(QUAD) && cols.end.is_multiple_of(QUAD);
        assert!(whole && cols.end <= self.cols, "{cols:?} of {} columns", self.cols);
        Self { offset: self.offset + cols.start, cols: cols.len(), ..self.clone() }
    }

    /// A range of the numbers in storage order, one quad to a row, so that it splits anywhere.
    pub fn flat(&self, numbers: &Range<usize>) -> Self {
        assert!(self.is_contiguous() && numbers.start.is_multiple_of(QUAD));
        assert!(numbers.end.is_multiple_of(QUAD));
        let whole =
            Self { rows: self.rows * self.quads(), cols: QUAD, stride: QUAD, ..self.clone() };
        whole.slice_rows(&(numbers.start / QUAD..numbers.end / QUAD))
    }

    /// The same numbers in storage order, as `rows` rows.
    pub fn reshaped(&self, rows: usize) -> Self {
        let cols = self.rows * self.cols / rows;
        assert!(self.is_contiguous() && rows * cols == self.rows * self.cols);
        assert!(cols.is_multiple_of(QUAD));
        Self { rows, cols, stride: cols, ..self.clone() }
    }

    /// Whether its rows are whole, aligned runs of 16 bytes that hold two quads each.
    pub fn lies_in_pairs(&self) -> bool {
        let whole = [self.offset, self.stride, self.cols].map(|count| count % (2 * QUAD)) == [0; 3];
        whole && self.element.bytes() == 2
    }

    pub fn is_contiguous(&self) -> bool {
        self.stride == self.cols || self.rows <= 1
    }

    /// Its bytes within its storage, from the first to the last, including the gaps between rows.
    pub(super) fn span(&self) -> Range<u64> {
        let numbers = self.rows.checked_sub(1).map_or(0, |gaps| gaps * self.stride + self.cols);
        let bytes = self.element.bytes();
        (self.offset * bytes) as u64..((self.offset + numbers) * bytes) as u64
    }

    pub(super) fn span_bytes(&self) -> u64 {
        let span = self.span();
        span.end - span.start
    }

    /// As much of its span as lies in the buffer where it starts.
    pub(super) fn extent(&self) -> Extent<'_> {
        self.storage.first_extent(self.span())
    }

    pub(super) fn crosses_buffers(&self) -> bool {
        !self.storage.is_one_buffer() && self.extent().size() < self.span_bytes()
    }

    /// A view of the same shape and stride at the start of `storage`.
    pub(super) fn placed_in(&self, storage: impl Into<Storage>) -> Self {
        Self { storage: storage.into(), offset: 0, ..*self }
    }
}

/// The largest power of two that is at most `count`, or 0 for 0.
pub fn power_of_two_within(count: usize) -> usize {
    count.checked_ilog2().map_or(0, |exponent| 1 << exponent)
}
