//! Seeded histories of joins, silences, kills, restarts and signals, against the real machine and
//! watchdogs. A failure names its seed, from which the history repeats.

mod host;
mod run;

use std::collections::BTreeMap;
use std::time::Duration;

use self::run::SimulatedRun;
use super::*;

const HISTORIES: u64 = 10_000;
/// More instructions than this without a tick are a loop that does nothing.
const MOST_INSTRUCTIONS_IN_A_TICK: u32 = 40;

/// Runs one history, and counts its instructions and its ending by their names.
fn simulate(seed: u64, counts: &mut BTreeMap<&str, u64>) {
    let (mut run, mut machine) = SimulatedRun::new(seed);
    let mut outcome = Outcome::Done;
    let mut last_tick = Duration::ZERO;
    let mut instructions_in_tick = 0;
    loop {
        let instruction = machine.next(outcome, &run.observe());
        *counts.entry(name_of(&instruction)).or_default() += 1;
        if let Instruction::End(ending) = &instruction {
            return run.check_ending(ending);
        }
        outcome = run.obey(&instruction, &machine);

        if run.now > last_tick || instruction == Instruction::Wait {
            last_tick = run.now;
            instructions_in_tick = 0;
        }
        instructions_in_tick += 1;
        run.check(instructions_in_tick < MOST_INSTRUCTIONS_IN_A_TICK, "it goes round in a loop");
    }
}

fn name_of(instruction: &Instruction) -> &'static str {
    match instruction {
        Instruction::Wait => "wait",
        Instruction::Plan(PlanOptions { forget_routes: true, .. }) => {
            "plan after an unexplained fault"
        }
        Instruction::Plan(PlanOptions { undo_change: true, .. }) => "undo a change",
        Instruction::Plan(PlanOptions { admit_newcomers: false, .. }) => "plan without newcomers",
        Instruction::Plan(PlanOptions { .. }) => "plan",
        Instruction::StartWorkers { .. } => "start",
        Instruction::Train => "train",
        Instruction::CompareLayouts => "compare",
        Instruction::TrySave => "try to save",
        Instruction::SaveToStop => "save to stop",
        Instruction::SaveAfterError => "save after an error",
        Instruction::WriteResult => "write the result",
        Instruction::StopWorkers => "stop workers",
        Instruction::FindLosses => "find losses",
        Instruction::End(Ending::Finished) => "finished",
        Instruction::End(Ending::Stopped) => "stopped",
        Instruction::End(Ending::StoppedAfterFault(_)) => "stopped after a fault",
        Instruction::End(Ending::TasksMissing { .. }) => "tasks missing",
        Instruction::End(Ending::Failed(_)) => "failed",
    }
}

#[test]
fn no_history_commits_a_step_twice_loses_a_saved_one_or_waits_for_ever() {
    let mut counts = BTreeMap::new();
    for seed in 0..HISTORIES {
        simulate(seed, &mut counts);
    }
    // The histories must reach every instruction and every ending, or they would prove little.
    assert!(counts.len() == 19 && counts.values().all(|&count| count >= 50), "{counts:#?}");
    assert!(counts["finished"] > HISTORIES / 2, "{counts:#?}");
}
