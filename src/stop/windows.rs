//! Ctrl-C and Ctrl-Break from the console itself. Wine's C runtime crashes on them as signals.
#![allow(unsafe_code)]

use std::io;
use std::sync::Mutex;

use crate::threads::lock;

const CTRL_C_EVENT: u32 = 0;
const CTRL_BREAK_EVENT: u32 = 1;

static ACTIONS: Mutex<Vec<Box<dyn Fn() + Send>>> = Mutex::new(Vec::new());

#[link(name = "kernel32")]
unsafe extern "system" {
    fn SetConsoleCtrlHandler(handler: extern "system" fn(u32) -> i32, add: i32) -> i32;
}

/// Runs `action` on each of the two, instead of ending the process.
pub fn on_interrupt(action: impl Fn() + Send + 'static) -> io::Result<()> {
    let mut actions = lock(&ACTIONS);
    // SAFETY: the handler has the signature that Windows expects, and lasts as long as the process.
    if actions.is_empty() && unsafe { SetConsoleCtrlHandler(handle, 1) } == 0 {
        return Err(io::Error::last_os_error());
    }
    actions.push(Box::new(action));
    Ok(())
}

/// Windows calls this on a thread of its own, so unlike a signal handler it may take locks.
extern "system" fn handle(event: u32) -> i32 {
    let is_ours = matches!(event, CTRL_C_EVENT | CTRL_BREAK_EVENT);
    if is_ours {
        lock(&ACTIONS).iter().for_each(|action| action());
    }
    is_ours.into()
}
