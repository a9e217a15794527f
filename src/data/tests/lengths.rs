//! No trained token is lost to a length that the user did not choose.

use serde_json::json;

use crate::data::testing::*;
use crate::data::{Example, ReadOptions};
use crate::setting::SEQ_LEN;

fn following_the_data(limit: usize) -> ReadOptions {
    ReadOptions { grows_to: Some(limit), ..ReadOptions::new(4, VOCAB_SIZE) }
}

#[test]
fn the_length_follows_the_longest_answer_up_to_the_model_s_limit() {
    let rows = "prompt,completion\na,b\nabcdefg,hi";
    let dataset = open_as("a.csv", rows, &bytes(), &following_the_data(9)).unwrap();
    assert_eq!(marked(&dataset, &bytes()), ["a«b»", "abcdefg«hi»"]);
    let beyond = open_as("a.csv", rows, &bytes(), &following_the_data(8));
    assert_refused(beyond, &["line 3: this row has 9 tokens", &format!("{SEQ_LEN} 8")]);
    let chosen = open("a.csv", rows, &bytes(), 8).unwrap().summary().to_string();
    assert!(
        chosen.ends_with("1 row truncated to 8 tokens, which loses 1 trained token"),
        "{chosen}"
    );
}

#[test]
fn every_token_of_a_long_document_is_predicted_once() {
    let texts = ["ab", "a longer one, to be", "cd", "ef", "the last is long too"];
    let rows: String = texts.iter().map(|text| json!({"text": text}).to_string()).collect();
    for family in [TokenizerFamily::ByteLevel, TokenizerFamily::Prepending] {
        let tokenizer = Folder::new().tokenizer(family);
        let predicted = |examples: &[Example]| -> Vec<_> {
            examples.iter().flat_map(Example::targets).copied().collect()
        };
        let whole = examples(&open("a.jsonl", &rows, &tokenizer, 99).unwrap());
        for seq_len in 2..24 {
            let dataset = open("a.jsonl", &rows, &tokenizer, seq_len).unwrap();
            let windows = examples(&dataset);
            assert_eq!(predicted(&windows), predicted(&whole), "{family:?}, {seq_len}");
            assert!(windows.iter().all(|window| {
                window.inputs().len() < seq_len && window.inputs().starts_with(tokenizer.start())
            }));
            // Counting and hashing take another way through the store than reading by number.
            let as_ids = windows.iter().map(|window| {
                let ids = [window.inputs(), &[window.targets().last().unwrap().unwrap()]].concat();
                json!({"input_ids": ids}).to_string()
            });
            let again = open("a.jsonl", as_ids.collect::<String>(), &tokenizer, 99).unwrap();
            assert_eq!(again.fingerprint(), dataset.fingerprint());
        }
    }
}

#[test]
fn documents_in_words_keep_the_usual_length_and_those_in_ids_stay_whole_if_they_can() {
    let count = |row: &str, limit| {
        open_as("a.jsonl", row, &bytes(), &following_the_data(limit)).unwrap().len()
    };
    let ids = r#"{"input_ids": [1, 2, 3, 4, 5, 6, 7], "labels": [1, 2, 3, 4, 5, 6, 7]}"#;
    assert_eq!([count(r#"{"text": "abcdefg"}"#, 9), count(ids, 9), count(ids, 5)], [2, 1, 2]);
}
