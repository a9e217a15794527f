use std::sync::Arc;

use parquet::basic::Compression;
use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

use crate::data::testing::*;
use crate::setting::COLUMNS;

/// Values, with their definition and repetition levels.
type Column<'a> = (&'a [&'a str], &'a [i16], Option<&'a [i16]>);

/// A file that has the columns twice, in two row groups.
pub fn parquet(fields: &str, columns: &[Column], compression: Compression) -> Vec<u8> {
    let schema = Arc::new(parse_message_type(&format!("message rows {{ {fields} }}")).unwrap());
    let properties = Arc::new(WriterProperties::builder().set_compression(compression).build());
    let mut file = SerializedFileWriter::new(Vec::new(), schema, properties).unwrap();
    for _ in 0..2 {
        let mut group = file.next_row_group().unwrap();
        for &(values, definitions, repetitions) in columns {
            let values: Vec<_> = values.iter().copied().map(ByteArray::from).collect();
            let mut column = group.next_column().unwrap().unwrap();
            column
                .typed::<ByteArrayType>()
                .write_batch(&values, Some(definitions), repetitions)
                .unwrap();
            column.close().unwrap();
        }
        group.close().unwrap();
    }
    file.into_inner().unwrap()
}

#[test]
fn chats_are_read_under_every_codec() {
    let fields = "optional binary image;
        optional group messages (LIST) { repeated group list { optional group element {
            optional binary role (STRING); optional binary content (STRING); } } }";
    let columns: [Column; 3] = [
        (&[], &[0], None),
        (&["user", "assistant"], &[4, 4], Some(&[0, 1])),
        (&["é", "b"], &[4, 4], Some(&[0, 1])),
    ];
    let tokenizer = chat_tokenizer(TokenizerFamily::ByteLevel, TEMPLATE);
    for codec in ["uncompressed", "snappy", "gzip(6)", "zstd(3)"] {
        let file = parquet(fields, &columns, codec.parse().unwrap());
        let dataset = open("train-00000", file, &tokenizer, 99).unwrap();
        let expected = "<|open|>user\né<|close|>\n<|open|>assistant\n«b<|close|>»\n";
        assert_eq!(marked(&dataset, &tokenizer), [expected; 2]);
        assert!(
            dataset.summary().to_string().starts_with("`messages` chats in Parquet: 2 examples")
        );
    }
}

#[test]
fn a_bad_row_is_named_by_its_number_and_text_needs_no_annotation() {
    let file = parquet("optional binary Text;", &[(&["ab"], &[1, 0], None)], Compression::SNAPPY);
    assert_refused(open("a.parquet", &file, &bytes(), 8), &["a.parquet, row 2:", "no value"]);
    assert_eq!(marked(&open_skipping("a.parquet", &file).unwrap(), &bytes()), ["a«b»"; 2]);
}

#[test]
fn other_columns_or_a_cut_off_file_are_refused_and_the_message_says_why() {
    let file = parquet("optional binary body;", &[(&["ab"], &[1], None)], Compression::SNAPPY);
    assert_refused(open("a.parquet", &file, &bytes(), 8), &[r#"["body"]"#, &format!("{COLUMNS}")]);
    for length in [0, 4, file.len() / 2, file.len() - 1] {
        assert_refused(open("a.parquet", &file[..length], &bytes(), 8), &["a.parquet", "cut off"]);
    }
}

#[test]
fn json_fields_are_parsed_and_the_nulls_that_pad_an_object_are_dropped() {
    let fields = "optional group messages (LIST) { repeated group list { optional binary element (JSON); } }
        optional group tools (LIST) { repeated group list { optional group element {
            optional binary name (STRING); optional binary default (STRING);
            optional binary shape (JSON); optional binary plain (STRING); optional binary odd (JSON); } } }";
    let messages =
        [r#"{"role": "user", "content": "a"}"#, r#"{"role": "assistant", "content": "b"}"#];
    let columns: [Column; 6] = [
        (&messages, &[3, 3], Some(&[0, 1])),
        (&["add"], &[4], Some(&[0])),
        (&[], &[3], Some(&[0])),
        (&[r#"{"x":1}"#], &[4], Some(&[0])),
        (&["[1]"], &[4], Some(&[0])),
        (&["no JSON"], &[4], Some(&[0])),
    ];
    let tokenizer =
        chat_tokenizer(TokenizerFamily::ByteLevel, &format!("{{{{ tools | tojson }}}}{TEMPLATE}"));
    let file = parquet(fields, &columns, Compression::SNAPPY);
    let text = marked(&open("a.parquet", file, &tokenizer, 199).unwrap(), &tokenizer).remove(0);
    let tools = r#"[{"name": "add", "shape": {"x": 1}, "plain": "[1]", "odd": "no JSON"}]"#;
    assert!(text.starts_with(tools) && text.contains("«b<|close|>»"), "{text}");
}

#[test]
fn other_columns_are_named_or_refused_as_in_json() {
    let file = |other: &str| {
        let fields = format!("optional binary text; optional binary {other};");
        parquet(&fields, &[(&["ab"], &[1], None), (&["cd"], &[1], None)], Compression::SNAPPY)
    };
    let summary = open("a.parquet", file("url"), &bytes(), 8).unwrap().summary().to_string();
    assert!(summary.ends_with(r#"fields not used: "url""#), "{summary}");
    assert_refused(open("a.parquet", file("response"), &bytes(), 8), &["row 1:", "`response`"]);
}
