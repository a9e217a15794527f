//! The folder that a run writes to. Nothing in one is ever overwritten.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::report::Metrics;

pub const METRICS: &str = "metrics.jsonl";
pub const CONFIG: &str = "config.toml";
pub const PLAN: &str = "plan.json";
pub const TRACE: &str = "trace.json";
pub const MODEL: &str = "model";

/// `wanted` if a run may go there, or else the first free `runs/NAME-N`. Nothing is made yet, so
/// bad input leaves nothing behind.
pub fn choose(wanted: Option<&Path>, model: &str) -> Result<PathBuf> {
    let Some(folder) = wanted else {
        let name = Path::new(model).file_name().unwrap_or("run".as_ref()).to_string_lossy();
        let mut numbered = (1..).map(|number| Path::new("runs").join(format!("{name}-{number}")));
        return Ok(numbered.find(|folder| !is_taken(folder)).expect("a free number"));
    };
    if let Some(file) = folder.ancestors().find(|path| path.exists()).filter(|path| !path.is_dir())
    {
        return Err(Error::input(format!(
            "--out needs a folder, and {} is a file",
            file.display()
        )));
    }
    match [METRICS, CONFIG, PLAN, TRACE, MODEL]
        .into_iter()
        .find(|name| is_taken(&folder.join(name)))
    {
        Some(name) => Err(taken(folder, name)),
        None => Ok(folder.into()),
    }
}

/// Makes the folder and claims it.
pub fn claim(folder: &Path, files: &[(&str, String)]) -> Result<Metrics> {
    let metrics =
        std::fs::create_dir_all(folder).and_then(|()| Metrics::create(&folder.join(METRICS)));
    let metrics = metrics.map_err(|cause| match cause.kind() {
        ErrorKind::AlreadyExists => taken(folder, METRICS),
        _ => Error::input(format!(
            "cannot write to {}: {cause}. Choose another --out",
            folder.display()
        )),
    })?;
    for (name, text) in files {
        let path = folder.join(name);
        let written = File::create_new(&path).and_then(|mut file| file.write_all(text.as_bytes()));
        written.map_err(|cause| Error::writing(&path, cause))?;
    }
    Ok(metrics)
}

/// A dangling link counts too.
fn is_taken(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

fn taken(folder: &Path, name: &str) -> Error {
    Error::input(format!(
        "{} already holds {name}, and a run never overwrites anything. Choose another --out",
        folder.display()
    ))
}
