//! The names in a run's folder by which its weights, and the run that they belong to, are found.

use std::path::{Path, PathBuf};

/// The run's stored settings.
pub const CONFIG: &str = "config.toml";
pub const CHECKPOINTS: &str = "checkpoints";
/// The trained weights of a result or a checkpoint are in one of these: a whole model, or an adapter.
pub const WEIGHT_FOLDERS: [&str; 2] = ["model", "adapter"];
/// A result that has been replaced is kept as `NAME.earlier-N`.
pub const EARLIER: &str = "earlier";

/// Whether `folder` lies directly in one of some run's checkpoints.
pub fn is_in_checkpoint(folder: &Path) -> bool {
    let name =
        |levels_up| folder.ancestors().nth(levels_up).and_then(Path::file_name).unwrap_or_default();
    name(2) == CHECKPOINTS && name(1).to_string_lossy().starts_with("step-")
}

/// The run whose result, earlier result or checkpoint these `weights` are. Any other folder that a
/// user has put into a run may hold any model.
pub fn run_that_wrote(weights: &Path) -> Option<PathBuf> {
    let weights = weights.canonicalize().ok().filter(|weights| weights.is_dir())?;
    let name = weights.file_name()?.to_str()?;
    let usual_name = name.split_once(&format!(".{EARLIER}-")).map_or(name, |(usual, _)| usual);
    let run = weights.ancestors().nth(if is_in_checkpoint(&weights) { 3 } else { 1 })?;
    let is_run = run.join(CHECKPOINTS).is_dir() && run.join(CONFIG).is_file();
    (is_run && WEIGHT_FOLDERS.contains(&usual_name)).then(|| run.into())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn only_results_and_checkpoints_belong_to_the_run_around_them() {
        let folder = tempfile::tempdir().unwrap();
        let run = folder.path().canonicalize().unwrap();
        let owner_of = |name: &str| {
            fs::create_dir_all(run.join(name)).unwrap();
            run_that_wrote(&run.join(name))
        };
        assert_eq!(owner_of("model"), None);
        fs::write(run.join(CONFIG), "").unwrap();
        for own in ["checkpoints/step-00000002/adapter", "model", "adapter.earlier-2"] {
            assert_eq!(owner_of(own).as_ref(), Some(&run), "{own}");
        }
        for foreign in ["merged", "best", "exports/model"] {
            assert_eq!(owner_of(foreign), None, "{foreign}");
        }
    }
}
