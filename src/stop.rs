//! Asking a run to stop, from another thread or by a signal.

#[cfg(windows)]
mod windows;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use crate::error::{Error, ErrorKind, Result};
use crate::events::{self, Event};

/// Signals this close together are one request: `timeout` and some launchers signal a process and
/// then its group.
const SAME_REQUEST: Duration = Duration::from_millis(300);

/// Asks a run to save its last step and end. Clones share one state, and a stop is for good.
#[derive(Clone, Debug, Default)]
pub struct StopToken {
    is_stopped: Arc<AtomicBool>,
    is_abandoned: Arc<AtomicBool>,
    /// Some if signals stop it. It then holds the outcome of installing their handlers.
    handlers: Option<Arc<OnceLock<Result<()>>>>,
}

impl StopToken {
    /// A token that only [`stop`](Self::stop) stops.
    pub fn new() -> Self {
        Self::default()
    }

    /// A token that Ctrl-C, SIGTERM and the warnings of schedulers stop too. A second Ctrl-C or
    /// SIGTERM ends the process at once.
    ///
    /// The handlers are installed once a run has something to lose, so that a signal during a
    /// download ends the process as usual. They stay until the process ends.
    pub fn on_signals() -> Self {
        Self { handlers: Some(Arc::default()), ..Self::default() }
    }

    /// Lets the steps under way finish. The run then saves, and fails as
    /// [`Interrupted`](ErrorKind::Interrupted).
    pub fn stop(&self) {
        self.is_stopped.store(true, Ordering::Relaxed);
    }

    /// Stops, and also gives up the steps since the last checkpoint if the disk has no room for
    /// them. After a plain stop, a run waits for room however long that takes.
    pub fn abandon(&self) {
        self.is_abandoned.store(true, Ordering::Relaxed);
        self.stop();
    }

    /// Whether a stop has been asked for.
    pub fn is_stopped(&self) -> bool {
        self.is_stopped.load(Ordering::Relaxed)
    }

    pub(crate) fn is_abandoned(&self) -> bool {
        self.is_abandoned.load(Ordering::Relaxed)
    }

    /// Ends a wait in which there is nothing to save.
    pub(crate) fn check(&self) -> Result<()> {
        if self.is_stopped() {
            return Err(interrupted());
        }
        Ok(())
    }

    /// Installs the signal handlers, if this token is to have any and they are not there yet.
    pub(crate) fn watch_signals(&self) -> Result<()> {
        let Some(handlers) = &self.handlers else { return Ok(()) };
        let install = || {
            self.install_handlers().map_err(|cause| {
                Error::other(format!("cannot watch for Ctrl-C: {cause}")).with_source(cause)
            })
        };
        handlers.get_or_init(install).clone()
    }

    fn install_handlers(&self) -> std::io::Result<()> {
        // Apart from `is_stopped`, since a signal to another task of the job sets that too, and this
        // task's own first signal may come later.
        let was_signalled = Arc::new(AtomicBool::new(false));
        let next_signal_kills = Arc::new(AtomicBool::new(false));
        #[cfg(windows)]
        {
            let flags = [was_signalled.clone(), self.is_stopped.clone()];
            let kills = next_signal_kills.clone();
            windows::on_interrupt(move || {
                if kills.load(Ordering::Relaxed) {
                    signal_hook::low_level::exit(1);
                }
                flags.iter().for_each(|flag| flag.store(true, Ordering::Relaxed));
            })?;
        }
        #[cfg(unix)]
        {
            use signal_hook::consts::{
                SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU, SIGXFSZ,
            };
            use signal_hook::flag;
            let stop_on = |signal| {
                flag::register(signal, was_signalled.clone())?;
                flag::register(signal, self.is_stopped.clone())
            };
            for signal in [SIGINT, SIGTERM] {
                flag::register_conditional_shutdown(signal, 1, next_signal_kills.clone())?;
                stop_on(signal)?;
            }
            // Schedulers warn with these of a time limit, and each would end the process unsaved.
            for signal in [SIGUSR1, SIGUSR2, SIGXCPU] {
                stop_on(signal)?;
            }
            if !ignores_hang_ups() {
                stop_on(SIGHUP)?;
            }
            // A file that passes its size limit then fails to be written, as on a full disk.
            flag::register(SIGXFSZ, Arc::default())?;
        }
        thread::spawn(events::inherit_sink(move || {
            while !was_signalled.load(Ordering::Relaxed) {
                thread::sleep(SAME_REQUEST / 3);
            }
            thread::sleep(SAME_REQUEST);
            next_signal_kills.store(true, Ordering::Relaxed);
            // At once, since whoever sees no answer sends the signal that would lose their steps.
            events::emit(Event::StopDelayed);
        }));
        Ok(())
    }
}

/// The error of work that was asked to stop.
pub(crate) fn interrupted() -> Error {
    Error::new(ErrorKind::Interrupted, "interrupted")
}

/// The same, if it met a `fault` as it stopped. The fault's own kind would make a script start the
/// work again.
pub(crate) fn interrupted_with(fault: Error) -> Error {
    fault.within(interrupted()).with_kind(ErrorKind::Interrupted)
}

/// Whether the process was started under nohup. A child inherits that, and so survives a hang-up.
#[cfg(unix)]
fn ignores_hang_ups() -> bool {
    let child = std::process::Command::new("/bin/sh").args(["-c", "kill -HUP $$"]).output();
    child.is_ok_and(|child| child.status.success())
}
