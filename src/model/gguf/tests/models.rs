//! Settings and weights.

use std::fs;

use super::super::header::Header;
use super::*;
use crate::error::ErrorKind;
use crate::model::Config;
use crate::stop::StopToken;

#[track_caller]
pub fn assert_same_model(found: &Model, original: &Model) {
    assert_eq!(found.tensors(), original.tensors());
    for (name, _) in original.tensors() {
        assert!(values_of(found, &name) == values_of(original, &name), "{name}");
    }
    let [found, original] = [found, original].map(|model| &model.origin.as_ref().unwrap().config);
    for (a, b) in found.rotary.frequencies.iter().zip(&original.rotary.frequencies) {
        assert!((a / b - 1.0).abs() < 1e-6, "{a} is not {b}");
    }
    // These are the settings that GGUF has no place for, or that the drafts leave out.
    let Config { pad_token, end_tokens, notices, rotary, .. } = original.clone();
    assert_eq!(&Config { pad_token, end_tokens, notices, rotary, ..found.clone() }, original);
}

#[test]
fn a_file_opens_as_the_model_that_it_was_made_from_and_exports_as_a_plain_folder() {
    for name in ["tied", "untied", "qwen2", "qwen3"] {
        let folder = TempDir::new().unwrap();
        let original = fixture(&format!("{name}/model"));
        let draft = if name == "tied" { Draft::of_tied(F32) } else { Draft::of(&original, F32) };
        // Ollama's files have no extension.
        let file = draft.write(&folder, "blob");
        let model = Model::open(crate::run::weights_in(file.to_str().unwrap()).unwrap()).unwrap();
        assert_same_model(&model, &original);
        let exported = folder.path().join("exported");
        model.deliver_stored(&exported, Dtype::F32, &StopToken::new()).unwrap();
        assert_same_model(&Model::open(exported).unwrap(), &original);
    }
}

#[test]
fn any_range_of_any_format_is_read_in_the_row_order_of_transformers() {
    const QUERIES: &str = "model.layers.0.self_attn.q_proj.weight";
    let gguf_formats = super::super::header::TENSOR_TYPES.map(|(_, format)| format);
    for format in gguf_formats {
        // Two heads of four rows of 512 numbers.
        let bytes = format.random_blocks(8 * 512, 1);
        let stored_rows: Vec<_> = bytes.chunks(format.bytes(512)).collect();
        let expected = [0, 2, 1, 3, 4, 6, 5, 7].map(|row| stored_rows[row]).concat();
        let mut draft = Draft::of_tied(F32).with("llama.attention.key_length", Value::Integer(4));
        draft.tensors.retain(|tensor| tensor.name == "token_embd.weight");
        let name = "blk.0.attn_q.weight".into();
        draft.tensors.push(DraftTensor { name, shape: vec![8, 512], format, bytes });
        let folder = TempDir::new().unwrap();
        let weights =
            super::super::GgufModel::open(&draft.write(&folder, "a.gguf")).unwrap().weights;

        assert_eq!(weights.format_of(QUERIES), Ok(format));
        for range in [0..4096, 256..1792, 768..1024, 512..512] {
            let bytes = weights.read_stored(QUERIES, range.clone()).unwrap();
            assert!(bytes == expected[format.byte_range(&range)], "{format:?} {range:?}");
        }
        let values = format.decode(&expected);
        for range in [0..4096, 3..5, 500..1301, 4095..4096, 7..7] {
            assert!(weights.read_part(QUERIES, range.clone()).unwrap() == values[range]);
        }
        assert_eq!(weights.read_part(QUERIES, 4097..5000), Ok(Vec::new()));
    }
}

#[test]
fn a_split_model_opens_by_any_part_if_all_are_there() {
    let folder = TempDir::new().unwrap();
    let mut first = Draft::of_tied(F32).with("split.count", Value::Integer(2));
    let second = Draft { metadata: Metadata::default(), tensors: first.tensors.split_off(9) };
    let second = second.with("split.count", Value::Integer(2)).with("split.no", Value::Integer(1));
    let first = first.write(&folder, "m-00001-of-00002.gguf");
    assert_refused(Model::open(&first), "m-00002-of-00002.gguf");
    let second = second.write(&folder, "m-00002-of-00002.gguf");
    for part in [&first, &second] {
        assert_same_model(&Model::open(part).unwrap(), &fixture("tied/model"));
    }
    fs::copy(&first, &second).unwrap();
    assert_refused(Model::open(&first), "m-00002-of-00002.gguf");
}

#[test]
fn what_motley_does_not_follow_is_refused_by_name() {
    let sound = Draft::of(&fixture("untied/model"), F32);
    for (key, value) in [
        (ARCHITECTURE, text("gemma3")),
        ("general.type", text("adapter")),
        ("general.alignment", Value::Integer(0)),
        ("llama.expert_count", Value::Integer(8)),
        ("llama.final_logit_softcapping", Value::Float(30.0)),
        ("llama.rope.scaling.type", text("yarn")),
        ("llama.rope.dimension_count", Value::Integer(4)),
        ("llama.attention.value_length", Value::Integer(8)),
        ("llama.attention.key_length", Value::Integer(0)),
        ("llama.attention.sliding_window", Value::Integer(16)),
        ("llama.attention.causal", Value::Bool(false)),
        ("llama.attention.head_count", Value::Integer(0)),
        ("llama.attention.head_count_kv", Value::List(vec![Value::Integer(2); 4])),
        ("llama.vocab_size", Value::Integer(68)),
    ] {
        assert_refused(sound.clone().with(key, value).open(), key);
    }
    let harmless = sound.clone().with("llama.expert_count", Value::Integer(0));
    assert!(harmless.with("general.name", text("tiny")).open().is_ok());
    for name in ["blk.0.ffn_gate_inp.weight", "rope_freqs.weight", "output_norm.weight"] {
        assert_refused(sound.clone().with_vector(name, &[1.0; 24]).open(), name);
    }

    let folder = TempDir::new().unwrap();
    let file = sound.with_vector("last", &[0.0; 32]).write(&folder, "a.gguf");
    let mut bytes = fs::read(&file).unwrap();
    // After a vector's name come its number of dimensions, its size and its type.
    let kind = bytes.windows(4).position(|window| window == b"last").unwrap() + 4 + 4 + 8;
    bytes[kind] = 10;
    fs::write(&file, bytes).unwrap();
    assert_refused(Model::open(&file), "Q2_K");
}

#[test]
fn a_scale_that_is_not_finite_is_refused_by_its_tensor() {
    let mut draft = Draft::of_tied(Format::Q8_0);
    draft.tensors[0].bytes[34..36].copy_from_slice(&half::f16::INFINITY.to_le_bytes());
    let model = draft.open().unwrap();
    let weights = model.stored_weights().unwrap();
    let name = "model.embed_tokens.weight";
    assert!(weights.read_stored(name, 0..32).is_ok());
    assert_refused(weights.read_stored(name, 0..64), name);
    assert_refused(weights.read(name), name);
}

#[test]
fn a_damaged_header_is_refused_or_read_without_a_panic() {
    let mut draft = Draft::of_tied(Format::Q8_0).with("list", Value::List(vec![text("a")]));
    draft.tensors.truncate(2);
    let sound = fs::read(draft.write(&TempDir::new().unwrap(), "a.gguf")).unwrap();
    let read = |bytes: &[u8]| Header::read(bytes, bytes.len() as u64);
    let data_start = read(&sound).unwrap().tensors[0].start as usize;
    for len in (0..data_start).chain([sound.len() - 1]) {
        assert_eq!(read(&sound[..len]).err().unwrap().kind(), ErrorKind::Input);
    }
    for at in 0..data_start {
        for huge in [[0xff; 8], [0, 0, 0, 0x7f, 0, 0, 0, 0], [0; 8]] {
            let mut bytes = sound.clone();
            bytes[at..at + 8].copy_from_slice(&huge);
            for tensor in read(&bytes).map_or(Vec::new(), |header| header.tensors) {
                assert!(tensor.start as usize + tensor.byte_count <= bytes.len());
            }
        }
    }
}
