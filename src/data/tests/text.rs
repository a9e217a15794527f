use crate::data::cache::TokenCache;
use crate::data::ingest::Ingest;
use crate::data::testing::*;
use crate::data::{Dataset, Example, ReadOptions};
use crate::setting::SEQ_LEN;

fn of_bytes(text: &str) -> Example {
    Example::new(&text.bytes().map(u32::from).collect::<Vec<_>>())
}

#[test]
fn windows_do_not_overlap_and_a_short_last_one_needs_two_tokens() {
    let dataset = open("a.txt", "abcdefghij", &bytes(), 4).unwrap();
    assert_eq!(examples(&dataset), ["abcd", "efgh", "ij"].map(of_bytes));
    let summary = "running text as bytes: 3 examples, 10 tokens, 7 trained";
    assert_eq!(dataset.summary().to_string(), summary);
    for text in ["abcdefgh", "abcdefghi"] {
        let dataset = open("a.txt", text, &bytes(), 4).unwrap();
        assert_eq!(examples(&dataset), ["abcd", "efgh"].map(of_bytes));
    }
}

#[test]
fn a_start_token_opens_every_window_and_no_id_goes_untrained() {
    let tokenizer = Folder::new().tokenizer(TokenizerFamily::Prepending);
    let ids = tokenizer.encode("uvwxyz").unwrap();
    let dataset = open("a.txt", "uvwxyz", &tokenizer, 4).unwrap();
    let windows = ids.chunks(3).map(|ids| Example::new(&[&[START], ids].concat()));
    assert_eq!(examples(&dataset), windows.collect::<Vec<_>>());
    assert_eq!(dataset.summary().to_string(), "running text: 3 examples, 10 tokens, 7 trained");
}

#[test]
fn files_keep_their_order_and_no_window_spans_two() {
    let folder = Folder::new();
    let files = [
        folder.write("a.txt", "abcdef"),
        folder.write("b.jsonl", r#"{"input_ids": [120, 121]} {"input_ids": [121, 122]}"#),
        folder.write("c.txt", "ghi"),
        folder.write("d.jsonl", r#"{"text": "jk"}"#),
    ];
    let dataset = Dataset::open(&files, &bytes(), &ReadOptions::new(4, 128)).unwrap();
    assert_eq!(examples(&dataset), ["abcd", "ef", "xy", "yz", "ghi", "jk"].map(of_bytes));
}

#[test]
fn text_streamed_in_batches_has_the_ids_of_the_whole() {
    let folder = Folder::new();
    let text = prose(140_000);
    let tokenizer = folder.tokenizer(TokenizerFamily::Prepending);
    let options = ReadOptions::new(1000, VOCAB_SIZE);
    let ingest = Ingest { batch_bytes: 1, ..Ingest::new(&tokenizer, &options) };
    let cache = TokenCache { folder: folder.path().into(), min_bytes: u64::MAX };
    let dataset = Dataset::open_with(&[folder.write("a.txt", &text)], &ingest, &cache);
    let examples = examples(&dataset.unwrap());
    let ids = examples.iter().flat_map(Example::targets).flatten();
    assert!(ids.eq(&tokenizer.encode(&text).unwrap()));
}

#[test]
fn text_is_the_same_however_it_was_saved() {
    let clean = "Première ligne\n\nsecond line\n";
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    for saved in [windows.clone().into_bytes(), utf16(&windows)] {
        assert_eq!(examples(&open("a.txt", saved, &bytes(), 64).unwrap()), [of_bytes(clean)]);
    }
}

#[test]
fn a_byte_outside_the_vocabulary_is_named_with_its_line() {
    let folder = Folder::new();
    let tokenizer = bytes();
    let files = [folder.write("a.txt", "plain line\n".repeat(20_000) + "café\nmore\n")];
    let options = ReadOptions::new(8, 128);
    let ingest = Ingest { batch_bytes: 1, ..Ingest::new(&tokenizer, &options) };
    let cache = TokenCache { folder: folder.path().into(), min_bytes: u64::MAX };
    let phrases = ["a.txt, line 20001:", "byte 195", "vocab_size to 256"];
    assert_refused(Dataset::open_with(&files, &ingest, &cache), &phrases);
}

#[test]
fn a_tokenizer_larger_than_the_model_is_refused_and_the_message_says_why() {
    let folder = Folder::new();
    let tokenizer = folder.tokenizer(TokenizerFamily::ByteLevel);
    let files = [folder.write("a", "x\nbe")];
    let dataset = Dataset::open(&files, &tokenizer, &ReadOptions::new(8, 258));
    assert_refused(dataset, &["line 2:", "\"be\"", "vocabulary of 258"]);
}

#[test]
fn too_little_to_predict_is_refused_and_the_message_says_why() {
    assert_refused(open("a.txt", "", &bytes(), 8), &["a.txt", "empty"]);
    assert_refused(open("a.txt", "\u{feff}", &bytes(), 8), &["a.txt", "empty"]);
    assert_refused(open("a.txt", "a", &bytes(), 8), &["a.txt", "two tokens"]);
    assert_refused(open("a.txt", "abc", &bytes(), 1), &[&format!("{SEQ_LEN}"), "at least 2"]);
}
