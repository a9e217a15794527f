//! The formats of data files. Every format that holds rows gives each row as a JSON object.

mod bin;
mod compression;
mod detect;
mod json;
mod parquet;
mod rows;
mod table;

pub use self::compression::{content_extension, unpacked_name};
pub use self::detect::{
    DataFile, FileFormat, RowFormat, is_unsupported_extension, refuse_by_extension,
};
pub use self::json::{JsonRows, reason};
use self::parquet::ParquetRows;
pub use self::rows::{MAX_ROW_BYTES, RawRow, RowSource};
pub use self::table::TableRows;
use super::columns::Columns;
use crate::error::Result;

/// Opens a file whose rows are stored in `format`.
pub fn open_rows(
    file: &DataFile,
    format: RowFormat,
    columns: &Columns,
) -> Result<Box<dyn RowSource>> {
    Ok(match format {
        RowFormat::Json => Box::new(JsonRows::new(file.text()?, MAX_ROW_BYTES)),
        RowFormat::Table(header) => Box::new(TableRows::new(file.text()?, header, MAX_ROW_BYTES)?),
        RowFormat::Parquet => Box::new(ParquetRows::open(file, columns)?),
    })
}
