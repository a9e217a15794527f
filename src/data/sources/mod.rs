//! From the names that the user gives for data to files on the disk.
//!
//! A `name` stands for a file, a folder, a glob or a data set on the hub. The last three have a
//! `listing`, from which `choose` picks by each `file_kind`, the data set's `card` and its `splits`.
//! Training and held-out files must not `overlap`.

mod card;
mod choose;
mod file_kind;
mod listing;
mod name;
mod overlap;
mod source;
mod splits;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use itertools::Itertools;

use self::card::CARD;
pub use self::choose::listed;
use self::choose::{Chooser, Chosen};
use self::file_kind::{FileKind, is_hidden};
use self::listing::Listing;
use self::name::SourceName;
pub use self::name::{check_name, is_on_disk};
pub use self::overlap::Overlap;
use self::overlap::{HeldOutFiles, nothing_left_of};
pub use self::source::{Source, files_of};
use self::splits::{Choice, Purpose, TRAIN, split_named_in};
use super::summary::counted;
use crate::error::Result;
use crate::events::{self, Warning};
use crate::model::hf::{DataSetName, HubDataSet, HubSettings};
use crate::text_file;

/// The commit that each data set on the hub is read at, by its id and any revision that was named.
pub type Commits = BTreeMap<String, String>;

/// Finds the sources of one run.
pub struct SourceFinder {
    commits: Commits,
    held_out: HeldOutFiles,
    /// Is called only for a name on the hub, so that a fault in the settings keeps nobody from a file.
    hub: Box<dyn Fn() -> Result<HubSettings>>,
}

impl SourceFinder {
    /// A resumed run gives the `commits` that it started with.
    pub fn new(commits: Commits) -> Self {
        Self {
            commits,
            held_out: HeldOutFiles::default(),
            hub: Box::new(HubSettings::from_environment),
        }
    }

    /// Call it before [`training`](Self::training), whose folders and globs then leave these files out.
    pub fn held_out(&mut self, names: &[PathBuf]) -> Result<Vec<Source>> {
        let sources = self.find_all(names, Purpose::HeldOut)?;
        self.held_out.add(&sources);
        Ok(sources)
    }

    pub fn training(&mut self, names: &[PathBuf]) -> Result<Vec<Source>> {
        let sources = self.find_all(names, Purpose::Training)?;
        warn_of_unlikely_files(&sources, &self.held_out);
        Ok(sources)
    }

    pub fn into_commits(self) -> Commits {
        self.commits
    }

    fn find_all(&mut self, names: &[PathBuf], purpose: Purpose) -> Result<Vec<Source>> {
        names.iter().map(|name| self.find(name, purpose)).collect()
    }

    fn find(&mut self, path: &Path, purpose: Purpose) -> Result<Source> {
        let name = path.to_string_lossy().into_owned();
        let source = match SourceName::parse(path)? {
            SourceName::File(file) => Source::of_file(file),
            SourceName::Folder(folder, choice) => {
                let name = folder.to_string_lossy();
                let name = name.trim_end_matches(std::path::is_separator);
                let listing = Listing::of_folder(folder)?;
                let has_card = listing.files.iter().any(|file| file == CARD);
                // A README that is not even text is no card.
                let text = has_card.then(|| text_file::read(&folder.join(CARD)).ok()).flatten();
                let subsets = card::subsets_in(&text.unwrap_or_default());
                let subsets = subsets.map_err(|error| error.within(name))?;
                self.on_disk(name, &listing, |files| {
                    let chooser = Chooser { name, files, choice: &choice, purpose };
                    if subsets.is_empty() {
                        chooser.as_own()
                    } else {
                        chooser.as_published(&subsets)
                    }
                })?
            }
            SourceName::Glob(glob) => self.on_disk(&name, &glob.list()?, |files| {
                Chooser { name: &name, files, choice: &Choice::Usual, purpose }.as_matched()
            })?,
            SourceName::Hub(data_set, choice) => self.on_hub(&data_set, &choice, purpose)?,
        };
        Ok(Source { name, ..source })
    }

    fn on_disk(
        &self,
        name: &str,
        listing: &Listing,
        choose: impl FnOnce(&[String]) -> Result<Chosen>,
    ) -> Result<Source> {
        let is_held_out = |file: &String| self.held_out.contains(&listing.root.join(file));
        let (held_out, others): (Vec<_>, Vec<_>) =
            listing.files.iter().cloned().partition(is_held_out);
        if !held_out.is_empty() && !others.iter().any(|file| FileKind::of(file) != FileKind::About)
        {
            return Err(nothing_left_of(name));
        }
        let chosen = choose(&others)?;
        let taken: HashSet<_> = chosen.files.iter().collect();
        let left_out = listing.files.iter().filter(|file| !taken.contains(file));
        let left_out: Vec<_> = left_out.chain(&listing.hidden).cloned().collect();
        let mut description = describe(name, &chosen);
        if !left_out.is_empty() {
            description += &format!(", without {}", listed(&left_out));
        }
        let files = chosen.files.iter().map(|file| listing.root.join(file)).collect();
        Ok(Source {
            name: name.into(),
            files,
            file_names: chosen.files,
            description: Some(description),
        })
    }

    fn on_hub(&mut self, name: &DataSetName, choice: &Choice, purpose: Purpose) -> Result<Source> {
        let settings = (self.hub)()?;
        let known_commit = self.commits.get(&name.to_string());
        let data_set = HubDataSet::open(&settings, name, known_commit.map(String::as_str))?;
        let files: Vec<_> =
            data_set.files().filter(|file| !file.split('/').any(is_hidden)).cloned().collect();
        let text = match files.iter().find(|file| *file == CARD) {
            Some(card) => text_file::read(&data_set.fetch_one(card)?)?,
            None => String::new(),
        };
        let subsets = card::subsets_in(&text).map_err(|error| error.within(name))?;
        let chosen =
            Chooser { name: name.id(), files: &files, choice, purpose }.as_published(&subsets)?;
        let files = data_set.fetch(&chosen.files)?;
        let commit = data_set.commit();
        self.commits.insert(name.to_string(), commit.into());
        let description = Some(describe(&format!("{}@{commit:.7}", name.id()), &chosen));
        Ok(Source { name: name.to_string(), files, file_names: chosen.files, description })
    }
}

fn describe(name: &str, chosen: &Chosen) -> String {
    let subset = chosen.subset.iter().map(|subset| format!(", subset {subset}"));
    let split = chosen.split.iter().map(|split| format!(", split {split}"));
    let files = counted(chosen.files.len() as u64, "file");
    format!("{files} of {name}{}", subset.chain(split).join(""))
}

/// A shell expands `data/*` before Motley sees it, and a glob takes every split. Such files were asked
/// for, so they are trained on, but hardly on purpose.
fn warn_of_unlikely_files(sources: &[Source], held_out: &HeldOutFiles) {
    let names = || {
        let all = sources.iter().flat_map(|source| source.files.iter().zip(&source.file_names));
        all.filter(|(file, _)| !held_out.contains(file)).map(|(_, name)| name)
    };
    let has_train_split = names().any(|name| split_named_in(name) == Some(TRAIN));
    let is_unlikely = |name: &&String| {
        let is_held_out = split_named_in(name).is_some_and(|split| split != TRAIN);
        (has_train_split && is_held_out)
            || (sources.len() > 1 && FileKind::of(name) == FileKind::About)
    };
    let unlikely: Vec<_> = names().filter(is_unlikely).cloned().collect();
    if !unlikely.is_empty() {
        let notice = format!(
            "some files are trained on though their names suggest held-out data or a description: {}. \
             Naming their folder leaves them out",
            listed(&unlikely)
        );
        events::warn(Warning::DataNotice { notice });
    }
}
