//! Ctrl-C, and the other ways of asking a run to stop.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, OnceLock};
use std::thread;
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::console;
use crate::error::{Error, Result};

/// `timeout` and some launchers signal a process and then its group, which is one request.
const ECHO: Duration = Duration::from_millis(300);
/// A long step or a silent host would otherwise look like a signal that was not heard.
const UNANSWERED: Duration = Duration::from_secs(2);

static ASKED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// Whether the run should save and stop.
pub fn asked() -> bool {
    ASKED.load(Ordering::Relaxed)
}

/// For a signal that another task of the job got. A signal of its own may still be on its way here.
pub fn ask() {
    ASKED.store(true, Ordering::Relaxed);
}

/// Ends a wait in which there is nothing to save.
pub fn check() -> Result<()> {
    if asked() { Err(Error::other("interrupted")) } else { Ok(()) }
}

/// From now on the first signal only [asks](asked). A later one ends the process at once.
pub fn watch() -> Result<()> {
    static WATCHING: OnceLock<Result<()>> = OnceLock::new();
    let failed = |cause| Error::other(format!("cannot watch for Ctrl-C: {cause}"));
    WATCHING.get_or_init(|| register().map_err(failed)).clone()
}

fn register() -> std::io::Result<()> {
    let [signalled, armed] = <[Arc<AtomicBool>; 2]>::default();
    let note = |signal| {
        flag::register(signal, signalled.clone())
            .and_then(|_| flag::register(signal, ASKED.clone()))
    };
    for signal in [SIGINT, SIGTERM] {
        flag::register_conditional_shutdown(signal, 1, armed.clone())?;
        note(signal)?;
    }
    #[cfg(unix)]
    {
        use signal_hook::consts::{SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU, SIGXFSZ};
        // Schedulers warn with these of a time limit, and each would end the process unsaved.
        for signal in
            [SIGUSR1, SIGUSR2, SIGXCPU].into_iter().chain((!ignores_hang_ups()).then_some(SIGHUP))
        {
            note(signal)?;
        }
        // A file that passes its size limit then fails to be written, as on a full disk.
        flag::register(SIGXFSZ, Arc::default())?;
    }
    thread::spawn(move || {
        while !signalled.load(Ordering::Relaxed) {
            thread::sleep(ECHO / 3);
        }
        thread::sleep(ECHO);
        armed.store(true, Ordering::Relaxed);
        thread::sleep(UNANSWERED);
        console::note("Stopping once the work under way has ended. Another Ctrl-C quits at once");
    });
    Ok(())
}

/// Whether the process was started under nohup. A child inherits that, and so survives a hang-up.
#[cfg(unix)]
fn ignores_hang_ups() -> bool {
    let child = std::process::Command::new("/bin/sh").args(["-c", "kill -HUP $$"]).output();
    child.is_ok_and(|child| child.status.success())
}
