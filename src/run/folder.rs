//! The folder that a run writes to. Only that run itself, resumed, ever replaces anything in it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::extension::Rollback;
use crate::checkpoint::{Checkpoint, DamagedCheckpoint, References, Store, run_id, weights_folder};
use crate::config::{CONFIG, PLAN};
use crate::durable;
use crate::error::{Error, Result};
use crate::events::{self, Event, Warning};
use crate::held_folder::HeldFolder;
use crate::report::OUTPUT_NAMES;
use crate::run_layout::{EARLIER, WEIGHT_FOLDERS};
use crate::setting::{MERGE, OUT, RESUME, Setting, TO};

const RUNS: &str = "runs";
/// In a result's folder, the step that it is of.
const STEP: &str = "step.txt";
/// Beside it, if the result is of an earlier step or the run stopped early: the step that it ended after.
const LAST_STEP: &str = "last-step.txt";
/// And the digest of that last step's checkpoint, since a run that goes back reaches the same step
/// with other weights.
const SOURCE: &str = "checkpoint.txt";

/// Where in its run a result stands.
#[derive(Clone, Copy, PartialEq)]
pub struct ResultSteps {
    /// The step whose weights it holds.
    pub weights: u64,
    /// The step after which the run ended.
    pub last: u64,
    /// Whether the validation loss has chosen either.
    pub is_by_loss: bool,
}

impl ResultSteps {
    /// None unless a run has written this result.
    pub fn of(result: &Path) -> Option<Self> {
        let weights = step_of(result)?;
        let last = read_step(&result.join(LAST_STEP));
        Some(Self { weights, last: last.unwrap_or(weights), is_by_loss: last.is_some() })
    }
}

pub struct RunFolder {
    state: State,
    /// It waits for [`begin`](Self::begin). Until then the run only acts as if it had gone back.
    pub rollback: Option<Rollback>,
}

enum State {
    /// Nothing is made yet, so that bad input leaves nothing behind.
    Chosen {
        path: PathBuf,
        /// The `NAME` of `runs/NAME-N`, if any free number will do.
        stem: Option<String>,
    },
    Held(Arc<HeldFolder>),
}

impl RunFolder {
    /// The first free `runs/NAME-N`.
    pub fn numbered(model: &str) -> Self {
        let name = Path::new(model).file_name().unwrap_or("run".as_ref()).to_string_lossy();
        // A GGUF on the hub is named with a colon, which Windows allows in no folder's name.
        let name = name.replace(':', "-");
        Self { state: State::Chosen { path: first_free(&name), stem: Some(name) }, rollback: None }
    }

    /// It may hold a run only if that is to `resume`, and is then held at once.
    pub fn named(path: &Path, resume: bool) -> Result<Self> {
        refuse_file_name(OUT, path)?;
        if let Some(file) =
            path.ancestors().find(|path| path.exists()).filter(|path| !path.is_dir())
        {
            return Err(Error::input(format!(
                "{OUT} needs a folder, and {} is a file",
                file.display()
            )));
        }
        if path.join("config.json").exists() {
            return Err(Error::input(format!(
                "{} is a model's folder. Choose another {OUT}",
                path.display()
            )));
        }
        if resume && Store::of_run(path).newest_step()?.is_some() {
            return Ok(Self { state: State::Held(HeldFolder::take(path)?.into()), rollback: None });
        }
        require_empty(path)?;
        Ok(Self { state: State::Chosen { path: path.into(), stem: None }, rollback: None })
    }

    /// Where it is now.
    pub fn path(&self) -> Result<PathBuf> {
        match &self.state {
            State::Chosen { path, .. } => Ok(path.clone()),
            State::Held(held) => held.path(),
        }
    }

    /// None until the folder of a new run has been claimed.
    pub fn held(&self) -> Option<Arc<HeldFolder>> {
        if let State::Held(held) = &self.state { Some(held.clone()) } else { None }
    }

    /// The newest checkpoint that verifies. Any newer ones are set aside.
    pub fn newest(&self) -> Result<Option<Checkpoint>> {
        if matches!(self.state, State::Chosen { .. }) {
            return Ok(None);
        }
        let Some(found) = Store::of_run(&self.path()?).newest()? else { return Ok(None) };
        for DamagedCheckpoint { folder: damaged, error } in found.damaged {
            events::warn(Warning::CheckpointSetAside { cause: error });
            Store::set_aside(&damaged)?;
        }
        Ok(Some(found.checkpoint))
    }

    /// For a run that has saved before.
    pub fn checkpoint_to_go_on_from(&self) -> Result<Checkpoint> {
        let path = self.path()?;
        if let Some(rollback) = &self.rollback {
            return Checkpoint::open(&Store::of_run(&path).folder_of(rollback.stable));
        }
        self.newest()?.ok_or_else(|| {
            Error::other(format!(
                "the checkpoints in {} have gone, so the run cannot go on",
                path.display()
            ))
        })
    }

    /// The step of the checkpoint that this run goes on from, which is not verified.
    pub fn saved_step(&self) -> Option<u64> {
        let State::Held(held) = &self.state else { return None };
        let newest = || Store::of_run(&held.path().ok()?).newest_step().ok()?;
        self.rollback.as_ref().map(|rollback| rollback.stable).or_else(newest)
    }

    /// Claims the folder, and makes the changes that had to wait until nothing could refuse the run: a
    /// guest's copy becomes the run, and a longer run goes back to its stable part.
    pub fn begin(&mut self) -> Result<Arc<HeldFolder>> {
        let held = self.claim()?;
        run_id::promote_copy(&held)?;
        if let Some(rollback) = &self.rollback {
            rollback.apply(&held.path()?)?;
        }
        self.rollback = None;
        Ok(held)
    }

    /// Makes the folder of a new run, and keeps others out of it.
    pub fn claim(&mut self) -> Result<Arc<HeldFolder>> {
        let held = match &mut self.state {
            State::Held(held) => held.clone(),
            State::Chosen { path, stem } => {
                // Runs that start together have all seen the same number free.
                while let Some(stem) = stem
                    && std::fs::create_dir_all(RUNS)
                        .and_then(|()| std::fs::create_dir(&path))
                        .is_err_and(|_| is_taken(path))
                {
                    *path = first_free(stem);
                }
                let held = HeldFolder::take(path)?;
                require_empty(path)?;
                held.into()
            }
        };
        self.state = State::Held(held.clone());
        durable::remove_leftovers(&held.path()?);
        Ok(held)
    }
}

fn require_empty(path: &Path) -> Result<()> {
    let has_checkpoint = Store::of_run(path).newest_step()?.is_some();
    let mut names =
        OUTPUT_NAMES.into_iter().chain(WEIGHT_FOLDERS).chain([CONFIG, PLAN, References::NAME]);
    let folder = path.display();
    match names.find(|name| is_taken(&path.join(name))) {
        _ if has_checkpoint => Err(Error::input(format!(
            "{folder} already holds a run. Go on with {RESUME}, or choose another {OUT}"
        ))),
        Some(name) => Err(Error::input(format!(
            "{folder} already holds {name}, which a run would overwrite, and no checkpoint to resume from. Choose another {OUT}"
        ))),
        None => Ok(()),
    }
}

/// A folder named like a file of weights would only be found out by the tool that it is given to.
pub fn refuse_file_name(setting: Setting, folder: &Path) -> Result<()> {
    let extension = folder.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let advice = match extension.as_str() {
        "gguf" => format!(
            "Leave the extension out, and afterwards use `motley export RUN {TO} FILE.gguf`, with {MERGE} \
             for a whole model from an adapter"
        ),
        "safetensors" | "bin" | "pt" | "pth" | "onnx" | "zip" => "Leave the extension out".into(),
        _ => return Ok(()),
    };
    Err(Error::input(format!(
        "{setting} {} is named like a file, but Motley writes a folder with safetensors. {advice}",
        folder.display()
    )))
}

/// The folder of weights that `path` stands for: a finished run's result, a stopped run's newest
/// checkpoint, or else `path` itself, which may be a GGUF file or a hub id.
pub fn weights_in(path: &str) -> Result<String> {
    let run = Path::new(path);
    if run.is_file() {
        return Ok(path.into());
    }
    // A finished run may have been extended since.
    let newest = Store::of_run(run).newest_step()?;
    let is_current =
        |result: &PathBuf| ResultSteps::of(result).is_none_or(|steps| Some(steps.last) >= newest);
    let folder = match weights_folder(run).filter(is_current) {
        _ if run.join("config.json").exists() => run.into(),
        Some(result) => result,
        None if newest.is_some() => newest_checkpoint(run)?.weights_folder()?,
        None => run.into(),
    };
    Ok(folder.to_string_lossy().into_owned())
}

/// The step that a result is of, if a run has written it.
pub fn step_of(result: &Path) -> Option<u64> {
    read_step(&result.join(STEP))
}

fn read_step(file: &Path) -> Option<u64> {
    std::fs::read_to_string(file).ok()?.trim().parse().ok()
}

/// Whether the run's checkpoint of the last step is still the one that `result` was written after.
/// A result of the first release does not say, and is trusted.
pub fn is_of_present_checkpoint(result: &Path, steps: ResultSteps) -> bool {
    let recorded = std::fs::read_to_string(result.join(SOURCE)).ok();
    recorded.is_none_or(|recorded| recorded == source_of(result, steps))
}

fn source_of(result: &Path, steps: ResultSteps) -> String {
    let checkpoint = Store::of_run(&result.with_file_name(".")).folder_of(steps.last);
    Checkpoint::digest_in(&checkpoint).unwrap_or_default() + "\n"
}

/// Has `export` make the result of these `steps`. An earlier one is kept under another name, since people
/// put their own files there.
pub fn publish(
    result: &Path,
    steps: ResultSteps,
    export: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    let new = result.with_file_name(format!("{}result", durable::STAGING));
    // An earlier attempt may have got this far.
    _ = std::fs::remove_dir_all(&new);
    export(&new)?;
    durable::write_file(&new.join(STEP), format!("{}\n", steps.weights).as_bytes())?;
    if steps.is_by_loss {
        durable::write_file(&new.join(LAST_STEP), format!("{}\n", steps.last).as_bytes())?;
    }
    durable::write_file(&new.join(SOURCE), source_of(result, steps).as_bytes())?;
    if is_taken(result) {
        events::emit(Event::EarlierResultKept { to: durable::rename_aside(result, EARLIER)? });
    }
    let folder = result.with_file_name(".");
    durable::rename(&new, result)
        .and_then(|()| durable::sync_folder(&folder))
        .map_err(|cause| Error::writing(result, cause))
}

/// For reading only: nothing is locked or set aside.
pub fn newest_checkpoint(run: &Path) -> Result<Checkpoint> {
    let none = || {
        Error::input(format!(
            "{} holds no checkpoint. Name the folder that was given to {OUT}",
            run.display()
        ))
    };
    let found = Store::of_run(run).newest()?.ok_or_else(none)?;
    for DamagedCheckpoint { error, .. } in found.damaged {
        events::warn(Warning::CheckpointSkipped { cause: error });
    }
    Ok(found.checkpoint)
}

fn first_free(stem: &str) -> PathBuf {
    let mut numbered = (1..).map(|number| Path::new(RUNS).join(format!("{stem}-{number}")));
    numbered.find(|path| !is_taken(path)).expect("a free number")
}

/// A dangling link counts too.
fn is_taken(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}
