//! What a name in the list of data stands for.

use std::path::Path;

use super::file_kind::FileKind;
use super::listing::Glob;
use super::splits::Choice;
use crate::error::{Error, Result};
use crate::model::hf::DataSetName;

pub enum SourceName<'a> {
    File(&'a Path),
    Folder(&'a Path, Choice),
    Glob(Glob),
    Hub(DataSetName, Choice),
}

impl<'a> SourceName<'a> {
    /// What exists on the disk wins over every other reading, so a path needs no escapes.
    pub fn parse(path: &'a Path) -> Result<Self> {
        let cause = match path.metadata() {
            Ok(found) if found.is_dir() => return Ok(Self::Folder(path, Choice::default())),
            Ok(_) => return Ok(Self::File(path)),
            Err(cause) => cause,
        };
        let text = path.to_str().unwrap_or_default();
        if let Some((folder, choice)) =
            choices_in(text).find(|(start, _)| Path::new(start).is_dir())
        {
            return Ok(Self::Folder(folder.as_ref(), choice));
        }
        if text.contains(['*', '?', '[']) {
            return Glob::new(path).map(Self::Glob);
        }
        Self::on_hub(text).ok_or_else(|| Error::reading(path, cause).with_advice("Check its path"))
    }

    /// Reads `OWNER/NAME[:SUBSET][:SPLIT][@REVISION]`. Without those additions, a name that looks like
    /// a data file, or starts with a folder that exists, is a mistyped path and is not sent to the hub.
    fn on_hub(text: &str) -> Option<Self> {
        let (rest, revision) = text.split_once('@').map_or((text, None), |(a, b)| (a, Some(b)));
        let (id, choice) = choices_in(rest).last()?;
        let (owner, name) = id.split_once('/')?;
        let is_like_a_path = Path::new(owner).is_dir() || FileKind::of(name).holds_data();
        if id == text && is_like_a_path {
            return None;
        }
        Some(Self::Hub(DataSetName::new(id, revision)?, choice))
    }
}

/// The ways to read `text` as a name with no, one or two `:WORD`s after it.
fn choices_in(text: &str) -> impl Iterator<Item = (&str, Choice)> {
    fn without_word(text: &str) -> Option<(&str, String)> {
        let (start, word) = text.rsplit_once(':')?;
        (!word.is_empty() && !word.contains(['/', '\\'])).then(|| (start, word.into()))
    }
    let one = without_word(text);
    let two = one.clone().and_then(|(start, split)| {
        without_word(start).map(|(start, subset)| (start, Choice::Both { subset, split }))
    });
    let one = one.map(|(start, word)| (start, Choice::Either(word)));
    [(text, Choice::default())].into_iter().chain(one).chain(two)
}

/// Refuses a name that stands for nothing. It does not ask the hub.
pub fn check_name(path: &Path) -> Result<()> {
    match SourceName::parse(path)? {
        SourceName::Glob(glob) => glob.list().map(drop),
        _ => Ok(()),
    }
}

/// Whether `path` exists, or stands for files on this disk as a glob or as part of a folder.
pub fn is_on_disk(path: &Path) -> bool {
    match SourceName::parse(path) {
        Ok(SourceName::File(_) | SourceName::Folder(..)) => true,
        Ok(SourceName::Glob(glob)) => glob.list().is_ok(),
        Ok(SourceName::Hub(..)) | Err(_) => false,
    }
}
