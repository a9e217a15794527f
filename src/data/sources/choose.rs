//! Which files of a folder or a data set are read. It looks only at their names and at the card.

use std::collections::HashMap;

use itertools::Itertools;

use super::card::{self, CARD, Subset};
use super::file_kind::FileKind;
use super::splits::{Choice, Purpose, TRAIN, own_splits, published_splits, take_split};
use crate::data::files::{content_extension, refuse_by_extension, unpacked_name};
use crate::error::{Error, Result};
use crate::events::{self, Warning};

/// How many names a message lists.
const MOST_NAMES: usize = 5;
const MOST_SUBSETS: usize = 40;

#[derive(Default)]
pub struct Chosen {
    pub subset: Option<String>,
    pub split: Option<String>,
    pub files: Vec<String>,
}

/// Chooses among the sorted `files` of the folder or the data set `name`.
pub struct Chooser<'a> {
    pub name: &'a str,
    pub files: &'a [String],
    pub choice: &'a Choice,
    pub purpose: Purpose,
}

impl Chooser<'_> {
    /// For a data set on the hub, or a folder whose card has `subsets`: the files that Hugging Face's
    /// `load_dataset` would read.
    pub fn as_published(&self, subsets: &[Subset]) -> Result<Chosen> {
        let (subset, asked) = self.subset_and_split(subsets)?;
        let data = self.files_where(FileKind::holds_data);
        if data.is_empty() {
            return Err(self.no_data());
        }
        let splits = match subset {
            Some(subset) => subset.splits(&data).map_err(|error| error.within(self.name))?,
            None => published_splits(&data),
        };
        let in_a_split: Vec<_> = splits.values().flatten().sorted().cloned().collect();
        let named_subset = subset.filter(|_| subsets.len() > 1).map(|subset| subset.name.clone());
        let name = [self.name].into_iter().chain(named_subset.as_deref()).join(":");
        let (split, files) = take_split(splits, asked, self.purpose, &name)?;
        if let Some(missing) = files.iter().find(|file| self.files.binary_search(file).is_err()) {
            return Err(Error::input(format!("{name} lacks {missing}, which its {CARD} lists")));
        }
        let (files, other_formats) = by_main_format(files);
        let Some(first) = files.first() else {
            return Err(Error::input(format!("{name} has no data files for the split `{split}`")));
        };
        refuse_by_extension(first).map_err(|error| error.within(&name))?;

        self.warn_of(&other_formats, "their format is not that of most files in the split");
        if subset.is_none() {
            let in_no_split: Vec<_> =
                data.into_iter().filter(|file| in_a_split.binary_search(file).is_err()).collect();
            self.warn_of(&in_no_split, "they belong to no split");
        }
        for key in subset.into_iter().flat_map(Subset::unknown_keys) {
            let notice = format!("the {CARD} of {name} sets `{key}`, which Motley does not follow");
            events::warn(Warning::DataNotice { notice });
        }
        Ok(Chosen { subset: named_subset, split: Some(split), files })
    }

    /// For the user's own folder: all of its data, or one split if it has several. What could be meant
    /// in two ways is refused.
    pub fn as_own(&self) -> Result<Chosen> {
        let (_, asked) = self.subset_and_split(&[])?;
        let has_rows = !self.files_where(|kind| kind == FileKind::Rows).is_empty();
        let is_data =
            |kind: FileKind| kind.holds_data() || (kind == FileKind::Markdown && !has_rows);
        let data = self.files_where(is_data);
        if data.is_empty() {
            return Err(self.no_data());
        }
        let splits = own_splits(&data);
        let in_no_split = data.len() - splits.values().map(Vec::len).sum::<usize>();
        let held_out = splits.iter().find(|(split, _)| *split != TRAIN).map(|(_, files)| &files[0]);
        let takes_all = match self.purpose {
            Purpose::Training => held_out.is_none() || (splits.len() == 1 && in_no_split == 0),
            Purpose::HeldOut => !splits.keys().any(|split| split.starts_with(TRAIN)),
        };
        let chosen = match (asked, held_out) {
            (None, _) if takes_all => Chosen { files: data, ..Chosen::default() },
            (None, Some(held_out)) if self.purpose == Purpose::Training && in_no_split > 0 => {
                let name = self.name;
                return Err(Error::input(format!(
                    "{name} holds {held_out}, which is named like held-out data, and files that are \
                     named after no split. Name the files to train on, or all of them as '{name}/*'"
                )));
            }
            _ => {
                let (split, files) = take_split(splits, asked, self.purpose, self.name)?;
                Chosen { subset: None, split: Some(split), files }
            }
        };
        self.refuse_text_beside_rows(&chosen.files)?;
        self.refuse_packed_copies(&chosen.files)?;
        let unknown = self.files_where(|kind| !is_data(kind) && kind != FileKind::About);
        self.warn_of(&unknown, "their names are not those of data files. A glob takes any file");
        Ok(chosen)
    }

    /// For the matches of a glob: whatever does not just describe the data.
    pub fn as_matched(&self) -> Result<Chosen> {
        let files = self.files_where(|kind| kind != FileKind::About);
        if files.is_empty() {
            return Err(self.no_data());
        }
        self.refuse_packed_copies(&files)?;
        Ok(Chosen { files, ..Chosen::default() })
    }

    fn subset_and_split<'s>(
        &self,
        subsets: &'s [Subset],
    ) -> Result<(Option<&'s Subset>, Option<&str>)> {
        let named = |name: &str| subsets.iter().find(|subset| subset.name == name);
        let usual = card::default_among(subsets);
        let (subset, split, asked_subset) = match self.choice {
            Choice::Usual => (usual, None, None),
            Choice::Either(word) if named(word).is_some() => (named(word), None, None),
            Choice::Either(word) => (usual, Some(word.as_str()), None),
            Choice::Both { subset, split } => (named(subset), Some(split.as_str()), Some(subset)),
        };
        let name = self.name;
        match (subset, subsets.first(), asked_subset) {
            (None, Some(first), _) => Err(Error::input(format!(
                "{name} has the subsets {}; name one as in {name}:{}",
                some_of(subsets.iter().map(|subset| &subset.name), MOST_SUBSETS),
                first.name
            ))),
            (None, None, Some(asked)) if asked != "default" => Err(Error::input(format!(
                "{name} has no subset `{asked}`: no {CARD} in it declares any"
            ))),
            _ => Ok((subset, split)),
        }
    }

    fn files_where(&self, is_wanted: impl Fn(FileKind) -> bool) -> Vec<String> {
        self.files.iter().filter(|file| is_wanted(FileKind::of(file))).cloned().collect()
    }

    fn no_data(&self) -> Error {
        let found = match self.files {
            [] => "nothing else".into(),
            files => format!("only {}", listed(files)),
        };
        Error::input(format!(
            "{} has no JSON, CSV, Parquet, .txt or .bin files to read, and {found}",
            self.name
        ))
    }

    /// A text among rows is as likely someone's notes as it is data.
    fn refuse_text_beside_rows(&self, files: &[String]) -> Result<()> {
        let first = |kind| files.iter().find(|file| FileKind::of(file) == kind);
        let Some((text, rows)) = first(FileKind::Text).zip(first(FileKind::Rows)) else {
            return Ok(());
        };
        let name = self.name;
        Err(Error::input(format!(
            "{name} holds both running text, such as {text}, and {rows}. Say which are data with a \
             glob, such as '{name}/**/*.{}*', or take all as '{name}/*'",
            content_extension(rows)
        )))
    }

    /// `gzip --keep` and `zstd` leave the original beside its copy.
    fn refuse_packed_copies(&self, files: &[String]) -> Result<()> {
        let mut seen = HashMap::new();
        for file in files {
            if let Some(twin) = seen.insert(unpacked_name(file), file) {
                return Err(Error::input(format!(
                    "{} has both {twin} and {file}, so the same data would be read twice; remove \
                     one, or choose with a glob",
                    self.name
                )));
            }
        }
        Ok(())
    }

    fn warn_of(&self, left_out: &[String], reason: &str) {
        if !left_out.is_empty() {
            let notice = format!(
                "some files of {} are left out, since {reason}: {}",
                self.name,
                listed(left_out)
            );
            events::warn(Warning::DataNotice { notice });
        }
    }
}

/// The files in the format that most of them have, and the others. Data sets are often published in
/// two formats side by side.
fn by_main_format(files: Vec<String>) -> (Vec<String>, Vec<String>) {
    /// Between formats with equally many files, the later one wins.
    const TIE_BREAK: [&str; 4] = ["csv", "json", "jsonl", "parquet"];
    let counts = files.iter().map(|file| content_extension(file)).counts();
    let rank = |(extension, count): &(String, usize)| {
        (*count, TIE_BREAK.iter().position(|known| known == extension), extension.clone())
    };
    let main = counts.into_iter().max_by_key(rank).map(|(extension, _)| extension);
    files.into_iter().partition(|file| Some(content_extension(file)) == main)
}

/// The first few of some files' names, for a message.
pub fn listed(files: &[String]) -> String {
    some_of(files.iter(), MOST_NAMES)
}

fn some_of<'a>(names: impl ExactSizeIterator<Item = &'a String>, most: usize) -> String {
    match (names.len().saturating_sub(most), names.take(most).join(", ")) {
        (0, all) => all,
        (more, first) => format!("{first} and {more} more"),
    }
}
