//! A compressed file gives what its content would.

use std::io::Write;

use crate::data::cache::TokenCache;
use crate::data::files::MAX_ROW_BYTES;
use crate::data::ingest::Ingest;
use crate::data::testing::*;
use crate::data::{Dataset, ReadOptions};

type Pack = fn(&[u8]) -> Vec<u8>;

const PACKERS: [(&str, Pack); 2] = [("gz", gzip), ("zst", zstandard)];

fn gzip(content: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(content).unwrap();
    encoder.finish().unwrap()
}

fn zstandard(content: &[u8]) -> Vec<u8> {
    zstd::encode_all(content, 1).unwrap()
}

fn fingerprint(name: &str, content: &[u8]) -> String {
    open(name, content, &bytes(), 16).unwrap().fingerprint()
}

#[test]
fn every_format_reads_the_same_compressed_and_in_several_members() {
    let with_header = [20_240_520, 1, 2].into_iter().chain([0; 253]).chain([7 << 16 | 9]);
    let tokens: Vec<u8> = with_header.flat_map(u32::to_le_bytes).collect();
    let texts = ["one", "two"];
    let parquet = super::parquet::parquet(
        "required binary text (UTF8);",
        &[(&texts, &[0, 0], None)],
        "snappy".parse().unwrap(),
    );
    for (name, content) in [
        ("a.txt", prose(70_000).into_bytes()),
        ("a.jsonl", utf16("{\"text\": \"one\"}\r\n{\"text\": \"two\"}")),
        ("a.CSV", b"prompt,completion\n1+1=,2\n".into()),
        ("a.bin", tokens),
        ("a.parquet", parquet),
    ] {
        let expected = fingerprint(name, &content);
        let (first, second) = content.split_at(content.len() / 2);
        for (extension, pack) in PACKERS {
            let members = [pack(first), pack(b""), pack(second)].concat();
            let packed_name = format!("{name}.{extension}");
            assert_eq!(fingerprint(&packed_name, &members), expected, "{packed_name}");
            assert_eq!(fingerprint(&packed_name, &content), expected, "unpacked {packed_name}");
        }
    }
}

#[test]
fn a_file_that_is_cut_off_anywhere_is_refused_even_if_bad_rows_are_skipped() {
    let rows = "{\"text\": \"one\"}\n{\"text\": \"two\"}\n";
    for (extension, pack) in PACKERS {
        let whole = pack(rows.as_bytes());
        let name = format!("a.jsonl.{extension}");
        for length in 4..whole.len() {
            assert_refused(open_skipping(&name, &whole[..length]), &[&name, "cut off"]);
        }
        let long = pack(prose(200_000).as_bytes());
        assert_refused(open_skipping("a.txt.gz", &long[..long.len() - 1]), &["cut off"]);
        let twice = open_skipping(&name, pack(&whole));
        assert_refused(twice, &["compressed twice"]);
    }
    assert_refused(open_skipping("a.tar.gz", gzip(b"a.txt")), &["an archive"]);
}

#[test]
fn limits_count_the_unpacked_bytes() {
    let endless = [zstandard(b"{\"text\": \""), zstandard(&[b'a'; 1 << 20]).repeat(65)].concat();
    let limit = format!("{} MiB", MAX_ROW_BYTES >> 20);
    assert_refused(open("a.jsonl.zst", endless, &bytes(), 16), &[&limit]);

    let folder = Folder::new();
    let file = folder.write("a.txt.gz", gzip(&[b'a'; 5000]));
    let cache = TokenCache { folder: folder.path().join("cache"), min_bytes: 5000 };
    let options = ReadOptions::new(16, VOCAB_SIZE);
    Dataset::open_with(&[file], &Ingest::new(&bytes(), &options), &cache).unwrap();
    assert_eq!(cache.folder.read_dir().unwrap().count(), 1);
}
