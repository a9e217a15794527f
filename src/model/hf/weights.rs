//! A model's stored tensors, by name.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::carried::{CarriedTensor, DRAFT_LAYERS, LAYER_SCALAR, WrappedNames, plain_name};
use super::names::{CONFIG, HEAD_WEIGHT as HEAD};
use super::shard::{CHUNK_ELEMENTS, ShardEntry, open_shard};
use super::stored_tensor::StoredTensor;
use super::{files, nf4};
use crate::error::{Error, Result};
use crate::gpu::Dtype;
use crate::quant::Format;

const EMBEDDINGS: [&str; 2] = ["model.embed_tokens.weight", "transformer.wte.weight"];
/// Older checkpoints store these buffers, which transformers too computes from the config.
const BUFFERS: [&str; 3] = [".rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias"];

/// A model's weights, in safetensors or GGUF, under transformers' names and shapes. Only headers are
/// held, so each worker reads what it needs.
#[derive(Clone, Debug)]
pub struct StoredWeights {
    /// The folder, or the GGUF file.
    location: PathBuf,
    is_gguf: bool,
    /// A wrapped text model's are listed by their [plain names](plain_name).
    tensors: BTreeMap<String, StoredTensor>,
    pub(super) wrapped_names: Option<WrappedNames>,
    pub(super) carried: Vec<CarriedTensor>,
}

impl StoredWeights {
    /// Reads the headers. Gives `None` only if the folder holds no weights of any kind.
    pub fn open(folder: &Path) -> Result<Option<Self>> {
        let files = files::weight_files(folder)?;
        (!files.is_empty()).then(|| Self::from_files(folder, files)).transpose()
    }

    pub(super) fn from_files(folder: &Path, files: Vec<PathBuf>) -> Result<Self> {
        let mut entries = BTreeMap::<String, ShardEntry>::new();
        for path in files {
            for (name, entry) in open_shard(&path)? {
                if let Some(twin) = entries.insert(name.clone(), entry) {
                    return Err(Error::input(format!(
                        "{name} is in both {} and {}; download or copy the model again",
                        twin.bytes.path().display(),
                        path.display()
                    )));
                }
            }
        }
        let quantized =
            nf4::take_matrices(&mut entries).map_err(|error| error.within(folder.display()))?;
        let quantized = quantized.into_iter().map(|(name, matrix)| (name, matrix.into()));
        let plain = entries.into_iter().map(|(name, entry)| (name, entry.into()));
        let mut tensors: BTreeMap<String, StoredTensor> = plain.chain(quantized).collect();
        // The first GPT-2 checkpoints were saved without the head's wrapper.
        if tensors.contains_key("wte.weight") {
            let wrap =
                |name: String| if name == HEAD { name } else { format!("transformer.{name}") };
            tensors = tensors.into_iter().map(|(name, tensor)| (wrap(name), tensor)).collect();
        }
        let wrapped_names = WrappedNames::detect(tensors.keys());
        let mut own = BTreeMap::new();
        let mut carried = Vec::new();
        for (name, tensor) in tensors {
            let is_of_text_model = wrapped_names.is_none_or(|names| names.is_of_text_model(&name));
            if !is_of_text_model || name.ends_with(LAYER_SCALAR) || name.starts_with(DRAFT_LAYERS) {
                carried.push(CarriedTensor::stored(name, tensor));
            } else if own.insert(plain_name(&name).into_owned(), tensor).is_some() {
                return Err(Error::reading(folder, format!("{name} is stored under two names")));
            }
        }
        Ok(Self {
            location: folder.to_owned(),
            is_gguf: false,
            tensors: own,
            wrapped_names,
            carried,
        })
    }

    pub fn of_gguf(file: &Path, tensors: BTreeMap<String, StoredTensor>) -> Self {
        Self {
            location: file.to_owned(),
            is_gguf: true,
            tensors,
            wrapped_names: None,
            carried: Vec::new(),
        }
    }

    /// Lengthens the embedding or the head to `rows` rows.
    pub fn add_zero_rows(&mut self, table: &str, rows: usize) {
        if let Ok(stored) = self.find(table).cloned() {
            self.tensors.insert(plain_name(table).into(), stored.lengthened(rows));
        }
    }

    /// Whether the weights were converted from a model's own, to GGUF or to fewer bits.
    pub fn is_converted(&self) -> bool {
        self.is_gguf || self.formats().any(|(format, _)| format.is_quantized())
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    pub fn layer_scalars(&self) -> impl Iterator<Item = &CarriedTensor> {
        self.carried.iter().filter(|tensor| tensor.name.ends_with(LAYER_SCALAR))
    }

    /// Whether a head is stored that differs from the embedding.
    pub fn has_own_head(&self) -> Result<bool> {
        let has_both = [HEAD, EMBEDDINGS[0]].iter().all(|name| self.tensors.contains_key(*name));
        Ok(has_both && !self.are_equal(HEAD, EMBEDDINGS[0])?)
    }

    /// Checks that the stored tensors are the model's, no fewer and no more.
    ///
    /// A model that expects an embedding and no output head is taken to tie the two.
    pub fn check(&self, expected: &[(String, Vec<usize>)]) -> Result<()> {
        let plain: Vec<_> = expected.iter().map(|(name, _)| plain_name(name)).collect();
        let wanted: BTreeSet<&str> = plain.iter().map(|name| &**name).collect();
        let embedding = EMBEDDINGS.into_iter().find(|name| wanted.contains(name));
        let tied = embedding.is_some() && !wanted.contains(HEAD);
        let is_stored =
            |name: &str| self.tensors.contains_key(name) || (tied && self.find(name).is_ok());
        let missing: Vec<&str> = wanted.iter().copied().filter(|name| !is_stored(name)).collect();
        if missing == [HEAD] {
            return Err(self.refusal(format!(
                "the weights lack {HEAD}; if the model ties it to the embedding, set \
                 tie_word_embeddings to true in {CONFIG}"
            )));
        }
        if !missing.is_empty() {
            return Err(self.mismatch(format!("the weights lack {}", some_of(&missing))));
        }
        for (name, shape) in expected {
            let stored = self.find(name)?;
            stored.format(name)?;
            if stored.shape != *shape {
                let stored = &stored.shape;
                return Err(
                    self.mismatch(format!("{name} has the shape {stored:?}, not {shape:?}"))
                );
            }
        }
        let is_harmless =
            |name: &str| BUFFERS.iter().any(|end| name.ends_with(end)) || (tied && name == HEAD);
        let stored = self.tensors.keys().map(String::as_str);
        let unused: Vec<&str> =
            stored.filter(|name| !wanted.contains(name) && !is_harmless(name)).collect();
        if !unused.is_empty() {
            return Err(self.mismatch(format!("the model has no place for {}", some_of(&unused))));
        }
        if let Some(embedding) = embedding.filter(|_| tied && self.tensors.contains_key(HEAD))
            && !self.are_equal(HEAD, embedding)?
        {
            return Err(self.refusal(format!(
                "{CONFIG} ties {HEAD} to the embedding, but the stored values differ; set \
                 tie_word_embeddings to false to use both"
            )));
        }
        Ok(())
    }

    fn are_equal(&self, one: &str, other: &str) -> Result<bool> {
        let count = self.find(one)?.count().max(self.find(other)?.count());
        for start in (0..count).step_by(CHUNK_ELEMENTS) {
            let chunk = |name| self.read_part(name, start..start + CHUNK_ELEMENTS);
            if chunk(one)? != chunk(other)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Each readable tensor's format and number of elements.
    fn formats(&self) -> impl Iterator<Item = (Format, usize)> {
        let tensors = self.tensors.iter();
        tensors.filter_map(|(name, tensor)| Some((tensor.format(name).ok()?, tensor.count())))
    }

    /// The type of most of the stored elements that are not quantised.
    pub fn dtype(&self) -> Dtype {
        let elements = |&dtype: &Dtype| -> usize {
            let stored = self.formats().filter(|(format, _)| *format == Format::Float(dtype));
            stored.map(|(_, count)| count).sum()
        };
        // The list is reversed so that f32, which loses nothing, wins a tie.
        Dtype::ALL.into_iter().rev().max_by_key(elements).unwrap_or(Dtype::F32)
    }

    /// One tensor's values in row-major order, all finite.
    pub fn read(&self, name: &str) -> Result<Vec<f32>> {
        self.read_part(name, 0..usize::MAX)
    }

    /// Reads a range of a tensor's values. The range may reach beyond the tensor's end.
    pub fn read_part(&self, name: &str, elements: Range<usize>) -> Result<Vec<f32>> {
        let tensor = self.find(name)?;
        let format = tensor.format(name)?;
        let end = elements.end.min(tensor.count());
        let mut values = Vec::with_capacity(end.saturating_sub(elements.start));
        let first_block = elements.start - elements.start % format.block_len();
        for start in (first_block..end).step_by(CHUNK_ELEMENTS) {
            let chunk = start..end.min(start + CHUNK_ELEMENTS);
            let decoded = format.decode(&tensor.read_blocks(name, chunk.clone())?);
            let unwanted = elements.start.saturating_sub(start).min(chunk.len());
            values.extend_from_slice(&decoded[unwanted..chunk.len()]);
        }
        Ok(values)
    }

    /// The format in which a tensor is stored.
    pub fn format_of(&self, name: &str) -> Result<Format> {
        self.find(name)?.format(name)
    }

    /// The blocks that hold a range of a tensor's values, in [its format](Self::format_of) and all
    /// finite. The range must start at a block, and may reach beyond the tensor's end.
    pub fn read_stored(&self, name: &str, elements: Range<usize>) -> Result<Vec<u8>> {
        self.find(name)?.read_blocks(name, elements)
    }

    fn find(&self, name: &str) -> Result<&StoredTensor> {
        let name = &*plain_name(name);
        // Some writers keep a tied matrix under the head's name alone, and transformers takes it.
        let head = || self.tensors.get(HEAD).filter(|_| EMBEDDINGS.contains(&name));
        let tensor = self.tensors.get(name).or_else(head);
        tensor.ok_or_else(|| self.mismatch(format!("the weights lack {name}")))
    }

    /// The error for weights that do not suit the model.
    pub fn mismatch(&self, problem: String) -> Error {
        self.refusal(match self.is_gguf {
            true => {
                format!("{problem}, so its tensors are not those of the model that it describes")
            }
            false => format!("{problem}; check that {CONFIG} belongs to these weights"),
        })
    }

    fn refusal(&self, problem: String) -> Error {
        Error::input(problem).within(self.location.display())
    }
}

fn some_of(names: &[&str]) -> String {
    match names.split_at_checked(3) {
        Some((first, rest)) if !rest.is_empty() => {
            format!("{} and {} more", first.join(", "), rest.len())
        }
        _ => names.join(", "),
    }
}

#[cfg(test)]
mod tests {
    const EMBEDDING: &str = EMBEDDINGS[0];

    use std::{fs, thread};

    use safetensors::tensor::TensorView;
    use tempfile::TempDir;

    use super::super::names::{WEIGHTS, WEIGHTS_INDEX};
    use super::super::testing::{assert_refused, folder_with, shapes, write_vectors};
    use super::*;

    const INDEX: &str = r#"{"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}"#;

    fn stored(vectors: &[(&str, &[f32])]) -> (StoredWeights, TempDir) {
        let folder = folder_with(&[]);
        write_vectors(&folder.path().join(WEIGHTS), vectors);
        (StoredWeights::open(folder.path()).unwrap().unwrap(), folder)
    }

    #[test]
    fn a_config_alone_has_no_weights() {
        assert!(StoredWeights::open(folder_with(&[(CONFIG, "{}")]).path()).unwrap().is_none());
    }

    #[test]
    fn threads_read_tensors_of_several_chunks_from_several_shards() {
        let long: Vec<f32> = (0..CHUNK_ELEMENTS + 3).map(|index| index as f32).collect();
        let folder = folder_with(&[(WEIGHTS_INDEX, INDEX)]);
        write_vectors(&folder.path().join("1.safetensors"), &[("a", &[1.0, 2.0])]);
        write_vectors(&folder.path().join("2.safetensors"), &[("b", &[3.0]), ("c", &long)]);
        let weights = &StoredWeights::open(folder.path()).unwrap().unwrap();
        thread::scope(|scope| {
            for (name, values) in [("a", &[1.0, 2.0][..]), ("b", &[3.0]), ("c", &long)] {
                scope.spawn(move || assert!(weights.read(name).unwrap() == values, "{name}"));
            }
        });
    }

    #[test]
    fn a_tensor_in_two_shards_is_refused_and_the_message_says_why() {
        let folder = folder_with(&[(WEIGHTS_INDEX, INDEX)]);
        for shard in ["1.safetensors", "2.safetensors"] {
            write_vectors(&folder.path().join(shard), &[("a", &[1.0])]);
        }
        assert_refused(StoredWeights::open(folder.path()), "a is in both");
    }

    #[test]
    fn the_tensors_must_be_exactly_those_of_the_model() {
        let (weights, _folder) =
            stored(&[("a", &[1.0]), ("b", &[1.0, 2.0]), ("x.rotary_emb.inv_freq", &[1.0])]);
        let check = |expected: &[(&str, &[usize])]| weights.check(&shapes(expected));
        assert_eq!(check(&[("a", &[1]), ("b", &[2])]), Ok(()));
        assert_refused(check(&[("a", &[1])]), "no place for b");
        assert_refused(check(&[("a", &[1]), ("b", &[1, 2])]), "b has the shape [2], not [1, 2]");
        let absent = ["c", "d", "e", "f", "g"].map(|name| (name, &[1][..]));
        assert_refused(check(&absent), "lack c, d, e and 2 more");
    }

    #[test]
    fn a_tied_matrix_may_be_stored_under_either_name_or_equally_under_both() {
        let tied = shapes(&[(EMBEDDING, &[1])]);
        let untied = shapes(&[(EMBEDDING, &[1]), (HEAD, &[1])]);
        let embedding = (EMBEDDING, &[4.0][..]);
        let head = (HEAD, &[4.0][..]);
        for vectors in [&[embedding][..], &[head], &[embedding, head]] {
            let (weights, _folder) = stored(vectors);
            assert_eq!(weights.check(&tied), Ok(()));
            assert_eq!(weights.read(EMBEDDING), Ok(vec![4.0]));
        }
        let differing = [embedding, (HEAD, &[5.0])];
        assert_refused(stored(&differing).0.check(&tied), "tie_word_embeddings to false");
        assert_refused(stored(&[embedding]).0.check(&untied), "tie_word_embeddings to true");
        assert_refused(stored(&[head]).0.check(&untied), EMBEDDING);
    }

    #[test]
    fn the_dtype_is_that_of_most_elements_and_integers_are_refused_and_the_message_says_why() {
        use safetensors::Dtype::{BF16, F32, I8};
        let view = |dtype, elements, bytes| TensorView::new(dtype, vec![elements], bytes).unwrap();
        let views = [
            ("matrix", view(BF16, 3, &[0; 6][..])),
            ("norm", view(F32, 1, &[0; 4])),
            ("other_norm", view(F32, 1, &[0; 4])),
            ("packed", view(I8, 9, &[0; 9])),
        ];
        let folder = folder_with(&[]);
        fs::write(folder.path().join(WEIGHTS), safetensors::serialize(views, None).unwrap())
            .unwrap();
        let weights = StoredWeights::open(folder.path()).unwrap().unwrap();
        assert_eq!(weights.dtype(), Dtype::Bf16);
        assert_refused(weights.check(&shapes(&[("packed", &[9])])), "packed is stored as I8");
    }

    #[test]
    fn values_that_are_not_finite_are_refused_by_tensor_and_the_message_says_why() {
        let (weights, _folder) = stored(&[("a", &[0.0, f32::NAN]), ("b", &[f32::NEG_INFINITY])]);
        assert_refused(weights.read("a"), "element 1 of a is NaN");
        assert_refused(weights.read("b"), "element 0 of b is -inf");
    }
}
