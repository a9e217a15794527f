//! Writing that survives a crash: a folder appears whole, on the disk, or not at all.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::Value;

pub use crate::error::STAGING;
use crate::error::{Error, Result};
use crate::faults;

/// The pause after the first refusal of a rename. It doubles, to about ten seconds in all.
const FIRST_RENAME_PAUSE: Duration = Duration::from_millis(20);
const RENAME_RETRIES: u32 = 9;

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
    // One that is being built has gone only if its run's folder was moved, and must not be made anew.
    if !parent.iter().any(|part| part.to_string_lossy().starts_with(STAGING)) {
        fs::create_dir_all(parent).map_err(failed)?;
    }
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

/// Windows refuses a rename while a virus scanner or an indexer reads a new file, so it waits.
pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    let attempt = || faults::before("disk: renaming to", to).and_then(|()| fs::rename(from, to));
    for retry in 0..RENAME_RETRIES {
        match attempt() {
            Err(cause) if is_in_use(&cause) => {
                std::thread::sleep(FIRST_RENAME_PAUSE * (1 << retry))
            }
            settled => return settled,
        }
    }
    attempt()
}

fn is_in_use(cause: &io::Error) -> bool {
    const SHARING_VIOLATION: i32 = 32;
    let is_windows_refusal = cause.kind() == io::ErrorKind::PermissionDenied
        || cause.raw_os_error() == Some(SHARING_VIOLATION);
    cause.kind() == io::ErrorKind::ResourceBusy || (cfg!(windows) && is_windows_refusal)
}

/// Puts a file on the disk, as far as its file system has a way.
pub fn sync(file: &File) -> io::Result<()> {
    let synced = faults::before("sync", "".as_ref()).and_then(|()| file.sync_all());
    // macOS asks for a full flush, which network file systems lack. They do have the plain one.
    #[cfg(unix)]
    let synced = synced.or_else(|cause| match is_unsupported(&cause) {
        true => Ok(rustix::fs::fsync(file)?),
        false => Err(cause),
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

pub fn write_file(path: &Path, content: &[u8]) -> Result<()> {
    create_file(path)
        .and_then(|mut file| file.write_all(content).and_then(|()| sync(&file)))
        .map_err(|cause| Error::writing(path, cause))
}

/// Makes a folder's entries durable, where the platform and the file system have a way.
pub fn sync_folder(folder: &Path) -> io::Result<()> {
    if cfg!(windows) { Ok(()) } else { sync(&File::open(folder)?) }
}

/// Takes a folder's name away at once, so that nobody finds half of it.
pub fn remove_folder(folder: &Path) -> io::Result<()> {
    // By a rename alone, which needs no room on a full disk.
    let bin = staged_name(folder);
    rename(folder, &bin).and_then(|()| fs::remove_dir_all(bin))
}

/// The first `NAME.why-N` beside `path` that is not taken.
pub fn free_name(path: &Path, why: &str) -> PathBuf {
    let mut names = (1..).map(|number| path.with_added_extension(format!("{why}-{number}")));
    names.find(|name| name.symlink_metadata().is_err()).expect("a free number")
}

/// Gives `path` its [free name](free_name).
pub fn rename_aside(path: &Path, why: &str) -> Result<PathBuf> {
    let free = free_name(path, why);
    rename(path, &free).map(|()| free).map_err(|cause| Error::writing(path, cause))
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
    let new = staged_name(path);
    write_file(&new, content)?;
    rename(&new, path).map_err(|cause| Error::writing(path, cause))
}

fn staged_name(path: &Path) -> PathBuf {
    path.with_file_name(format!("{STAGING}{}", path.file_name().unwrap_or_default().display()))
}
