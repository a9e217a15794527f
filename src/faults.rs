//! Faults that tests plant in a process. They act only under the Cargo feature `faults`, which only
//! tests turn on.
//!
//! - `MOTLEY_FAULT=ACTION:N:TEXT` acts at the Nth phase or write whose name holds TEXT. The actions
//!   are `kill` and `stop` for the process, `full`, `busy` and `unsupported` for a file, and `lose`,
//!   `stall` and `exhaust` for a device. `crash` and `hang` are for a driver, as it compiles a shader
//!   whose name and constants hold TEXT.
//! - `MOTLEY_DISK=BYTES:FOLDER` makes that folder a disk of that size, on which no file can be begun
//!   once it is full.
//! - `MOTLEY_SAVE_LIMITS=SNAPSHOT_BYTES:RANGE_LEN` streams the saves of a small model.
//! - `MOTLEY_SYSTEM_ROOT` is a folder whose `dev`, `proc` and `sys` stand in for the real ones.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use crate::threads::lock;

/// A fault in a phase waits this long, so that a heartbeat tells the coordinator of the phase
/// before the process is gone.
const HEARTBEAT_DELAY: Duration = Duration::from_millis(1500);

/// What a planted fault does to a device.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DeviceFault {
    Lost,
    Stalled,
    OutOfMemory,
}

struct PlantedFault {
    action: String,
    /// How many more matches it takes to trigger the fault, including the one that does.
    countdown: AtomicU64,
    text: String,
}

static PLANTED: LazyLock<Option<PlantedFault>> = LazyLock::new(|| {
    let fault = std::env::var("MOTLEY_FAULT").ok().filter(|_| cfg!(feature = "faults"))?;
    let (action, rest) = fault.split_once(':')?;
    let (count, text) = rest.split_once(':')?;
    let countdown = AtomicU64::new(count.parse().ok()?);
    Some(PlantedFault { action: action.into(), countdown, text: text.into() })
});
static DEVICE_FAULT: Mutex<Option<DeviceFault>> = Mutex::new(None);

/// Triggers the planted fault if it is due at the start of this phase.
pub fn in_phase(phase: &str) {
    _ = trigger_if_due(|| phase.into(), HEARTBEAT_DELAY);
}

/// Triggers the planted fault if it is due at this operation on a file.
pub fn before(what: &str, path: &std::path::Path) -> io::Result<()> {
    if what == "disk: writing" && free_bytes() == Some(0) {
        return Err(io::ErrorKind::StorageFull.into());
    }
    trigger_if_due(|| format!("{what} {}", path.display()), Duration::ZERO)
}

/// The free bytes of the disk that `MOTLEY_DISK` describes, if it is set.
pub fn free_bytes() -> Option<u64> {
    fn taken(path: &std::path::Path) -> u64 {
        match std::fs::read_dir(path) {
            Ok(entries) => entries.flatten().map(|entry| taken(&entry.path())).sum(),
            Err(_) => path.metadata().map_or(0, |file| file.len()),
        }
    }
    let disk = cfg!(feature = "faults").then(|| std::env::var("MOTLEY_DISK").ok())??;
    let (bytes, folder) = disk.split_once(':')?;
    Some(bytes.parse::<u64>().ok()?.saturating_sub(taken(folder.as_ref())))
}

/// Triggers a planted crash or hang of the driver if it is due at this shader.
pub fn in_compiler(shader: &str) {
    if is_in_compiler() {
        _ = trigger_if_due(|| shader.into(), Duration::ZERO);
    }
}

/// Whether the planted fault is a crash or a hang of the driver's compiler.
pub fn is_in_compiler() -> bool {
    PLANTED.as_ref().is_some_and(|fault| ["crash", "hang"].contains(&fault.action.as_str()))
}

/// Hands a triggered device fault to the first device that asks.
pub fn take_device_fault() -> Option<DeviceFault> {
    PLANTED.as_ref().and_then(|_| lock(&DEVICE_FAULT).take())
}

/// The folder that stands in for the root of the file system. Unit tests see an empty system, so
/// that they pass whatever cards their machine has.
pub fn system_root() -> Option<std::path::PathBuf> {
    let planted = std::env::var_os("MOTLEY_SYSTEM_ROOT").filter(|_| cfg!(feature = "faults"));
    planted.map(Into::into).or_else(|| cfg!(test).then(|| "/nonexistent".into()))
}

/// Counts a match if the name of `place` holds the planted text, and acts after `delay` when the
/// count is reached.
fn trigger_if_due(place: impl FnOnce() -> String, delay: Duration) -> io::Result<()> {
    let is_due = |fault: &&PlantedFault| {
        place().contains(&fault.text) && fault.countdown.fetch_sub(1, Ordering::Relaxed) == 1
    };
    let Some(fault) = PLANTED.as_ref().filter(is_due) else { return Ok(()) };
    std::thread::sleep(delay);
    match fault.action.as_str() {
        "full" => return Err(io::ErrorKind::StorageFull.into()),
        "busy" => return Err(io::ErrorKind::ResourceBusy.into()),
        "unsupported" => return Err(io::ErrorKind::Unsupported.into()),
        "hang" => loop {
            std::thread::park();
        },
        "lose" => *lock(&DEVICE_FAULT) = Some(DeviceFault::Lost),
        "stall" => *lock(&DEVICE_FAULT) = Some(DeviceFault::Stalled),
        "exhaust" => *lock(&DEVICE_FAULT) = Some(DeviceFault::OutOfMemory),
        #[cfg(unix)]
        "stop" => signal_hook::low_level::raise(signal_hook::consts::SIGSTOP)?,
        #[cfg(unix)]
        "kill" => signal_hook::low_level::raise(signal_hook::consts::SIGKILL)?,
        _ => std::process::abort(),
    }
    Ok(())
}
