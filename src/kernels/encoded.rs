//! A frozen matrix that stays in the format of its file, such as NF4, and is decoded for each use.

use std::ops::Range;
use std::sync::LazyLock;

use itertools::Itertools;

use super::shader_files::shader;
use super::sizes::row_blocks;
use super::{Axis, Kernels, Packed, Tokens};
use crate::gpu::{Dtype, ElementType, Launch, QUAD, Residence, Scale, Shader, Tensor};
use crate::quant::{Format, NF4_CODE_BOOK};
use crate::ranges::{blocks, overlap};

const DECODE: Shader = shader!("decode" after "quads_common", "formats_common");
static CODE_BOOK_TEXT: LazyLock<String> = LazyLock::new(|| NF4_CODE_BOOK.iter().join(" "));

/// The bytes of a quad of words, which is what a tensor of bytes is counted in.
const QUAD_BYTES: usize = QUAD * size_of::<u32>();
/// This keeps the numbers in a slab below 2^32.
const MOST_SLAB_BYTES: usize = 1 << 30;

/// The fewest rows of `cols` numbers that are whole blocks, and whole quads of words, in every
/// format. An encoded matrix is cut only at multiples of this.
pub fn aligned_rows(cols: usize) -> usize {
    const ALIGNED_NUMBERS: usize = 8 * 256;
    ALIGNED_NUMBERS >> cols.trailing_zeros().min(ALIGNED_NUMBERS.ilog2())
}

/// One or more tensors of a file, one above the other, or a view of some of their rows.
#[derive(Clone)]
pub struct EncodedMatrix {
    pub(super) slabs: Vec<Slab>,
    /// The rows that this view shows, padding included.
    pub(super) rows: Range<usize>,
    pub(super) cols: Axis,
    /// The scale that it is decoded under, if that is to f16.
    pub scale: Scale,
}

/// Some rows of one tensor, few enough for one binding.
#[derive(Clone)]
pub(super) struct Slab {
    pub format: Format,
    /// Which of the stacked tensors it is from.
    part: usize,
    /// That tensor's axis of rows, and the row of the matrix at which it starts.
    axis: Axis,
    pub part_start: usize,
    /// Its rows of that tensor, as a file counts them.
    rows: Range<usize>,
    pub bytes: Tensor,
}

impl Slab {
    /// Its rows of the matrix, padding included.
    pub fn places(&self) -> Range<usize> {
        let place = |row| self.part_start + self.axis.place_of(row);
        place(self.rows.start)..place(self.rows.end)
    }

    /// `first_place` is a row of the matrix.
    fn launch(&self, pass: &'static str, cols: Axis, first_place: usize) -> Launch {
        self.bound_to(Launch::new(DECODE).in_short_words().choice("pass", pass), cols)
            .uint("first_place", first_place - self.part_start)
    }

    /// Gives a launch all that `shaders/formats_common.wgsl` needs.
    pub fn bound_to(&self, launch: Launch, cols: Axis) -> Launch {
        let launch = launch
            .choice("format", self.format.name())
            .constant("block_len", self.format.block_len())
            .constant("block_bytes", self.format.block_bytes())
            .constant("pads_rows", usize::from(self.axis.is_padded()))
            .constant("pads_cols", usize::from(cols.is_padded()))
            .uint("first_row", self.rows.start)
            .uint("row_run", self.axis.run())
            .uint("rows_used", self.axis.used())
            .uint("cols", cols.size())
            .uint("col_run", cols.run())
            .uint("cols_used", cols.used())
            .read("bytes", self.bytes.clone());
        match self.format {
            Format::Nf4 => launch.choice("code_book", &CODE_BOOK_TEXT),
            _ => launch,
        }
    }
}

impl EncodedMatrix {
    /// Its rows and columns once it is decoded.
    pub fn shape(&self) -> [usize; 2] {
        [self.rows.len(), self.cols.stored()]
    }

    pub fn slice_rows(&self, rows: &Range<usize>) -> Self {
        assert!(rows.end <= self.rows.len(), "{rows:?} of {} rows", self.rows.len());
        Self { rows: self.rows.start + rows.start..self.rows.start + rows.end, ..self.clone() }
    }

    /// The tensors that hold its bytes, in order.
    pub fn tensors(&self) -> Vec<Tensor> {
        self.slabs.iter().map(|slab| slab.bytes.clone()).collect()
    }

    /// The same matrix, in the tensors that `copy` makes of its own.
    pub fn with_tensors(&self, mut copy: impl FnMut(&Tensor) -> Tensor) -> Self {
        let slabs = self.slabs.iter().map(|slab| Slab { bytes: copy(&slab.bytes), ..slab.clone() });
        Self { slabs: slabs.collect(), ..self.clone() }
    }
}

impl Kernels {
    /// A contiguous f32 tensor as a matrix in that format. Nothing is copied.
    pub(super) fn viewed_as_encoded(&self, tensor: &Tensor) -> EncodedMatrix {
        let [all_rows, cols] = tensor.shape();
        let slab_bytes = self.stream.gpu().limits.binding_bytes.min(MOST_SLAB_BYTES);
        let slab = |rows: Range<usize>| Slab {
            format: Format::Float(Dtype::F32),
            part: 0,
            axis: all_rows.into(),
            part_start: 0,
            bytes: tensor.flat(&(rows.start * cols..rows.end * cols)).as_words(),
            rows,
        };
        let slabs =
            row_blocks(&[tensor], tensor.rows_within(slab_bytes).max(1)).map(slab).collect();
        EncodedMatrix { slabs, rows: 0..all_rows, cols: cols.into(), scale: Scale::default() }
    }

    /// A matrix of zeros. `parts` has the rows and the format of each stacked tensor.
    pub fn encoded_zeros(
        &mut self,
        parts: &[(Axis, Format)],
        cols: Axis,
        residence: Residence,
    ) -> EncodedMatrix {
        let limits = &self.stream.gpu().limits;
        let slab_bytes =
            limits.binding_bytes.min(limits.buffer_bytes as usize).min(MOST_SLAB_BYTES);
        let unit = aligned_rows(cols.size());
        let mut slabs = Vec::new();
        let mut part_start = 0;
        for (part, &(axis, format)) in parts.iter().enumerate() {
            let units = (slab_bytes / format.bytes(unit * cols.size())).max(1);
            for rows in blocks(axis.size(), units * unit) {
                let quads = format.bytes(rows.len() * cols.size()).div_ceil(QUAD_BYTES);
                let bytes = self.stream.zeros_in(residence, ElementType::U32, quads, QUAD);
                slabs.push(Slab { format, part, axis, part_start, rows, bytes });
            }
            part_start += axis.stored();
        }
        EncodedMatrix { slabs, rows: 0..part_start, cols, scale: Scale::default() }
    }

    /// Stores the blocks of some `rows` of the tensor `part`. They start at a multiple of
    /// [`aligned_rows`], and end at one or with the tensor.
    pub fn upload_encoded(
        &mut self,
        matrix: &EncodedMatrix,
        part: usize,
        rows: &Range<usize>,
        blocks: &[u8],
    ) {
        let cols = matrix.cols.size();
        for slab in matrix.slabs.iter().filter(|slab| slab.part == part) {
            let Some(own) = overlap(&slab.rows, rows) else { continue };
            let bytes_after = |row: usize| {
                slab.format.byte_range(&((own.start - row) * cols..(own.end - row) * cols))
            };
            let mut bytes = blocks[bytes_after(rows.start)].to_vec();
            bytes.resize(bytes.len().next_multiple_of(QUAD_BYTES), 0);
            let first = bytes_after(slab.rows.start).start / QUAD_BYTES;
            let quads = first..first + bytes.len() / QUAD_BYTES;
            self.stream.upload(&slab.bytes.slice_rows(&quads), &bytes);
        }
    }

    /// Makes room for decoding this many numbers at a time. All matrices then take turns in one
    /// buffer, where each shape would otherwise leave one of its own in the pool.
    pub fn reserve_decoding(&mut self, numbers: usize) {
        self.decoding_capacity = self.decoding_capacity.max(numbers);
    }

    /// A copy in the operands' precision, to be dropped after one product.
    pub(super) fn decode(&mut self, matrix: &EncodedMatrix) -> Tensor {
        self.decode_where_used(matrix, |_| None)
    }

    /// Like [`decode`](Self::decode). `span_of` may give the rows of a grouped product that use
    /// some rows of the matrix. If there are none, the numbers of those are arbitrary.
    pub(super) fn decode_where_used(
        &mut self,
        matrix: &EncodedMatrix,
        span_of: impl Fn(&Range<usize>) -> Option<Tensor>,
    ) -> Tensor {
        let [rows, cols] = matrix.shape();
        let room_quads = self.decoding_capacity.max(rows * cols) / QUAD;
        let room = self.stream.allocate_exactly(Residence::Device, self.operands, room_quads, QUAD);
        let decoded = room.flat(&(0..rows * cols)).reshaped(rows).with_scale(matrix.scale);
        for slab in &matrix.slabs {
            let Some(places) = overlap(&slab.places(), &matrix.rows) else { continue };
            let first = places.start - matrix.rows.start;
            let y = decoded.slice_rows(&(first..first + places.len()));
            self.for_each_quad(y.quads(), &[&y], |rows| {
                let launch = slab.launch("rows", matrix.cols, places.start + rows.start);
                let launch = launch.read_some("span", span_of(&places));
                launch.moving(slab.format.bytes(rows.len() * cols)).write("y", y.slice_rows(rows))
            });
        }
        decoded
    }

    /// Launches each format's shaders, for an inventory of all that a job could compile.
    pub(super) fn launch_every_decoder(&mut self) {
        let tokens = self.upload_tokens(&Packed::continuing(0, &[0]));
        for format in Dtype::ALL.map(Format::Float).into_iter().chain(Format::QUANTIZED) {
            // The second shape is padded, as odd sizes of heads and vocabularies are.
            for (rows, cols) in [(Axis::from(4), Axis::from(256)), (5.into(), Axis::heads(128, 2))]
            {
                let matrix = self.encoded_zeros(&[(rows, format)], cols, Residence::Device);
                self.decode(&matrix);
                let y = self.per_token(Dtype::F32, 1, cols.stored());
                self.look_up_encoded(&tokens, &matrix, &y);
            }
        }
    }

    /// Overwrites each row of `y` with that of its token in `table`, which is one whole tensor.
    pub(super) fn look_up_encoded(&mut self, tokens: &Tokens, table: &EncodedMatrix, y: &Tensor) {
        for slab in &table.slabs {
            let places = slab.places();
            self.for_each_quad(y.quads(), &[y, &tokens.records], |rows| {
                slab.launch("look-up", table.cols, places.start)
                    .uint("places", places.len())
                    .read("tokens", tokens.records.slice_rows(rows))
                    .moving(slab.format.bytes(rows.len() * y.cols()))
                    .write("y", y.slice_rows(rows))
            });
        }
    }
}
