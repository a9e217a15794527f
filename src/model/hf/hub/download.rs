//! Brings one file into the cache: locked against other processes, resumed, and verified.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::cache::{HubCache, create_parent, unwritable};
use super::client::{Checksum, HubClient, RemoteFile};
use super::progress::DownloadProgress;
use crate::error::{Error, ErrorKind, Result};
use crate::events::{self, Event, Warning};

/// A download ends after this many failures in a row with no new bytes between them.
pub const ATTEMPTS: u32 = 4;
const BUFFER_BYTES: usize = 1 << 16;
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Another process gets this many of our timeouts to show progress: it too retries and hashes.
const LOCK_TIMEOUTS: u32 = 10;

/// Makes sure that the commit's snapshot holds `file`.
pub fn download(
    client: &HubClient,
    cache: &HubCache,
    commit: &str,
    file: &RemoteFile,
) -> Result<()> {
    let in_snapshot = cache.snapshot(commit).join(&file.name);
    let is_whole = |path: &Path| file_size(path) == Some(file.size);
    if is_whole(&in_snapshot) {
        return Ok(());
    }
    let checksum = client.checksum(file)?;
    let hash = checksum.hex();
    let _lock = lock(cache, hash, &file.name, client.settings.timeout * LOCK_TIMEOUTS)?;
    if is_whole(&in_snapshot) {
        return Ok(());
    }
    let blob = cache.blobs().join(hash);
    if !is_whole(&blob) {
        let partial = blob.with_extension("incomplete");
        create_parent(&partial)?;
        let attempt = || {
            append_rest(client, commit, file, &partial)?;
            verify(&partial, file.size, checksum)
        };
        retry(client, || file_size(&partial).unwrap_or(0), attempt).map_err(|error| {
            error.within(format!("downloading {} of {}", file.name, client.name))
        })?;
        fs::rename(&partial, &blob).map_err(|cause| unwritable(&blob, cause))?;
    }
    cache.link(hash, commit, &file.name)
}

/// Repeats `attempt` after faults, up to [`ATTEMPTS`] times. The count starts again whenever
/// `progress` returns more than it has before.
pub fn retry<T>(
    client: &HubClient,
    progress: impl Fn() -> u64,
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    let mut failures = 0;
    let mut furthest = progress();
    loop {
        let fault = match attempt() {
            Err(error) if error.kind() == ErrorKind::Fault => error,
            settled => return settled,
        };
        let reached = progress();
        failures = if reached > furthest { 1 } else { failures + 1 };
        furthest = furthest.max(reached);
        if failures == ATTEMPTS {
            return Err(fault);
        }
        if failures == 1 {
            events::warn(Warning::DownloadRetried { cause: fault });
        }
        let asked = client.take_asked_pause();
        if !asked.is_zero() {
            events::emit(Event::WaitingForHub { pause: asked });
        }
        thread::sleep(asked.max(client.settings.retry_pause * (1 << (failures - 1))));
    }
}

fn append_rest(client: &HubClient, commit: &str, file: &RemoteFile, partial: &Path) -> Result<()> {
    let failed = |cause| unwritable(partial, cause);
    // The file is not opened for appending, because Windows cannot shorten such a file.
    let output = File::options().create(true).write(true).truncate(false).open(partial);
    let mut output = output.map_err(failed)?;
    let held = output.metadata().map_err(failed)?.len();
    if held < file.size {
        let (mut body, mut done) = client.open(commit, &file.name, held)?;
        output.set_len(done).and_then(|()| output.seek(SeekFrom::Start(done))).map_err(failed)?;
        let mut progress = DownloadProgress::start(file.name.clone(), done, file.size);
        let mut buffer = vec![0; BUFFER_BYTES];
        while done < file.size {
            let count = match body.read(&mut buffer) {
                Ok(0) => return Err(client.unreachable("the file ends early")),
                Ok(count) => count,
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => continue,
                Err(cause) => return Err(client.unreachable(cause)),
            };
            output.write_all(&buffer[..count]).map_err(failed)?;
            done += count as u64;
            progress.advance(count as u64);
        }
    }
    crate::durable::sync(&output).map_err(failed)
}

/// Hashes what is on the disk, whoever wrote it and when, and deletes it if it is wrong.
fn verify(partial: &Path, size: u64, checksum: Checksum) -> Result<()> {
    let (mut hash, preamble) = match checksum {
        Checksum::Sha256(_) => (Context::new(&SHA256), String::new()),
        Checksum::GitBlob(_) => (Context::new(&SHA1_FOR_LEGACY_USE_ONLY), format!("blob {size}\0")),
    };
    hash.update(preamble.as_bytes());
    let unreadable = |cause| Error::reading(partial, cause);
    let mut input = File::open(partial).map_err(unreadable)?;
    let mut buffer = vec![0; BUFFER_BYTES];
    while let count @ 1.. = input.read(&mut buffer).map_err(unreadable)? {
        hash.update(&buffer[..count]);
    }
    if hex(hash.finish().as_ref()).eq_ignore_ascii_case(checksum.hex()) {
        return Ok(());
    }
    fs::remove_file(partial).map_err(|cause| unwritable(partial, cause))?;
    Err(Error::fault("what arrived does not match its checksum; check any proxy or mirror"))
}

/// Takes the lock that Python takes, waiting while its holder adds bytes to the cache.
fn lock(cache: &HubCache, hash: &str, name: &str, timeout: Duration) -> Result<File> {
    let path = cache.lock(hash);
    create_parent(&path)?;
    let file = File::create(&path).map_err(|cause| unwritable(&path, cause))?;
    let mut seen_bytes = None;
    let mut last_change = Instant::now();
    // Where the file system has no locks we go on without, and the checksum still guards the blob.
    while let Err(TryLockError::WouldBlock) = file.try_lock() {
        if seen_bytes.is_none() {
            events::emit(Event::WaitingForDownload { file: name.to_string() });
        }
        let blobs = fs::read_dir(cache.blobs()).into_iter().flatten().flatten();
        let bytes: u64 = blobs.filter_map(|blob| file_size(&blob.path())).sum();
        if seen_bytes.replace(bytes) != Some(bytes) {
            last_change = Instant::now();
        } else if last_change.elapsed() >= timeout {
            return Err(Error::fault(format!(
                "another process holds {} but downloads nothing; end it and try again",
                path.display()
            )));
        }
        thread::sleep(LOCK_POLL_INTERVAL);
    }
    Ok(file)
}

fn file_size(path: &Path) -> Option<u64> {
    fs::metadata(path).ok().map(|metadata| metadata.len())
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
