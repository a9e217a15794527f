//! Where a job's pipeline schedule comes from.

use std::path::Path;

use serde::{Serialize, Serializer};

use crate::error::Result;
use crate::schedule::{Schedule, ScheduleChoice};
use crate::text_file;

/// Where a pipeline's schedule comes from. Make one with `into`, as in `"zb-v".into()`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ScheduleSource {
    /// A kind as `--schedule` takes it, or the path of a file in PyTorch's format.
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

impl Serialize for ScheduleSource {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Named(name) => name.serialize(serializer),
            Self::Own(schedule) => schedule.serialize(serializer),
        }
    }
}
