//! A folder that one process has to itself, whatever happens to its name.
//!
//! People move or delete a run's folder while it runs, and start another under the same name. So
//! whoever is about to write asks where the folder is now.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use same_file::Handle;

use crate::durable;
use crate::error::{Error, Result};
use crate::events::{self, Event, Warning};
use crate::threads::lock;

const LOCK: &str = ".lock";

pub struct HeldFolder(Mutex<Holding>);

struct Holding {
    path: PathBuf,
    /// The system lets go of it however the process ends.
    lock: Handle,
    /// Some network file systems number a file anew each time that it is opened.
    has_stable_identity: bool,
    /// Small files to write again if the folder is lost.
    essentials: BTreeMap<&'static str, String>,
}

impl HeldFolder {
    /// Makes the folder if need be, and keeps other processes out of it.
    pub fn take(path: &Path) -> Result<Self> {
        let lock = lock_in(path)?;
        let has_stable_identity =
            Handle::from_path(path.join(LOCK)).is_ok_and(|again| again == lock);
        let holding =
            Holding { path: path.into(), lock, has_stable_identity, essentials: BTreeMap::new() };
        Ok(Self(Mutex::new(holding)))
    }

    /// Where it is now. If it has gone, that is a new folder beside its old place.
    pub fn path(&self) -> Result<PathBuf> {
        let mut holding = lock(&self.0);
        if !holding.is_at(&holding.path) {
            holding.follow()?;
        }
        Ok(holding.path.clone())
    }

    /// Fails unless it is still where [`path`](Self::path) said.
    pub fn confirm(&self, path: &Path) -> Result<()> {
        match lock(&self.0).is_at(path) {
            true => Ok(()),
            false => Err(Error::writing(path, "it was moved or removed")),
        }
    }

    /// Writes a file without which the folder would be of little use.
    pub fn write_essential(&self, name: &'static str, text: &str) -> Result<()> {
        let path = self.path()?.join(name);
        lock(&self.0).essentials.insert(name, text.into());
        durable::replace_file(&path, text.as_bytes())
    }
}

impl Holding {
    fn is_at(&self, path: &Path) -> bool {
        match self.has_stable_identity {
            true => Handle::from_path(path.join(LOCK)).is_ok_and(|found| found == self.lock),
            false => path == self.path,
        }
    }

    fn follow(&mut self) -> Result<()> {
        let old =
            std::path::absolute(&self.path).map_err(|cause| Error::writing(&self.path, cause))?;
        let beside =
            old.parent().and_then(|parent| fs::read_dir(parent).ok()).into_iter().flatten();
        let mut places =
            self.place_by_the_system().into_iter().chain(beside.flatten().map(|it| it.path()));
        if let Some(moved) = places.find(|place| self.is_at(place)) {
            events::emit(Event::RunFolderMoved { to: moved.clone() });
            self.path = moved;
            return Ok(());
        }
        let new = durable::free_name(&old, "rescued");
        self.lock = lock_in(&new)?;
        events::warn(Warning::RunFolderLost { old, new: new.clone() });
        self.path = new;
        let mut essentials = self.essentials.iter();
        essentials.try_for_each(|(name, text)| {
            durable::write_file(&self.path.join(name), text.as_bytes())
        })
    }

    /// Linux tells where an open file is.
    fn place_by_the_system(&self) -> Option<PathBuf> {
        #[cfg(target_os = "linux")]
        {
            let descriptor = std::os::fd::AsRawFd::as_raw_fd(self.lock.as_file());
            Some(fs::read_link(format!("/proc/self/fd/{descriptor}")).ok()?.parent()?.into())
        }
        #[cfg(not(target_os = "linux"))]
        None
    }
}

fn lock_in(folder: &Path) -> Result<Handle> {
    let refusal = |cause| {
        Error::input(format!("cannot write to {}: {cause}. Choose another --out", folder.display()))
    };
    fs::create_dir_all(folder).map_err(refusal)?;
    let file = File::options().create(true).write(true).truncate(false).open(folder.join(LOCK));
    let file = file.map_err(refusal)?;
    // Some network file systems have no locks, which is no reason not to train there.
    if let Err(TryLockError::WouldBlock) = file.try_lock() {
        return Err(Error::input(format!(
            "a run is going on in {}. Stop it, or choose another --out",
            folder.display()
        )));
    }
    Handle::from_file(file).map_err(refusal)
}
