//! How an agent that was started again proves that the process before it has ended.
//!
//! Each agent holds a lock on a file that is named after its node, and the system frees that however
//! the process ends. So a file without a lock names a node that will never be heard again, while an
//! agent that is only slow or suspended is left alone.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::{folders, wire};

/// Where no file can be made or locked it knows of nobody, and the host timeout does the work.
#[derive(Default)]
pub(super) struct Lineage {
    /// The file of this process, with its lock.
    own: Option<(PathBuf, File)>,
    /// The nodes that have ended without leaving, with their files.
    ended: Vec<(u64, PathBuf)>,
}

impl Lineage {
    /// For this process's `node`, which is about to join the run at `coordinator`.
    pub fn enter(coordinator: &[SocketAddr], node: u64) -> Self {
        let run = format!("{:x}", Sha256::digest(wire::encode(&coordinator)));
        Self::enter_in(&folders::cache().join("agents"), &format!("{run:.16}-"), node)
    }

    /// The names of the files of one run's agents start with `prefix`.
    fn enter_in(folder: &Path, prefix: &str, node: u64) -> Self {
        let if_ended = |entry: fs::DirEntry| {
            let node = entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok()?;
            // The lock is shared, so that two agents which look at once both get it.
            File::open(entry.path()).ok()?.try_lock_shared().ok()?;
            Some((node, entry.path()))
        };
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        let ended = entries.filter_map(if_ended).collect();
        Self { own: create_locked(folder, &format!("{prefix}{node}")), ended }
    }

    pub fn ended_nodes(&self) -> Vec<u64> {
        self.ended.iter().map(|(node, _)| *node).collect()
    }

    /// Once the coordinator has heard of them.
    pub fn forget_ended(&self) {
        for (_, file) in &self.ended {
            _ = fs::remove_file(file);
        }
    }
}

impl Drop for Lineage {
    fn drop(&mut self) {
        if let Some((path, _lock)) = &self.own {
            _ = fs::remove_file(path);
        }
    }
}

/// The file gets its name only when it is locked, or its process would look dead for a moment.
fn create_locked(folder: &Path, name: &str) -> Option<(PathBuf, File)> {
    fs::create_dir_all(folder).ok()?;
    let new = tempfile::NamedTempFile::new_in(folder).ok()?;
    new.as_file().try_lock().ok()?;
    let path = folder.join(name);
    new.persist(&path).ok().map(|file| (path, file))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_agents_of_the_same_run_that_died_are_named_until_the_coordinator_has_heard() {
        let folder = tempfile::tempdir().unwrap();
        let enter = |run, node| Lineage::enter_in(folder.path(), run, node);
        // A kill frees the lock, and leaves the file.
        let kill = |mut agent: Lineage| agent.own.take().unwrap().1.unlock().unwrap();

        let _alive = enter("a-", 1);
        drop(enter("a-", 2));
        kill(enter("b-", 3));
        kill(enter("a-", 4));
        assert_eq!(enter("a-", 5).ended_nodes(), [4]);
        enter("a-", 6).forget_ended();
        assert!(enter("a-", 7).ended_nodes().is_empty());
        assert_eq!(enter("b-", 8).ended_nodes(), [3]);
    }
}
