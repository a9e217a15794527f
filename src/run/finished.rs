//! The note that a run has ended well. With it, a command that is repeated needs no device or host.

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::best;
use super::job::Job;
use super::result::{self, RunResult};
use crate::checkpoint::{Checkpoint, Store};
use crate::config::CONFIG;
use crate::durable;
use crate::report::Standing;

const NAME: &str = "finished.json";

#[derive(Serialize, Deserialize)]
struct Note {
    step: u64,
    weight_hash: String,
    /// The digest of that step's checkpoint, since a run that goes back may reach the step again.
    checkpoint: Option<String>,
}

/// Comes after all else that a run writes. A resume that finds no note loads the weights, and
/// learns only then that nothing is left to do.
pub fn note(result: &RunResult) {
    let step = result.last_step;
    let checkpoint =
        Checkpoint::digest_in(&Store::of_run(&result.folder.with_file_name(".")).folder_of(step));
    let note = Note { step, weight_hash: result.weight_hash.clone(), checkpoint };
    let text = format!("{:#}\n", serde_json::json!(note));
    _ = durable::replace_file(&result.folder.with_file_name(NAME), text.as_bytes());
}

/// The result in the folder `run`, if going on from `checkpoint` would change nothing there.
pub fn earlier_result(job: &Job, run: &Path, checkpoint: &Checkpoint) -> Option<RunResult> {
    let Note { step, weight_hash, checkpoint: digest } = read(run)?;
    let folder = run.join(job.model.result_name());
    let standing = Standing::read(run, step).ok()?;
    let is_complete = step == job.batches.steps() || best::is_out_of_patience(job, &standing);
    let is_unchanged = job.is_data_unchanged
        && job.settings_to_store.to_stored_toml(run).ok()?
            == fs::read_to_string(run.join(CONFIG)).ok()?;
    if digest != Checkpoint::digest_in(&checkpoint.folder) || !is_complete || !is_unchanged {
        return None;
    }
    let best::Conclusion { steps, events } = best::conclude(job, run, &standing, step).ok()?;
    let is_published = result::is_published(job, &folder, steps);
    is_published.then_some(RunResult { folder, weight_hash, last_step: step, conclusion: events })
}

fn read(run: &Path) -> Option<Note> {
    serde_json::from_slice(&fs::read(run.join(NAME)).ok()?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_note_and_result_still_name_their_checkpoint() {
        let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/marks-1");
        let Note { step, weight_hash, checkpoint } = read(&stored).unwrap();
        assert_eq!((step, weight_hash.len()), (4, 64));
        let outline = Checkpoint::outline(&stored).unwrap();
        assert_eq!(outline.milestones, [2]);
        let of_result = fs::read_to_string(stored.join("checkpoint.txt")).unwrap();
        assert_eq!(of_result.trim(), outline.digest);
        assert_eq!(checkpoint, Some(outline.digest));
    }
}
