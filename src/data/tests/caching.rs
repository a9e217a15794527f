use std::fs::{self, File};
use std::path::PathBuf;
use std::time::SystemTime;

use crate::data::ReadOptions;
use crate::data::cache::TokenCache;
use crate::data::ingest::Ingest;
use crate::data::testing::*;
use crate::data::{Dataset, Example, Tokenizer};
use crate::error::Result;

const ROWS: &str = r#"{"input_ids": [1, 2, 3], "labels": [-100, -100, 3]} {"input_ids": [4, 200]}"#;

/// Text and rows, with a cache that takes data of any size.
struct Cached {
    folder: Folder,
    files: [PathBuf; 2],
    cache: TokenCache,
}

impl Cached {
    fn new() -> Self {
        let folder = Folder::new();
        let files = [folder.write("a.txt", "to be or not"), folder.write("b.jsonl", ROWS)];
        let cache = TokenCache { folder: folder.path().join("cache"), min_bytes: 0 };
        Self { folder, files, cache }
    }

    fn open(&self, tokenizer: &Tokenizer, vocab_size: usize, seq_len: usize) -> Result<Dataset> {
        let options = ReadOptions::new(seq_len, vocab_size);
        Dataset::open_with(&self.files, &Ingest::new(tokenizer, &options), &self.cache)
    }

    fn examples(&self) -> Vec<Example> {
        examples(&self.open(&bytes(), VOCAB_SIZE, 5).unwrap())
    }

    fn entries(&self) -> Vec<PathBuf> {
        fs::read_dir(&self.cache.folder).unwrap().map(|entry| entry.unwrap().path()).collect()
    }
}

fn backdate(path: &PathBuf) {
    File::options().write(true).open(path).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
}

#[test]
fn small_data_stays_in_memory_and_gives_the_same_examples() {
    let mut cached = Cached::new();
    cached.cache.min_bytes = 1000;
    let in_memory = cached.examples();
    assert!(!cached.cache.folder.exists());
    cached.cache.min_bytes = 0;
    assert_eq!(cached.examples(), in_memory);
    assert_eq!(cached.entries().len(), 1);
}

#[test]
fn a_store_is_reused_under_another_file_name_and_length() {
    let mut cached = Cached::new();
    let first = cached.examples();
    let entries = cached.entries();
    backdate(&entries[0]);
    cached.files[1] = cached.folder.write("copy.jsonl", ROWS);
    assert_eq!(cached.examples(), first);
    assert_eq!(cached.open(&bytes(), VOCAB_SIZE, 3).unwrap().len(), 6);
    assert_eq!(cached.entries(), entries);
    assert_eq!(entries[0].metadata().unwrap().modified().unwrap(), SystemTime::UNIX_EPOCH);
}

#[test]
fn other_content_tokenizers_or_vocabularies_never_share_a_store() {
    let cached = Cached::new();
    let first = cached.examples();
    cached.folder.write("a.txt", "TO be or not");
    assert_ne!(cached.examples(), first);
    for family in [TokenizerFamily::Prepending, TokenizerFamily::Metaspace] {
        cached.open(&Folder::new().tokenizer(family), VOCAB_SIZE, 5).unwrap();
    }
    assert_refused(cached.open(&bytes(), 200, 5), &["b.jsonl, line 1:", "vocabulary of 200"]);
    assert_eq!(cached.entries().len(), 4, "the refused data must leave nothing behind");
}

#[test]
fn a_store_is_not_reused_under_another_chat_template() {
    let cached = Cached::new();
    cached.folder.write("b.jsonl", r#"{"prompt": "a", "completion": "b"}"#);
    let [first, second] = [TEMPLATE.into(), format!("<s>{TEMPLATE}")].map(|template| {
        examples(
            &cached
                .open(&chat_tokenizer(TokenizerFamily::ByteLevel, &template), VOCAB_SIZE, 99)
                .unwrap(),
        )
    });
    assert_ne!(first, second);
}

#[test]
fn a_store_remembers_skipped_rows_and_never_hides_them_from_a_strict_run() {
    let cached = Cached::new();
    cached.folder.write("b.jsonl", format!("{ROWS}\n{{"));
    let tokenizer = bytes();
    let options = ReadOptions { skips_bad_rows: true, ..ReadOptions::new(5, VOCAB_SIZE) };
    let ingest = Ingest::new(&tokenizer, &options);
    for _ in 0..2 {
        let dataset = Dataset::open_with(&cached.files, &ingest, &cached.cache).unwrap();
        assert!(dataset.summary().to_string().contains("1 bad row skipped"));
    }
    assert_refused(cached.open(&tokenizer, VOCAB_SIZE, 5), &["b.jsonl, line 2:"]);
}

#[test]
fn a_store_damaged_anywhere_is_made_again() {
    let cached = Cached::new();
    let expected = cached.examples();
    let path = &cached.entries()[0];
    let whole = fs::read(path).unwrap();
    for at in (0..whole.len()).step_by(7) {
        let mut flipped = whole.clone();
        flipped[at] ^= 1;
        for damaged in [&flipped, &whole[..at]] {
            fs::write(path, damaged).unwrap();
            assert_eq!(cached.examples(), expected);
            assert_eq!(fs::read(path).unwrap(), whole);
        }
    }
}

#[test]
fn an_unwritable_cache_falls_back_to_a_temporary_file() {
    let mut cached = Cached::new();
    let expected = cached.examples();
    // No permission stops root, but nobody can make a folder inside a file.
    cached.cache.folder = cached.files[0].join("cache");
    assert_eq!(cached.examples(), expected);
}

#[test]
fn only_abandoned_partial_stores_are_removed() {
    let cached = Cached::new();
    fs::create_dir(&cached.cache.folder).unwrap();
    let [abandoned, growing, old_store] = ["cache/a.partial", "cache/b.partial", "cache/c.tokens"]
        .map(|name| cached.folder.write(name, ""));
    backdate(&abandoned);
    backdate(&old_store);
    cached.examples();
    assert_eq!([abandoned, growing, old_store].map(|path| path.exists()), [false, true, true]);
}

#[test]
fn threads_may_race_to_make_a_store_and_share_one() {
    let cached = Cached::new();
    let (a, b) = rayon::join(|| cached.examples(), || cached.examples());
    let shared = cached.open(&bytes(), VOCAB_SIZE, 5).unwrap();
    assert_eq!(rayon::join(|| examples(&shared), || examples(&shared)), (a, b));
    assert_eq!(cached.entries().len(), 1);
}
