//! A folder that one process has to itself, whatever happens to its name.
//!
//! People move or delete a run's folder while it runs, and start another under the same name. So
//! whoever is about to write asks where the folder is now.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use same_file::Handle;

use crate::durable;
use crate::error::{Error, Result};
use crate::events::{self, Event, Warning};
use crate::setting::OUT;
use crate::threads::lock;

const LOCK: &str = ".lock";
/// [`is_held`] takes the lock for an instant, which must not turn a run away.
const LOCK_RETRIES: u32 = 10;
const LOCK_RETRY_PAUSE: Duration = Duration::from_millis(20);

/// A folder that this process has locked, and follows when it is moved.
pub struct HeldFolder(Mutex<LockedFolder>);

struct LockedFolder {
    path: PathBuf,
    /// The locked file inside the folder. The system unlocks it however the process ends.
    lock: Handle,
    /// Whether the locked file can be recognised when it is opened again. Some network file systems
    /// give a file a new number each time.
    has_stable_identity: bool,
    /// The names and texts of small files to write again if the folder is lost.
    essentials: BTreeMap<&'static str, String>,
}

impl HeldFolder {
    /// Makes the folder if need be, and keeps other processes out of it.
    pub fn take(path: &Path) -> Result<Self> {
        let lock = lock_in(path)?;
        let has_stable_identity =
            Handle::from_path(path.join(LOCK)).is_ok_and(|again| again == lock);
        let folder = LockedFolder {
            path: path.into(),
            lock,
            has_stable_identity,
            essentials: BTreeMap::new(),
        };
        Ok(Self(Mutex::new(folder)))
    }

    /// Where the folder is now. If it has gone, this creates a new folder beside its old place.
    pub fn path(&self) -> Result<PathBuf> {
        let mut folder = lock(&self.0);
        if !folder.is_at(&folder.path) {
            folder.follow()?;
        }
        Ok(folder.path.clone())
    }

    /// Where the folder was last found, unless it has been moved or removed since.
    pub fn path_if_in_place(&self) -> Option<PathBuf> {
        let folder = lock(&self.0);
        folder.is_at(&folder.path).then(|| folder.path.clone())
    }

    /// Fails unless the folder is still where [`path`](Self::path) said.
    pub fn confirm(&self, path: &Path) -> Result<()> {
        if lock(&self.0).is_at(path) {
            Ok(())
        } else {
            Err(Error::writing(path, "it was moved or removed"))
        }
    }

    /// Writes a file without which the folder would be of little use. It is written again if the
    /// folder has to be replaced.
    pub fn write_essential(&self, name: &'static str, text: &str) -> Result<()> {
        let path = self.path()?.join(name);
        lock(&self.0).essentials.insert(name, text.into());
        durable::replace_file(&path, text.as_bytes())
    }
}

impl LockedFolder {
    fn is_at(&self, path: &Path) -> bool {
        if self.has_stable_identity {
            Handle::from_path(path.join(LOCK)).is_ok_and(|found| found == self.lock)
        } else {
            path == self.path
        }
    }

    /// Finds the folder after a move, or else replaces it with a new one.
    fn follow(&mut self) -> Result<()> {
        let old =
            std::path::absolute(&self.path).map_err(|cause| Error::writing(&self.path, cause))?;
        let beside =
            old.parent().and_then(|parent| fs::read_dir(parent).ok()).into_iter().flatten();
        let mut places =
            self.path_of_open_lock().into_iter().chain(beside.flatten().map(|it| it.path()));
        if let Some(moved) = places.find(|place| self.is_at(place)) {
            events::emit(Event::RunFolderMoved { to: moved.clone() });
            self.path = moved;
            return Ok(());
        }
        let new = durable::free_name(&old, "rescued");
        self.lock = lock_in(&new)?;
        events::warn(Warning::RunFolderLost { old, new: new.clone() });
        self.path = new;
        for (name, text) in &self.essentials {
            durable::write_file(&self.path.join(name), text.as_bytes())?;
        }
        Ok(())
    }

    /// The folder of the locked file according to Linux, which tells where an open file is.
    fn path_of_open_lock(&self) -> Option<PathBuf> {
        #[cfg(target_os = "linux")]
        {
            let descriptor = std::os::fd::AsRawFd::as_raw_fd(self.lock.as_file());
            Some(fs::read_link(format!("/proc/self/fd/{descriptor}")).ok()?.parent()?.into())
        }
        #[cfg(not(target_os = "linux"))]
        None
    }
}

/// Whether a process holds `folder`, as far as its file system shows locks to this machine.
pub fn is_held(folder: &Path) -> bool {
    File::open(folder.join(LOCK))
        .is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

/// Makes `folder` if need be, and holds it until the result is dropped. None if another process does.
pub fn try_lock(folder: &Path) -> std::io::Result<Option<File>> {
    fs::create_dir_all(folder)?;
    let file = File::options().create(true).write(true).truncate(false).open(folder.join(LOCK))?;
    // Some network file systems have no locks, which is no reason not to train there.
    let is_taken = || matches!(file.try_lock(), Err(TryLockError::WouldBlock));
    let stays_taken = |_| {
        std::thread::sleep(LOCK_RETRY_PAUSE);
        is_taken()
    };
    let is_refused = is_taken() && (0..LOCK_RETRIES).all(stays_taken);
    Ok((!is_refused).then_some(file))
}

fn lock_in(folder: &Path) -> Result<Handle> {
    let refusal = |cause: std::io::Error| {
        Error::input(format!("cannot write to {}: {cause}. Choose another {OUT}", folder.display()))
            .with_source(cause)
    };
    let Some(file) = try_lock(folder).map_err(refusal)? else {
        // After a restart, the process before may still be saving, or its lock may not have expired.
        return Err(Error::fault(format!(
            "a run is going on in {}, or has only just ended. Try again once it has gone, or choose \
             another {OUT}",
            folder.display()
        )));
    };
    Handle::from_file(file).map_err(refusal)
}
