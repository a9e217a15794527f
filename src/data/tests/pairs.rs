//! Preference pairs, in TRL's forms and in those that public data sets have.

use serde_json::{Value, json};

use crate::data::testing::*;
use crate::data::{Dataset, Example, Preview, ReadOptions, Tokenizer};
use crate::error::Result;

fn tokenizer() -> Tokenizer {
    chat_tokenizer(TokenizerFamily::ByteLevel, TEMPLATE)
}

fn read(row: &Value, prefers_pairs: bool) -> Result<Dataset> {
    let options = ReadOptions { prefers_pairs, ..ReadOptions::new(999, VOCAB_SIZE) };
    open_as("a.jsonl", row.to_string(), &tokenizer(), &options)
}

/// The text of the chosen side and of the rejected one, with what is trained in «».
fn sides(row: &Value) -> [String; 2] {
    let text = |preview: &Preview| {
        let spans = preview.spans.iter();
        spans
            .map(|span| if span.trained { format!("«{}»", span.text) } else { span.text.clone() })
            .collect()
    };
    let chosen = read(row, true).unwrap().preview(0, &tokenizer()).unwrap();
    [text(&chosen), text(chosen.rejected.as_ref().unwrap())]
}

fn said(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

#[test]
fn text_gets_one_end_token_and_no_template() {
    let right = ["Tide?« Six.</s>»", "Tide?« Never.</s>»"];
    assert_eq!(
        sides(&json!({"prompt": "Tide?", "chosen": " Six.", "rejected": " Never.</s>"})),
        right
    );
    assert_eq!(sides(&json!({"chosen": "Tide? Six.", "rejected": "Tide? Never."})), right);
}

#[test]
fn a_token_that_spans_the_prompts_end_starts_both_completions() {
    let row = json!({"prompt": "May b", "chosen": "e", "rejected": "y"});
    assert_eq!(sides(&row), ["May «be</s>»", "May «by</s>»"]);
}

#[test]
fn the_start_token_comes_once() {
    let tokenizer = Folder::new().tokenizer(TokenizerFamily::Metaspace);
    for prompt in ["Tide?", "<s>Tide?"] {
        let row = json!({"prompt": prompt, "chosen": "a", "rejected": "b"}).to_string();
        let pair = open("a.jsonl", row, &tokenizer, 99).unwrap().example(0).unwrap();
        assert_eq!(pair.inputs().iter().filter(|&&id| id == START).count(), 2, "{prompt}");
    }
}

#[test]
fn every_spelling_of_a_chat_pair_trains_all_that_follows_the_prompt() {
    let question = said("user", "Tide?");
    let [good, bad] = ["Six.", ""].map(|answer| said("assistant", answer));
    let whole = json!([question, good]);
    let right = ["Six.", ""].map(|answer| {
        format!("<|open|>user\nTide?<|close|>\n<|open|>assistant\n«{answer}<|close|>\n»")
    });
    for row in [
        json!({"prompt": [question], "chosen": [good], "rejected": [bad]}),
        json!({"prompt": [question], "chosen": "Six.", "rejected": ""}),
        json!({"prompt": "Tide?", "chosen": [good], "rejected": [bad]}),
        json!({"chosen": whole, "rejected": [question, bad], "rejected_model": "a", "score_chosen": 8}),
        json!({"prompt": "Tide?", "chosen": whole, "rejected": [question, bad], "messages": whole}),
        json!({"conversations": [question], "chosen": good, "rejected": bad}),
    ] {
        assert_eq!(sides(&row), right, "{row}");
    }
}

#[test]
fn a_chat_beside_a_pair_is_read_unless_pairs_are_preferred_and_the_wording_says_so() {
    let [chosen, rejected] =
        ["Six.", "No."].map(|text| json!([said("user", "Tide?"), said("assistant", text)]));
    let row = json!({"messages": chosen, "chosen": chosen, "rejected": rejected});
    for prefers_pairs in [false, true] {
        let summary = read(&row, prefers_pairs).unwrap().summary().clone();
        assert_eq!(summary.has_pairs(), prefers_pairs);
        assert_eq!(summary.to_string().contains("dpo"), !prefers_pairs, "{summary}");
    }
}

#[test]
fn each_side_is_cut_at_its_end_and_a_pair_stays_whole_in_a_split() {
    let rows = [
        json!({"prompt_ids": [1, 2], "chosen_ids": [3, 4, 5], "rejected_ids": [6]}),
        json!({"prompt_ids": [1, 2, 3, 4], "chosen_ids": [5], "rejected_ids": [6]}),
        json!({"chosen_ids": [7, 8, 9], "rejected_ids": [7, 5]}),
    ];
    let dataset = open("a.jsonl", rows.map(|row| row.to_string()).join("\n"), &bytes(), 4).unwrap();
    let right = [
        Example::pair(&[1, 2], &[3, 4], &[6]),
        Example::pair(&[], &[], &[]),
        Example::pair(&[7], &[8, 9], &[5]),
    ];
    assert_eq!(examples(&dataset), right);
    let summary = json!(dataset.summary());
    let counts = ["pairs", "truncated_rows", "lost_tokens", "untrained_rows", "longest"];
    assert_eq!(counts.map(|key| summary[key].as_u64().unwrap()), [3, 2, 3, 1, 4]);

    let (rest, held_out) = dataset.split(0.3, 0).unwrap();
    let parts = [examples(&rest), examples(&held_out)].concat();
    assert!(parts.len() == 3 && right.iter().all(|pair| parts.contains(pair)));
}

#[test]
fn a_pair_that_would_train_something_else_is_refused_with_a_message_that_names_the_cause() {
    let [question, answer] = [said("user", "Tide?"), said("assistant", "Six.")];
    let untrained = json!({"role": "assistant", "content": "No.", "weight": 0});
    for (row, cause) in [
        (json!({"prompt": "Tide?", "chosen": "Six."}), "no `rejected`"),
        (json!({"prompt": "Tide?", "chosen": "Six.", "rejected": null}), "`rejected` has no value"),
        (json!({"question": "Tide?", "chosen": "Six.", "rejected": "No."}), "`question`"),
        (json!({"chosen": [answer], "rejected": [said("assistant", "No.")]}), "no `prompt`"),
        (
            json!({"prompt": "Wind?", "chosen": [question, answer], "rejected": [question, answer]}),
            "differs",
        ),
        (json!({"prompt": [question], "chosen": [answer], "rejected": [untrained]}), "not trained"),
        (json!({"chosen_ids": [1, 2], "rejected_ids": [1, 300]}), "`rejected_ids[1]`"),
        (
            json!({"chosen_ids": [1, 2], "rejected_ids": [1, 3], "chosen_mask": [1, 0]}),
            "`chosen_mask`",
        ),
    ] {
        assert_refused(read(&row, true), &["line 1:", cause]);
    }
    let folder = Folder::new();
    let pairs = folder.write("a.jsonl", r#"{"chosen": "ab", "rejected": "ac"}"#);
    let files = [pairs, folder.write("b.txt", "text")];
    assert_refused(
        Dataset::open(&files, &bytes(), &ReadOptions::new(9, 256)),
        &["a.jsonl", "b.txt"],
    );
}
