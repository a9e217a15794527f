//! The rows of a Parquet file, as the JSON that they were made from.

use std::collections::HashSet;
use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use parquet::basic::{Compression, ConvertedType};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row};
use parquet::schema::types::Type;
use serde_json::{Map, Value};

use super::detect::DataFile;
use super::rows::{MAX_ROW_BYTES, RawRow, RowSource, too_large};
use crate::data::columns::Columns;
use crate::data::field_names::FieldName;
use crate::data::row_form::FORMS;
use crate::error::{Error, Result};
use crate::setting::COLUMNS;
use crate::text_file::read_up_to;

/// How many values are decoded at once. It is small because each value may be a whole book.
const BATCH_SIZE: usize = 64;
const COPY_BYTES: usize = 1 << 20;

pub struct ParquetRows {
    path: PathBuf,
    rows: RowIter<'static>,
    /// The columns that are not decoded, because the user ignores them or their names show that
    /// they are harmless.
    unread: Vec<String>,
    /// The fields that hold JSON as text. Each is given by its path of names from the row.
    json_fields: HashSet<Vec<String>>,
    columns: Columns,
    rows_read: u64,
    bytes_per_row: f64,
}

impl ParquetRows {
    pub fn open(source: &DataFile, columns: &Columns) -> Result<Self> {
        let path = source.path;
        let file = seekable(source)?;
        let reader = guarded(path, || SerializedFileReader::new(file))?;
        let metadata = reader.metadata();
        let schema = metadata.file_metadata().schema();
        let names: Vec<_> = schema.get_fields().iter().map(|column| column.name()).collect();
        if !columns.complete_a_form(&names) {
            return Err(Error::input(format!(
                "{} has the columns {names:?}; Motley reads {FORMS}, so say which is which, as in \
                 {COLUMNS} prompt=question,completion=answer",
                path.display()
            )));
        }
        let is_decoded = |name: &str| {
            columns
                .in_row(name, &names)
                .is_some_and(|read_as| !FieldName::new(read_as).is_always_harmless())
        };
        let chunks = metadata.row_groups().iter().flat_map(|group| group.columns());
        let mut used = chunks.filter(|chunk| is_decoded(&chunk.column_path().parts()[0]));
        if let Some(codec) = used.find_map(|chunk| unread_codec(chunk.compression())) {
            let fault =
                format!("it is compressed with {codec}; write it with snappy, gzip or zstd");
            return Err(Error::reading(path, fault));
        }

        let bytes_per_row = source.bytes as f64 / metadata.file_metadata().num_rows().max(1) as f64;
        let unread = names.iter().filter(|name| !is_decoded(name)).map(|&name| name.into());
        let unread = unread.collect();
        let decoded = schema.get_fields().iter().filter(|column| is_decoded(column.name()));
        let decoded =
            Type::group_type_builder(schema.name()).with_fields(decoded.cloned().collect());
        let decoded = guarded(path, || decoded.build())?;
        let mut json_fields = HashSet::new();
        find_json_fields(&decoded, &mut Vec::new(), &mut json_fields);
        let rows = RowIter::from_file_into(Box::new(reader)).with_batch_size(BATCH_SIZE);
        Ok(Self {
            path: path.into(),
            rows: guarded(path, || rows.project(Some(decoded)))?,
            unread,
            json_fields,
            columns: columns.clone(),
            rows_read: 0,
            bytes_per_row,
        })
    }

    fn to_json(&self, row: &Row) -> Result<String> {
        // An undecoded column is only named in the summary, so any value can stand in for it.
        let mut fields: Map<_, _> =
            self.unread.iter().map(|name| (name.clone(), 0.into())).collect();
        for (name, field) in row.get_column_iter() {
            let value = match self.value(field, &mut vec![name.clone()]) {
                Err(_) if !self.columns.reads(name) => "binary".into(),
                value => value?,
            };
            fields.insert(name.clone(), value);
        }
        let json = Value::Object(fields).to_string();
        match json.len() {
            ..=MAX_ROW_BYTES => Ok(json),
            _ => Err(Error::input(too_large(MAX_ROW_BYTES))),
        }
    }

    /// Converts a field to JSON. `names` is its path from the row. The crate's own conversion would
    /// give Base64 for text that lacks a string annotation.
    fn value(&self, field: &Field, names: &mut Vec<String>) -> Result<Value> {
        let text = match field {
            Field::Group(group) => {
                let mut fields = Map::new();
                // Every object in a column has the keys of all, and null for those that it lacked.
                for (name, field) in group.get_column_iter().filter(|(_, it)| **it != Field::Null) {
                    names.push(name.clone());
                    fields.insert(name.clone(), self.value(field, names)?);
                    names.pop();
                }
                return Ok(fields.into());
            }
            Field::ListInternal(list) => {
                return list.elements().iter().map(|item| self.value(item, names)).collect();
            }
            Field::Str(text) => text,
            Field::Bytes(bytes) => str::from_utf8(bytes.data())
                .map_err(|_| Error::input("a value is not valid UTF-8; store text as strings"))?,
            other => return Ok(other.to_json_value()),
        };
        let parsed = self.json_fields.contains(names).then(|| serde_json::from_str(text).ok());
        Ok(parsed.flatten().unwrap_or_else(|| text.into()))
    }
}

/// Parquet is read from its end, so a compressed file is first unpacked into a temporary one.
fn seekable(source: &DataFile) -> Result<File> {
    if source.compression.is_none() {
        return File::open(source.path).map_err(|cause| Error::reading(source.path, cause));
    }
    let unwritable = |cause| Error::writing(&std::env::temp_dir(), cause);
    let mut copy = tempfile::tempfile().map_err(unwritable)?;
    let mut content = source.content()?;
    loop {
        let block = read_up_to(&mut content, COPY_BYTES, source.path)?;
        if block.is_empty() {
            return Ok(copy);
        }
        copy.write_all(&block).map_err(unwritable)?;
    }
}

/// Adds the paths of the JSON-typed fields within `of` to `found`. `names` is the path of `of`
/// itself. Paths leave out the two levels that Parquet wraps a list's items in.
fn find_json_fields(of: &Type, names: &mut Vec<String>, found: &mut HashSet<Vec<String>>) {
    let is_wrapper = |level: &Type| level.is_group() && level.get_fields().len() == 1;
    match of.get_basic_info().converted_type() {
        ConvertedType::JSON => _ = found.insert(names.clone()),
        _ if of.is_primitive() => {}
        ConvertedType::LIST if is_wrapper(of) => {
            let repeated = &of.get_fields()[0];
            let item = if is_wrapper(repeated) { &repeated.get_fields()[0] } else { repeated };
            find_json_fields(item, names, found);
        }
        _ => {
            for field in of.get_fields() {
                names.push(field.name().into());
                find_json_fields(field, names, found);
                names.pop();
            }
        }
    }
}

impl RowSource for ParquetRows {
    fn next_row(&mut self) -> Result<Option<RawRow>> {
        let Some(row) = guarded(&self.path, || self.rows.next().transpose())? else {
            return Ok(None);
        };
        self.rows_read += 1;
        Ok(Some(RawRow { line: self.rows_read, json: self.to_json(&row) }))
    }

    fn bytes_read(&self) -> u64 {
        (self.rows_read as f64 * self.bytes_per_row) as u64
    }
}

fn unread_codec(compression: Compression) -> Option<&'static str> {
    match compression {
        Compression::BROTLI(_) => Some("Brotli"),
        Compression::LZ4 | Compression::LZ4_RAW => Some("LZ4"),
        Compression::LZO => Some("LZO"),
        _ => None,
    }
}

/// Runs `decode`, and turns its error or its panic into an input error. The decoder panics on some
/// damaged files.
fn guarded<T, E: Display>(path: &Path, decode: impl FnOnce() -> Result<T, E>) -> Result<T> {
    let cause = match catch_unwind(AssertUnwindSafe(decode)) {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(cause)) => cause.to_string(),
        Err(_) => "the decoder gave up".into(),
    };
    let fault = format!("it is cut off or damaged ({cause:.200}); download or write it again");
    Err(Error::reading(path, fault))
}
