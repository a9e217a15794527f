//! A tokenizer is given the chat template of a file or of another model.

use std::path::Path;

use serde_json::json;

use crate::data::testing::*;
use crate::data::{NewTemplate, Tokenizer};
use crate::error::Result;
use crate::model::hf::names::{CHAT_TEMPLATE, TOKENIZER, TOKENIZER_CONFIG};

fn base(family: TokenizerFamily) -> Folder {
    let folder = Folder::new();
    folder.tokenizer(family);
    folder
}

fn fit(base: &Folder, donor: &Path) -> Result<NewTemplate> {
    NewTemplate::fit(&base.path().into(), donor.to_str().unwrap())
}

/// The new tokens, the stop tokens, and a chat with what is trained in «».
fn outcome(fitted: &NewTemplate) -> [String; 3] {
    let tokenizer = Tokenizer::open(&fitted.folder).unwrap();
    let new = fitted.markers.iter().filter(|marker| marker.is_new).map(|marker| marker.id);
    let chat = open("a.jsonl", r#"{"prompt": "a", "completion": "b"}"#, &tokenizer, 99).unwrap();
    [
        tokenizer.decode(&new.collect::<Vec<_>>()).unwrap(),
        tokenizer.decode(&tokenizer.stop_tokens()).unwrap(),
        marked(&chat, &tokenizer).concat(),
    ]
}

/// A resumed run takes the template from its own checkpoint.
fn assert_fits_again(base: &Folder, fitted: &NewTemplate) {
    let saved = Folder::new();
    let files = [CHAT_TEMPLATE, TOKENIZER, TOKENIZER_CONFIG];
    files.iter().for_each(|name| _ = saved.write(name, fitted.folder.bytes(name).unwrap()));
    for again in [fit(base, saved.path()).unwrap(), fit(&saved, saved.path()).unwrap()] {
        for name in files {
            assert_eq!(again.folder.text(name), fitted.folder.text(name), "{name}");
        }
    }
}

#[test]
fn a_file_adds_its_barred_tags_and_the_tag_that_closes_an_answer() {
    let turns = |turn: &str| format!("{{% for m in messages %}}{turn}{{% endfor %}}");
    for (template, expected) in [
        (
            TEMPLATE.into(),
            [
                "<|open|><|close|>",
                "<|close|>",
                "<|open|>user\na<|close|>\n<|open|>assistant\n«b<|close|>»\n",
            ],
        ),
        (
            turns("<{{ m.role }}>{{ m.content }}<over>") + "{{ eos_token }}",
            ["<over>", "<over>", "<user>a<over><assistant>«b<over>»</s>"],
        ),
        (
            turns("{{ bos_token + m.role }}:{{ m.content + eos_token }}"),
            ["", "</s>", "user:a</s>assistant:«b</s>»"],
        ),
    ] {
        let base = base(TokenizerFamily::ByteLevel);
        base.write("additional_chat_templates/tool_use.jinja", "the model's own");
        let fitted = fit(&base, &base.write("new.jinja", template)).unwrap();
        assert_eq!(outcome(&fitted), expected);
        assert!(fitted.folder.named_templates().is_empty());
        assert_fits_again(&base, &fitted);
    }
}

#[test]
fn a_model_gives_only_the_tokens_that_its_template_writes() {
    let donor = base(TokenizerFamily::ByteLevel);
    let template = "{% for m in messages %}[TURN]<|{{ m.role }}|>{{ m.content }}[OVER]{% endfor %}";
    let tokens = ["[OVER]", "[UNUSED]", "[TURN]"];
    let config = json!({"chat_template": template, "additional_special_tokens": tokens});
    let config = donor.write(TOKENIZER_CONFIG, config.to_string());
    let base = base(TokenizerFamily::ByteLevel);
    for name in [donor.path(), &config] {
        let fitted = fit(&base, name).unwrap();
        let chat = "[TURN]<|user|>a[OVER][TURN]<|assistant|>«b[OVER]»";
        assert_eq!(outcome(&fitted), ["[OVER][TURN]", "[OVER]", chat]);
        assert_fits_again(&base, &fitted);
    }
}

#[test]
fn a_chat_opens_with_the_start_token_once_if_the_model_is_used_to_one() {
    let base = base(TokenizerFamily::Metaspace);
    for template in [TEMPLATE.into(), format!("<s>{TEMPLATE}")] {
        let fitted = fit(&base, &base.write("new.jinja", template)).unwrap();
        let ids = Tokenizer::open(&fitted.folder).unwrap().encode_chat_prompt(None, "a").unwrap();
        assert_eq!(ids[..2], [START, fitted.markers[0].id]);
        assert_fits_again(&base, &fitted);
    }
}

#[test]
fn what_gives_no_template_is_refused_by_its_name() {
    let base = base(TokenizerFamily::ByteLevel);
    for donor in [
        base.path().join("gone.jinja"),
        base.write("prose.txt", "No template"),
        base.write("broken.jinja", "{% for m in messages %}"),
        base.path().into(),
    ] {
        assert_refused(fit(&base, &donor), &[donor.to_str().unwrap()]);
    }
    assert_refused(fit(&Folder::new(), &base.write("good.jinja", TEMPLATE)), &[TOKENIZER]);
}
