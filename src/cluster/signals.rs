//! Ctrl-C, and the other ways of asking a run to stop.

use std::io::IsTerminal;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::error::{Error, Result};

/// `timeout` and some launchers signal a process and then its group, which is one request.
const ECHO: Duration = Duration::from_millis(300);

/// Set by the first signal. A later one ends the process at once.
pub fn watch() -> Result<Arc<AtomicBool>> {
    let (asked, armed) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicBool::new(false)));
    let failed = |cause| Error::other(format!("cannot watch for Ctrl-C: {cause}"));
    for signal in [SIGINT, SIGTERM] {
        flag::register_conditional_shutdown(signal, 1, armed.clone()).map_err(failed)?;
        flag::register(signal, asked.clone()).map_err(failed)?;
    }
    // Under nohup, which takes the terminal away, a hang-up must stay ignored.
    if std::io::stderr().is_terminal() {
        #[cfg(unix)]
        flag::register(signal_hook::consts::SIGHUP, asked.clone()).map_err(failed)?;
    }
    let seen = asked.clone();
    thread::spawn(move || {
        while !seen.load(Ordering::Relaxed) {
            thread::sleep(ECHO / 3);
        }
        thread::sleep(ECHO);
        armed.store(true, Ordering::Relaxed);
    });
    Ok(asked)
}
