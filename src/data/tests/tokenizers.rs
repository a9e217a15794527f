use serde_json::json;

use crate::data::testing::{
    END, Folder, START, TokenizerFamily, assert_refused, bytes, examples, open,
};
use crate::data::{Example, Tokenizer};

#[test]
fn a_folder_without_a_tokenizer_reads_bytes() {
    let tokenizer = bytes();
    assert!(tokenizer.is_bytes());
    assert_eq!(tokenizer.encode_prompt("aé").unwrap(), [97, 195, 169]);
    assert_eq!(tokenizer.decode(&[97, 195, 169, 195, 98, 353]).unwrap(), "aé\u{fffd}b\u{fffd}");
}

#[test]
fn a_prompt_has_a_start_token_only_if_the_tokenizer_adds_one() {
    let llama = Folder::new().tokenizer(TokenizerFamily::Prepending);
    assert_eq!(llama.encode_prompt("be").unwrap()[0], START);
    let gpt2 = Folder::new().tokenizer(TokenizerFamily::ByteLevel);
    assert!(!gpt2.is_bytes());
    assert_eq!(gpt2.encode_prompt("be to").unwrap().len(), 2);
}

#[test]
fn decoding_keeps_special_tokens_and_survives_half_a_character() {
    let tokenizer = Folder::new().tokenizer(TokenizerFamily::ByteLevel);
    let ids = tokenizer.encode_prompt("to</s>é").unwrap();
    assert_eq!(tokenizer.decode(&ids).unwrap(), "to</s>é");
    assert_eq!(tokenizer.decode(&ids[..ids.len() - 1]).unwrap(), "to</s>\u{fffd}");
}

#[test]
fn saved_truncation_and_padding_are_ignored() {
    let folder = Folder::new();
    let mut json = TokenizerFamily::ByteLevel.json();
    json["truncation"] = json!({"max_length": 2, "strategy": "LongestFirst", "stride": 0});
    json["padding"] = json!({"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 1,
                             "pad_type_id": 0, "pad_token": "</s>"});
    folder.write("tokenizer.json", json.to_string());
    assert_eq!(Tokenizer::open(folder.path()).unwrap().encode_prompt("wxyz").unwrap().len(), 4);
}

#[test]
fn the_end_token_is_found_wherever_a_model_names_it() {
    for (name, settings) in [
        ("tokenizer_config.json", json!({"eos_token": {"content": "</s>"}})),
        ("special_tokens_map.json", json!({"eos_token": "</s>"})),
        ("config.json", json!({"eos_token_id": [END, 7]})),
        ("generation_config.json", json!({"eos_token_id": END})),
    ] {
        let folder = Folder::new();
        folder.write("tokenizer.json", TokenizerFamily::ByteLevel.json().to_string());
        folder.write(name, settings.to_string());
        assert_eq!(Tokenizer::open(folder.path()).unwrap().end(), Some(END), "{name}");
    }
}

#[test]
fn the_tokenizer_s_end_token_wins_over_the_model_s() {
    let folder = Folder::new();
    folder.write("config.json", r#"{"eos_token_id": 7}"#);
    assert_eq!(folder.tokenizer(TokenizerFamily::ByteLevel).end(), Some(END));
}

#[test]
fn another_form_of_tokenizer_refuses_text_but_allows_ids_and_the_message_says_why() {
    for name in ["tokenizer.model", "vocab.json"] {
        let folder = Folder::new();
        folder.write(name, "");
        let tokenizer = Tokenizer::open(folder.path()).unwrap();
        assert!(!tokenizer.is_bytes());
        let phrases = [name, "no tokenizer.json", "save_pretrained"];
        assert_refused(tokenizer.encode_prompt("a"), &phrases);
        assert_refused(tokenizer.decode(&[1]), &phrases);
        assert_refused(open("a.txt", "some text", &tokenizer, 8), &phrases);
        assert_refused(open("a.jsonl", r#"{"text": "some"}"#, &tokenizer, 8), &phrases);
        let ids = open("a.jsonl", r#"{"input_ids": [4, 5]}"#, &tokenizer, 8).unwrap();
        assert_eq!(examples(&ids), [Example::new(&[4, 5])]);
    }
}

#[test]
fn a_broken_tokenizer_or_a_missing_folder_is_not_taken_for_bytes() {
    let folder = Folder::new();
    assert_refused(Tokenizer::open(&folder.path().join("missing")), &["missing"]);
    folder.write("tokenizer.json", r#"{"model": {"#);
    assert_refused(Tokenizer::open(folder.path()), &["tokenizer.json", "again"]);
}

#[test]
fn added_tokens_are_found_in_every_file_that_transformers_reads() {
    let first_free =
        TokenizerFamily::ByteLevel.json()["model"]["vocab"].as_object().unwrap().len() as u32;
    let a = first_free.to_string();
    let b = (first_free + 1).to_string();
    let decoder = json!({b: {"content": "<b>"}, a: {"content": "<a>", "special": true}});
    for (name, settings) in [
        ("tokenizer_config.json", json!({"added_tokens_decoder": decoder})),
        (
            "tokenizer_config.json",
            json!({"eos_token": "<a>", "additional_special_tokens": ["<b>"]}),
        ),
        (
            "special_tokens_map.json",
            json!({"additional_special_tokens": ["<a>", {"content": "<b>"}]}),
        ),
        ("added_tokens.json", json!({"<b>": first_free + 1, "<a>": first_free})),
    ] {
        let folder = Folder::new();
        folder.write("tokenizer.json", TokenizerFamily::ByteLevel.json().to_string());
        folder.write(name, settings.to_string());
        let ids = Tokenizer::open(folder.path()).unwrap().encode("<a><b>").unwrap();
        assert_eq!(ids, [first_free, first_free + 1], "{settings}");
    }
}

#[test]
fn the_older_map_of_special_tokens_wins_only_over_a_config_without_added_tokens() {
    for (config, end) in [
        (json!({"eos_token": "</s>"}), START),
        (json!({"eos_token": "</s>", "added_tokens_decoder": {}}), END),
    ] {
        let folder = Folder::new();
        folder.write("tokenizer.json", TokenizerFamily::ByteLevel.json().to_string());
        folder.write("tokenizer_config.json", config.to_string());
        folder.write("special_tokens_map.json", r#"{"eos_token": "<s>"}"#);
        assert_eq!(Tokenizer::open(folder.path()).unwrap().end(), Some(end));
    }
}
