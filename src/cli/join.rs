//! `motley join`.

use crate::cluster::{JoinSettings, join};
use crate::error::Result;
use crate::report;

pub fn run(settings: &JoinSettings) -> Result<()> {
    join(settings)?;
    report::note("The job needs this host no longer");
    Ok(())
}
