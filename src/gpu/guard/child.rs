//! The child process that compiles shaders first. It is this same program, started again.
//!
//! It reads the device and then the shaders from its standard input, each after its length, and
//! answers each with a line. It ends when its input does, so it never outlives its parent.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{self, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use bytes::Bytes;
use derive_more::Display;
use signal_hook::low_level::exit;

use crate::gpu::driver::DriverDevice;
use crate::gpu::program::ShaderProgram;
use crate::gpu::stall::POLL_INTERVAL;
use crate::gpu::{Adapter, DeviceInfo, Limits};
use crate::setting::{COMPILE_ONLY, MODEL};
use crate::threads::lock;
use crate::wire;

const CHILD_ARGUMENT: &str = "--motley-shader-compiler";
/// The line with which the child answers. It is distinctive, because drivers and their layers print
/// to standard output too.
pub(super) const ANSWER: &str = "motley-shader-compiler: done";
/// After this long without work the child ends, and so gives its share of the device back.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the child may take to open the device, and to compile one shader.
const TIMEOUT: Duration = Duration::from_secs(60);
/// A driver that has hung once may hang on dozens of variants, so the timeout is then divided by
/// this.
const DIVISOR_AFTER_A_HANG: u32 = 6;
/// How many children may try one shader. A child that is killed from outside, or has just ended for
/// lack of work, says nothing about the shader.
const ATTEMPTS: usize = 3;
/// The exit code of a child that has no device, or has lost it.
const GAVE_UP: i32 = 1;

static CAN_BE_CHILD: AtomicBool = AtomicBool::new(false);

/// Lets a driver that crashes or hangs while compiling a shader cost only that shader.
///
/// Call it first in `main`. Motley then starts the program a second time to try new shaders, and in
/// that process the call does not return. Without it, such a crash ends the program, and the next
/// start does without the tensor-core shaders that are not known to be safe.
pub fn isolate_shader_compiler() {
    if std::env::args_os().nth(1).is_some_and(|first| first == CHILD_ARGUMENT) {
        // This runs no exit handlers, because a crash of the driver in one would be blamed on a
        // shader.
        exit(serve().map_or(GAVE_UP, |()| 0));
    }
    CAN_BE_CHILD.store(true, Ordering::Relaxed);
}

/// Compiles the shaders that the parent sends. Returns Some once it has been idle for long enough,
/// and None if it cannot go on.
fn serve() -> Option<()> {
    let (sender, messages) = mpsc::channel();
    // The input has a thread of its own, which notices the parent's end even while the driver
    // hangs.
    thread::spawn(move || {
        while read_message(&mut io::stdin()).is_ok_and(|message| sender.send(message).is_ok()) {}
        exit(0);
    });
    let answer = || writeln!(io::stdout(), "\n{ANSWER}").ok();
    let device: DeviceInfo = wire::decode(&messages.recv().ok()?).ok()?;
    let adapter = Adapter::all().ok()?.iter().find(|own| own.info.is_same_as(&device))?;
    let driver =
        std::mem::ManuallyDrop::new(DriverDevice::open(adapter, &Limits::of(adapter)).ok()?);
    answer()?;
    while let Ok(message) = messages.recv_timeout(IDLE_TIMEOUT) {
        // A refusal needs no answer of its own, because the parent gets the same one from its
        // driver.
        _ = driver.build(&wire::decode(&message).ok()?);
        driver.failure.check().ok()?;
        answer()?;
    }
    Some(())
}

fn read_message(input: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    input.read_exact(&mut length)?;
    let mut message = vec![0; u32::from_le_bytes(length) as usize];
    input.read_exact(&mut message).map(|()| message)
}

fn write_message(output: &mut impl Write, message: &[u8]) -> io::Result<()> {
    output.write_all(&(message.len() as u32).to_le_bytes())?;
    output.write_all(message)
}

/// Why a shader is not safe to compile.
#[derive(Clone, Debug, Display, PartialEq, Eq)]
pub enum UnsafeReason {
    #[display("the driver crashed on it ({_0})")]
    Crashed(ExitStatus),
    #[display("the driver hung on it for {_0:?}")]
    Hung(Duration),
    #[display("each process that tried it was killed")]
    Killed,
    /// The driver crashed or hung in an earlier trial, as this text from the cache says.
    #[display("{_0}")]
    Recorded(String),
    /// The shader has not been tried, and there is no child to try it in.
    #[display(
        "an earlier start ended inside the driver's compiler. `motley doctor` with {COMPILE_ONLY} \
         and {MODEL} finds out which shaders are safe"
    )]
    EarlierStartDied,
}

/// What became of a shader in a child.
#[derive(Debug, PartialEq, Eq)]
pub enum TrialOutcome {
    Survived,
    /// The driver crashed or hung.
    Fatal(UnsafeReason),
    /// It is not safe now, but deserves another trial at the next start.
    Inconclusive(UnsafeReason),
    /// No child could be started, or it could not open the device.
    NoChild,
}

/// Tries shaders in a child process, and starts a new child whenever it needs one.
pub struct ChildCompiler {
    /// The program and its arguments.
    command: Vec<OsString>,
    device: Bytes,
    timeout: Duration,
    has_hung: bool,
    child: Option<ChildProcess>,
}

impl ChildCompiler {
    /// Returns None unless [`isolate_shader_compiler`] has been called.
    pub fn of_this_program(device: &DeviceInfo) -> Option<Self> {
        let mut command = CAN_BE_CHILD.load(Ordering::Relaxed).then(own_command)??;
        command.push(CHILD_ARGUMENT.into());
        Some(Self::new(command, device, TIMEOUT))
    }

    pub(super) fn new(command: Vec<OsString>, device: &DeviceInfo, timeout: Duration) -> Self {
        Self { command, device: wire::encode(device), timeout, has_hung: false, child: None }
    }

    pub fn try_out(&mut self, program: &ShaderProgram) -> TrialOutcome {
        let timeout =
            if self.has_hung { self.timeout / DIVISOR_AFTER_A_HANG } else { self.timeout };
        let mut outcome = TrialOutcome::NoChild;
        for _ in 0..ATTEMPTS {
            let child = match self.child.take().map_or_else(|| self.start(), Ok) {
                Ok(child) => child,
                Err(ChildResponse::TimedOut) => break,
                Err(_) => continue,
            };
            match child.ask(wire::encode(program), timeout) {
                ChildResponse::Done => {
                    self.child = Some(child);
                    return TrialOutcome::Survived;
                }
                ChildResponse::Ended(Some(status)) if is_crash(status) => {
                    return TrialOutcome::Fatal(UnsafeReason::Crashed(status));
                }
                ChildResponse::Ended(_) => {
                    outcome = TrialOutcome::Inconclusive(UnsafeReason::Killed);
                }
                ChildResponse::TimedOut => {
                    let why = UnsafeReason::Hung(timeout);
                    let had_hung = std::mem::replace(&mut self.has_hung, true);
                    return if had_hung {
                        TrialOutcome::Inconclusive(why)
                    } else {
                        TrialOutcome::Fatal(why)
                    };
                }
            }
        }
        outcome
    }

    fn start(&self) -> Result<ChildProcess, ChildResponse> {
        let child = ChildProcess::spawn(&self.command).map_err(|_| ChildResponse::Ended(None))?;
        match child.ask(self.device.clone(), self.timeout) {
            ChildResponse::Done => Ok(child),
            failure => Err(failure),
        }
    }
}

enum ChildResponse {
    Done,
    Ended(Option<ExitStatus>),
    TimedOut,
}

/// A running child. Threads do the reading and writing, so that every wait for it has a deadline.
struct ChildProcess {
    process: Arc<Mutex<process::Child>>,
    messages: mpsc::Sender<Bytes>,
    responses: mpsc::Receiver<ChildResponse>,
}

impl ChildProcess {
    fn spawn(words: &[OsString]) -> io::Result<Self> {
        let mut command = Command::new(&words[0]);
        command
            .args(&words[1..])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        // A group of its own keeps a terminal's Ctrl-C away from it.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        #[cfg(windows)]
        {
            const CREATE_NEW_PROCESS_GROUP: u32 = 0x200;
            std::os::windows::process::CommandExt::creation_flags(
                &mut command,
                CREATE_NEW_PROCESS_GROUP,
            );
        }
        let mut process = command.spawn()?;
        let mut input = process.stdin.take().expect("a pipe");
        let output = BufReader::new(process.stdout.take().expect("a pipe"));
        let process = Arc::new(Mutex::new(process));

        let (messages, unsent) = mpsc::channel::<Bytes>();
        thread::spawn(move || {
            unsent.iter().try_for_each(|message| write_message(&mut input, &message))
        });
        let (sender, responses) = mpsc::channel();
        let ending = process.clone();
        thread::spawn(move || {
            for line in output.split(b'\n').map_while(Result::ok) {
                if line == ANSWER.as_bytes() {
                    _ = sender.send(ChildResponse::Done);
                }
            }
            _ = sender.send(ChildResponse::Ended(lock(&ending).wait().ok()));
        });
        Ok(Self { process, messages, responses })
    }

    /// Sends `message` and waits for the answer. Time is counted in polls, so that a laptop that
    /// slept is not taken for a driver that hung.
    fn ask(&self, message: Bytes, timeout: Duration) -> ChildResponse {
        _ = self.messages.send(message);
        for _ in 0..timeout.as_millis().div_ceil(POLL_INTERVAL.as_millis()) {
            match self.responses.recv_timeout(POLL_INTERVAL) {
                Ok(response) => return response,
                Err(RecvTimeoutError::Disconnected) => return ChildResponse::Ended(None),
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
        ChildResponse::TimedOut
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        // The lock is held only by the thread that waits for a process that is ending anyway.
        if let Ok(mut process) = self.process.try_lock() {
            _ = process.kill();
        }
    }
}

/// Whether a process ended by a fault of its own, and not because it was idle or told to.
#[cfg(unix)]
fn is_crash(status: ExitStatus) -> bool {
    use signal_hook::consts::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGTRAP};
    match std::os::unix::process::ExitStatusExt::signal(&status) {
        Some(signal) => [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGTRAP].contains(&signal),
        None => !status.success() && status.code() != Some(GAVE_UP),
    }
}

#[cfg(not(unix))]
fn is_crash(status: ExitStatus) -> bool {
    const CONTROL_C_EXIT: i32 = 0xC000_013A_u32 as i32;
    // The Task Manager ends a process with the same code as `GAVE_UP`.
    !matches!(status.code(), Some(0 | GAVE_UP | CONTROL_C_EXIT))
}

/// The command that starts this program again, without its arguments.
#[cfg(target_os = "linux")]
fn own_command() -> Option<Vec<OsString>> {
    use std::os::unix::ffi::OsStringExt;
    // Started as `ld.so OPTIONS motley`, the process is the loader's, and sees no OPTIONS in its arguments.
    let line = std::fs::read("/proc/self/cmdline").ok()?;
    let words: Vec<_> = line.strip_suffix(b"\0")?.split(|&byte| byte == 0).collect();
    let for_loader = words.len().checked_sub(std::env::args_os().len())?;
    let options =
        words.iter().skip(1).take(for_loader).map(|word| OsString::from_vec(word.to_vec()));
    // This link still works once the file has been replaced by another version.
    Some(["/proc/self/exe".into()].into_iter().chain(options).collect())
}

#[cfg(not(target_os = "linux"))]
fn own_command() -> Option<Vec<OsString>> {
    Some(vec![std::env::current_exe().ok()?.into()])
}
