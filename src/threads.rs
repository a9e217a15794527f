//! What threads share: the async runtime, locks, and open files.

use std::fs::File;
use std::io::{self, Read};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use tokio::runtime::{Builder, Runtime};

use crate::error::{Error, Result};

/// Runs every transfer of this process. No task on it may wait for a device or a disk.
pub fn runtime() -> &'static Runtime {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(8);
        let runtime = Builder::new_multi_thread().worker_threads(threads).enable_all().build();
        runtime.expect("the system can start threads")
    });
    &RUNTIME
}

/// Lets a task wait for slow work, which gets a thread of its own.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let done = tokio::task::spawn_blocking(work).await;
    done.unwrap_or_else(|panic| Err(Error::other(panic.to_string())))
}

/// For data that every update leaves whole, so that another thread's panic does not matter.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Reads from a position of its own, so that threads can share one open file without a lock.
pub struct FileAt<'a> {
    pub file: &'a File,
    pub offset: u64,
}

impl Read for FileAt<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        #[cfg(unix)]
        let read = std::os::unix::fs::FileExt::read_at(self.file, buffer, self.offset)?;
        #[cfg(windows)]
        let read = std::os::windows::fs::FileExt::seek_read(self.file, buffer, self.offset)?;
        self.offset += read as u64;
        Ok(read)
    }
}
