//! From a model's tokenizer to the keys of a GGUF file.
//!
//! llama.cpp has a fixed set of ways to tokenize. A tokenizer that is none of them is refused, since
//! the nearest would give wrong ids without a sign.

use std::collections::{BTreeMap, HashMap, HashSet};

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::metadata::{Metadata, Value};
use super::pre_tokenizers::{PRE_TOKENIZERS, PreTokenizer, known_names, nfc_step};
use super::tokenizer_keys::*;
use crate::error::{Error, Result};

/// A tokenizer with all that the files beside `tokenizer.json` say of it.
pub struct TokenizerParts<'a> {
    pub backend: &'a tokenizers::Tokenizer,
    /// The ids that it puts before a text.
    pub before: Vec<u32>,
    /// The ids that it puts after a text.
    pub after: Vec<u32>,
    /// The ids of `bos_token` and the like.
    pub named: BTreeMap<String, u32>,
    /// The tokens that end generation, with the one that ends a document first.
    pub stops: Vec<u32>,
    pub template: Option<String>,
    /// The further chat templates, by name.
    pub named_templates: BTreeMap<String, String>,
    /// Whether a chat starts with an added token, and not with plain text.
    pub chats_open_with_marker: bool,
}

/// The `model` of `tokenizer.json`.
#[derive(Deserialize)]
struct Bpe {
    dropout: Option<f32>,
    unk_token: Option<String>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    byte_fallback: bool,
    ignore_merges: bool,
    vocab: HashMap<String, u32>,
    merges: Vec<(String, String)>,
}

/// Adds a tokenizer to `metadata`, with one token for each of the model's `rows`. Returns what the
/// user should know of ways in which llama.cpp will differ.
pub fn add_tokenizer(
    metadata: &mut Metadata,
    parts: &TokenizerParts,
    rows: usize,
) -> Result<Vec<String>> {
    let bpe = read_bpe(parts.backend, rows)?;
    let (tokens, kinds) = list_tokens(parts, rows)?;
    let mut export = Export { metadata, parts, bpe, tokens, kinds, notices: Vec::new() };
    let normalizer = steps(parts.backend.get_normalizer());
    let pre_tokenizer = steps(parts.backend.get_pre_tokenizer());
    if pre_tokenizer.iter().any(|step| step["type"] == "ByteLevel") {
        export.byte_level(&normalizer, &pre_tokenizer)?;
    } else {
        export.sentencepiece(&normalizer, &pre_tokenizer)?;
    }
    export.special_tokens()?;
    export.templates();
    let Export { metadata, tokens, kinds, notices, .. } = export;
    metadata.set(TOKENS, Value::list(tokens));
    metadata.set(TOKEN_KINDS, Value::list(kinds));
    Ok(notices)
}

fn unsupported(feature: impl std::fmt::Display) -> Error {
    Error::input(format!("Motley cannot write a tokenizer to GGUF that has {feature}"))
}

fn to_json(part: impl Serialize) -> Json {
    serde_json::to_value(part).expect("a tokenizer is plain data")
}

/// The steps of a normalizer or a pre-tokenizer, with sequences flattened.
fn steps(part: impl Serialize) -> Vec<Json> {
    let mut part = to_json(part);
    if let Some(inner) = part["normalizers"].as_array().or(part["pretokenizers"].as_array()) {
        return inner.iter().flat_map(steps).collect();
    }
    // This changes no id.
    if let Some(trims) = part.get_mut("trim_offsets") {
        *trims = false.into();
    }
    if part.is_null() { Vec::new() } else { vec![part] }
}

fn read_bpe(backend: &tokenizers::Tokenizer, rows: usize) -> Result<Bpe> {
    let model = to_json(backend.get_model());
    if model["type"] != "BPE" {
        return Err(unsupported(format!("a model of the type {}", model["type"])));
    }
    let bpe: Bpe = serde_json::from_value(model).expect("the library writes these keys");
    let is_set = |affix: &Option<String>| affix.as_ref().is_some_and(|affix| !affix.is_empty());
    let features = [
        ("dropout", bpe.dropout.is_some_and(|rate| rate > 0.0)),
        ("a continuing_subword_prefix", is_set(&bpe.continuing_subword_prefix)),
        ("an end_of_word_suffix", is_set(&bpe.end_of_word_suffix)),
        ("more tokens than vocab_size", bpe.vocab.values().any(|&id| id as usize >= rows)),
    ];
    match features.into_iter().find(|&(_, is_present)| is_present) {
        Some((feature, _)) => Err(unsupported(feature)),
        None => Ok(bpe),
    }
}

/// The text and the kind of each row's token. An added token that has no row is left out, since the
/// model can neither read nor write it.
fn list_tokens(parts: &TokenizerParts, rows: usize) -> Result<(Vec<String>, Vec<usize>)> {
    let added = parts.backend.get_added_tokens_decoder();
    let describe = |id: u32| match (added.get(&id), parts.backend.id_to_token(id)) {
        (Some(token), _) if token.lstrip || token.rstrip || token.single_word => {
            Err(unsupported(format!("lstrip, rstrip or single_word on {:?}", token.content)))
        }
        (Some(token), _) => {
            // llama.cpp hides only control tokens from the text that it prints.
            let is_control = token.special || parts.stops.contains(&id);
            Ok((token.content.clone(), if is_control { CONTROL } else { USER_DEFINED }))
        }
        (None, Some(text)) => Ok((text, NORMAL)),
        (None, None) => Ok((format!("[PAD{id}]"), UNUSED)),
    };
    let (tokens, kinds): (Vec<_>, _) = (0..rows as u32).map(describe).collect::<Result<_>>()?;
    if let Some(twin) = tokens.iter().duplicates().next() {
        return Err(unsupported(format!("two ids for {twin:?}")));
    }
    Ok((tokens, kinds))
}

struct Export<'a> {
    metadata: &'a mut Metadata,
    parts: &'a TokenizerParts<'a>,
    bpe: Bpe,
    tokens: Vec<String>,
    kinds: Vec<usize>,
    notices: Vec<String>,
}

impl Export<'_> {
    fn byte_level(&mut self, normalizer: &[Json], pre_tokenizer: &[Json]) -> Result<()> {
        let Bpe { unk_token, ignore_merges, vocab, merges, .. } = &self.bpe;
        let is_same = |known: &&PreTokenizer| {
            known.steps() == pre_tokenizer && known.ignores_merges == *ignore_merges
        };
        let Some(known) = PRE_TOKENIZERS.iter().find(is_same) else {
            return Err(unsupported(format!(
                "another pre_tokenizer or ignore_merges than llama.cpp's {}",
                known_names()
            )));
        };
        if !(normalizer.is_empty() || known.has_nfc && normalizer == [nfc_step()]) {
            return Err(unsupported(format!(
                "the normalizer {:.200}",
                json!(normalizer).to_string()
            )));
        }
        // llama.cpp drops a byte that has no token, as `tokenizers` does without an unknown token.
        let lacks_token = |byte: &char| !vocab.contains_key(&byte.to_string());
        if unk_token.is_some() && ByteLevel::alphabet().iter().any(lacks_token) {
            return Err(unsupported("an unk_token in place of some bytes"));
        }
        let merges = merges.iter().map(|(left, right)| format!("{left} {right}"));
        self.metadata.set(MODEL, BYTE_LEVEL);
        self.metadata.set(PRE_TOKENIZER, known.names[0]);
        self.metadata.set(MERGES, Value::list(merges));
        Ok(())
    }

    fn sentencepiece(&mut self, normalizer: &[Json], pre_tokenizer: &[Json]) -> Result<()> {
        let adds_space = self.adds_space(normalizer, pre_tokenizer)?;
        if self.bpe.ignore_merges {
            return Err(unsupported("ignore_merges without ByteLevel"));
        }
        for byte in 0..=u8::MAX {
            let id = self.bpe.vocab.get(&format!("<0x{byte:02X}>"));
            let Some(&id) = id.filter(|_| self.bpe.byte_fallback) else {
                return Err(unsupported("neither ByteLevel nor a byte_fallback for every byte"));
            };
            self.kinds[id as usize] = BYTE;
        }
        if let Some(&id) = self.bpe.unk_token.as_ref().and_then(|text| self.bpe.vocab.get(text)) {
            self.kinds[id as usize] = UNKNOWN;
        }
        let mut tokens = self.tokens.iter().zip(&self.kinds);
        if let Some((token, _)) =
            tokens.find(|&(token, &kind)| kind == USER_DEFINED && token.contains(SPACE))
        {
            return Err(unsupported(format!("a space in the added token {token:?}")));
        }
        self.metadata.set(SCORES, Value::list(self.scores()?));
        self.metadata.set(MODEL, SENTENCEPIECE);
        self.metadata.set(ADDS_SPACE, adds_space);
        Ok(())
    }

    /// Whether llama.cpp is to put a space before the text and after every added token. It does
    /// both or neither.
    fn adds_space(&mut self, normalizer: &[Json], pre_tokenizer: &[Json]) -> Result<bool> {
        let is_normalizer =
            |&adds: &bool| pre_tokenizer.is_empty() && normalizer == space_steps(adds);
        if let Some(adds_space) = [true, false].into_iter().find(is_normalizer) {
            return Ok(adds_space);
        }
        let is_metaspace = |scheme: &&str| {
            let step = json!({"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme,
                "split": false});
            normalizer.is_empty() && pre_tokenizer == [step]
        };
        let (adds_space, difference) = match ["never", "first", "always"]
            .into_iter()
            .find(is_metaspace)
        {
            Some("never") => return Ok(false),
            // No chat then gets a space, and chats are what such a model is for.
            Some("first") if self.parts.chats_open_with_marker => {
                (false, "no space before a prompt of plain text. Chats get the trained ids")
            }
            Some("first") => (true, "a space after each special token, and before a leading space"),
            Some(_) => (true, "another space before text that starts with one"),
            None => {
                let steps = json!([normalizer, pre_tokenizer].concat()).to_string();
                return Err(unsupported(format!("the normalizer and pre_tokenizer {steps:.200}")));
            }
        };
        self.notices.push(format!("unlike the model's tokenizer, llama.cpp will put {difference}"));
        Ok(adds_space)
    }

    /// Scores that order the tokens as their merges are ordered. SentencePiece joins any two
    /// neighbours that make a token, so the merges must list every such pair.
    fn scores(&self) -> Result<Vec<f32>> {
        let Bpe { vocab, merges, .. } = &self.bpe;
        let listed: HashSet<_> = merges.iter().map(|(left, right)| (&**left, &**right)).collect();
        let is_normal =
            |text: &str| vocab.get(text).is_some_and(|&id| self.kinds[id as usize] == NORMAL);
        let pairs =
            self.tokens.iter().filter(|token| is_normal(token)).flat_map(|token| halves(token));
        let mut pairs = pairs.filter(|(left, right)| is_normal(left) && is_normal(right));
        if let Some((left, right)) = pairs.find(|pair| !listed.contains(pair)) {
            return Err(unsupported(format!(
                "no merge of {left:?} and {right:?}, which llama.cpp would join"
            )));
        }

        let results = merges.iter().map(|(left, right)| vocab[&[&**left, right].concat()] as usize);
        let results: Vec<_> = results.collect();
        let last_ranks: HashMap<_, _> = results.iter().copied().zip(0..).collect();
        let mut scores = vec![0.0; self.tokens.len()];
        // Tokens whose merges are mixed up with each other's were equals in SentencePiece.
        let mut score = 0.0;
        let mut end_of_equals = 0;
        for (rank, id) in results.into_iter().enumerate() {
            if rank == end_of_equals {
                score -= 1.0;
            }
            end_of_equals = end_of_equals.max(last_ranks[&id] + 1);
            scores[id] = score;
        }
        Ok(scores)
    }

    fn special_tokens(&mut self) -> Result<()> {
        let TokenizerParts { before, after, named, stops, .. } = self.parts;
        let has_row = |id: &u32| (*id as usize) < self.tokens.len();
        let named = ROLES.into_iter().filter_map(|(key, role)| Some((role, *named.get(key)?)));
        let mut ids: BTreeMap<_, _> = named.filter(|(_, id)| has_row(id)).collect();

        let stops: Vec<_> = stops.iter().copied().filter(has_row).unique().collect();
        if stops.is_empty() {
            return Err(unsupported(
                "no eos_token, for which llama.cpp would take an arbitrary one",
            ));
        }
        ids.extend(STOP_ROLES.into_iter().zip(stops.iter().copied()));
        if let Some(further @ [_, ..]) = stops.get(STOP_ROLES.len()..) {
            let further = further.iter().map(|&id| &self.tokens[id as usize]).join(", ");
            self.notices
                .push(format!("GGUF has room for three stop tokens, and so none for {further}"));
        }

        ids.extend(before.first().copied().filter(has_row).map(|id| ("bos", id)));
        for (role, added) in [("bos", before), ("eos", after)] {
            if !(added.is_empty() || added.iter().eq(ids.get(role))) {
                return Err(unsupported(format!("a post_processor that adds the ids {added:?}")));
            }
            self.metadata.set(addition_key(role), !added.is_empty());
        }
        ids.into_iter().for_each(|(role, id)| self.metadata.set(special_key(role), id as usize));
        Ok(())
    }

    fn templates(&mut self) {
        let TokenizerParts { template, named_templates, .. } = self.parts;
        if let Some(text) = template {
            self.metadata.set(TEMPLATE, text.clone());
        }
        for (name, text) in named_templates {
            self.metadata.set(format!("{TEMPLATE}.{name}"), text.clone());
        }
        if !named_templates.is_empty() {
            self.metadata.set(TEMPLATE_NAMES, Value::list(named_templates.keys().cloned()));
        }
    }
}
