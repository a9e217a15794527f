//! The folder that a run writes to. Only that run itself, resumed, ever replaces anything in it.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use crate::checkpoint::{Checkpoint, Store, WEIGHT_FOLDERS, weights_folder};
use crate::console;
use crate::durable;
use crate::error::{Error, Result};
use crate::report::OUTPUT_NAMES;

pub const CONFIG: &str = "config.toml";
pub const PLAN: &str = "plan.json";
const RUNS: &str = "runs";
const LOCK: &str = ".lock";
/// In a result's folder, the step that it is of.
const STEP: &str = "step.txt";

pub struct RunFolder {
    pub path: PathBuf,
    /// The system lets go of it however the process ends.
    lock: Option<File>,
    /// The `NAME` of `runs/NAME-N`, if any free number will do.
    stem: Option<String>,
}

impl RunFolder {
    /// `wanted`, or else the first free `runs/NAME-N`, and with `resume` the checkpoint to go on
    /// from. A new folder is not made yet, so bad input leaves nothing behind.
    pub fn choose(
        wanted: Option<&Path>,
        model: &str,
        resume: bool,
    ) -> Result<(Self, Option<Checkpoint>)> {
        let Some(path) = wanted else {
            if resume {
                return Err(Error::input("--resume needs the run's folder: name it with --out"));
            }
            let name = Path::new(model).file_name().unwrap_or("run".as_ref()).to_string_lossy();
            let folder = Self { path: first_free(&name), lock: None, stem: Some(name.into()) };
            return Ok((folder, None));
        };
        if let Some(file) =
            path.ancestors().find(|path| path.exists()).filter(|path| !path.is_dir())
        {
            return Err(Error::input(format!(
                "--out needs a folder, and {} is a file",
                file.display()
            )));
        }
        if path.join("config.json").exists() {
            return Err(Error::input(format!(
                "{} is a model's folder. Choose another --out",
                path.display()
            )));
        }
        let mut folder = Self { path: path.into(), lock: None, stem: None };
        if resume && path.join(Store::NAME).exists() {
            folder.lock()?;
            if let Some(checkpoint) = folder.newest()? {
                return Ok((folder, Some(checkpoint)));
            }
        }
        folder.require_empty().map(|()| (folder, None))
    }

    /// The newest checkpoint that verifies.
    pub fn newest(&self) -> Result<Option<Checkpoint>> {
        let Some(found) = Store::of_run(&self.path).newest()? else { return Ok(None) };
        for (damaged, error) in found.damaged {
            console::warn(format_args!(
                "{error}. It is set aside, and an older checkpoint is used"
            ));
            Store::set_aside(&damaged)?;
        }
        Ok(Some(found.checkpoint))
    }

    pub fn saved_step(&self) -> Result<Option<u64>> {
        Store::of_run(&self.path).newest_step()
    }

    /// Makes the folder of a new run, and keeps others out of it.
    pub fn claim(&mut self) -> Result<()> {
        if self.lock.is_none() {
            // Runs that start together have all seen the same number free.
            while let Some(stem) = &self.stem
                && std::fs::create_dir_all(RUNS)
                    .and_then(|()| std::fs::create_dir(&self.path))
                    .is_err_and(|_| is_taken(&self.path))
            {
                self.path = first_free(stem);
            }
            self.lock()?;
            self.require_empty()?;
        }
        durable::remove_leftovers(&self.path);
        Ok(())
    }

    fn lock(&mut self) -> Result<()> {
        let path = &self.path;
        let file = std::fs::create_dir_all(path).and_then(|()| {
            File::options().create(true).write(true).truncate(false).open(path.join(LOCK))
        });
        let file = file.map_err(|cause| {
            Error::input(format!(
                "cannot write to {}: {cause}. Choose another --out",
                path.display()
            ))
        })?;
        // Some network file systems have no locks, which is no reason not to train there.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Err(Error::input(format!(
                "a run is going on in {}. Stop it, or choose another --out",
                path.display()
            )));
        }
        self.lock = Some(file);
        Ok(())
    }

    fn require_empty(&self) -> Result<()> {
        let has_checkpoint = Store::of_run(&self.path).newest_step()?.is_some();
        let mut names = OUTPUT_NAMES.into_iter().chain(WEIGHT_FOLDERS).chain([CONFIG, PLAN]);
        let (folder, found) =
            (self.path.display(), names.find(|name| is_taken(&self.path.join(name))));
        match found {
            _ if has_checkpoint => Err(Error::input(format!(
                "{folder} already holds a run. Go on with --resume, or choose another --out"
            ))),
            Some(name) => Err(Error::input(format!(
                "{folder} already holds {name}, which a run would overwrite, and no checkpoint to resume from. Choose another --out"
            ))),
            None => Ok(()),
        }
    }
}

/// The folder of weights that `path` stands for: a finished run's result, a stopped run's newest
/// checkpoint, or else `path` itself, which may be a hub id.
pub fn weights_in(path: &str) -> Result<String> {
    let run = Path::new(path);
    // A finished run may have been extended since.
    let newest = Store::of_run(run).newest_step()?;
    let is_current = |result: &PathBuf| step_of(result).is_none_or(|step| Some(step) >= newest);
    let folder = match weights_folder(run).filter(is_current) {
        _ if run.join("config.json").exists() => run.into(),
        Some(result) => result,
        None if newest.is_some() => newest_checkpoint(run)?.weights_folder()?,
        None => run.into(),
    };
    Ok(folder.to_string_lossy().into_owned())
}

/// The run whose stored config this is, if it is one.
pub fn run_of(config: &Path) -> Option<PathBuf> {
    let run = config.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    (config.file_name()? == CONFIG && run.join(Store::NAME).is_dir()).then(|| run.into())
}

pub fn step_of(result: &Path) -> Option<u64> {
    std::fs::read_to_string(result.join(STEP)).ok()?.trim().parse().ok()
}

/// Has `export` make the result of `step`. An earlier one is kept under another name, since people
/// put their own files there.
pub fn publish(result: &Path, step: u64, export: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let new = result.with_file_name(format!("{}result", durable::STAGING));
    export(&new)?;
    durable::write_file(&new.join(STEP), format!("{step}\n").as_bytes())?;
    if is_taken(result) {
        console::note(format_args!(
            "The earlier result is now {}",
            durable::rename_aside(result, "earlier")?.display()
        ));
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
            "{} holds no checkpoint. Name the folder that was given to --out",
            run.display()
        ))
    };
    let found = Store::of_run(run).newest()?.ok_or_else(none)?;
    found
        .damaged
        .iter()
        .for_each(|(_, error)| console::warn(format_args!("{error}. An older checkpoint is used")));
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
