//! What is known of shaders on one device and driver. Several processes may share it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

use crate::gpu::program::Program;
use crate::gpu::{DeviceInfo, lock};
use crate::{folders, wire};

const MARKER: &str = "compiling";
/// A process may be killed while it compiles, but hardly twice in the same shader.
const DEATHS_THAT_CONVICT: u32 = 2;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// The compiler came back, with a pipeline or with a refusal.
    Survived,
    /// It crashed or hung in a child process, as this says.
    Fatal(String),
    /// Processes have ended while they compiled it, by a crash or by a kill.
    Suspect { deaths: u32 },
}

/// A folder with a file for each shader.
pub struct Records(PathBuf);

/// That file, which may not exist yet.
pub struct Record(PathBuf);

/// A file that exists, and is locked, while this process compiles a shader. The system unlocks one
/// whose process has died.
pub type Marker = NamedTempFile;

fn short_hash(bytes: &[u8]) -> String {
    format!("{:.24}", format!("{:x}", Sha256::digest(bytes)))
}

impl Records {
    pub fn of(device: &DeviceInfo, cache: &Path) -> Self {
        let key = format!("{:?}", (&device.name, &device.backend, &device.driver));
        Self(cache.join(short_hash(key.as_bytes())))
    }

    pub fn of_shader(&self, program: &Program) -> Record {
        self.named(&short_hash(&wire::encode(program)))
    }

    fn named(&self, hash: &str) -> Record {
        Record(self.0.join(format!("{hash}.json")))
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
            found |= match file.extension() == Some(MARKER.as_ref()) {
                true => self.count_death(&file).is_some(),
                false => match Record(file).verdict() {
                    Some(Verdict::Fatal(_)) => true,
                    Some(Verdict::Suspect { deaths }) => deaths >= DEATHS_THAT_CONVICT,
                    Some(Verdict::Survived) | None => false,
                },
            };
        }
        found
    }

    /// None if the marker's process is alive, or another has counted its death.
    fn count_death(&self, marker: &Path) -> Option<()> {
        let file = File::open(marker).ok()?;
        // It is empty until it has been locked.
        (file.metadata().ok()?.len() > 0).then_some(())?;
        file.try_lock().ok()?;
        std::fs::remove_file(marker).ok()?;
        let (hash, _) = marker.file_name()?.to_str()?.split_once('.')?;
        let record = self.named(hash);
        match record.verdict() {
            None => record.store(Verdict::Suspect { deaths: 1 }),
            Some(Verdict::Suspect { deaths }) => {
                record.store(Verdict::Suspect { deaths: deaths.saturating_add(1) });
            }
            Some(Verdict::Fatal(_)) => {}
            Some(Verdict::Survived) => return None,
        }
        Some(())
    }
}

impl Record {
    pub fn verdict(&self) -> Option<Verdict> {
        serde_json::from_slice(&std::fs::read(&self.0).ok()?).ok()
    }

    pub fn store(&self, verdict: Verdict) {
        // A cache that cannot be written only costs another trial at the next start.
        _ = folders::store(&self.0, &serde_json::to_vec(&verdict).expect("plain data"));
    }

    /// None where the cache cannot be written or locked.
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
