//! Writing that survives a crash: a folder appears whole, on the disk, or not at all.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde_json::Value;

pub use crate::error::STAGING;
use crate::error::{Error, Result};
use crate::faults;

/// Lets `fill` build a folder beside `to`, and gives it that name once it is on the disk.
pub fn create_folder(to: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let failed = |cause| Error::writing(to, cause);
    let require_absent = || match to.symlink_metadata() {
        Ok(_) => Err(Error::input(format!(
            "{} already exists; move it away or choose another folder",
            to.display()
        ))),
        Err(_) => Ok(()),
    };
    require_absent()?;
    let parent = to.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
    fs::create_dir_all(parent).map_err(failed)?;
    let staging = tempfile::Builder::new().prefix(STAGING).tempdir_in(parent).map_err(failed)?;
    // A folder of our own has the user's ordinary permissions, which a temporary one may not.
    let folder = staging.path().join("folder");
    fs::create_dir(&folder).map_err(failed)?;
    fill(&folder)?;
    sync_folder(&folder).map_err(failed)?;
    // Again, because time has passed and a rename replaces an empty folder.
    require_absent()?;
    rename(&folder, to).and_then(|()| sync_folder(parent)).map_err(failed)
}

pub fn create_file(path: &Path) -> io::Result<File> {
    let file = File::create_new(path)?;
    faults::before("disk: writing", path).map(|()| file)
}

pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    faults::before("disk: renaming to", to).and_then(|()| fs::rename(from, to))
}

pub fn write_json(path: &Path, value: &Value) -> Result<()> {
    write_file(path, format!("{value:#}\n").as_bytes())
}

pub fn write_file(path: &Path, content: &[u8]) -> Result<()> {
    create_file(path)
        .and_then(|mut file| file.write_all(content).and_then(|()| file.sync_all()))
        .map_err(|cause| Error::writing(path, cause))
}

/// Makes a folder's entries durable, where the platform and the file system have a way.
pub fn sync_folder(folder: &Path) -> io::Result<()> {
    use io::ErrorKind::{InvalidInput, Unsupported};
    if cfg!(windows) {
        return Ok(());
    }
    match File::open(folder)?.sync_all() {
        Err(cause) if matches!(cause.kind(), InvalidInput | Unsupported) => Ok(()),
        result => result,
    }
}

/// Takes a folder's name away at once, so that nobody finds half of it.
pub fn remove_folder(folder: &Path) -> io::Result<()> {
    let bin = tempfile::Builder::new().prefix(STAGING).tempdir_in(folder.with_file_name("."))?;
    rename(folder, &bin.path().join("folder"))
}

/// Renames `path` to the first free `NAME.why-N`.
pub fn rename_aside(path: &Path, why: &str) -> Result<PathBuf> {
    let mut names = (1..).map(|number| path.with_extension(format!("{why}-{number}")));
    let free = names.find(|name| name.symlink_metadata().is_err()).expect("a free number");
    fs::rename(path, &free).map(|()| free).map_err(|cause| Error::writing(path, cause))
}

/// Clears what killed processes were building in a folder that is now ours alone.
pub fn remove_leftovers(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(STAGING) {
            _ = fs::remove_dir_all(entry.path()).or_else(|_| fs::remove_file(entry.path()));
        }
    }
}

/// Gives a file its new content all at once.
pub fn replace_file(path: &Path, content: &[u8]) -> Result<()> {
    let new =
        path.with_file_name(format!("{STAGING}{}", path.file_name().unwrap_or_default().display()));
    write_file(&new, content)?;
    rename(&new, path).map_err(|cause| Error::writing(path, cause))
}
