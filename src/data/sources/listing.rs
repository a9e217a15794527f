//! The files within a folder, or those that a glob matches, in the same order on every platform.

use std::fs;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};

use super::file_kind::is_hidden;
use crate::error::{Error, Result};

/// As in a shell: letter case counts, and `*` stays within one part of the path.
const AS_IN_A_SHELL: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: false,
};
const ANY_FOLDERS: &str = "**";

/// Paths within `root`. They have slashes between their parts, and are sorted by their bytes.
#[derive(Default)]
pub struct Listing {
    pub root: PathBuf,
    pub files: Vec<String>,
    /// The hidden files, and the hidden folders, which were not entered.
    pub hidden: Vec<String>,
}

impl Listing {
    pub fn of_folder(root: &Path) -> Result<Self> {
        Self::collect(root, &|_| true, &|path| path.rsplit('/').next().is_some_and(is_hidden))
    }

    /// Looks only at the paths that `leads_on`, and sets aside those that `hides`.
    fn collect(
        root: &Path,
        leads_on: &dyn Fn(&str) -> bool,
        hides: &dyn Fn(&str) -> bool,
    ) -> Result<Self> {
        let mut listing = Self { root: root.into(), ..Self::default() };
        // Each folder comes with the real paths of those around it, to notice links that loop.
        let mut folders = vec![(String::new(), Vec::new())];
        while let Some((prefix, mut around)) = folders.pop() {
            let folder = Path::new(".").join(root).join(&prefix);
            let unreadable = |cause| Error::reading(&root.join(&prefix), cause);
            let real = folder.canonicalize().map_err(unreadable)?;
            if around.contains(&real) {
                continue;
            }
            around.push(real);
            for entry in fs::read_dir(&folder).map_err(unreadable)? {
                let entry = entry.map_err(unreadable)?;
                let path = format!("{prefix}{}", entry.file_name().to_string_lossy());
                if !leads_on(&path) {
                    continue;
                }
                if hides(&path) {
                    listing.hidden.push(path);
                } else if entry.file_name().to_str().is_none() {
                    return Err(Error::reading(&entry.path(), "its name is not UTF-8; rename it"));
                } else if entry.path().is_dir() {
                    folders.push((path + "/", around.clone()));
                } else {
                    listing.files.push(path);
                }
            }
        }
        listing.files.sort_unstable();
        listing.hidden.sort_unstable();
        Ok(listing)
    }
}

pub struct Glob {
    /// As the user wrote it.
    path: PathBuf,
    /// The longest start of the path that is a folder. It is taken literally.
    root: PathBuf,
    whole: Pattern,
    /// Each part of the path after the root.
    parts: Vec<Pattern>,
}

impl Glob {
    pub fn new(path: &Path) -> Result<Self> {
        let root = path.ancestors().skip(1).find(|start| start.is_dir()).unwrap_or(Path::new(""));
        let rest = path.strip_prefix(root).expect("an ancestor");
        let parts: Vec<_> = rest.iter().map(|part| part.to_string_lossy()).collect();
        let within = |error: Error| error.within(path.display());
        Ok(Self {
            path: path.into(),
            root: root.into(),
            whole: pattern(&parts.join("/")).map_err(within)?,
            parts: parts.iter().map(|part| pattern(part)).collect::<Result<_>>().map_err(within)?,
        })
    }

    /// The files that it matches, and those within the folders that it matches. There is at least one.
    pub fn list(&self) -> Result<Listing> {
        let leads_on = |path: &str| {
            let fixed = self.parts.iter().take_while(|part| !part.as_str().contains(ANY_FOLDERS));
            fixed.zip(path.split('/')).all(|(part, name)| matches(part, name))
        };
        let hides = |path: &str| {
            let name = path.rsplit('/').next().unwrap_or(path);
            let asks_for_it =
                |part: &Pattern| part.as_str().starts_with('.') && matches(part, name);
            is_hidden(name) && !self.parts.iter().any(asks_for_it)
        };
        let mut listing = Listing::collect(&self.root, &leads_on, &hides)?;
        let is_matched = |path: &String| {
            let folders = path.match_indices('/').map(|(at, _)| &path[..at]);
            folders.chain([path.as_str()]).any(|path| matches(&self.whole, path))
        };
        listing.files.retain(is_matched);
        listing.hidden.retain(is_matched);
        if listing.files.is_empty() {
            let glob = self.path.display();
            return Err(Error::input(format!("no file matches {glob}; check the path")));
        }
        Ok(listing)
    }
}

/// Compiles a glob with slashes. `**.json`, which some data sets' cards have, stands for `**/*.json`.
pub fn pattern(glob: &str) -> Result<Pattern> {
    let usual = |part: &str| match part.split_once(ANY_FOLDERS) {
        Some(("", rest)) if !rest.is_empty() => format!("{ANY_FOLDERS}/*{rest}"),
        Some((start, rest)) if !start.is_empty() => format!("{start}*{rest}"),
        _ => part.into(),
    };
    let parts: Vec<_> =
        glob.split('/').filter(|part| !["", "."].contains(part)).map(usual).collect();
    Pattern::new(&parts.join("/")).map_err(|cause| {
        Error::input(format!("there is no such file, and it is no valid glob ({})", cause.msg))
    })
}

pub fn matches(pattern: &Pattern, path: &str) -> bool {
    pattern.matches_with(path, AS_IN_A_SHELL)
}
