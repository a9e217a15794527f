//! `motley join`.

use crate::cluster::{JoinSettings, join};
use crate::console;
use crate::error::Result;

pub fn run(settings: &JoinSettings) -> Result<()> {
    join(settings)?;
    console::note("The job needs this host no longer");
    Ok(())
}
