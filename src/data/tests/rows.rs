use serde_json::json;

use crate::data::files::{JsonRows, RowSource};
use crate::data::testing::*;
use crate::data::{Example, Tokenizer};
use crate::setting::SEQ_LEN;
use crate::text_file::TextReader;

const GOOD: &str = r#"{"input_ids": [1, 2]}"#;

fn rows(content: impl AsRef<[u8]>) -> Vec<Example> {
    examples(&open("a.jsonl", content, &bytes(), 8).unwrap())
}

#[test]
fn id_rows_get_no_special_tokens_and_masked_ones_keep_their_place() {
    let content = r#"{"input_ids": [5, 6, 7], "labels": [-100, -100, 9]}
        {"input_ids": [5, 6], "labels": [-100, -100]}
        {"input_ids": []}
        {"input_ids": [2, 3, 4, 5, 6], "labels": [-100, 3, 4, 5, 7]}"#;
    let tokenizer = Folder::new().tokenizer(TokenizerFamily::Prepending);
    let dataset = open("a.jsonl", content, &tokenizer, 4).unwrap();
    let masked = Example::with_labels(&[5, 6, 7], &[None, None, Some(9)]).unwrap();
    let empty = Example::new(&[]);
    assert_eq!(examples(&dataset), [masked, empty.clone(), empty, Example::new(&[2, 3, 4, 5])]);
    assert_eq!(
        dataset.summary().to_string(),
        "`input_ids` rows: 4 examples, 9 tokens, 4 trained; 1 row truncated to 4 tokens, which \
         loses 1 trained token; 2 rows with nothing to train"
    );
}

#[test]
fn a_text_row_has_one_start_and_one_end_token() {
    let tokenizer = Folder::new().tokenizer(TokenizerFamily::Prepending);
    let content = r#"{"text": "x"} {"text": "<s>x</s>"} {"text": ""}"#;
    let framed = Example::new(&[tokenizer.encode_prompt("x").unwrap(), vec![END]].concat());
    assert_eq!(
        examples(&open("a.jsonl", content, &tokenizer, 5).unwrap()),
        [framed.clone(), framed, Example::new(&[])]
    );
}

#[test]
fn a_text_row_of_bytes_ends_with_the_model_s_end_token_if_it_has_one() {
    let folder = Folder::new();
    let row = r#"{"text": "ab"}"#;
    assert_eq!(rows(row), [Example::new(&[97, 98])]);
    let with_end = |id: u32| {
        folder.write("config.json", json!({"eos_token_id": id}).to_string());
        open("a.jsonl", row, &Tokenizer::open(folder.path()).unwrap(), 8)
    };
    assert_eq!(examples(&with_end(2).unwrap()), [Example::new(&[97, 98, 2])]);
    assert_refused(with_end(50256), &["end token 50256", "eos_token_id"]);
}

#[test]
fn a_text_row_longer_than_a_chunk_has_the_ids_of_the_whole() {
    let tokenizer = Folder::new().tokenizer(TokenizerFamily::Metaspace);
    let text = prose(40_000) + "x";
    let dataset = open("a.jsonl", json!({"text": text}).to_string(), &tokenizer, 50_000).unwrap();
    assert!(dataset.example(0).unwrap().inputs() == tokenizer.encode_prompt(&text).unwrap());
}

#[test]
fn rows_are_the_same_however_they_were_saved() {
    let a = r#"{"input_ids": [1, 2, 3]}"#;
    let b = r#"{"input_ids": [4, 5]}"#;
    let expected = [Example::new(&[1, 2, 3]), Example::new(&[4, 5])];
    for saved in [
        format!("{a}\n{b}"),
        format!("\u{feff}{a}\r\n\u{feff}{b}\r\n\x1a"),
        format!("\n\n  {a}\t\n \n{b}\n\n"),
        format!("{a},\n{b},\n"),
        format!("[{a},{b}]"),
        format!("```jsonl\n{a}\n{b}\n```"),
        format!("{a}\n{b}").replace("input_ids", "inputIds"),
        format!("[\n{a},\n{b}\n]\n").replace(": ", ":\n"),
        format!("{a}\n{b}").replace("input_ids", "Input_IDs"),
        format!("{a}\n{b}").replace('{', r#"{"id": {"text": "}"}, "score": 1, "labels": null, "#),
        format!("{a}\n{b}").replace(']', ".0]"),
    ] {
        assert_eq!(rows(&saved), expected, "{saved}");
        assert_eq!(rows(utf16(&saved)), expected, "{saved} in UTF-16");
    }
}

#[test]
fn python_s_nan_is_null_except_inside_text() {
    let row = r#"{"a": "\\", "b": NaN, "text": "\"NaN", "c": [-Infinity, Infinity]}"#;
    assert_eq!(rows(format!("{row}\n{row}")), vec![Example::new(&[34, 78, 97, 78]); 2]);
    assert_refused(open("a.jsonl", r#"{"text": NaN}"#, &bytes(), 8), &["no value for `text`"]);
}

#[test]
fn a_row_may_be_cut_anywhere_by_the_end_of_a_block() {
    let row = r#"{"a": {"b": "}\u00e9"}, "c": [-1.5e3, NaN], "input_ids": [1, 2]}"#;
    for inside in 0..row.len() {
        let content = format!("{}{row}\n{GOOD}", "\n".repeat((64 << 10) - inside));
        assert_eq!(rows(content).len(), 2, "cut after {inside} bytes");
    }
}

#[test]
fn padding_is_dropped_where_an_attention_mask_marks_it() {
    let content = r#"{"input_ids": [7, 8, 0, 0], "attention_mask": [1, 1, 0, 0]}
        {"input_ids": [0, 7, 8], "attention_mask": [0, 1, 1], "labels": [0, 7, 8]}"#;
    assert_eq!(rows(content), [Example::new(&[7, 8]), Example::new(&[7, 8])]);
}

#[test]
fn a_broken_row_is_named_with_its_file_and_line() {
    for (row, phrase) in [
        (r#"{"input_ids": [1, 2"#, "cut off"),
        (r#"{"input_ids": [1,"#, "cut off"),
        (r#"{"input_i"#, "cut off"),
        ("{'input_ids': [1, 2]}", "not valid JSON"),
        ("[1, 2, 3]", "must be a JSON object"),
        (r#"{"input_ids": [1, 300]}"#, "`input_ids[1]` is 300, outside the model's vocabulary"),
        (r#"{"input_ids": [1, 1, 1, 1, 1, 1, 1, 1, 4294967297]}"#, "outside the model's"),
        (r#"{"input_ids": [1, -100]}"#, "negative"),
        (r#"{"input_ids": [1, 2.5]}"#, "whole numbers"),
        (r#"{"input_ids": [[1, 2]]}"#, "flat list of numbers"),
        (r#"{"input_ids": "1 2"}"#, "flat list of numbers"),
        (r#"{"input_ids": [1, 2], "labels": [2]}"#, "has 1 entries but `input_ids` has 2"),
        (r#"{"input_ids": [1, 2], "labels": [-1, 2]}"#, "write -100"),
        (r#"{"input_ids": [1, 2], "labels": [1, 300]}"#, "`labels[1]` is 300"),
        (r#"{"input_ids": [1, 2], "completion_mask": [1, 0]}"#, "`completion_mask` could change"),
        (r#"{"input_ids": [1, 2], "position_ids": [3, 4]}"#, "count from 0"),
        (r#"{"input_ids": [1, 2], "seq_lengths": [3]}"#, "add up"),
        (r#"{"input_ids": [1, 2, 3], "attention_mask": [1, 0, 1]}"#, "one run of ones"),
        (r#"{"input_ids": [1, 2], "INPUT_IDS": [3, 4]}"#, "twice"),
        (r#"{"text": ["a", "b"]}"#, "one string"),
        (r#"{"text": null, "body": "a"}"#, r#"["text", "body"]"#),
        (r#"{"text": "ab"}"#, "`text` rows follow `input_ids` rows"),
    ] {
        let content = format!("{GOOD}\r\n\r\n{row}\r\n{GOOD}\r\n{GOOD}\r\n");
        assert_refused(open("a.jsonl", content, &bytes(), 8), &["a.jsonl, line 3:", phrase]);
    }
}

#[test]
fn lines_are_counted_through_indented_rows_and_across_blocks() {
    let content = format!("[\n{}{{}}]", "{\n\"input_ids\": [1, 2]\n},\n".repeat(5000));
    assert_refused(open("a.json", content, &bytes(), 8), &["line 15002:"]);
}

#[test]
fn a_file_that_ends_early_is_refused_and_the_message_says_why() {
    for content in [format!("[{GOOD},\n{GOOD}"), format!("{GOOD}\n{{\"input_ids\": [1")] {
        assert_refused(open("a.json", content, &bytes(), 8), &["line 2:", "cut off"]);
    }
}

#[test]
fn a_row_past_the_limit_is_refused_before_its_end_and_the_message_says_why() {
    let folder = Folder::new();
    let row = format!("{{\"text\": \"{}", "a".repeat(200_000));
    let path = folder.write("a.jsonl", format!("{GOOD}\n{row}\0"));
    let reader = TextReader::open(&path).unwrap();
    let mut rows = JsonRows::new(reader, 70_000);
    rows.next_row().unwrap();
    assert_refused(rows.next_row(), &["line 2:", "larger than the limit", "split"]);
}

#[test]
fn a_file_with_nothing_to_train_is_refused_and_the_message_says_why() {
    let masked = r#"{"input_ids": [1, 2, 3], "labels": [1, -100, -100]}"#;
    assert_refused(open("a.jsonl", masked, &bytes(), 8), &["a.jsonl", "every row is masked"]);
    let late = r#"{"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}"#;
    assert_refused(open("a.jsonl", late, &bytes(), 2), &[&format!("raise {SEQ_LEN}")]);
    for empty in ["", "\n\n", "[]"] {
        assert_refused(open("a.jsonl", empty, &bytes(), 8), &["a.jsonl", "empty"]);
    }
}

#[test]
fn the_documents_of_a_packed_row_are_examples_of_their_own() {
    let apart = rows(r#"{"input_ids": [1, 2, 3]} {"input_ids": [4, 5], "labels": [-100, 6]}"#);
    let packed = r#""input_ids": [1, 2, 3, 4, 5], "labels": [1, 2, 3, -100, 6]"#;
    for division in [r#""position_ids": [0, 1, 2, 0, 1]"#, r#""seq_lengths": [3, 2]"#] {
        assert_eq!(rows(format!("{{{packed}, {division}}}")), apart);
    }
}
