//! Where the relative paths in a config file start from. A run stores them so that a project that is
//! moved or copied whole goes on with its own files.

use std::path::{Component, Path, PathBuf};

use super::run::RunSettings;
use super::schedule_source::ScheduleSource;
use crate::checkpoint::Store;
use crate::data::is_on_disk;
pub use crate::run_layout::CONFIG;
/// That of its latest plan.
pub const PLAN: &str = "plan.json";
/// That of the record of its steps.
pub const METRICS: &str = "metrics.jsonl";

/// The folder of the run whose stored settings `config` holds, if it is such a file.
pub fn run_of(config: &Path) -> Option<PathBuf> {
    let run = config.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    (config.file_name()? == CONFIG && run.join(Store::NAME).is_dir()).then(|| run.into())
}

/// The folder that the file `config` means by its `relative_to`, unless that is the working folder.
pub(super) fn start_of_paths(config: &Path, relative_to: &Path) -> Option<PathBuf> {
    let start = if relative_to.components().all(|part| part == Component::ParentDir) {
        // This counts from the run's folder, so it means nothing once the file is copied elsewhere.
        run_of(config)?.join(relative_to).canonicalize().ok()?
    } else {
        relative_to.into()
    };
    (!same_file::is_same_file(&start, ".").unwrap_or(true)).then_some(start)
}

/// How the config in the folder `run` names the folder `start`: as `..` or the like if the run lies
/// within it, and otherwise in full.
pub(super) fn name_from_run(start: &Path, run: &Path) -> Option<PathBuf> {
    let start = start.canonicalize().ok()?;
    match run.canonicalize().ok()?.strip_prefix(&start) {
        Ok(within) => Some(std::iter::repeat_n("..", within.iter().count()).collect()),
        Err(_) => Some(start),
    }
}

impl RunSettings {
    /// Turns paths that count from `start` into ones that the working folder can open. One that is
    /// not found from there stays, for a run that has moved without its files.
    pub(super) fn resolve_paths_from(&mut self, start: &Path) {
        self.map_input_paths(|path| Some(start.join(path)).filter(|path| is_on_disk(path)));
    }

    /// Looks in `folder` for the data and the chat template that the working folder does not have.
    pub(super) fn find_missing_data_in(&mut self, folder: &Path) {
        let found = |path: &Path| {
            Some(folder.join(path)).filter(|beside| !is_on_disk(path) && is_on_disk(beside))
        };
        for path in self.data.iter_mut().chain(&mut self.eval_data) {
            *path = found(path).unwrap_or_else(|| path.clone());
        }
        if let Some(path) = self.chat_template.as_ref().and_then(|name| found(name.as_ref())) {
            self.chat_template = Some(path.to_string_lossy().into_owned());
        }
    }

    /// The reverse. Paths outside `start` become absolute.
    pub(super) fn make_paths_relative_to(&mut self, start: &Path) {
        self.map_input_paths(|path| {
            let absolute = std::path::absolute(path).ok().filter(|path| is_on_disk(path))?;
            let within =
                absolute.strip_prefix(start).ok().filter(|within| *within != Path::new(""));
            Some(within.unwrap_or(&absolute).into())
        });
    }

    /// Replaces each path of an input for which `replacement` gives another.
    pub(super) fn map_input_paths(&mut self, replacement: impl Fn(&Path) -> Option<PathBuf>) {
        let lists = self.data.iter_mut().chain(&mut self.eval_data);
        let others = [&mut self.adapter, &mut self.training.plan, &mut self.cluster.secret_file];
        for path in lists.chain(others.into_iter().flatten()) {
            if let Some(new) = replacement(path) {
                *path = new;
            }
        }
        let schedule = match &mut self.training.schedule {
            ScheduleSource::Named(name) => Some(name),
            ScheduleSource::Own(_) => None,
        };
        for name in self.model.iter_mut().chain(&mut self.chat_template).chain(schedule) {
            if let Some(new) = replacement(name.as_ref()) {
                *name = new.to_string_lossy().into_owned();
            }
        }
    }
}
