//! What is known of shaders on one device and driver. Several processes may share it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

use crate::gpu::DeviceInfo;
use crate::gpu::program::ShaderProgram;
use crate::threads::lock;
use crate::{folders, wire};

/// The extension of a [`Marker`]'s file.
const MARKER: &str = "compiling";
/// After this many deaths in one shader, the driver is blamed. A process may be killed while it
/// compiles, but hardly twice in the same shader.
const DEATHS_TO_BLAME_DRIVER: u32 = 2;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ShaderStatus {
    /// The compiler came back, with a pipeline or with a refusal.
    Survived,
    /// It crashed or hung in a child process, as this says.
    Fatal(String),
    /// Processes have ended while they compiled it, by a crash or by a kill.
    Suspect { deaths: u32 },
}

/// A folder with a file for each shader.
pub struct ShaderRecords(PathBuf);

/// The file of one shader, which may not exist yet.
pub struct ShaderRecord(PathBuf);

/// A file that exists, and is locked, while this process compiles a shader. The system unlocks one
/// whose process has died.
pub type Marker = NamedTempFile;

fn short_hash(bytes: &[u8]) -> String {
    format!("{:.24}", format!("{:x}", Sha256::digest(bytes)))
}

impl ShaderRecords {
    pub fn of(device: &DeviceInfo, cache: &Path) -> Self {
        let key = format!("{:?}", (&device.name, &device.backend, &device.driver));
        Self(cache.join(short_hash(key.as_bytes())))
    }

    pub fn of_shader(&self, program: &ShaderProgram) -> ShaderRecord {
        self.named(&short_hash(&wire::encode(program)))
    }

    fn named(&self, hash: &str) -> ShaderRecord {
        ShaderRecord(self.0.join(format!("{hash}.json")))
    }

    /// Whether the driver is known to crash, or the last start ended while it compiled. The latter
    /// may have been a kill, so it counts only for this process, unless it happens again.
    pub fn show_a_crash(&self) -> bool {
        // Equal cards share a folder, and the first to look takes its markers away.
        static FOUND: Mutex<BTreeMap<PathBuf, bool>> = Mutex::new(BTreeMap::new());
        *lock(&FOUND).entry(self.0.clone()).or_insert_with(|| self.look_for_a_crash())
    }

    pub(super) fn look_for_a_crash(&self) -> bool {
        let files = std::fs::read_dir(&self.0).into_iter().flatten().flatten();
        let mut found = false;
        for file in files.map(|entry| entry.path()) {
            found |= if file.extension() == Some(MARKER.as_ref()) {
                self.count_death(&file).is_some()
            } else {
                match ShaderRecord(file).status() {
                    Some(ShaderStatus::Fatal(_)) => true,
                    Some(ShaderStatus::Suspect { deaths }) => deaths >= DEATHS_TO_BLAME_DRIVER,
                    Some(ShaderStatus::Survived) | None => false,
                }
            };
        }
        found
    }

    /// Adds the death that left `marker` to its shader's record. Returns None if the marker's
    /// process is alive, or another process has counted its death.
    fn count_death(&self, marker: &Path) -> Option<()> {
        let file = File::open(marker).ok()?;
        // A marker is empty until its process has locked it.
        (file.metadata().ok()?.len() > 0).then_some(())?;
        file.try_lock().ok()?;
        std::fs::remove_file(marker).ok()?;
        let (hash, _) = marker.file_name()?.to_str()?.split_once('.')?;
        let record = self.named(hash);
        match record.status() {
            None => record.store(ShaderStatus::Suspect { deaths: 1 }),
            Some(ShaderStatus::Suspect { deaths }) => {
                record.store(ShaderStatus::Suspect { deaths: deaths.saturating_add(1) });
            }
            Some(ShaderStatus::Fatal(_)) => {}
            Some(ShaderStatus::Survived) => return None,
        }
        Some(())
    }
}

impl ShaderRecord {
    pub fn status(&self) -> Option<ShaderStatus> {
        serde_json::from_slice(&std::fs::read(&self.0).ok()?).ok()
    }

    pub fn store(&self, status: ShaderStatus) {
        // A cache that cannot be written only costs another trial at the next start.
        _ = folders::store(&self.0, &serde_json::to_vec(&status).expect("plain data"));
    }

    /// Leaves a marker for this shader. Returns None where the cache cannot be written or locked.
    pub fn mark(&self) -> Option<Marker> {
        let folder = self.0.parent()?;
        std::fs::create_dir_all(folder).ok()?;
        let prefix = format!("{}.", self.0.file_stem()?.to_str()?);
        let suffix = format!(".{MARKER}");
        let mut marker =
            tempfile::Builder::new().prefix(&prefix).suffix(&suffix).tempfile_in(folder).ok()?;
        marker.as_file().try_lock().ok()?;
        write!(marker, "{}", std::process::id()).ok()?;
        Some(marker)
    }
}
