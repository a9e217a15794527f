//! Writes a GGUF file, a piece of a tensor at a time.

use std::io::Write;
use std::path::Path;

use super::header::{ALIGNMENT, TENSOR_TYPES, VERSION, value_type};
use super::metadata::{Metadata, Value};
use crate::durable::{self, STAGING};
use crate::error::{Error, Result};
use crate::model::hf::GGUF_MAGIC;
use crate::quant::Format;

/// Takes the bytes of one tensor, in as many calls as their source likes.
pub type ByteSink<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

pub struct NewTensor<S> {
    pub name: String,
    /// The outermost size first.
    pub shape: Vec<usize>,
    pub format: Format,
    /// What the caller makes its bytes from.
    pub source: S,
}

impl<S> NewTensor<S> {
    /// Some of its rows as they are stored. Refuses values that overflow its format.
    pub fn encode(&self, values: &[f32]) -> Result<Vec<u8>> {
        let Self { name, format, .. } = self;
        let bytes = format.encode(values);
        if format.first_damaged_block(&bytes).is_some() {
            let format = format.name();
            return Err(Error::input(format!("{name} does not fit into {format}; save it as f32")));
        }
        Ok(bytes)
    }

    fn byte_count(&self) -> usize {
        self.format.bytes(self.shape.iter().product())
    }
}

/// Writes the new file `to`, which appears whole or not at all. `fill` is called once for each
/// tensor, in order.
pub fn write<S>(
    to: &Path,
    metadata: &Metadata,
    tensors: &[NewTensor<S>],
    mut fill: impl FnMut(&NewTensor<S>, ByteSink) -> Result<()>,
) -> Result<()> {
    if to.symlink_metadata().is_ok() {
        let to = to.display();
        return Err(Error::input(format!(
            "{to} already exists; move it away or choose another name"
        )));
    }
    let failed = |cause| Error::writing(to, cause);
    let folder = to.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
    std::fs::create_dir_all(folder).map_err(failed)?;
    let staging = tempfile::Builder::new().prefix(STAGING).make_in(folder, durable::create_file);
    let mut file = staging.map_err(failed)?;
    let mut put = |bytes: &[u8]| file.as_file_mut().write_all(bytes).map_err(failed);
    let padding = |len: usize| vec![0; len.next_multiple_of(ALIGNMENT) - len];
    let header = header(metadata, tensors);
    put(&header)?;
    put(&padding(header.len()))?;
    for tensor in tensors {
        let mut written = 0;
        fill(tensor, &mut |bytes| {
            written += bytes.len();
            put(bytes)
        })?;
        assert_eq!(written, tensor.byte_count(), "{} does not fill its shape", tensor.name);
        put(&padding(written))?;
    }
    durable::sync(file.as_file()).map_err(failed)?;
    file.persist_noclobber(to).map_err(|refusal| failed(refusal.error))?;
    durable::sync_folder(folder).map_err(failed)
}

fn header<S>(metadata: &Metadata, tensors: &[NewTensor<S>]) -> Vec<u8> {
    let mut bytes = GGUF_MAGIC.to_vec();
    bytes.extend(VERSION.to_le_bytes());
    put_size(&mut bytes, tensors.len());
    put_size(&mut bytes, metadata.0.len());
    for (key, value) in &metadata.0 {
        put_text(&mut bytes, key);
        bytes.extend(type_of(value).to_le_bytes());
        put_value(&mut bytes, value);
    }
    let mut start = 0;
    for tensor in tensors {
        put_text(&mut bytes, &tensor.name);
        bytes.extend((tensor.shape.len() as u32).to_le_bytes());
        tensor.shape.iter().rev().for_each(|&size| put_size(&mut bytes, size));
        let kind = TENSOR_TYPES.iter().find(|(_, format)| *format == tensor.format);
        bytes.extend(kind.expect("a format of GGUF").0.to_le_bytes());
        put_size(&mut bytes, start);
        start += tensor.byte_count().next_multiple_of(ALIGNMENT);
    }
    bytes
}

fn type_of(value: &Value) -> u32 {
    match value {
        Value::Integer(_) => value_type::U32,
        Value::Float(_) => value_type::F32,
        Value::Bool(_) => value_type::BOOL,
        Value::Text(_) | Value::Unreadable => value_type::TEXT,
        Value::List(_) => value_type::LIST,
    }
}

/// llama.cpp takes a single integer only as a u32, and the kinds of tokens only as i32. Both have the
/// same bytes for any count. The only list that can be empty is that of the merges.
fn type_in_list(values: &[Value]) -> u32 {
    match values.first().map_or(value_type::TEXT, type_of) {
        value_type::U32 => value_type::I32,
        other => other,
    }
}

fn put_value(bytes: &mut Vec<u8>, value: &Value) {
    match value {
        Value::Integer(number) => {
            bytes.extend(u32::try_from(*number).expect("a u32").to_le_bytes())
        }
        Value::Float(number) => bytes.extend(number.to_le_bytes()),
        Value::Bool(flag) => bytes.push(u8::from(*flag)),
        Value::Text(text) => put_text(bytes, text),
        Value::List(values) => {
            bytes.extend(type_in_list(values).to_le_bytes());
            put_size(bytes, values.len());
            values.iter().for_each(|value| put_value(bytes, value));
        }
        Value::Unreadable => unreachable!("only a file that was read has such a value"),
    }
}

fn put_text(bytes: &mut Vec<u8>, text: &str) {
    put_size(bytes, text.len());
    bytes.extend(text.as_bytes());
}

fn put_size(bytes: &mut Vec<u8>, size: usize) {
    bytes.extend((size as u64).to_le_bytes());
}
