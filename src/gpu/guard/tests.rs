//! These tests put shell scripts in the child's place. `tests/cli/compiler.rs` tests the real
//! child.

use std::path::PathBuf;
use std::time::Duration;

use tempfile::TempDir;

use super::*;
use crate::gpu::{Adapter, ShaderCode};

fn program(text: &str) -> ShaderProgram {
    ShaderProgram {
        name: "a shader".into(),
        code: ShaderCode::Wgsl(text.into()),
        writable: Vec::new(),
        argument_bytes: 0,
        is_checked: true,
    }
}

fn device() -> &'static DeviceInfo {
    &Adapter::numbered(0).unwrap().info
}

/// A guard whose children count their starts in a file, pretend to open the device, and then run
/// `script`.
#[cfg(unix)]
fn guard_with(cache: &TempDir, script: &str, timeout: Duration) -> CompileGuard {
    let start = format!("cd \"$0\"; echo >>starts; done_() {{ echo '{}'; }}; done_", child::ANSWER);
    let command =
        ["sh".into(), "-c".into(), format!("{start}; {script}").into(), cache.path().into()];
    CompileGuard::within(
        device(),
        cache.path(),
        Some(ChildCompiler::new(command.into(), device(), timeout)),
    )
}

#[cfg(unix)]
fn starts(cache: &TempDir) -> usize {
    std::fs::read(cache.path().join("starts")).unwrap().len()
}

/// Compiles a tensor-core shader, or tells why that is not safe.
fn compile(guard: &CompileGuard, text: &str) -> Result<(), UnsafeReason> {
    guard.compile(&program(text), Risk::Cooperative, || Ok(())).map_err(|error| match error {
        CompileError::Unsafe(reason) => reason,
        CompileError::Rejected(message) => panic!("{message}"),
    })
}

#[test]
fn only_an_unsafe_shader_counts_as_a_crash_of_the_compiler() {
    let is_crash = |cause: CompileError| is_compiler_crash(&Error::other("").with_source(cause));
    let unsafe_shader = CompileError::Unsafe(UnsafeReason::Killed);
    assert!(!is_crash(CompileError::Rejected(unsafe_shader.to_string())));
    assert!(is_crash(unsafe_shader));
}

#[cfg(unix)]
const LONG: Duration = Duration::from_secs(600);
#[cfg(unix)]
const WORKING_CHILD: &str = "echo a layer speaks; done_; done_; cat >/dev/null";

#[cfg(unix)]
#[test]
fn one_child_serves_many_shaders_and_a_later_start_needs_none() {
    let cache = TempDir::new().unwrap();
    for _ in 0..2 {
        let guard = guard_with(&cache, WORKING_CHILD, LONG);
        assert_eq!([compile(&guard, "a"), compile(&guard, "b")], [Ok(()), Ok(())]);
        assert_eq!(starts(&cache), 1);
    }
}

#[cfg(unix)]
#[test]
fn a_crash_costs_that_shader_on_that_driver_for_good() {
    let cache = TempDir::new().unwrap();
    let refusal =
        compile(&guard_with(&cache, "ulimit -c 0; kill -SEGV $$", LONG), "a").unwrap_err();
    let UnsafeReason::Crashed(status) = refusal else { panic!("{refusal}") };
    assert_eq!(
        std::os::unix::process::ExitStatusExt::signal(&status),
        Some(signal_hook::consts::SIGSEGV)
    );
    let recorded = UnsafeReason::Recorded(refusal.to_string());
    let later = guard_with(&cache, WORKING_CHILD, LONG);
    assert_eq!([compile(&later, "a"), compile(&later, "b")], [Err(recorded), Ok(())]);

    let updated = DeviceInfo { driver: "a newer one".into(), ..device().clone() };
    assert_eq!(ShaderRecords::of(&updated, cache.path()).of_shader(&program("a")).status(), None);
}

#[cfg(unix)]
#[test]
fn a_child_that_is_killed_or_has_gone_idle_bans_nothing() {
    for end in ["kill -KILL $$", "kill -TERM $$", "exit 0"] {
        let cache = TempDir::new().unwrap();
        let once = format!("if mkdir ended; then {end}; fi; {WORKING_CHILD}");
        assert_eq!(compile(&guard_with(&cache, &once, LONG), "a"), Ok(()));
        assert_eq!(starts(&cache), 2);
        assert_eq!(compile(&guard_with(&cache, end, LONG), "b"), Err(UnsafeReason::Killed));
        assert_eq!(compile(&guard_with(&cache, WORKING_CHILD, LONG), "b"), Ok(()));
    }
}

#[cfg(unix)]
#[test]
fn a_hang_costs_the_shader_and_only_one_that_had_the_whole_time_is_remembered() {
    let cache = TempDir::new().unwrap();
    let guard = guard_with(&cache, "exec sleep 600", Duration::from_secs(3));
    for text in ["a", "b"] {
        assert!(matches!(compile(&guard, text), Err(UnsafeReason::Hung(_))));
    }
    let later = guard_with(&cache, WORKING_CHILD, LONG);
    assert!(compile(&later, "a").is_err() && compile(&later, "b").is_ok());
    assert!(guard.had_inconclusive_trial() && !later.had_inconclusive_trial());
}

#[test]
fn a_child_that_does_not_start_costs_no_shader() {
    let cache = TempDir::new().unwrap();
    let missing =
        ChildCompiler::new(vec![cache.path().join("missing").into()], device(), Duration::ZERO);
    assert_eq!(compile(&CompileGuard::within(device(), cache.path(), Some(missing)), "a"), Ok(()));
}

/// Leaves what a process leaves that dies while it compiles `text`.
fn die_in(records: &ShaderRecords, text: &str) -> PathBuf {
    let marker = records.of_shader(&program(text)).mark().unwrap();
    let left = marker.path().with_extension("left.compiling");
    std::fs::write(&left, "1").unwrap();
    left
}

#[test]
fn without_a_child_the_start_after_a_death_compiles_only_what_is_known_to_be_safe() {
    let cache = TempDir::new().unwrap();
    let guard = CompileGuard::within(device(), cache.path(), None);
    guard.records.of_shader(&program("safe")).store(ShaderStatus::Survived);
    let marker = die_in(&guard.records, "a");
    assert!(guard.avoids_untried_shaders() && !marker.exists());
    for text in ["a", "b"] {
        assert_eq!(compile(&guard, text), Err(UnsafeReason::EarlierStartDied));
    }
    assert_eq!(compile(&guard, "safe"), Ok(()));
    assert_eq!(guard.compile(&program("plain"), Risk::Variant, || Ok(())), Ok(()));
}

#[test]
fn one_death_is_forgiven_and_a_second_in_the_same_shader_is_not() {
    let cache = TempDir::new().unwrap();
    let records = ShaderRecords::of(device(), cache.path());
    let next_two_starts = || [records.look_for_a_crash(), records.look_for_a_crash()];
    for (text, expected) in [("a", [true, false]), ("b", [true, false]), ("a", [true, true])] {
        die_in(&records, text);
        assert_eq!(next_two_starts(), expected);
    }
}

#[test]
fn a_process_that_is_still_compiling_is_not_taken_for_dead() {
    let cache = TempDir::new().unwrap();
    let guard = CompileGuard::within(device(), cache.path(), None);
    let other_process = ShaderRecords::of(device(), cache.path());
    let meanwhile = || Ok(other_process.look_for_a_crash());
    assert_eq!(guard.compile(&program("a"), Risk::Cooperative, meanwhile), Ok(false));
    assert_eq!(other_process.of_shader(&program("a")).status(), Some(ShaderStatus::Survived));
}
