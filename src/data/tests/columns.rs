//! Every field is used, named as harmless, or refused.

use serde_json::{Value, json};

use crate::data::testing::*;
use crate::data::{Columns, Dataset, ReadOptions, Tokenizer};
use crate::error::Result;
use crate::setting::{COLUMNS, IGNORE_COLUMNS};

const PROSE: &str = "The tide turns at six in the evening";

fn tokenizer() -> Tokenizer {
    chat_tokenizer(TokenizerFamily::ByteLevel, TEMPLATE)
}

fn columns(renamed: &str, ignored: &str) -> Result<Columns> {
    let list = |text: &str| text.split_terminator(',').map(String::from).collect::<Vec<_>>();
    Columns::new(&list(renamed), &list(ignored))
}

/// Opens a data set with bad rows skipped, which must not hide a refused field.
fn read(name: &str, content: impl ToString, renamed: &str, ignored: &str) -> Result<Dataset> {
    let columns = columns(renamed, ignored)?;
    let options =
        ReadOptions { columns, skips_bad_rows: true, ..ReadOptions::new(999, VOCAB_SIZE) };
    open_as(name, content.to_string(), &tokenizer(), &options)
}

fn chat() -> Value {
    json!([{"role": "user", "content": "Tide?"}, {"role": "assistant", "content": "Six."}])
}

#[test]
fn ordinary_extra_fields_need_no_flag_and_are_named() {
    let mut annotated = chat();
    annotated[0]["toxic"] = false.into();
    annotated[0]["header"] = json!({"user-agent": PROSE});
    for (row, named) in [
        (
            json!({"text": "ab", "id": 7, "url": "x", "title": PROSE, "meta": {"a": PROSE}}),
            "id meta title url",
        ),
        (
            json!({"text": "ab", "dump": "CC-2024", "language_score": 0.9, "weight": 1}),
            "dump language_score weight",
        ),
        (
            json!({"text": "Q: Tide? A: Six.</s>", "question": "Tide?", "answer": "Six."}),
            "answer question",
        ),
        (
            json!({"messages": chat(), "prompt": "tide?", "solution": PROSE, "correct": true}),
            "correct prompt solution",
        ),
        (
            json!({"messages": chat(), "chosen": chat(), "rejected": [PROSE], "score_chosen": 8}),
            "chosen rejected score_chosen",
        ),
        (json!({"messages": annotated, "context": "", "label": null}), "context header toxic"),
        (
            json!({"instruction": "Tide?", "output": "Six.", "prompt": "### Tide?", "category": "sea"}),
            "category prompt",
        ),
        (
            json!({"input_ids": [1, 2], "text": PROSE, "completion_mask": [0, 1]}),
            "completion_mask text",
        ),
        (
            json!({"input_ids": [1, 2], "token_type_ids": [0, 0], "input_length": 2}),
            "input_length token_type_ids",
        ),
        (
            json!({"input_ids": [1, 2, 3], "labels": [-100, -100, 3], "prompt_length": 2}),
            "prompt_length",
        ),
        (
            json!({"text": "ab", "image_url": "x", "source": PROSE, "num_answers": 2}),
            "image_url num_answers source",
        ),
        (json!({"messages": chat(), "response": "Six.", "reasoning": "off"}), "reasoning response"),
        (
            json!({"messages": chat(), "chat_template_kwargs": {"enable_thinking": false, "xml_tools": []}}),
            "enable_thinking xml_tools",
        ),
    ] {
        let dataset =
            read("a.jsonl", &row, "", "").unwrap_or_else(|error| panic!("{row}: {error}"));
        assert_eq!(
            Vec::from_iter(&dataset.summary().notes.unused_fields),
            Vec::from_iter(named.split(' '))
        );
    }
}

#[test]
fn a_field_that_could_change_what_is_trained_stops_the_run_until_it_is_ignored() {
    let with = |name: &str, value: Value| {
        let mut messages = chat();
        messages[1][name] = value;
        json!({"messages": messages})
    };
    for (row, field) in [
        (json!({"messages": chat(), "label": false}), "label"),
        (json!({"messages": chat(), "isCorrect": "FALSE"}), "isCorrect"),
        (json!({"messages": chat(), "sample_weight": 0.2}), "sample_weight"),
        (json!({"messages": chat(), "chosen": {"from": "gpt", "value": "Seven."}}), "chosen"),
        (json!({"messages": chat(), "documents": [{"text": PROSE}]}), "documents"),
        (json!({"messages": chat(), "images": ["a.png"]}), "images"),
        (with("loss_mask", 0.into()), "loss_mask"),
        (with("refusal", "No.".into()), "refusal"),
        (
            json!({"text": "Which? A) one B) two, or else none of those that are listed above", "answer": "B"}),
            "answer",
        ),
        (json!({"text": "ab", "french": PROSE}), "french"),
        (
            json!({"instruction": "Tide?", "context": "Tide? The tables say: Six.", "output": "Six."}),
            "context",
        ),
        (json!({"prompt": "Tide?", "completion": "Six.", "input": "Dover"}), "input"),
        (
            json!({"input_ids": [1, 2], "labels": [1, 2], "assistant_masks": [0, 0]}),
            "assistant_masks",
        ),
        (json!({"input_ids": [1, 2], "cu_seqlens": [0, 1, 2]}), "cu_seqlens"),
        (json!({"input_ids": [1, 2, 3], "target_ids": [-100, -100, 3]}), "target_ids"),
        (json!({"input_ids": [1, 2, 3], "completion_ids": [4]}), "completion_ids"),
        (json!({"input_ids": [1, 2, 3], "prompt_length": 2}), "prompt_length"),
        (json!({"messages": chat(), "kto_tag": false}), "kto_tag"),
        (json!({"messages": chat(), "feedback": "Thumbs down"}), "feedback"),
        (json!({"messages": chat(), "metadata": {"correct": false}}), "metadata"),
        (json!({"messages": chat(), "response": "Seven."}), "response"),
        (json!({"messages": chat(), "article": PROSE}), "article"),
        (json!({"messages": chat(), "image_path": "a.png"}), "image_path"),
        (json!({"messages": chat(), "rejected_response": "Never."}), "rejected_response"),
        (
            json!({"messages": chat(), "chat_template_kwargs": {"custom_instructions": "Be brief."}}),
            "custom_instructions",
        ),
        (with("content", json!([{"type": "text", "text": "Six.", "weight": 0}])), "weight"),
        (json!({"text": "Tide?", "gold_answer": "Six."}), "gold_answer"),
        (
            json!({"instruction": "Tide?", "output": "I know.", "context_text": "no"}),
            "context_text",
        ),
        (json!({"instruction": "Translate", "output": "Six.", "source": PROSE}), "source"),
        (json!({"prompt": "Tide?", "completion": "Six.", "found": [{"text": PROSE}]}), "found"),
        (json!({"prompt": "Yes or no?", "completion": "Yes", "chosen": "no"}), "chosen"),
    ] {
        assert_refused(
            read("a.jsonl", &row, "", ""),
            &["line 1:", &format!("`{field}`"), &format!("{IGNORE_COLUMNS}")],
        );
        let summary = read("a.jsonl", &row, "", field).unwrap().summary().to_string();
        assert!(summary.ends_with(&format!("fields not used: {field:?}")), "{summary}");
    }
}

#[test]
fn fields_are_read_under_other_names_in_every_container() {
    let text = |dataset: Result<Dataset>| marked(&dataset.unwrap(), &tokenizer());
    let expected = text(read("a.jsonl", json!({"messages": chat()}), "", ""));
    let pair = json!({"chat": [{"from": "human", "value": "Tide?"}], "completion": "Old.",
                      "chosen": {"from": "gpt", "value": "Six."}, "rejected": "Go."});
    let spoken = json!({"turns": [{"by": "user", "text": "Tide?"}, {"by": "bot", "text": "Six."}]});
    for dataset in [
        read("a.csv", "A title\nText;Response\nTide?;Six.", "prompt=text,completion=response", ""),
        read("a.csv", "q,a\nTide?,Six.", "instruction=q, output = a", ""),
        read("a.jsonl", pair, "prompt=chat,completion=chosen", "rejected"),
        read("a.jsonl", spoken, "messages=turns,role=by,content=text", ""),
    ] {
        assert_eq!(text(dataset), expected);
    }
    assert_refused(
        read("a.csv", "text,response\nTide?,Six.", "", ""),
        &["`response`", &format!("{COLUMNS}")],
    );
}

#[test]
fn the_form_that_the_user_names_comes_before_the_others_of_a_row() {
    let row = json!({"messages": chat(), "problem": "Wind?", "solution": "West."});
    let renamed = "prompt=problem,completion=solution";
    assert_refused(read("a.jsonl", &row, renamed, ""), &[&format!("{IGNORE_COLUMNS} messages")]);
    let text = marked(&read("a.jsonl", &row, renamed, "messages").unwrap(), &tokenizer()).concat();
    assert!(text.contains("«West.") && !text.contains("Six"), "{text}");
}

#[test]
fn the_advice_of_a_refusal_reads_the_field() {
    let pair = "prompt=q,completion=a";
    for (field, renamed, advice) in [
        ("context", pair, "instruction=q,input=context,output=a"),
        ("context", "prompt=q,completion=a,input=context", "instruction=q,input=context,output=a"),
        ("system_prompt", pair, "system=system_prompt"),
    ] {
        let row = json!({"q": "Tide?", "a": "Six.", field: "At Dover."});
        assert_refused(read("a.jsonl", &row, renamed, ""), &[&format!("{COLUMNS} {advice}.")]);
        let followed =
            if advice.contains(',') { advice.into() } else { format!("{pair},{advice}") };
        let text = marked(&read("a.jsonl", &row, &followed, "").unwrap(), &tokenizer()).concat();
        assert!(text.contains("At Dover."), "{text}");
    }
    let row = json!({"messages": chat(), "label": 0, "context": "Dover"});
    assert_refused(read("a.jsonl", row, "", ""), &[&format!("{IGNORE_COLUMNS} label,context")]);
}

#[test]
fn a_renamed_field_must_be_in_some_row() {
    let rows = "q,a,context\nTide?,Six.,\nWind?,West.,Dover";
    for (context, ignored, is_found) in [("context", "", true), ("contxt", "context", false)] {
        let renamed = format!("instruction=q,output=a,input={context}");
        let dataset = read("a.csv", rows, &renamed, ignored).unwrap();
        let found = dataset.summary().renamed_fields();
        assert_eq!(columns(&renamed, "").unwrap().require_all_found(found).is_ok(), is_found);
    }
}

#[test]
fn a_renaming_that_cannot_be_meant_is_refused_and_the_message_says_why() {
    assert_refused(columns("question=prompt", ""), &["no field `question`", "comes first"]);
    assert_refused(columns("prompt", ""), &["prompt=question"]);
    assert_refused(columns("prompt=a,completion=a", ""), &["twice"]);
    assert_refused(columns("prompt=a", "A"), &["twice"]);
}

#[test]
fn every_switch_of_a_message_is_followed() {
    for switch in ["loss", "weight", "train", "training", "trainable"] {
        let mut messages = [chat(), chat()].map(|chat| chat.as_array().unwrap().clone()).concat();
        messages[1][switch] = false.into();
        let dataset = read("a.jsonl", json!({"messages": messages}), "", "").unwrap();
        assert_eq!(marked(&dataset, &tokenizer()).concat().matches('«').count(), 1, "{switch}");
    }
}
