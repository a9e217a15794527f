//! Adapters on GGUF bases, and adapters in GGUF.

use std::collections::BTreeMap;
use std::fs;

use super::super::header::Header;
use super::*;
use crate::model::Lora;
use crate::model::hf::ValueSink;
use crate::model::parameter::transpose;
use crate::quant::Quantize;
use crate::run::{ExportOptions, export};

/// Saves an adapter of made-up numbers, as `adapter` in `folder`.
pub fn save_adapter(base: Model, tokens: &[u32], folder: &TempDir) -> PathBuf {
    let model = base.with_lora(&Lora { alpha: 5.0, ..Lora::new(3) }).unwrap();
    let model = model.with_trained_tokens(&tokens.iter().copied().collect());
    let to = folder.path().join("adapter");
    let shapes = BTreeMap::from_iter(model.tensors());
    let fetch = |name: &str, sink: ValueSink| {
        let numbers = (0..shapes[name].iter().product()).map(|at: usize| at + name.len());
        sink(&Vec::from_iter(numbers.map(|at| 0.1 * (at as f32).sin())))
    };
    model.export(&to, Dtype::F32, fetch).unwrap();
    to
}

/// What llama.cpp makes of `base` with the adapter in `file`, by the names of GGUF.
fn applied(base: &Draft, file: &Path) -> BTreeMap<String, Vec<f32>> {
    let bytes = fs::read(file).unwrap();
    let Header { metadata, tensors } = Header::read(&*bytes, bytes.len() as u64).unwrap();
    assert_eq!(metadata.text(ARCHITECTURE), base.metadata.text(ARCHITECTURE));
    let alpha = metadata.float("adapter.lora.alpha").unwrap().unwrap();
    let read = |name: String| {
        let entry = tensors.iter().find(|entry| entry.name == name)?;
        Some((F32.decode(&bytes[entry.start as usize..][..entry.byte_count]), entry.shape[1]))
    };
    let apply = |DraftTensor { name, format, bytes, .. }: &DraftTensor| {
        let mut values = format.decode(bytes);
        if let Some(((a, _), (b, rank))) =
            read(format!("{name}.lora_a")).zip(read(format!("{name}.lora_b")))
        {
            let (by_row, by_col) =
                if name == "token_embd.weight" { (a, b) } else { (b, transpose(&a, rank)) };
            let pairs = itertools::iproduct!(by_row.chunks(rank), by_col.chunks(rank));
            for (value, (row, col)) in itertools::zip_eq(&mut values, pairs) {
                *value +=
                    alpha / rank as f32 * row.iter().zip(col).map(|(a, b)| a * b).sum::<f32>();
            }
        }
        (name.clone(), values)
    };
    base.tensors.iter().map(apply).collect()
}

#[test]
fn a_gguf_adapter_changes_its_base_as_a_merge_does() {
    for (name, is_rank_stabilised) in [("untied", false), ("untied", true), ("qwen3", false)] {
        let folder = TempDir::new().unwrap();
        let base = Draft::of(&fixture(&format!("{name}/model")), F32);
        let model = Model::open(base.write(&folder, "base.gguf")).unwrap();
        let adapter = save_adapter(model, &[4, 66], &folder);
        let config = fs::read_to_string(adapter.join("adapter_config.json")).unwrap();
        let config = config.replace("rslora\": false", &format!("rslora\": {is_rank_stabilised}"));
        fs::write(adapter.join("adapter_config.json"), config).unwrap();

        let [file, merged] = ["adapter.gguf", "merged"].map(|name| folder.path().join(name));
        export(&adapter, &file, &ExportOptions::default()).unwrap();
        export(
            &adapter,
            &merged,
            &ExportOptions { merge: Some(Quantize::Auto), ..Default::default() },
        )
        .unwrap();
        let found = applied(&base, &file);
        for DraftTensor { name, bytes, .. } in Draft::of(&Model::open(merged).unwrap(), F32).tensors
        {
            let mut pairs = found[&name].iter().zip(F32.decode(&bytes));
            assert!(pairs.all(|(a, b)| (a - b).abs() < 1e-6), "{name}");
        }
        assert!(
            export(&adapter, &file, &ExportOptions::default()).is_err(),
            "the file was replaced"
        );
    }
}

#[test]
fn an_adapter_that_llama_cpp_cannot_apply_is_refused_by_name() {
    for (base, tokens, cause) in
        [("tied", &[4][..], "trainable_token_indices"), ("gpt2", &[], "gpt2")]
    {
        let folder = TempDir::new().unwrap();
        let adapter = save_adapter(fixture(&format!("{base}/model")), tokens, &folder);
        assert_refused(
            export(&adapter, &folder.path().join("a.gguf"), &ExportOptions::default()),
            cause,
        );
        assert_eq!(crate::model::hf::testing::names_in(folder.path()), ["adapter"]);
    }
}

#[test]
fn an_adapter_on_a_quantised_base_suits_the_original_and_no_other() {
    let folder = TempDir::new().unwrap();
    let base = Draft::of_tied(Format::Q8_0).write(&folder, "base.gguf");
    let adapter = save_adapter(Model::open(&base).unwrap(), &[], &folder);
    let config = fs::read(adapter.join("adapter_config.json")).unwrap();
    let config: serde_json::Value = serde_json::from_slice(&config).unwrap();
    assert_eq!(config["base_model_name_or_path"], folder.path().to_str().unwrap());
    assert_eq!(Model::open(&adapter).unwrap().origin.unwrap().name, base.to_str().unwrap());
    fs::remove_file(base).unwrap();

    let original = fixture("tied/model");
    let suits = |dtype, changed: &str, factor: f32| {
        let copy = TempDir::new().unwrap();
        let fetch = |name: &str, sink: ValueSink| {
            let factor = if name.ends_with(changed) { factor } else { 1.0 };
            sink(&Vec::from_iter(values_of(&original, name).iter().map(|value| value * factor)))
        };
        original.export(&copy.path().join("model"), dtype, fetch).unwrap();
        Model::open(copy.path().join("model")).unwrap().with_adapter(&adapter).is_ok()
    };
    assert!(suits(Dtype::F32, "", 1.0) && suits(Dtype::Bf16, "", 1.0));
    assert!(!suits(Dtype::F32, "model.norm.weight", 1.005));
    assert!(!suits(Dtype::F32, "q_proj.weight", 1.02));
    assert!(Draft::of_tied(F32).open().unwrap().with_adapter(&adapter).is_err());
}
