use serde_json::{Value, json};

use crate::data::testing::*;
use crate::data::{Example, Tokenizer};

fn trained(row: Value, tokenizer: &Tokenizer) -> String {
    marked(&open("a.jsonl", row.to_string(), tokenizer, 999).unwrap(), tokenizer).concat()
}

#[test]
fn with_a_template_instructions_are_chats() {
    let tokenizer = chat_tokenizer(TokenizerFamily::ByteLevel, TEMPLATE);
    let asked = json!([{"role": "user", "content": "Add\n\n1+1"}]);
    let answered = json!([{"role": "assistant", "content": "2"}]);
    for row in [
        json!({"instruction": "Add", "input": "1+1", "output": "2", "text": "Q: Add 1+1 A: 2"}),
        json!({"Instruction": "Add\n\n1+1", "input": "", "output": 2, "system": "", "history": []}),
        json!({"prompt": "Add\n\n1+1", "completion": "2"}),
        json!({"prompt": asked, "completion": answered}),
        json!({"prompt": asked, "completion": "2"}),
    ] {
        let expected = "<|open|>user\nAdd\n\n1+1<|close|>\n<|open|>assistant\n«2<|close|>»\n";
        assert_eq!(trained(row.clone(), &tokenizer), expected, "{row}");
    }
}

#[test]
fn earlier_answers_are_trained_in_a_history_but_not_in_a_prompt() {
    let tokenizer = chat_tokenizer(TokenizerFamily::ByteLevel, TEMPLATE);
    let alpaca = json!({"history": [["a", "b"]], "instruction": "c", "output": "d"});
    let alpaca = trained(alpaca, &tokenizer);
    assert!(alpaca.contains("«b<|close|>»") && alpaca.contains("«d<|close|>»"), "{alpaca}");
    let prompt = [("user", "a"), ("assistant", "b"), ("user", "c")];
    let prompt = prompt.map(|(role, content)| json!({"role": role, "content": content}));
    let completion = trained(json!({"prompt": prompt, "completion": "d"}), &tokenizer);
    assert_eq!(completion, alpaca.replace("«b<|close|>»", "b<|close|>"));
}

#[test]
fn without_a_template_alpaca_has_its_usual_wording() {
    let tokenizer = Folder::new().tokenizer(TokenizerFamily::ByteLevel);
    assert_eq!(
        trained(json!({"instruction": "Add", "input": "1+1", "output": "2"}), &tokenizer),
        "Below is an instruction that describes a task, paired with an input that provides further \
         context. Write a response that appropriately completes the request.\n\n\
         ### Instruction:\nAdd\n\n### Input:\n1+1\n\n### Response:\n«2</s>»"
    );
    let bare = trained(json!({"instruction": "Greet", "output": "Hi"}), &tokenizer);
    assert!(bare.contains("a task. Write") && bare.ends_with("Greet\n\n### Response:\n«Hi</s>»"));
}

#[test]
fn without_a_template_a_completion_follows_its_prompt_between_one_start_and_one_end() {
    let tokenizer = Folder::new().tokenizer(TokenizerFamily::Prepending);
    let ids = tokenizer.encode_prompt("xy</s>").unwrap();
    let expected =
        Example::with_labels(&ids, &[None, None, None, Some(ids[3]), Some(END)]).unwrap();
    let rows = r#"{"prompt": "x", "completion": "y"} {"prompt": "<s>x", "completion": "y</s>"}"#;
    let dataset = open("a.jsonl", rows, &tokenizer, 9).unwrap();
    assert_eq!(examples(&dataset), vec![expected; 2]);
    let summary =
        "`prompt`/`completion` rows, without a chat template: 2 examples, 10 tokens, 4 trained";
    assert_eq!(dataset.summary().to_string(), summary);
}

#[test]
fn a_token_that_joins_prompt_and_completion_is_trained() {
    let tokenizer = Folder::new().tokenizer(TokenizerFamily::ByteLevel);
    assert_eq!(trained(json!({"prompt": "Go ", "completion": "to"}), &tokenizer), "Go« to</s>»");
}

#[test]
fn a_missing_answer_is_refused_rather_than_taken_from_text_and_the_message_says_why() {
    let row = r#"{"instruction": "a", "output": null, "text": "a"}"#;
    assert_refused(open("a.jsonl", row, &bytes(), 999), &["line 1:", "`output` has no value"]);
    let row = r#"{"prompt": "a", "response": "b"}"#;
    assert_refused(open("a.jsonl", row, &bytes(), 999), &["has `prompt` but no `completion`"]);
}

#[test]
fn messages_spelled_in_a_prompt_are_never_trained_as_text() {
    let tokenizer = chat_tokenizer(TokenizerFamily::ByteLevel, TEMPLATE);
    let row = json!({"prompt": "[{'role': 'user', 'content': 'a'}]", "completion": "b"});
    assert_refused(open("a.jsonl", row.to_string(), &tokenizer, 99), &["`prompt`", "json.dumps"]);
    let extracted = json!({"prompt": "Who?", "completion": r#"[{"role": "cook"}]"#});
    assert!(trained(extracted, &tokenizer).contains(r#"«[{"role": "cook"}]<|close|>»"#));
}
