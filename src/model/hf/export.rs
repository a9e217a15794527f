//! Writes a model folder that transformers loads.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::path::Path;

use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::json;

use super::carried::CarriedTensor;
use super::companions::Companions;
use super::dtype::{encode_finite, to_safetensors, torch_name};
use super::names::{WEIGHTS, WEIGHTS_INDEX};
use super::shard::CHUNK_ELEMENTS;
use crate::durable::{create_folder, write_json};
use crate::error::{Error, Result};
use crate::gpu::Dtype;

/// The size of a shard. It bounds the memory of tools that load a file whole, and fits every common
/// file system.
const SHARD_BYTES: usize = 2_000_000_000;

pub(super) type NamedShape = (String, Vec<usize>);

/// Takes the values of one tensor in the order of its file, in as many calls as its source likes.
pub type ValueSink<'a> = &'a mut dyn FnMut(&[f32]) -> Result<()>;

/// Writes `tensors` to the new folder `to`, which appears whole or not at all.
///
/// `fetch` is called once for each tensor, in order, and what it passes on is not kept. The
/// config, with its dtype set, the tokenizer, template and generation files, and any carried tensors
/// come from `source`.
pub fn export(
    to: &Path,
    source: Option<&Companions>,
    dtype: Dtype,
    tensors: &[NamedShape],
    fetch: impl FnMut(&str, ValueSink) -> Result<()>,
) -> Result<()> {
    create_folder(to, |folder| {
        if let Some(source) = source {
            source.write_config(folder, dtype)?;
            source.write_others(folder)?;
        }
        write_weights(folder, &entries(source, dtype, tensors), SHARD_BYTES, fetch)
    })
}

/// One tensor of the files that are being written.
struct Entry<'a> {
    name_in_file: String,
    dtype: safetensors::Dtype,
    shape: Vec<usize>,
    source: EntrySource<'a>,
}

enum EntrySource<'a> {
    Fetched { name: &'a str, dtype: Dtype },
    Carried(&'a CarriedTensor),
}

impl Entry<'_> {
    fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    fn bytes(&self) -> usize {
        self.elements() * self.dtype.bitsize() / 8
    }
}

fn entries<'a>(
    source: Option<&'a Companions>,
    dtype: Dtype,
    tensors: &'a [NamedShape],
) -> Vec<Entry<'a>> {
    let wrapped_names = source.and_then(|source| source.wrapped_names);
    let fetched = tensors.iter().map(|(name, shape)| Entry {
        name_in_file: wrapped_names.map_or_else(|| name.clone(), |names| names.in_files(name)),
        dtype: to_safetensors(dtype),
        shape: shape.clone(),
        source: EntrySource::Fetched { name, dtype },
    });
    let carried = source.into_iter().flat_map(|source| &source.carried).map(|tensor| Entry {
        name_in_file: tensor.name.clone(),
        dtype: tensor.dtype(),
        shape: tensor.shape(),
        source: EntrySource::Carried(tensor),
    });
    let mut entries: Vec<_> = fetched.chain(carried).collect();
    // With the widest types first, every tensor is aligned for readers that map the file.
    entries.sort_by_key(|entry| Reverse(entry.dtype.bitsize()));
    entries
}

fn write_weights(
    folder: &Path,
    entries: &[Entry],
    shard_bytes: usize,
    mut fetch: impl FnMut(&str, ValueSink) -> Result<()>,
) -> Result<()> {
    let shards = split(entries, shard_bytes);
    if shards.len() <= 1 {
        return write_entries(&folder.join(WEIGHTS), entries, fetch);
    }
    let mut places = BTreeMap::new();
    for (number, shard) in (1..).zip(&shards) {
        let file = format!("model-{number:05}-of-{:05}.safetensors", shards.len());
        write_entries(&folder.join(&file), shard, &mut fetch)?;
        places.extend(shard.iter().map(|entry| (&entry.name_in_file, file.clone())));
    }
    let parameters: usize = entries.iter().map(Entry::elements).sum();
    let bytes: usize = entries.iter().map(Entry::bytes).sum();
    let totals = json!({"total_parameters": parameters, "total_size": bytes});
    write_json(&folder.join(WEIGHTS_INDEX), &json!({"metadata": totals, "weight_map": places}))
}

/// Splits the tensors into shards of at most `limit` bytes. A larger tensor gets a shard of its own.
fn split<'a, 'b>(entries: &'a [Entry<'b>], limit: usize) -> Vec<&'a [Entry<'b>]> {
    let mut shards = Vec::new();
    let mut start = 0;
    let mut held = 0;
    for (index, entry) in entries.iter().enumerate() {
        if index > start && held + entry.bytes() > limit {
            shards.push(&entries[start..index]);
            start = index;
            held = 0;
        }
        held += entry.bytes();
    }
    shards.push(&entries[start..]);
    shards
}

/// Writes `tensors` to one safetensors file.
pub(super) fn write_shard(
    path: &Path,
    dtype: Dtype,
    tensors: &[NamedShape],
    fetch: impl FnMut(&str, ValueSink) -> Result<()>,
) -> Result<()> {
    write_entries(path, &entries(None, dtype, tensors), fetch)
}

/// Streams one safetensors file. The crate's own writer is not used, because it reorders tensors
/// and its source of data cannot fail.
fn write_entries(
    path: &Path,
    entries: &[Entry],
    mut fetch: impl FnMut(&str, ValueSink) -> Result<()>,
) -> Result<()> {
    let failed = |cause| Error::writing(path, cause);
    let mut file = crate::durable::create_file(path).map_err(failed)?;
    file.write_all(&header(entries)).map_err(failed)?;
    for entry in entries {
        let mut written = 0;
        let mut write = |bytes: &[u8]| {
            written += bytes.len();
            file.write_all(bytes).map_err(failed)
        };
        match entry.source {
            EntrySource::Carried(tensor) => tensor.copy(write)?,
            EntrySource::Fetched { name, dtype } => fetch(name, &mut |values| {
                values.chunks(CHUNK_ELEMENTS).try_for_each(|chunk| {
                    let bytes = encode_finite(dtype, chunk);
                    write(&bytes.map_err(|value| does_not_fit(name, value, dtype))?)
                })
            })?,
        }
        let Entry { name_in_file, shape, .. } = entry;
        assert_eq!(written, entry.bytes(), "{name_in_file} does not fill the shape {shape:?}");
    }
    crate::durable::sync(&file).map_err(failed)
}

/// All that precedes the data, padded so that the data is aligned for readers that map it.
fn header(entries: &[Entry]) -> Vec<u8> {
    let mut end = 0;
    let infos = entries.iter().map(|entry| {
        let data_offsets = (end, end + entry.bytes());
        end = data_offsets.1;
        let info = TensorInfo { dtype: entry.dtype, shape: entry.shape.clone(), data_offsets };
        (entry.name_in_file.clone(), info)
    });
    // transformers 4 refuses a file that does not name its framework.
    let framework = HashMap::from([("format".into(), "pt".into())]);
    let header = Metadata::new(Some(framework), infos.collect()).expect("offsets follow shapes");
    let mut text = serde_json::to_vec(&header).expect("a header has only string keys");
    text.resize(text.len().next_multiple_of(8), b' ');
    [&(text.len() as u64).to_le_bytes()[..], &text].concat()
}

fn does_not_fit(name: &str, value: f32, dtype: Dtype) -> Error {
    if value.is_finite() {
        let dtype = torch_name(dtype);
        Error::input(format!("{name} holds {value:e}, which {dtype} cannot store; save it as f32"))
    } else {
        Error::diverged(format!("{name} holds {value}, so the model is not worth saving"))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use serde_json::Value;

    use safetensors::SafeTensors;

    use super::super::StoredWeights;
    use super::super::json_file::JsonFile;
    use super::super::names::{CONFIG, GENERATION_CONFIG, TOKENIZER};
    use super::super::testing::{assert_fails, assert_refused, folder_with, names_in, shapes};
    use super::*;
    use crate::error::ErrorKind;

    fn export_one(to: &Path, source: Option<&Path>, dtype: Dtype, value: f32) -> Result<()> {
        let source = source.map(Companions::read).transpose()?;
        export(to, source.as_ref(), dtype, &shapes(&[("w", &[1])]), |_, sink| sink(&[value]))
    }

    #[test]
    fn every_dtype_comes_back_and_suits_the_reference_reader() {
        let values = [0.5, -1.0, 2.0, 0.0, 96.0, -0.25];
        let tensors = shapes(&[("w", &[2, 3])]);
        for dtype in Dtype::ALL {
            let parent = folder_with(&[]);
            let to = parent.path().join("new/model");
            export(&to, None, dtype, &tensors, |_, sink| values.chunks(4).try_for_each(sink))
                .unwrap();
            assert_eq!(names_in(&parent.path().join("new")), ["model"]);
            let weights = StoredWeights::open(&to).unwrap().unwrap();
            assert_eq!(weights.check(&tensors), Ok(()));
            assert_eq!((weights.dtype(), weights.read("w")), (dtype, Ok(values.to_vec())));
            let file = fs::read(to.join(WEIGHTS)).unwrap();
            let (header_bytes, header) = SafeTensors::read_metadata(&file).unwrap();
            assert_eq!(header_bytes % 8, 0);
            assert_eq!(header.metadata().as_ref().unwrap()["format"], "pt");
        }
    }

    #[test]
    fn shards_respect_the_limit_and_tensors_are_fetched_once_in_order() {
        let tensors = shapes(&[("z", &[9]), ("b", &[2]), ("y", &[2]), ("a", &[1])]);
        let folder = folder_with(&[]);
        let mut fetched = Vec::new();
        let fetch = |name: &str, sink: ValueSink| {
            let values = vec![fetched.len() as f32; tensors[fetched.len()].1.iter().product()];
            fetched.push(name.to_owned());
            sink(&values)
        };
        write_weights(folder.path(), &entries(None, Dtype::F32, &tensors), 16, fetch).unwrap();
        assert_eq!(fetched, ["z", "b", "y", "a"]);
        let index = JsonFile::read(&folder.path().join(WEIGHTS_INDEX)).unwrap();
        let shard = |number| format!("model-0000{number}-of-00003.safetensors");
        let places = json!({"z": shard(1), "b": shard(2), "y": shard(2), "a": shard(3)});
        assert_eq!(index.fields["weight_map"], places);
        assert_eq!(index.fields["metadata"]["total_size"], 56);
        let weights = StoredWeights::open(folder.path()).unwrap().unwrap();
        assert_eq!(weights.check(&tensors), Ok(()));
        assert_eq!(weights.read("y"), Ok(vec![2.0; 2]));
    }

    #[test]
    fn the_source_gives_its_settings_and_nothing_else() {
        let source = folder_with(&[
            (CONFIG, r#"{"torch_dtype": "float32", "rms_norm_eps": 1e-5}"#),
            (GENERATION_CONFIG, "\u{feff}{}"),
            (TOKENIZER, "{ }"),
            ("chat_template.jinja", "{{ x }}"),
            ("pytorch_model.bin", "old weights"),
        ]);
        let to = source.path().join("out");
        export_one(&to, Some(source.path()), Dtype::Bf16, 1.0).unwrap();
        let names = ["chat_template.jinja", CONFIG, GENERATION_CONFIG, WEIGHTS, TOKENIZER];
        assert_eq!(names_in(&to), names);
        let text = |name| fs::read_to_string(to.join(name)).unwrap();
        let config = json!({"torch_dtype": "bfloat16", "rms_norm_eps": 1e-5, "dtype": "bfloat16"});
        assert_eq!(serde_json::from_str::<Value>(&text(CONFIG)).unwrap(), config);
        assert_eq!([text(GENERATION_CONFIG), text(TOKENIZER)], ["{}", "{ }"]);
        let permissions = |path: &Path| path.metadata().unwrap().permissions();
        assert_eq!(permissions(&to.join(WEIGHTS)), permissions(&source.path().join(CONFIG)));
        fs::create_dir(source.path().join("ordinary")).unwrap();
        assert_eq!(permissions(&to), permissions(&source.path().join("ordinary")));
    }

    #[test]
    fn nothing_is_replaced_even_if_it_appears_meanwhile() {
        let parent = folder_with(&[("taken/notes", "mine")]);
        let taken = parent.path().join("taken");
        let late = parent.path().join("late");
        assert_refused(export_one(&taken, None, Dtype::F32, 1.0), "already exists");
        let interloper = |_: &Path| fs::create_dir(&late).map_err(|e| Error::writing(&late, e));
        assert_refused(create_folder(&late, interloper), "already exists");
        assert_eq!(names_in(parent.path()), ["late", "taken"]);
        assert_eq!(names_in(&taken), ["notes"]);
    }

    #[test]
    fn a_failed_export_leaves_nothing() {
        let parent = folder_with(&[]);
        let to = parent.path().join("model");
        assert_refused(export_one(&to, None, Dtype::F16, 7e4), "w holds 7e4, which float16");
        assert_fails(
            export_one(&to, None, Dtype::F32, f32::NAN),
            ErrorKind::Diverged,
            "w holds NaN",
        );
        let lost = |_: &str, _: ValueSink| Err(Error::fault("lost"));
        let result = export(&to, None, Dtype::F32, &shapes(&[("w", &[1])]), lost);
        assert_fails(result, ErrorKind::Fault, "lost");
        assert!(names_in(parent.path()).is_empty());
    }
}
