//! Surviving a driver that crashes or hangs while it compiles a variant.
//!
//! A shader that is new to a device and driver is first compiled by a [`child`] process, and the
//! verdict is kept in the cache. A program that cannot start itself as that child has only
//! [`records::Marker`]s, which tell the next start what the last one died of.

mod child;
mod records;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, Once};

pub use child::isolate_shader_compiler;
use child::{Compiler, Trial};
use records::{Records, Verdict};

use super::launch::Signature;
use super::program::Program;
use super::{DeviceInfo, DeviceKind, lock};
use crate::error::Error;
use crate::events::{self, Warning};
use crate::{faults, folders};

/// Starts the cause of every refusal that comes from here.
const UNSAFE: &str = "it is not safe to compile";

/// Whether a shader was refused because the driver crashes or hangs on it, or might.
pub fn is_compiler_crash(refusal: &Error) -> bool {
    refusal.to_string().contains(UNSAFE)
}

/// What there is to fear from a shader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Risk {
    /// A job cannot do without it, or the driver is trusted with it.
    None,
    /// Another variant can take its place.
    Variant,
    /// A variant for tensor cores, where drivers are youngest.
    Cooperative,
}

pub(super) struct Guard {
    device: DeviceInfo,
    records: Records,
    /// None if this program cannot have a child, or none would start.
    compiler: Mutex<Option<Compiler>>,
    trials: AtomicU64,
    had_inconclusive_trial: AtomicBool,
    warned: Once,
}

impl Guard {
    pub fn new(device: &DeviceInfo) -> Self {
        Self::within(device, &folders::cache().join("shaders"), Compiler::of_this_program(device))
    }

    fn within(device: &DeviceInfo, cache: &Path, compiler: Option<Compiler>) -> Self {
        Self {
            device: device.clone(),
            records: Records::of(device, cache),
            compiler: Mutex::new(compiler),
            trials: AtomicU64::new(0),
            had_inconclusive_trial: AtomicBool::new(false),
            warned: Once::new(),
        }
    }

    pub fn risk(&self, signature: &Signature) -> Risk {
        let is_variant = signature.has_constant("family") || signature.has_constant("team");
        let is_cooperative = signature.has_constant("subgroup");
        // A CPU driver starts slowly enough, and compiles its plain shaders in every test.
        let is_trusted = self.device.kind == DeviceKind::Software && !faults::is_in_compiler();
        match (is_variant, is_cooperative) {
            // A test run that is killed must leave no marker for the next.
            _ if cfg!(test) => Risk::None,
            (_, true) => Risk::Cooperative,
            (true, false) if !is_trusted => Risk::Variant,
            _ => Risk::None,
        }
    }

    /// What `compile` makes of `program` in this process, or why it must not be tried.
    pub fn compile<T>(
        &self,
        program: &Program,
        risk: Risk,
        compile: impl FnOnce() -> Result<T, String>,
    ) -> Result<T, String> {
        if risk == Risk::None {
            return compile();
        }
        let shader = self.records.of_shader(program);
        match shader.verdict() {
            Some(Verdict::Survived) => return compile(),
            Some(Verdict::Fatal(why)) => return Err(format!("{UNSAFE}: {why}")),
            Some(Verdict::Suspect { .. }) | None => {}
        }
        match self.try_in_child(program) {
            Trial::Survived => shader.store(Verdict::Survived),
            Trial::Fatal(why) => {
                shader.store(Verdict::Fatal(why.clone()));
                return Err(self.refuse(program, &why));
            }
            Trial::Inconclusive(why) => {
                self.had_inconclusive_trial.store(true, Ordering::Relaxed);
                return Err(self.refuse(program, &why));
            }
            Trial::NoChild if risk == Risk::Variant => {}
            Trial::NoChild if self.records.show_a_crash() => {
                let why = "an earlier start ended inside the driver's compiler. `motley doctor \
                           --compile-only --model M` finds out which shaders are safe";
                return Err(self.refuse(program, why));
            }
            Trial::NoChild => {
                let _marker = shader.mark();
                let compiled = compile();
                shader.store(Verdict::Survived);
                return compiled;
            }
        }
        compile()
    }

    /// Whether untried tensor-core variants are refused, for want of a child to try them.
    pub fn is_wary(&self) -> bool {
        lock(&self.compiler).is_none() && self.records.show_a_crash()
    }

    /// Whether a shader was refused that the next start will try again.
    pub fn had_inconclusive_trial(&self) -> bool {
        self.had_inconclusive_trial.load(Ordering::Relaxed)
    }

    /// How many shaders children have been given: a sign of life.
    pub fn trials(&self) -> u64 {
        self.trials.load(Ordering::Relaxed)
    }

    fn try_in_child(&self, program: &Program) -> Trial {
        let mut compiler = lock(&self.compiler);
        let trial = compiler.as_mut().map_or(Trial::NoChild, |compiler| compiler.try_out(program));
        if trial == Trial::NoChild {
            *compiler = None;
        }
        self.trials.fetch_add(1, Ordering::Relaxed);
        trial
    }

    fn refuse(&self, program: &Program, why: &str) -> String {
        self.warned.call_once(|| {
            events::warn(Warning::ShaderAvoided {
                device: self.device.to_string(),
                shader: program.name.to_string(),
                reason: why.into(),
            });
        });
        format!("{UNSAFE}: {why}")
    }
}
