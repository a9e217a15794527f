//! Which files of a model's folder hold its weights.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::gguf_names::has_gguf_extension;
use super::json_file::JsonFile;
use super::names::{TOKENIZER_CONFIG, WEIGHTS, WEIGHTS_INDEX};
use crate::error::{Error, Result};
use crate::setting::ADAPTER;

pub const HOW_TO_CONVERT: &str = "load the model with transformers and call save_pretrained()";

/// The safetensors files of the model in `folder`; empty only if it has no weights of any kind.
pub fn weight_files(folder: &Path) -> Result<Vec<PathBuf>> {
    // Files are looked for by name, so that a dangling link is an error later instead of a start
    // from random weights.
    let names = names_in(folder)?;
    let holds = |wanted: &str| names.iter().any(|name| name == wanted);
    if holds(WEIGHTS) {
        return Ok(vec![folder.join(WEIGHTS)]);
    }
    if holds(WEIGHTS_INDEX) {
        let shards = shard_names(&folder.join(WEIGHTS_INDEX))?;
        if let Some(missing) = shards.iter().find(|shard| !holds(shard)) {
            return Err(Error::input(format!(
                "{} is missing, though {WEIGHTS_INDEX} lists it; download or copy the model again",
                folder.join(missing).display()
            )));
        }
        return Ok(shards.iter().map(|shard| folder.join(shard)).collect());
    }
    for name in &names {
        if let Some(advice) = unusable_weights(name) {
            return Err(Error::input(format!("{} {advice}", folder.join(name).display())));
        }
    }
    // `hf download --local-dir` keeps unfinished files out of sight.
    let downloads = names_in(&folder.join(".cache/huggingface/download")).unwrap_or_default();
    if downloads.iter().any(|name| name.ends_with(".incomplete")) {
        return Err(Error::input(format!(
            "the download into {} has not finished; run `hf download` again",
            folder.display()
        )));
    }
    Ok(Vec::new())
}

/// The files that a weights index points to, which all lie beside it.
pub fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct IndexKeys {
        weight_map: Option<BTreeMap<String, String>>,
    }
    let index = JsonFile::read(index)?;
    let shards = index.parse::<IndexKeys>()?.weight_map.unwrap_or_default();
    if shards.is_empty() {
        return Err(index.invalid("weight_map", "must list the tensors"));
    }
    if let Some((tensor, _)) = shards.iter().find(|(_, shard)| !is_file_name(shard)) {
        let problem = "must be the name of a file in the same folder";
        return Err(index.invalid_in("weight_map", tensor, problem));
    }
    Ok(shards.into_values().collect())
}

/// Whether `name` is a bare file name, which cannot lead out of its folder.
fn is_file_name(name: &str) -> bool {
    Path::new(name).file_name().is_some_and(|last| last == name)
}

/// Whether PEFT would take the tokenizer in an adapter's folder instead of its base's.
pub fn holds_tokenizer(folder: &Path) -> bool {
    folder.join(TOKENIZER_CONFIG).exists()
}

/// Whether `name` can be that of a file in the folder of further chat templates.
pub fn is_named_template(name: &str) -> bool {
    name.ends_with(".jinja") && is_file_name(name)
}

/// What to say about a file that holds weights in a form that cannot be loaded.
pub fn unusable_weights(name: &str) -> Option<String> {
    let name = name.to_ascii_lowercase();
    let has_part = |parts: &[&str]| name.split('.').skip(1).any(|part| parts.contains(&part));
    if name.starts_with("adapter_model.") {
        Some(format!(
            "is a PEFT adapter, not a whole model; name its base model, and this folder with {ADAPTER}"
        ))
    } else if name.contains(".safetensors") {
        Some(format!(
            "is not part of a whole model: that needs {WEIGHTS}, or shards with {WEIGHTS_INDEX}; \
             rename the file or download what is missing"
        ))
    } else if has_gguf_extension(&name) {
        Some("is a model by itself; name that file, and not its folder".into())
    } else if has_part(&["gguf", "ggml"]) {
        Some("is unfinished, or for an old llama.cpp; use a whole GGUF file or safetensors".into())
    } else if has_part(&["pt", "pth", "ckpt", "distcp", "h5", "keras", "msgpack", "npz", "onnx"])
        // Other .bin files are token data and training arguments.
        || (has_part(&["bin"]) && name.contains("model"))
    {
        Some(format!("is not in the safetensors format; to convert it, {HOW_TO_CONVERT}"))
    } else {
        None
    }
}

/// The sorted names of a folder's entries.
pub fn names_in(folder: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder).map_err(|cause| Error::reading(folder, cause))? {
        let entry = entry.map_err(|cause| Error::reading(folder, cause))?;
        names.push(entry.file_name().to_string_lossy().into_owned());
    }
    names.sort();
    Ok(names)
}

#[cfg(test)]
mod tests {
    use super::super::names::CONFIG;
    use super::super::testing::{assert_refused, folder_with};
    use super::*;

    #[test]
    fn files_that_are_not_weights_leave_a_folder_without_weights() {
        let names =
            [CONFIG, "tokenizer.model", "training_args.bin", "train.bin", "README.pt-BR.md"];
        let folder = folder_with(&names.map(|name| (name, "")));
        assert_eq!(weight_files(folder.path()), Ok(Vec::new()));
    }

    #[test]
    fn weights_that_cannot_be_loaded_are_never_taken_for_none() {
        for (name, advice) in [
            ("pytorch_model.bin", "save_pretrained"),
            ("pytorch_model.bin.index.json", "save_pretrained"),
            ("consolidated.00.pth", "save_pretrained"),
            ("Llama-Q4_K_M.GGUF", "name that file"),
            ("llama.ggml.q4_0.bin", "llama.cpp"),
            ("adapter_model.safetensors", "base model"),
            ("model-00001-of-00002.safetensors", WEIGHTS_INDEX),
            ("model (1).safetensors", "rename"),
            ("model.safetensors.crdownload", "download what is missing"),
            (".cache/huggingface/download/abc.incomplete", "has not finished"),
        ] {
            assert_refused(weight_files(folder_with(&[(name, "")]).path()), advice);
        }
    }

    #[test]
    fn the_single_file_wins_over_an_index_and_other_formats() {
        let folder = folder_with(&[(WEIGHTS, ""), (WEIGHTS_INDEX, ""), ("pytorch_model.bin", "")]);
        assert_eq!(weight_files(folder.path()), Ok(vec![folder.path().join(WEIGHTS)]));
    }

    #[test]
    fn an_index_must_list_files_that_lie_beside_it() {
        for (index, words) in [
            (r#"{"weight_map": {"a": "2.safetensors"}}"#, "2.safetensors is missing"),
            (r#"{"weight_map": {"a": "../1.safetensors"}}"#, "in the same folder"),
            (r#"{"weight_map": {}}"#, "must list the tensors"),
            ("{}", "must list the tensors"),
        ] {
            assert_refused(weight_files(folder_with(&[(WEIGHTS_INDEX, index)]).path()), words);
        }
    }
}
