//! Helpers that the tests of this module share.

use std::fs;
use std::path::Path;

use safetensors::tensor::TensorView;
use tempfile::TempDir;

use crate::error::{ErrorKind, Result};

/// A temporary folder that holds the given files.
pub fn folder_with(files: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, content) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    folder
}

/// The sorted names in a folder.
pub fn names_in(folder: &Path) -> Vec<String> {
    super::files::names_in(folder).unwrap()
}

/// Writes f32 vectors with the safetensors crate's own writer.
pub fn write_vectors(path: &Path, vectors: &[(&str, &[f32])]) {
    let views = vectors.iter().map(|&(name, values)| {
        let bytes = bytemuck::cast_slice(values);
        (name, TensorView::new(safetensors::Dtype::F32, vec![values.len()], bytes).unwrap())
    });
    fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
}

/// Names with shapes, in the form that the module takes.
pub fn shapes(tensors: &[(&str, &[usize])]) -> Vec<(String, Vec<usize>)> {
    tensors.iter().map(|(name, shape)| (name.to_string(), shape.to_vec())).collect()
}

/// Asserts an error of the given kind whose message holds `words`.
#[track_caller]
pub fn assert_fails<T>(result: Result<T>, kind: ErrorKind, words: &str) {
    let Err(error) = result else { panic!("succeeded, but should have failed with {words:?}") };
    assert!(error.to_string().contains(words), "{words:?} is not in: {error}");
    assert_eq!(error.kind(), kind, "{error}");
}

/// Asserts an input error whose message holds `words`.
#[track_caller]
pub fn assert_refused<T>(result: Result<T>, words: &str) {
    assert_fails(result, ErrorKind::Input, words);
}
