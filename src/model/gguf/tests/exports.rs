//! Whole models that are written as GGUF.

use std::collections::BTreeMap;
use std::fs;

use serde_json::{Value as Json, json};

use super::super::header::Header;
use super::adapters::save_adapter;
use super::models::assert_same_model;
use super::*;
use crate::data::Tokenizer;
use crate::data::testing::{Folder, TokenizerFamily};
use crate::error::ErrorKind;
use crate::events::{self, Event, Warning};
use crate::model::hf::ValueSink;
use crate::model::hf::testing::names_in;
use crate::quant::Quantize;
use crate::run::{ExportOptions, export};
use crate::stop::StopToken;

const F16: Format = Format::Float(Dtype::F16);
const BF16: Format = Format::Float(Dtype::Bf16);
const ROWS: usize = 400;
const TEMPLATE: &str = "{% for m in messages %}<|open|>{{ m.content }}<|close|>{% endfor %}\
                        {% if add_generation_prompt %}<|open|>{% endif %}";
const AWKWARD_TEXT: &str = "to be  é 111's\n\n<|open|>語 to<think> be☃</s>";

/// A model's small files, which a test may change before the model is saved.
#[derive(Clone)]
struct Files {
    config: Json,
    tokenizer: Json,
    settings: Json,
}

impl Files {
    /// Its tokenizer has three added tokens after its own, and fewer tokens than the model has rows.
    fn new(family: TokenizerFamily) -> Self {
        let mut tokenizer = family.json();
        let model = &mut tokenizer["model"];
        if !matches!(family, TokenizerFamily::ByteLevel) {
            model["byte_fallback"] = true.into();
            let vocab = model["vocab"].as_object_mut().unwrap();
            let ids = vocab.len()..;
            vocab
                .extend((0..256).zip(ids).map(|(byte, id)| (format!("<0x{byte:02X}>"), id.into())));
        }
        let added = [("<|open|>", true), ("<|close|>", false), ("<think>", false)];
        let added = added.iter().zip(model["vocab"].as_object().unwrap().len()..);
        let added = added.map(|((content, special), id)| {
            (id, json!({"content": content, "special": special, "normalized": false}))
        });
        Self {
            config: json!({"model_type": "llama", "vocab_size": ROWS, "hidden_size": 32,
                "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4,
                "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 64,
                "rms_norm_eps": 1e-5, "rope_theta": 500.0, "bos_token_id": 0, "eos_token_id": 1}),
            settings: json!({"eos_token": "</s>", "added_tokens_decoder": BTreeMap::from_iter(added),
                "chat_template": [{"name": "default", "template": TEMPLATE},
                    {"name": "tool_use", "template": "{{ tools }}"}]}),
            tokenizer,
        }
    }

    fn with_config(changes: Json) -> Self {
        let mut files = Self::new(TokenizerFamily::ByteLevel);
        files.config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        files
    }

    /// Saves a model of made-up numbers, as `model` in `folder`.
    fn save(&self, folder: &TempDir, dtype: Dtype) -> PathBuf {
        let source = Folder::new();
        source.write("config.json", self.config.to_string());
        source.write("tokenizer.json", self.tokenizer.to_string());
        source.write("tokenizer_config.json", self.settings.to_string());
        let model = Model::open(source.path()).unwrap();
        let shapes = BTreeMap::from_iter(model.tensors());
        let fetch = |name: &str, sink: ValueSink| {
            let numbers = (0..shapes[name].iter().product()).map(|at: usize| at + name.len());
            sink(&Vec::from_iter(numbers.map(|at| (at as f32).cos())))
        };
        let to = folder.path().join("model");
        model.export(&to, dtype, fetch).unwrap();
        to
    }

    /// The model as a folder and as a GGUF file, which are both in `folder`.
    fn export(&self, folder: &TempDir, format: Option<Format>) -> Result<[PathBuf; 2]> {
        let paths = [self.save(folder, Dtype::F32), folder.path().join("model.gguf")];
        export(&paths[0], &paths[1], &ExportOptions { format, ..Default::default() }).map(|_| paths)
    }

    fn metadata(&self) -> Result<Metadata> {
        let folder = TempDir::new().unwrap();
        let exported = self.export(&folder, None).map(|[_, file]| header_of(&file).metadata);
        assert_eq!(names_in(folder.path()).len(), 1 + usize::from(exported.is_ok()));
        exported
    }
}

fn header_of(file: &Path) -> Header {
    let bytes = fs::read(file).unwrap();
    Header::read(&*bytes, bytes.len() as u64).unwrap()
}

fn format_of(header: &Header, name: &str) -> Format {
    header.tensors.iter().find(|tensor| tensor.name == name).unwrap().format
}

#[test]
fn each_family_comes_back_as_the_model_that_was_written() {
    let llama3 = json!({"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0,
        "high_freq_factor": 4.0, "original_max_position_embeddings": 64});
    for changes in [
        json!({"attention_bias": true, "mlp_bias": true, "head_dim": 6}),
        json!({"tie_word_embeddings": true, "rope_scaling": llama3}),
        json!({"model_type": "qwen2", "rope_scaling": {"type": "linear", "factor": 3.0}}),
        json!({"model_type": "qwen3", "head_dim": 10, "rope_parameters": {"rope_theta": 70.0}}),
    ] {
        let folder = TempDir::new().unwrap();
        let paths = Files::with_config(changes).export(&folder, None).unwrap();
        let [original, found] = paths.map(|path| Model::open(path).unwrap());
        assert_same_model(&found, &original);
    }
}

#[test]
fn a_file_has_the_keys_that_llama_cpp_reads() {
    let files = Files::with_config(json!({"model_type": "mistral", "sliding_window": null}));
    let metadata = files.metadata().unwrap();
    let lines = metadata.0.iter().filter(|(key, _)| *key != "tokenizer.chat_template");
    let lines: Vec<_> = lines.map(|(key, value)| format!("{key} {value}")).collect();
    let expected = [
        r#"general.architecture "llama""#,
        "general.file_type 0",
        "general.quantization_version 2",
        r#"general.type "model""#,
        "llama.attention.head_count 4",
        "llama.attention.head_count_kv 2",
        "llama.attention.key_length 8",
        "llama.attention.layer_norm_rms_epsilon 0.00001",
        "llama.attention.value_length 8",
        "llama.block_count 2",
        "llama.context_length 64",
        "llama.embedding_length 32",
        "llama.feed_forward_length 40",
        "llama.rope.dimension_count 8",
        "llama.rope.freq_base 500",
        "llama.vocab_size 400",
        r#"tokenizer.chat_template.tool_use "{{ tools }}""#,
        "tokenizer.chat_templates a list of 1",
        "tokenizer.ggml.add_bos_token false",
        "tokenizer.ggml.add_eos_token false",
        "tokenizer.ggml.bos_token_id 0",
        "tokenizer.ggml.eos_token_id 1",
        "tokenizer.ggml.eot_token_id 266",
        "tokenizer.ggml.merges a list of 7",
        r#"tokenizer.ggml.model "gpt2""#,
        r#"tokenizer.ggml.pre "gpt-2""#,
        "tokenizer.ggml.token_type a list of 400",
        "tokenizer.ggml.tokens a list of 400",
    ];
    assert_eq!(lines, expected);
    assert_eq!(metadata.text("tokenizer.chat_template"), Ok(Some(TEMPLATE)));
    let tokens = metadata.list("tokenizer.ggml.tokens", Value::as_text).unwrap();
    let kinds = metadata.list("tokenizer.ggml.token_type", Value::as_count).unwrap();
    assert_eq!(tokens[264..269], ["'s", "<|open|>", "<|close|>", "<think>", "[PAD268]"]);
    assert_eq!(kinds[264..269], [1, 3, 3, 4, 5]);
}

#[test]
fn the_kinds_of_tokens_are_stored_as_signed_integers() {
    let folder = TempDir::new().unwrap();
    let [_, file] = Files::with_config(json!({})).export(&folder, None).unwrap();
    let list_of_i32 = b"token_type\x09\0\0\0\x05\0\0\0";
    assert!(fs::read(file).unwrap().windows(list_of_i32.len()).any(|bytes| bytes == list_of_i32));
}

#[test]
fn text_and_chats_get_the_ids_of_the_original_tokenizer() {
    use super::super::pre_tokenizers::PRE_TOKENIZERS;
    let byte_level = PRE_TOKENIZERS.iter().map(|known| {
        let mut files = Files::new(TokenizerFamily::ByteLevel);
        files.tokenizer["pre_tokenizer"] =
            json!({"type": "Sequence", "pretokenizers": known.steps()});
        files.tokenizer["model"]["ignore_merges"] = known.ignores_merges.into();
        (files, Some(known.names[0]))
    });
    for (files, name) in byte_level.chain([(Files::new(TokenizerFamily::Prepending), None)]) {
        let folder = TempDir::new().unwrap();
        let paths = files.export(&folder, None).unwrap();
        assert_eq!(header_of(&paths[1]).metadata.text("tokenizer.ggml.pre"), Ok(name));
        let [original, found] = paths.map(|path| {
            let tokenizer = Tokenizer::open(Model::open(path).unwrap().folder().unwrap()).unwrap();
            let ids = tokenizer.encode_prompt(AWKWARD_TEXT).unwrap();
            (ids, tokenizer.encode_chat_prompt(None, "to be").unwrap(), tokenizer.stop_tokens())
        });
        assert_eq!(found, original, "{name:?}");
    }
}

#[test]
fn sentencepiece_gets_its_scores_from_the_order_of_merges() {
    let mut files = Files::new(TokenizerFamily::Prepending);
    let model = &mut files.tokenizer["model"];
    let vocab = model["vocab"].as_object_mut().unwrap();
    for (old, new) in [("x", "111"), ("y", "1111")] {
        let id = vocab.remove(old).unwrap();
        vocab.insert(new.into(), id);
    }
    let merges = model["merges"].as_array_mut().unwrap();
    merges.extend(["11 11", "11 1", "111 1", "1 111", "1 11"].map(Json::from));
    let metadata = files.metadata().unwrap();
    let tokens = metadata.list("tokenizer.ggml.tokens", Value::as_text).unwrap();
    let id = |token| tokens.iter().position(|&listed| listed == token).unwrap();
    let scores = metadata.list("tokenizer.ggml.scores", Value::as_float).unwrap();
    let scores = ["o▁", "▁t", "11", "111", "1111"].map(|token| scores[id(token)]);
    assert_eq!(scores, [-1.0, -2.0, -6.0, -8.0, -8.0]);
    assert_eq!(
        metadata.list("tokenizer.ggml.token_type", Value::as_count).unwrap()[id("<0x0A>")],
        6
    );
    assert_eq!(metadata.flag("tokenizer.ggml.add_bos_token"), Ok(Some(true)));

    files.tokenizer["model"]["merges"].as_array_mut().unwrap().pop();
    assert_refused(files.metadata(), r#""1" and "11""#);
}

#[test]
fn a_space_before_the_first_word_only_is_left_out_for_a_chat_model_with_a_warning() {
    for has_template in [true, false] {
        let mut files = Files::new(TokenizerFamily::Metaspace);
        if !has_template {
            files.settings["chat_template"].take();
        }
        let (metadata, events) = events::record(|| files.metadata().unwrap());
        assert_eq!(metadata.flag("tokenizer.ggml.add_space_prefix"), Ok(Some(!has_template)));
        assert!(matches!(events[..], [Event::Warning(Warning::ModelNotice { .. })]));
    }
}

#[test]
fn matrices_take_the_format_and_norms_stay_in_f32() {
    for (format, file_type, of_odd_rows) in
        [(F16, 1, F16), (BF16, 32, BF16), (Format::Q8_0, 7, F16)]
    {
        let folder = TempDir::new().unwrap();
        let [original, file] = Files::with_config(json!({})).export(&folder, Some(format)).unwrap();
        let header = header_of(&file);
        assert_eq!(header.metadata.count("general.file_type"), Ok(Some(file_type)));
        let names = ["blk.1.attn_k.weight", "blk.1.ffn_down.weight", "output_norm.weight"];
        assert_eq!(names.map(|name| format_of(&header, name)), [format, of_odd_rows, F32]);
        let [exact, stored] = [&original, &file].map(|path| {
            values_of(&Model::open(path).unwrap(), "model.layers.1.self_attn.k_proj.weight")
        });
        assert_eq!(stored, format.decode(&format.encode(&exact)));
        let to = folder.path().join("copy");
        let as_folder =
            export(&original, &to, &ExportOptions { format: Some(format), ..Default::default() });
        assert_eq!(as_folder.is_err(), format.is_quantized());
    }
}

#[test]
fn a_merged_file_holds_what_a_merged_folder_does_whatever_the_base_is_stored_in() {
    let folder = TempDir::new().unwrap();
    let files = Files::with_config(json!({"tie_word_embeddings": true}));
    let plain = files.save(&folder, Dtype::F16);
    let quantised = folder.path().join("base.gguf");
    export(&plain, &quantised, &ExportOptions { format: Some(Format::Q8_0), ..Default::default() })
        .unwrap();
    for base in [plain, quantised] {
        let folder = TempDir::new().unwrap();
        let adapter = save_adapter(Model::open(base).unwrap(), &[4, 66], &folder);
        let [of_folder, of_file] = ["merged", "merged.gguf"].map(|name| {
            let to = folder.path().join(name);
            export(
                &adapter,
                &to,
                &ExportOptions { merge: Some(Quantize::Auto), ..Default::default() },
            )
            .unwrap();
            Model::open(to).unwrap()
        });
        assert_same_model(&of_file, &of_folder);
        assert_eq!(of_file.stops(), [1, 266]);
    }
}

#[test]
fn an_export_that_is_stopped_leaves_nothing_behind() {
    let folder = TempDir::new().unwrap();
    let model = Files::new(TokenizerFamily::ByteLevel).save(&folder, Dtype::F32);
    let adapter = save_adapter(Model::open(&model).unwrap(), &[], &folder);
    let stop = StopToken::new();
    stop.stop();
    let out = TempDir::new().unwrap();
    for (from, merge) in [(&model, None), (&adapter, Some(Quantize::Auto))] {
        for to in ["folder", "file.gguf"].map(|name| out.path().join(name)) {
            let stopped = export(
                from,
                &to,
                &ExportOptions { merge, stop: stop.clone(), ..Default::default() },
            );
            assert_eq!(stopped.unwrap_err().kind(), ErrorKind::Interrupted);
            assert!(names_in(out.path()).is_empty());
        }
    }
}

#[test]
fn a_model_that_llama_cpp_would_compute_differently_is_refused_by_name() {
    for (changes, cause) in [
        (json!({"model_type": "granite"}), "granite"),
        (json!({"model_type": "mistral", "sliding_window": 63}), "sliding_window"),
        (json!({"model_type": "qwen2", "head_dim": 6}), "head_dim"),
        (json!({"model_type": "qwen3", "attention_bias": true}), "attention_bias"),
        (json!({"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}), "yarn"),
        (json!({"vocab_size": 264}), "vocab_size"),
    ] {
        assert_refused(Files::with_config(changes).metadata(), cause);
    }
}

#[test]
fn a_tokenizer_that_llama_cpp_lacks_is_refused_by_name() {
    use TokenizerFamily::{ByteLevel, Metaspace, Prepending};
    let two_starts = json!({"id": "<s>", "ids": [0, 0], "tokens": ["<s>", "<s>"]});
    for (family, place, value, cause) in [
        (ByteLevel, &["pre_tokenizer", "add_prefix_space"][..], json!(true), "pre_tokenizer"),
        (ByteLevel, &["model", "ignore_merges"], json!(true), "ignore_merges"),
        (ByteLevel, &["model", "dropout"], json!(0.5), "dropout"),
        (ByteLevel, &["normalizer"], json!({"type": "Lowercase"}), "Lowercase"),
        (Prepending, &["model", "byte_fallback"], json!(false), "byte_fallback"),
        (Prepending, &["post_processor", "special_tokens", "<s>"], two_starts, "post_processor"),
        (Metaspace, &["pre_tokenizer", "split"], json!(true), "Metaspace"),
    ] {
        let mut files = Files::new(family);
        *place.iter().fold(&mut files.tokenizer, |json, key| &mut json[key]) = value;
        assert_refused(files.metadata(), cause);
    }
    let mut files = Files::new(ByteLevel);
    files.settings["added_tokens_decoder"]["267"]["rstrip"] = true.into();
    assert_refused(files.metadata(), "<think>");
}
