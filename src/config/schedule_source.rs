//! Where a job's pipeline schedule comes from.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::schedule::{Schedule, ScheduleChoice};
use crate::text_file;

/// Where a pipeline's schedule comes from. Make one with `into`, as in `"zb-v".into()`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected the name of a schedule or of its file")]
#[non_exhaustive]
pub enum ScheduleSource {
    /// The name of a kind, such as `zb-v`, or the path of a file in PyTorch's format.
    Named(String),
    /// One of your own. It fixes a replica's devices, its stages and its most microbatches.
    Own(Schedule),
}

impl ScheduleSource {
    pub(crate) fn resolve(&self) -> Result<ScheduleChoice> {
        let name = match self {
            Self::Own(own) => return Ok(ScheduleChoice::Given("the schedule".into(), own.clone())),
            Self::Named(name) => name,
        };
        let file = Path::new(name);
        match name.parse() {
            Ok(kind) => Ok(ScheduleChoice::Kind(kind)),
            Err(unknown) if file.extension().is_none() && !file.is_file() => Err(unknown),
            Err(_) => Schedule::from_csv(&text_file::read(file)?)
                .map(|schedule| ScheduleChoice::Given(name.clone(), schedule))
                .map_err(|error| error.within(name)),
        }
    }
}

impl From<&str> for ScheduleSource {
    fn from(name: &str) -> Self {
        Self::Named(name.into())
    }
}

impl From<Schedule> for ScheduleSource {
    fn from(schedule: Schedule) -> Self {
        Self::Own(schedule)
    }
}
