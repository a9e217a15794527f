//! Tiny tokenizers and files for the tests.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};
use tempfile::TempDir;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::{Dataset, Example, ReadOptions, Tokenizer};
use crate::error::{ErrorKind, Result};

pub const START: u32 = 0;
pub const END: u32 = 1;
/// A vocabulary that is large enough for every tokenizer here.
pub const VOCAB_SIZE: usize = 300;

/// The ways in which real tokenizers treat the edges of a text.
#[derive(Clone, Copy, Debug)]
pub enum TokenizerFamily {
    /// As GPT-2 and Qwen: words split by a pattern, and no start token.
    ByteLevel,
    /// As Llama 2: a space before any text, merges across words, and a start token.
    Prepending,
    /// As Mistral: a space before the first word only, and a start token.
    Metaspace,
}

impl TokenizerFamily {
    pub fn json(self) -> Value {
        let (alphabet, merges): (Vec<char>, _) = match self {
            Self::ByteLevel => {
                let mut alphabet: Vec<_> = ByteLevel::alphabet().into_iter().collect();
                alphabet.sort_unstable();
                (alphabet, ["Ġ t", "Ġt o", "b e", "Ġ Ġ", "Ċ Ċ", "1 1", "' s"])
            }
            Self::Prepending | Self::Metaspace => (
                ('!'..='~').chain("▁\né語。".chars()).collect(),
                ["o ▁", "▁ t", "b e", "▁ ▁", "\n \n", "1 1", ". \n"],
            ),
        };
        let tokens = ["<s>", "</s>"].map(String::from).into_iter();
        let tokens = tokens.chain(alphabet.into_iter().map(String::from));
        let tokens = tokens.chain(merges.map(|pair| pair.replace(' ', "")));
        let vocab: Map<_, _> = tokens.zip(0..).map(|(token, id)| (token, json!(id))).collect();
        let special = |id, content| {
            json!({"id": id, "content": content, "special": true, "normalized": false,
                   "single_word": false, "lstrip": false, "rstrip": false})
        };
        let mut json = json!({
            "added_tokens": [special(START, "<s>"), special(END, "</s>")],
            "model": {"type": "BPE", "vocab": vocab, "merges": merges},
        });
        match self {
            Self::ByteLevel => {
                json["decoder"] =
                    json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
                json["pre_tokenizer"] = json["decoder"].clone();
                return json;
            }
            Self::Prepending => {
                json["normalizer"] = json!({"type": "Sequence", "normalizers": [
                    {"type": "Prepend", "prepend": "▁"},
                    {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
                ]});
            }
            Self::Metaspace => {
                json["pre_tokenizer"] = json!({"type": "Metaspace", "replacement": "▁",
                                               "prepend_scheme": "first", "split": false});
            }
        }
        let template = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}},
                              {"Sequence": {"id": "A", "type_id": 0}}]);
        json["post_processor"] = json!({
            "type": "TemplateProcessing", "single": template, "pair": template,
            "special_tokens": {"<s>": {"id": "<s>", "ids": [START], "tokens": ["<s>"]}},
        });
        json
    }
}

/// A temporary folder, for a model's files or for data.
pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    pub fn tokenizer(&self, family: TokenizerFamily) -> Tokenizer {
        self.write("tokenizer.json", family.json().to_string());
        self.write("tokenizer_config.json", r#"{"eos_token": "</s>"}"#);
        Tokenizer::open(self.path()).unwrap()
    }
}

/// Writes a turn as `<|open|>role`, a line feed, the content and `<|close|>`.
pub const TEMPLATE: &str = "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}<|close|>\n\
    {% endfor %}{% if add_generation_prompt %}<|open|>assistant\n{% endif %}";

/// A tokenizer with this template, and with `<|open|>` and `<|close|>` as tokens.
pub fn chat_tokenizer(family: TokenizerFamily, template: &str) -> Tokenizer {
    let folder = Folder::new();
    let mut json = family.json();
    for (id, content) in (VOCAB_SIZE - 2..).zip(["<|open|>", "<|close|>"]) {
        let mut token = json["added_tokens"][0].clone();
        token["id"] = id.into();
        token["content"] = content.into();
        json["model"]["vocab"][content] = id.into();
        json["added_tokens"].as_array_mut().unwrap().push(token);
    }
    folder.write("tokenizer.json", json.to_string());
    let config = json!({"bos_token": "<s>", "eos_token": "</s>", "chat_template": template});
    folder.write("tokenizer_config.json", config.to_string());
    Tokenizer::open(folder.path()).unwrap()
}

/// The text of each example, with what is trained in «».
pub fn marked(dataset: &Dataset, tokenizer: &Tokenizer) -> Vec<String> {
    let text = |index| {
        let spans = dataset.preview(index, tokenizer).unwrap().spans.into_iter();
        spans
            .map(|span| if span.trained { format!("«{}»", span.text) } else { span.text })
            .collect()
    };
    (0..dataset.len()).map(text).collect()
}

/// The tokenizer of a model that has none, whose tokens are bytes.
pub fn bytes() -> Tokenizer {
    Tokenizer::open(Folder::new().path()).unwrap()
}

/// At least `bytes` of text that is rich in the places where tokens meet.
pub fn prose(bytes: usize) -> String {
    const WORDS: [&str; 13] =
        ["to", " to", " be", " ", "   ", ".\n", "\n\n", "'s", "111", " é", "語。", "</s>", ","];
    let order = super::order::ExampleOrder::new(WORDS.len(), Some(0));
    let mut words = (0..).map(|position| WORDS[order.index(position)]);
    let mut text = String::new();
    while text.len() < bytes {
        text.extend(words.next());
    }
    text
}

/// The text as Windows saves UTF-16: little-endian, with one byte-order mark.
pub fn utf16(text: &str) -> Vec<u8> {
    let marked = format!("\u{feff}{}", text.trim_start_matches('\u{feff}'));
    marked.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

/// A data set of one file, too small to touch the user's cache.
pub fn open(
    name: &str,
    content: impl AsRef<[u8]>,
    tokenizer: &Tokenizer,
    seq_len: usize,
) -> Result<Dataset> {
    open_as(name, content, tokenizer, &ReadOptions::new(seq_len, VOCAB_SIZE))
}

pub fn open_as(
    name: &str,
    content: impl AsRef<[u8]>,
    tokenizer: &Tokenizer,
    options: &ReadOptions,
) -> Result<Dataset> {
    let folder = Folder::new();
    Dataset::open(&[folder.write(name, content)], tokenizer, options)
}

/// Like [`open`], but with bytes for tokens and with bad rows skipped.
pub fn open_skipping(name: &str, content: impl AsRef<[u8]>) -> Result<Dataset> {
    let options = ReadOptions { skips_bad_rows: true, ..ReadOptions::new(8, VOCAB_SIZE) };
    open_as(name, content, &bytes(), &options)
}

pub fn examples(dataset: &Dataset) -> Vec<Example> {
    (0..dataset.len()).map(|index| dataset.example(index).unwrap()).collect()
}

/// Asserts an input error whose message holds all the phrases.
#[track_caller]
pub fn assert_refused<T>(result: Result<T>, phrases: &[&str]) {
    let Err(error) = result else { panic!("accepted, instead of an error with {phrases:?}") };
    assert_eq!(error.kind(), ErrorKind::Input, "{error}");
    for phrase in phrases {
        assert!(error.to_string().contains(phrase), "no {phrase:?} in: {error}");
    }
}
