//! The rows of a Parquet file, of which only the columns that mean something are read.

use std::fmt::Display;
use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use parquet::basic::Compression;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row};
use parquet::schema::types::Type;
use serde_json::{Map, Value};

use super::{Record, Rows, Source, too_large};
use crate::data::MAX_ROW_BYTES;
use crate::data::fields::{FORMS, is_known, names_a_form};
use crate::error::{Error, Result};

/// Values that are decoded at once. Each may be a whole book.
const BATCH_SIZE: usize = 64;

pub struct ParquetRows {
    path: PathBuf,
    rows: RowIter<'static>,
    rows_read: u64,
    bytes_per_row: f64,
}

impl ParquetRows {
    pub fn open(source: &Source) -> Result<Self> {
        let path = source.path;
        let file = File::open(path).map_err(|cause| Error::reading(path, cause))?;
        let reader = guarded(path, || SerializedFileReader::new(file))?;
        let metadata = reader.metadata();
        let schema = metadata.file_metadata().schema();
        let names: Vec<_> = schema.get_fields().iter().map(|column| column.name()).collect();
        if !names_a_form(&names) {
            return Err(Error::input(format!(
                "{} has the columns {names:?}; rename those to train on to {FORMS}",
                path.display()
            )));
        }
        let chunks = metadata.row_groups().iter().flat_map(|group| group.columns());
        let mut used = chunks.filter(|chunk| is_known(&chunk.column_path().parts()[0]));
        if let Some(codec) = used.find_map(|chunk| unread_codec(chunk.compression())) {
            let fault =
                format!("it is compressed with {codec}; write it with snappy, gzip or zstd");
            return Err(Error::reading(path, fault));
        }

        let bytes_per_row = source.bytes as f64 / metadata.file_metadata().num_rows().max(1) as f64;
        let columns = schema.get_fields().iter().filter(|column| is_known(column.name()));
        let columns =
            Type::group_type_builder(schema.name()).with_fields(columns.cloned().collect());
        let columns = guarded(path, || columns.build())?;
        let rows = RowIter::from_file_into(Box::new(reader)).with_batch_size(BATCH_SIZE);
        let rows = guarded(path, || rows.project(Some(columns)))?;
        Ok(Self { path: path.into(), rows, rows_read: 0, bytes_per_row })
    }
}

impl Rows for ParquetRows {
    fn next_row(&mut self) -> Result<Option<Record>> {
        let Some(row) = guarded(&self.path, || self.rows.next().transpose())? else {
            return Ok(None);
        };
        self.rows_read += 1;
        let json = object(&row).map(|row| row.to_string()).and_then(|json| match json.len() {
            ..=MAX_ROW_BYTES => Ok(json),
            _ => Err(Error::input(too_large(MAX_ROW_BYTES))),
        });
        Ok(Some(Record { line: self.rows_read, json }))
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

/// The decoder panics on some damaged files, which are bad input all the same.
fn guarded<T, E: Display>(path: &Path, decode: impl FnOnce() -> Result<T, E>) -> Result<T> {
    let cause = match catch_unwind(AssertUnwindSafe(decode)) {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(cause)) => cause.to_string(),
        Err(_) => "the decoder gave up".into(),
    };
    let fault = format!("it is cut off or damaged ({cause:.200}); download or write it again");
    Err(Error::reading(path, fault))
}

fn object(row: &Row) -> Result<Value> {
    let fields = row.get_column_iter().map(|(name, field)| Ok((name.clone(), value(field)?)));
    fields.collect::<Result<Map<_, _>>>().map(Value::Object)
}

/// As the crate's own conversion, but that turns text without a string annotation into Base64.
fn value(field: &Field) -> Result<Value> {
    match field {
        Field::Group(row) => object(row),
        Field::ListInternal(list) => list.elements().iter().map(value).collect(),
        Field::Bytes(bytes) => str::from_utf8(bytes.data())
            .map(Value::from)
            .map_err(|_| Error::input("a value is not valid UTF-8; store text as strings")),
        other => Ok(other.to_json_value()),
    }
}
