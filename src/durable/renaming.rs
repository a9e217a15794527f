//! Renaming what is in use, which Windows is slow to allow.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use crate::faults;

/// The pause after the first refusal of a rename. It doubles, to about ten seconds in all.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const RETRIES: u32 = 9;

/// Renames a file or folder, and tries again while it is in use. Windows refuses a rename while a
/// virus scanner or an indexer reads a new file.
pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    retry_while_in_use(|| rename_once(from, to))
}

/// Gives a free name to a file or folder that is no longer needed under its own, even while it is read.
///
/// Windows renames no folder that holds an open file. It does rename the file itself if its readers
/// allow that, as Rust's do, and they read on. Such a folder is in two places for a moment.
pub(super) fn move_away(from: &Path, to: &Path) -> io::Result<()> {
    retry_while_in_use(|| move_entry(from, to, &rename_once))
}

fn rename_once(from: &Path, to: &Path) -> io::Result<()> {
    faults::before("disk: renaming to", to).and_then(|()| fs::rename(from, to))
}

fn retry_while_in_use(attempt: impl Fn() -> io::Result<()>) -> io::Result<()> {
    for retry in 0..RETRIES {
        match attempt() {
            Err(cause) if is_in_use(&cause) => std::thread::sleep(FIRST_PAUSE * (1 << retry)),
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

/// Moves a file or folder to a free name through `rename`. A folder that is refused as in use goes
/// entry by entry. If one of those resists, the others are moved back.
fn move_entry(
    from: &Path,
    to: &Path,
    rename: &impl Fn(&Path, &Path) -> io::Result<()>,
) -> io::Result<()> {
    let Err(refusal) = rename(from, to) else { return Ok(()) };
    let is_folder = from.symlink_metadata().is_ok_and(|found| found.is_dir());
    if !is_folder || !is_in_use(&refusal) || fs::create_dir(to).is_err() {
        return Err(refusal);
    }
    let drain = |from: &Path, to: &Path| {
        for entry in fs::read_dir(from)?.collect::<io::Result<Vec<_>>>()? {
            move_entry(&entry.path(), &to.join(entry.file_name()), rename)?;
        }
        fs::remove_dir(from)
    };
    match drain(from, to) {
        Ok(()) => Ok(()),
        Err(_) => match drain(to, from) {
            Ok(()) => Err(refusal),
            // Trying again would not help, and the user must know where the files are.
            Err(cause) => {
                Err(io::Error::other(format!("{cause}; some of it is left in {}", to.display())))
            }
        },
    }
}

#[cfg(test)]
mod tests {
    use std::path::PathBuf;

    use super::*;

    const FILES: [&str; 4] = ["manifest", "model/config", "model/weights", "moments/weights"];

    fn checkpoint_in(parent: &Path) -> PathBuf {
        let folder = parent.join("step");
        for name in FILES {
            let file = folder.join(name);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, name).unwrap();
        }
        folder
    }

    fn assert_whole_and_alone(folder: &Path) {
        for name in FILES {
            assert_eq!(fs::read_to_string(folder.join(name)).unwrap(), name);
        }
        assert_eq!(fs::read_dir(folder.parent().unwrap()).unwrap().count(), 1);
    }

    /// Moves as Windows does while every file is open, and the one at `pinned` may not be renamed.
    fn move_while_open(from: &Path, to: &Path, pinned: Option<&Path>) -> io::Result<()> {
        let rename = |from: &Path, to: &Path| {
            if from.is_dir() || pinned == Some(from) {
                return Err(io::ErrorKind::ResourceBusy.into());
            }
            fs::rename(from, to)
        };
        move_entry(from, to, &rename)
    }

    #[test]
    fn a_folder_whose_files_are_open_is_moved_whole() {
        let parent = tempfile::tempdir().unwrap();
        let aside = parent.path().join("aside");
        move_while_open(&checkpoint_in(parent.path()), &aside, None).unwrap();
        assert_whole_and_alone(&aside);
    }

    #[test]
    fn a_folder_stays_whole_under_its_name_whichever_file_resists() {
        let parent = tempfile::tempdir().unwrap();
        let folder = checkpoint_in(parent.path());
        for name in FILES {
            let moved =
                move_while_open(&folder, &parent.path().join("aside"), Some(&folder.join(name)));
            assert_eq!(moved.unwrap_err().kind(), io::ErrorKind::ResourceBusy);
            assert_whole_and_alone(&folder);
        }
    }

    #[test]
    fn a_name_that_is_taken_gets_none_of_the_files() {
        let [parent, taken] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let folder = checkpoint_in(parent.path());
        move_while_open(&folder, taken.path(), None).unwrap_err();
        assert_whole_and_alone(&folder);
        assert_eq!(fs::read_dir(taken.path()).unwrap().count(), 0);
    }
}
