//! How GGUF files are named: the parts of a split model, and the quantisation that a name shows.

use std::fs::File;
use std::io::Read;
use std::path::Path;

pub const GGUF_MAGIC: [u8; 4] = *b"GGUF";

pub fn has_gguf_extension(name: impl AsRef<Path>) -> bool {
    name.as_ref().extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
}

/// Whether an existing file is meant as GGUF. Those that Ollama keeps have no extension.
pub fn is_gguf_file(path: &Path) -> bool {
    let mut start = [0; 4];
    let mut has_magic = || {
        File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
            && start == GGUF_MAGIC
    };
    path.is_file() && (has_gguf_extension(path) || has_magic())
}

/// The names of all parts, in order, if `name` is like `model-00002-of-00003.gguf`.
pub fn split_parts(name: &str) -> Option<Vec<String>> {
    let (stem, extension) = name.rsplit_once('.')?;
    let (start, count) = stem.rsplit_once("-of-")?;
    let (start, number) = start.rsplit_once('-')?;
    let parse = |digits: &str| digits.parse::<u16>().ok().filter(|_| digits.len() == 5);
    let part = |number| format!("{start}-{number:05}-of-{count}.{extension}");
    let numbers = 1..=parse(count)?;
    numbers.contains(&parse(number)?).then(|| numbers.map(part).collect())
}
