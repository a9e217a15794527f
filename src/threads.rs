//! What threads share: the async runtime, and locks.

use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use tokio::runtime::{Builder, Runtime};

use crate::error::{Error, Result};

/// The runtime that runs every transfer of this process. No task on it may wait for a device or a
/// disk.
pub fn runtime() -> &'static Runtime {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(8);
        let runtime = Builder::new_multi_thread().worker_threads(threads).enable_all().build();
        runtime.expect("the system can start threads")
    });
    &RUNTIME
}

/// Runs `task` on that runtime and waits for it. Unlike tokio's `block_on`, this also works when
/// the caller is inside a runtime of its own.
pub fn wait_on<T: Send + 'static>(task: impl Future<Output = T> + Send + 'static) -> T {
    let done = pollster::block_on(runtime().spawn(task));
    done.unwrap_or_else(|failure| std::panic::resume_unwind(failure.into_panic()))
}

/// Lets a task wait for slow work, which gets a thread of its own.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let done = tokio::task::spawn_blocking(work).await;
    done.unwrap_or_else(|panic| Err(Error::other(panic.to_string()).with_source(panic)))
}

/// Locks `mutex` even if another thread panicked while it held it. Use this only for data that
/// every update leaves consistent.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs a task on this thread, with that runtime's timers and sockets. It too works inside a caller's.
pub fn block_on<T>(task: impl Future<Output = T>) -> T {
    let _inside = runtime().enter();
    // A caller's task has a budget of polls, which nothing would renew while it is blocked here.
    pollster::block_on(tokio::task::unconstrained(task))
}
