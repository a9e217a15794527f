//! Surviving a driver that crashes or hangs while it compiles a variant.
//!
//! A shader that is new to a device and driver is first compiled by a [`child`] process, and the
//! outcome is kept in the cache. A program that cannot start itself as that child has only
//! [`records::Marker`]s, which tell the next start in which shader the last one died.

mod child;
mod records;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, Once};

use derive_more::Display;

pub use child::isolate_shader_compiler;
use child::{ChildCompiler, TrialOutcome, UnsafeReason};
use records::{ShaderRecords, ShaderStatus};

use super::launch::Signature;
use super::program::ShaderProgram;
use super::{DeviceInfo, DeviceKind};
use crate::error::Error;
use crate::events::{self, Warning};
use crate::threads::lock;
use crate::{faults, folders};

/// Why a shader has no pipeline.
#[derive(Clone, Debug, Display, PartialEq, Eq)]
pub(super) enum CompileError {
    /// naga or the driver has refused the shader, with this message.
    #[display("{_0}")]
    Rejected(String),
    /// The shader is kept from the driver of this process.
    #[display("it is not safe to compile: {_0}")]
    Unsafe(UnsafeReason),
}

impl std::error::Error for CompileError {}

/// Whether a shader was refused because the driver crashes or hangs on it, or might. This looks at
/// the error's source, which an error loses when it is stored or sent.
pub fn is_compiler_crash(refusal: &Error) -> bool {
    let source = std::error::Error::source(refusal);
    matches!(source.and_then(|source| source.downcast_ref()), Some(CompileError::Unsafe(_)))
}

/// How carefully a shader must be compiled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Risk {
    /// The shader is compiled at once, because a job cannot do without it or the driver is trusted
    /// with it.
    None,
    /// The shader is tried in a child if there is one, because another variant can take its place.
    Variant,
    /// The shader is a variant for tensor cores, for which drivers are least mature. Without a
    /// child, a marker is left while it is compiled.
    Cooperative,
}

/// Decides for one device which shaders this process may hand to the driver.
pub(super) struct CompileGuard {
    device: DeviceInfo,
    records: ShaderRecords,
    /// None if this program cannot have a child, or none would start.
    compiler: Mutex<Option<ChildCompiler>>,
    trials: AtomicU64,
    had_inconclusive_trial: AtomicBool,
    warned: Once,
}

impl CompileGuard {
    pub fn new(device: &DeviceInfo) -> Self {
        Self::within(
            device,
            &folders::cache().join("shaders"),
            ChildCompiler::of_this_program(device),
        )
    }

    fn within(device: &DeviceInfo, cache: &Path, compiler: Option<ChildCompiler>) -> Self {
        Self {
            device: device.clone(),
            records: ShaderRecords::of(device, cache),
            compiler: Mutex::new(compiler),
            trials: AtomicU64::new(0),
            had_inconclusive_trial: AtomicBool::new(false),
            warned: Once::new(),
        }
    }

    pub fn risk(&self, signature: &Signature) -> Risk {
        let is_variant = signature.has_constant("family") || signature.has_constant("team");
        let is_cooperative = signature.has_constant("subgroup");
        // A CPU driver is trusted with its plain shaders. Every test compiles them, and a child
        // would make its slow start slower.
        let is_trusted = self.device.kind == DeviceKind::Software && !faults::is_in_compiler();
        match (is_variant, is_cooperative) {
            // A test run that is killed must leave no marker for the next.
            _ if cfg!(test) => Risk::None,
            (_, true) => Risk::Cooperative,
            (true, false) if !is_trusted => Risk::Variant,
            _ => Risk::None,
        }
    }

    /// Runs `compile`, which compiles `program` in this process, unless that is not safe.
    pub fn compile<T>(
        &self,
        program: &ShaderProgram,
        risk: Risk,
        compile: impl FnOnce() -> Result<T, String>,
    ) -> Result<T, CompileError> {
        let compile = || compile().map_err(CompileError::Rejected);
        if risk == Risk::None {
            return compile();
        }
        let shader = self.records.of_shader(program);
        match shader.status() {
            Some(ShaderStatus::Survived) => return compile(),
            Some(ShaderStatus::Fatal(why)) => {
                return Err(CompileError::Unsafe(UnsafeReason::Recorded(why)));
            }
            Some(ShaderStatus::Suspect { .. }) | None => {}
        }
        match self.try_in_child(program) {
            TrialOutcome::Survived => shader.store(ShaderStatus::Survived),
            TrialOutcome::Fatal(reason) => {
                shader.store(ShaderStatus::Fatal(reason.to_string()));
                return Err(self.refuse(program, reason));
            }
            TrialOutcome::Inconclusive(reason) => {
                self.had_inconclusive_trial.store(true, Ordering::Relaxed);
                return Err(self.refuse(program, reason));
            }
            TrialOutcome::NoChild if risk == Risk::Variant => {}
            TrialOutcome::NoChild if self.records.show_a_crash() => {
                return Err(self.refuse(program, UnsafeReason::EarlierStartDied));
            }
            TrialOutcome::NoChild => {
                let _marker = shader.mark();
                let compiled = compile();
                shader.store(ShaderStatus::Survived);
                return compiled;
            }
        }
        compile()
    }

    /// Whether untried tensor-core variants are refused, because the driver has crashed before and
    /// there is no child to try them in.
    pub fn avoids_untried_shaders(&self) -> bool {
        lock(&self.compiler).is_none() && self.records.show_a_crash()
    }

    /// Whether a shader was refused that the next start will try again.
    pub fn had_inconclusive_trial(&self) -> bool {
        self.had_inconclusive_trial.load(Ordering::Relaxed)
    }

    /// How many shaders have been given to children. While this grows, the device is alive.
    pub fn trials(&self) -> u64 {
        self.trials.load(Ordering::Relaxed)
    }

    fn try_in_child(&self, program: &ShaderProgram) -> TrialOutcome {
        let mut compiler = lock(&self.compiler);
        let trial =
            compiler.as_mut().map_or(TrialOutcome::NoChild, |compiler| compiler.try_out(program));
        if trial == TrialOutcome::NoChild {
            *compiler = None;
        }
        self.trials.fetch_add(1, Ordering::Relaxed);
        trial
    }

    /// Warns of the first shader that is refused.
    fn refuse(&self, program: &ShaderProgram, reason: UnsafeReason) -> CompileError {
        self.warned.call_once(|| {
            events::warn(Warning::ShaderAvoided {
                device: self.device.to_string(),
                shader: program.name.to_string(),
                reason: reason.to_string(),
            });
        });
        CompileError::Unsafe(reason)
    }
}
