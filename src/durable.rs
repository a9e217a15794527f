//! Writing that survives a crash: a folder appears whole, on the disk, or not at all.

mod renaming;

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use itertools::Itertools;
use serde_json::Value;

use self::renaming::move_away;
pub use self::renaming::rename;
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
    // A parent that is itself being built can be missing only because its run's folder was moved.
    // It must not be created again in the old place.
    if !parent.iter().any(|part| part.to_string_lossy().starts_with(STAGING)) {
        fs::create_dir_all(parent).map_err(failed)?;
    }
    let staging = tempfile::Builder::new().prefix(STAGING).tempdir_in(parent).map_err(failed)?;
    // The result is a folder inside the temporary one, because that gets the user's ordinary
    // permissions, which a temporary folder may not.
    let folder = staging.path().join("folder");
    fs::create_dir(&folder).map_err(failed)?;
    fill(&folder)?;
    sync_folder(&folder).map_err(failed)?;
    // This is checked again, because time has passed and a rename would replace an empty folder.
    require_absent()?;
    rename(&folder, to).and_then(|()| sync_folder(parent)).map_err(failed)
}

/// Creates a file that must not exist yet.
pub fn create_file(path: &Path) -> io::Result<File> {
    let file = File::create_new(path)?;
    faults::before("disk: writing", path).map(|()| file)
}

/// Puts a file on the disk, as far as its file system has a way.
pub fn sync(file: &File) -> io::Result<()> {
    let synced = faults::before("sync", "".as_ref()).and_then(|()| file.sync_all());
    // On macOS that is a full flush, which network file systems lack. They do have the plain
    // `fsync`.
    #[cfg(unix)]
    let synced = synced.or_else(|cause| {
        if is_unsupported(&cause) { Ok(rustix::fs::fsync(file)?) } else { Err(cause) }
    });
    synced.or_else(|cause| if is_unsupported(&cause) { Ok(()) } else { Err(cause) })
}

fn is_unsupported(cause: &io::Error) -> bool {
    #[cfg(unix)]
    if let Some(code) = rustix::io::Errno::from_io_error(cause)
        && [rustix::io::Errno::NOTSUP, rustix::io::Errno::NOTTY].contains(&code)
    {
        return true;
    }
    matches!(cause.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported)
}

/// The free bytes where `path` is or would be made. None if the file system does not tell.
pub fn free_bytes(path: &Path) -> Option<u64> {
    let absolute = std::path::absolute(path).ok()?;
    let disk = fs4::statvfs(absolute.ancestors().find(|folder| folder.exists())?).ok()?;
    faults::free_bytes().or((disk.total_space() > 0).then(|| disk.available_space()))
}

pub fn write_json(path: &Path, value: &Value) -> Result<()> {
    write_file(path, format!("{value:#}\n").as_bytes())
}

/// Writes a new file and puts it on the disk.
pub fn write_file(path: &Path, content: &[u8]) -> Result<()> {
    create_file(path)
        .and_then(|mut file| file.write_all(content).and_then(|()| sync(&file)))
        .map_err(|cause| Error::writing(path, cause))
}

/// Makes a folder's entries durable, where the platform and the file system have a way.
pub fn sync_folder(folder: &Path) -> io::Result<()> {
    if cfg!(windows) { Ok(()) } else { sync(&File::open(folder)?) }
}

/// Removes a folder. It is renamed first, so that nobody finds half of it under its name.
pub fn remove_folder(folder: &Path) -> io::Result<()> {
    // No temporary folder is created for it, because a rename needs no room on a full disk.
    let renamed = staged_name(folder);
    move_away(folder, &renamed).and_then(|()| fs::remove_dir_all(renamed))
}

/// The first name of the form `NAME.suffix-N` beside `path` that is not taken.
pub fn free_name(path: &Path, suffix: &str) -> PathBuf {
    let mut names = (1..).map(|number| path.with_added_extension(format!("{suffix}-{number}")));
    names.find(|name| name.symlink_metadata().is_err()).expect("a free number")
}

/// Renames `path` to its [free name](free_name), and returns that name.
pub fn rename_aside(path: &Path, suffix: &str) -> Result<PathBuf> {
    let free = free_name(path, suffix);
    move_away(path, &free).map(|()| free).map_err(|cause| Error::writing(path, cause))
}

/// All that [`rename_aside`] has made of `path`, and that is still there.
pub fn renamed_aside(path: &Path, suffix: &str) -> Vec<PathBuf> {
    let prefix = format!("{}.{suffix}-", path.file_name().unwrap_or_default().display());
    let entries = fs::read_dir(path.with_file_name(".")).into_iter().flatten().flatten();
    let names = entries.map(|entry| entry.file_name());
    let own = names.filter(|name| name.to_string_lossy().starts_with(&prefix));
    own.map(|name| path.with_file_name(name)).sorted().collect()
}

/// Removes what killed processes left unfinished in `folder`, which no other process may be using.
pub fn remove_leftovers(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(STAGING) {
            _ = fs::remove_dir_all(entry.path()).or_else(|_| fs::remove_file(entry.path()));
        }
    }
}

/// Gives a file its new content all at once.
pub fn replace_file(path: &Path, content: &[u8]) -> Result<()> {
    let new = staged_name(path);
    write_file(&new, content)?;
    rename(&new, path).map_err(|cause| Error::writing(path, cause))
}

/// The name under which a file is built, or a folder is taken apart.
pub fn staged_name(path: &Path) -> PathBuf {
    path.with_file_name(format!("{STAGING}{}", path.file_name().unwrap_or_default().display()))
}
