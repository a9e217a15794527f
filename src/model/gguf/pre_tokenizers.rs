//! The ways in which byte-level BPE cuts text into words, by the names that GGUF has for them.

use serde_json::{Value as Json, json};

// The patterns that cut text into words, as the models' own `tokenizer.json` have them.
const LLAMA3_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN_WORDS: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

pub const PRE_TOKENIZERS: [PreTokenizer; 6] = [
    PreTokenizer::new(&["gpt-2"], Words::Gpt2),
    PreTokenizer::new(&["smollm"], Words::DigitsThenGpt2),
    PreTokenizer {
        ignores_merges: true,
        ..PreTokenizer::new(&["llama-bpe", "llama3", "llama-v3"], Words::Pattern(LLAMA3_WORDS))
    },
    PreTokenizer::new(&["dbrx", "smaug-bpe"], Words::Pattern(LLAMA3_WORDS)),
    PreTokenizer {
        ignores_merges: true,
        ..PreTokenizer::new(&["tekken"], Words::Pattern(TEKKEN_WORDS))
    },
    PreTokenizer {
        has_nfc: true,
        ..PreTokenizer::new(&["qwen2", "deepseek-r1-qwen"], Words::Pattern(QWEN2_WORDS))
    },
];

pub struct PreTokenizer {
    /// Any of them is read, and the first is written.
    pub names: &'static [&'static str],
    words: Words,
    /// Whether a word that is a token is taken as it is.
    pub ignores_merges: bool,
    /// Whether its models' `tokenizer.json` first brings text into Unicode's form NFC.
    pub has_nfc: bool,
}

enum Words {
    Gpt2,
    DigitsThenGpt2,
    Pattern(&'static str),
}

impl PreTokenizer {
    const fn new(names: &'static [&'static str], words: Words) -> Self {
        Self { names, words, ignores_merges: false, has_nfc: false }
    }

    /// The steps of its `pre_tokenizer` in `tokenizer.json`.
    pub fn steps(&self) -> Vec<Json> {
        match self.words {
            Words::Gpt2 => vec![byte_level_step(true)],
            Words::DigitsThenGpt2 => {
                vec![json!({"type": "Digits", "individual_digits": true}), byte_level_step(true)]
            }
            Words::Pattern(pattern) => {
                let split = json!({"type": "Split", "pattern": {"Regex": pattern},
                    "behavior": "Isolated", "invert": false});
                vec![split, byte_level_step(false)]
            }
        }
    }
}

/// The step that spells bytes as characters. If it `cuts_words`, it does so by GPT-2's pattern.
pub fn byte_level_step(cuts_words: bool) -> Json {
    json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false,
        "use_regex": cuts_words})
}

pub fn nfc_step() -> Json {
    json!({"type": "NFC"})
}

/// The main name of each, for messages.
pub fn known_names() -> String {
    PRE_TOKENIZERS.map(|known| known.names[0]).join(", ")
}
