//! `changes.jsonl`, which has a run's marks from all its processes. A resume never cuts it back.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use crate::status::Mark;

pub const CHANGES: &str = "changes.jsonl";

/// A line that is no mark, such as one that a crash has cut short, is passed over.
pub fn read(folder: &Path) -> Vec<Mark> {
    let text = fs::read(folder.join(CHANGES)).unwrap_or_default();
    text.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok()).collect()
}

/// Adds all of `marks`, or none.
pub fn append(folder: &Path, marks: &[Mark]) -> io::Result<()> {
    let path = folder.join(CHANGES);
    // The file is not opened for appending, because Windows cannot shorten such a file.
    let mut file =
        File::options().create(true).read(true).write(true).truncate(false).open(path)?;
    let mut earlier = Vec::new();
    file.read_to_end(&mut earlier)?;
    let mut text = Vec::new();
    if earlier.last().is_some_and(|&byte| byte != b'\n') {
        text.push(b'\n');
    }
    for mark in marks {
        serde_json::to_writer(&mut text, mark).expect("a mark is plain data");
        text.push(b'\n');
    }
    file.write_all(&text).inspect_err(|_| _ = file.set_len(earlier.len() as u64))
}
