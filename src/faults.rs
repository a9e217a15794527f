//! Faults that tests plant in a process. Only they turn the feature on.
//!
//! `MOTLEY_FAULT=ACTION:N:TEXT` acts at the Nth phase or write whose name holds TEXT. The actions
//! are `kill` and `stop` for the process, `full`, `busy` and `unsupported` for a file, and `lose`
//! and `stall` for a device.
//! `crash` and `hang` are for a driver, as it compiles a shader whose name and constants hold TEXT.
//! `MOTLEY_DISK=BYTES:FOLDER` makes that folder a disk of that size, on which no file can be begun
//! once it is full.
//! `MOTLEY_SYSTEM_ROOT` is a folder whose `dev`, `proc` and `sys` stand in for the real ones.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use crate::threads::lock;

/// Lets a heartbeat tell the coordinator of the phase, before the process is gone.
const LAST_WORDS: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ailment {
    Lost,
    Stalled,
}

struct Planted {
    action: String,
    /// Matches to go, this one included.
    countdown: AtomicU64,
    text: String,
}

static PLANTED: LazyLock<Option<Planted>> = LazyLock::new(|| {
    let fault = std::env::var("MOTLEY_FAULT").ok().filter(|_| cfg!(feature = "faults"))?;
    let (action, rest) = fault.split_once(':')?;
    let (count, text) = rest.split_once(':')?;
    let countdown = AtomicU64::new(count.parse().ok()?);
    Some(Planted { action: action.into(), countdown, text: text.into() })
});
static AILMENT: Mutex<Option<Ailment>> = Mutex::new(None);

pub fn in_phase(phase: &str) {
    _ = pass(|| phase.into(), LAST_WORDS);
}

pub fn before(what: &str, path: &std::path::Path) -> io::Result<()> {
    if what == "disk: writing" && free_bytes() == Some(0) {
        return Err(io::ErrorKind::StorageFull.into());
    }
    pass(|| format!("{what} {}", path.display()), Duration::ZERO)
}

/// Of the planted disk.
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

pub fn in_compiler(shader: &str) {
    if is_in_compiler() {
        _ = pass(|| shader.into(), Duration::ZERO);
    }
}

pub fn is_in_compiler() -> bool {
    PLANTED.as_ref().is_some_and(|fault| ["crash", "hang"].contains(&fault.action.as_str()))
}

/// For the first device that asks after it was planted.
pub fn take_ailment() -> Option<Ailment> {
    PLANTED.as_ref().and_then(|_| lock(&AILMENT).take())
}

/// Unit tests see an empty system, so that they pass whatever cards their machine has.
pub fn system_root() -> Option<std::path::PathBuf> {
    let planted = std::env::var_os("MOTLEY_SYSTEM_ROOT").filter(|_| cfg!(feature = "faults"));
    planted.map(Into::into).or_else(|| cfg!(test).then(|| "/nonexistent".into()))
}

fn pass(place: impl FnOnce() -> String, delay: Duration) -> io::Result<()> {
    let is_due = |fault: &&Planted| {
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
        "lose" => *lock(&AILMENT) = Some(Ailment::Lost),
        "stall" => *lock(&AILMENT) = Some(Ailment::Stalled),
        #[cfg(unix)]
        "stop" => signal_hook::low_level::raise(signal_hook::consts::SIGSTOP)?,
        #[cfg(unix)]
        "kill" => signal_hook::low_level::raise(signal_hook::consts::SIGKILL)?,
        _ => std::process::abort(),
    }
    Ok(())
}
