//! bitsandbytes' NF4 matrices. A matrix `W` is several tensors of a safetensors file:
//!
//! | Tensor | Holds |
//! |---|---|
//! | `W` | The codes, two to a byte. The header may call the bytes any type |
//! | `W.absmax` | A scale for each block, or if scales are nested a byte that stands for one |
//! | `W.quant_map` | The code book |
//! | `W.nested_absmax`, `W.nested_quant_map` | The scales and the code book of nested scales |
//! | `W.quant_state.bitsandbytes__nf4` | JSON with the shape and the sizes of the blocks |

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Deserialize;

use super::dtype::from_safetensors;
use super::shard::ShardEntry;
use super::weight_file::Region;
use crate::error::{Error, Result};
use crate::gpu::Dtype;
use crate::quant::{Format, NF4_CODE_BOOK};

const STATE: &str = ".quant_state.bitsandbytes__";
const MAX_STATE_BYTES: usize = 1 << 16;
/// Two codes that stand for zero.
const ZEROS: u8 = 0x77;

#[derive(Clone, Debug)]
pub struct Nf4Matrix {
    pub shape: Vec<usize>,
    pub codes: Region,
    /// How many numbers share a scale.
    block_len: usize,
    scales: Scales,
}

#[derive(Clone, Debug)]
enum Scales {
    Plain(Floats),
    /// Scale `b` is `code_book[codes[b]] * factors[b / group_len] + offset`.
    Nested {
        codes: Region,
        code_book: Vec<f32>,
        factors: Floats,
        group_len: usize,
        offset: f32,
    },
}

#[derive(Clone, Debug)]
struct Floats {
    bytes: Region,
    dtype: Dtype,
}

#[derive(Deserialize)]
struct QuantState {
    quant_type: String,
    blocksize: usize,
    shape: [u32; 2],
    nested_blocksize: Option<usize>,
    nested_offset: Option<f32>,
}

/// Takes the tensors of each quantised matrix out of `entries`, and returns the matrices by name.
pub fn take_matrices(
    entries: &mut BTreeMap<String, ShardEntry>,
) -> Result<Vec<(String, Nf4Matrix)>> {
    let states = entries.keys().filter_map(|name| name.split_once(STATE));
    let states: Vec<_> = states.map(|(name, kind)| (name.to_owned(), kind.to_owned())).collect();
    let take = |(name, kind): (String, String)| {
        let matrix = Parts { entries, name: &name }.into_matrix(&kind)?;
        Ok((name, matrix))
    };
    states.into_iter().map(take).collect()
}

/// The tensors whose names start with that of one matrix.
struct Parts<'a> {
    entries: &'a mut BTreeMap<String, ShardEntry>,
    name: &'a str,
}

impl Parts<'_> {
    fn into_matrix(mut self, kind: &str) -> Result<Nf4Matrix> {
        let name = self.name;
        let state = self.state(kind)?;
        if let Some(other) = [kind, &state.quant_type].into_iter().find(|kind| *kind != "nf4") {
            return Err(Error::input(format!(
                "{name} is in bitsandbytes' {other:.20}, and Motley reads only nf4; use the \
                 original model"
            )));
        }
        let block_len = state.blocksize;
        if block_len == 0 || !block_len.is_multiple_of(Format::Nf4.block_len()) {
            return Err(Error::input(format!(
                "{name} has the blocksize {block_len}, and Motley reads only multiples of 64"
            )));
        }
        if self.floats(".quant_map", NF4_CODE_BOOK.len())?.read_all()? != NF4_CODE_BOOK {
            return Err(Error::input(format!(
                "{name}.quant_map is not the code book of NF4, the only one that Motley reads"
            )));
        }
        let shape = state.shape.map(|size| size as usize).to_vec();
        let count: usize = shape.iter().product();
        let codes = self.bytes("", count.div_ceil(2))?;
        let blocks = count.div_ceil(block_len);
        let scales = match (state.nested_blocksize, state.nested_offset) {
            (None, None) => Scales::Plain(self.floats(".absmax", blocks)?),
            (Some(group_len @ 1..), Some(offset)) => Scales::Nested {
                codes: self.bytes(".absmax", blocks)?,
                code_book: self.floats(".nested_quant_map", 256)?.read_all()?,
                factors: self.floats(".nested_absmax", blocks.div_ceil(group_len))?,
                group_len,
                offset,
            },
            _ => return Err(self.damaged("", "lacks its nested_blocksize or nested_offset")),
        };
        Ok(Nf4Matrix { shape, codes, block_len, scales })
    }

    fn state(&mut self, kind: &str) -> Result<QuantState> {
        let part = format!("{STATE}{kind}");
        let json = self.take(&part)?.bytes;
        let json = json.read(0..json.byte_count().min(MAX_STATE_BYTES))?;
        serde_json::from_slice(&json)
            .map_err(|cause| self.damaged(&part, &format!("is damaged ({cause})")))
    }

    fn bytes(&mut self, part: &str, count: usize) -> Result<Region> {
        let bytes = self.take(part)?.bytes;
        match bytes.byte_count() {
            stored if stored == count => Ok(bytes),
            stored => Err(self.damaged(part, &format!("has {stored} bytes, not {count}"))),
        }
    }

    fn floats(&mut self, part: &str, count: usize) -> Result<Floats> {
        let ShardEntry { dtype, shape, bytes } = self.take(part)?;
        match from_safetensors(dtype) {
            Some(dtype) if shape.iter().product::<usize>() == count => Ok(Floats { bytes, dtype }),
            _ => Err(self.damaged(part, &format!("is {dtype} {shape:?}, not {count} floats"))),
        }
    }

    fn take(&mut self, part: &str) -> Result<ShardEntry> {
        let entry = self.entries.remove(&format!("{}{part}", self.name));
        entry.ok_or_else(|| self.damaged(part, "is missing"))
    }

    fn damaged(&self, part: &str, fault: &str) -> Error {
        Error::input(format!("{}{part} {fault}; download or save the model again", self.name))
    }
}

impl Nf4Matrix {
    /// The blocks of [`Format::Nf4`] that hold `numbers`, which must start at a block.
    pub fn read(&self, numbers: Range<usize>) -> Result<Vec<u8>> {
        let len = Format::Nf4.block_len();
        let end = numbers.end.next_multiple_of(len);
        let mut codes =
            self.codes.read(numbers.start / 2..(end / 2).min(self.codes.byte_count()))?;
        codes.resize(numbers.len().next_multiple_of(len) / 2, ZEROS);
        let first_scale = numbers.start / self.block_len;
        let scales = self.scales.read(first_scale..numbers.end.div_ceil(self.block_len))?;

        let mut blocks = Vec::with_capacity(Format::Nf4.bytes(numbers.len()));
        for (start, codes) in numbers.step_by(len).zip(codes.chunks(len / 2)) {
            blocks.extend_from_slice(&scales[start / self.block_len - first_scale].to_le_bytes());
            blocks.extend_from_slice(codes);
        }
        Ok(blocks)
    }
}

impl Scales {
    fn read(&self, blocks: Range<usize>) -> Result<Vec<f32>> {
        match self {
            Self::Plain(scales) => scales.read(blocks),
            Self::Nested { codes, code_book, factors, group_len, offset } => {
                let first_group = blocks.start / group_len;
                let factors = factors.read(first_group..blocks.end.div_ceil(*group_len))?;
                let scale = |(block, code): (usize, u8)| {
                    code_book[usize::from(code)] * factors[block / group_len - first_group] + offset
                };
                Ok(blocks.clone().zip(codes.read(blocks)?).map(scale).collect())
            }
        }
    }
}

impl Floats {
    fn read(&self, numbers: Range<usize>) -> Result<Vec<f32>> {
        Ok(self.dtype.decode(&self.bytes.read(Format::Float(self.dtype).byte_range(&numbers))?))
    }

    fn read_all(&self) -> Result<Vec<f32>> {
        self.read(0..self.bytes.byte_count() / self.dtype.bytes())
    }
}

#[cfg(test)]
mod tests {
    use safetensors::Dtype::{BF16, F32, U8};
    use safetensors::tensor::TensorView;
    use serde_json::{Value, json};

    use super::super::StoredWeights;
    use super::super::names::WEIGHTS;
    use super::super::testing::{assert_refused, folder_with, shapes};
    use super::*;

    /// Its last block is not full, and its blocks run on from one row into the next.
    const SHAPE: [usize; 2] = [9, 60];
    const COUNT: usize = 540;

    type Tensors = BTreeMap<&'static str, (safetensors::Dtype, Vec<u8>)>;

    fn code(at: usize) -> usize {
        (at * at + at / 3) % 16
    }

    fn floats(values: impl IntoIterator<Item = f32>) -> (safetensors::Dtype, Vec<u8>) {
        (F32, Dtype::F32.encode(&Vec::from_iter(values)))
    }

    /// A matrix `w` with plain scales, of which that of block `b` is `b + 1`.
    fn plain(block_len: usize, state: &Value) -> Tensors {
        let codes = (0..COUNT).step_by(2).map(|at| (code(at) << 4 | code(at + 1)) as u8);
        let mut whole_state = json!({"quant_type": "nf4", "blocksize": block_len, "shape": SHAPE});
        whole_state.as_object_mut().unwrap().extend(state.as_object().unwrap().clone());
        Tensors::from([
            ("w", (BF16, codes.collect())),
            ("w.absmax", floats((1..=COUNT.div_ceil(block_len)).map(|scale| scale as f32))),
            ("w.quant_map", floats(NF4_CODE_BOOK)),
            ("w.quant_state.bitsandbytes__nf4", (U8, whole_state.to_string().into())),
        ])
    }

    /// The same scales as in [`plain`] with blocks of 64.
    fn nested() -> Tensors {
        let mut tensors = plain(64, &json!({"nested_blocksize": 4, "nested_offset": 1.0}));
        tensors.extend([
            ("w.absmax", (U8, vec![0, 2, 4, 6, 16, 20, 24, 28, 2])),
            ("w.nested_quant_map", floats((0..256_u16).map(|code| f32::from(code) / 2.0))),
            ("w.nested_absmax", floats([1.0, 0.5, 8.0])),
        ]);
        tensors
    }

    fn open(tensors: &Tensors) -> Result<StoredWeights> {
        let views = tensors.iter().map(|(name, (dtype, bytes))| {
            let shape = vec![bytes.len() * 8 / dtype.bitsize()];
            (name, TensorView::new(*dtype, shape, bytes).unwrap())
        });
        let folder = folder_with(&[]);
        std::fs::write(folder.path().join(WEIGHTS), safetensors::serialize(views, None).unwrap())
            .unwrap();
        StoredWeights::open(folder.path()).map(Option::unwrap)
    }

    #[test]
    fn any_range_is_read_with_plain_nested_and_shared_scales() {
        for (tensors, block_len) in
            [(plain(64, &json!({})), 64), (plain(128, &json!({})), 128), (nested(), 64)]
        {
            let weights = open(&tensors).unwrap();
            assert_eq!(weights.check(&shapes(&[("w", &SHAPE)])), Ok(()));
            assert_eq!(weights.format_of("w"), Ok(Format::Nf4));
            let value = |at: usize| NF4_CODE_BOOK[code(at)] * (at / block_len + 1) as f32;
            let mut expected: Vec<_> = (0..COUNT).map(value).collect();
            for range in [0..COUNT, 65..67, 300..539] {
                assert_eq!(weights.read_part("w", range.clone()).unwrap(), expected[range]);
            }
            expected.resize(576, 0.0);
            let blocks = weights.read_stored("w", 320..COUNT).unwrap();
            assert_eq!(Format::Nf4.decode(&blocks), expected[320..]);
        }
    }

    #[test]
    fn other_codes_and_damaged_parts_are_refused_by_name() {
        for (state, name) in [
            (json!({"quant_type": "fp4"}), "fp4"),
            (json!({"blocksize": 32}), "blocksize 32"),
            (json!({"blocksize": 128}), "w.absmax"),
            (json!({"shape": [9, 64]}), "w has"),
            (json!({"shape": [-1, 64]}), "w.quant_state"),
            (json!({"nested_blocksize": 0, "nested_offset": 0}), "nested_blocksize"),
        ] {
            assert_refused(open(&plain(64, &state)), name);
        }
        let changed = |name, tensor| {
            let mut tensors = nested();
            tensors.insert(name, tensor);
            open(&tensors)
        };
        assert_refused(changed("w.quant_map", floats([0.0; 16])), "w.quant_map");
        assert_refused(changed("w.nested_quant_map", floats([0.0; 16])), "w.nested_quant_map");
        let weights = changed("w.nested_absmax", floats([1.0, f32::NAN, 1.0])).unwrap();
        assert_refused(weights.read_stored("w", 0..COUNT), "element 256 of w");
    }
}
