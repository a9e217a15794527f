//! How hosts find each other.

use std::net::SocketAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::limits::{self, require};
use super::spelling;
use crate::error::{Error, Result};
use crate::setting::{ADVERTISE, HOST_TIMEOUT, HOSTS};

/// How other hosts join a run. By default none can, unless a launcher has started them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
#[non_exhaustive]
pub struct HostSettings {
    /// Waits for this many hosts, this one included. The others need the run folder's `ticket`.
    pub hosts: Option<usize>,
    /// Where other hosts reach this one, over UDP. By default port 7433 of every interface.
    #[serde(deserialize_with = "spelling::listen_address")]
    pub listen: Option<SocketAddr>,
    /// The addresses for the ticket, instead of this host's own, as for a forwarded port.
    #[serde(deserialize_with = "spelling::names")]
    pub advertise: Vec<String>,
    /// Holds the job's secret, instead of `MOTLEY_SECRET`. Only a launcher needs either.
    pub secret_file: Option<PathBuf>,
}

impl HostSettings {
    pub(super) fn check(&self) -> Result<()> {
        if !self.advertise.is_empty() && !self.issues_ticket() {
            return Err(Error::input(format!("{ADVERTISE} needs {HOSTS}")));
        }
        Ok(())
    }

    /// Whether other hosts may join with a ticket.
    pub(crate) fn issues_ticket(&self) -> bool {
        self.hosts > Some(1) || self.listen.is_some()
    }
}

/// What this host lends to a run on another, and how it finds that run.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct JoinSettings {
    /// The run's ticket, its file, or the folder that holds it. If empty, `MOTLEY_TICKET` is read.
    pub ticket: String,
    /// Adapters as `motley devices` numbers them; a repeat adds a worker. By default every real GPU.
    pub devices: Vec<usize>,
    /// The bytes that each worker may take: one size, or one for each. By default the driver's figure.
    pub memory: Vec<u64>,
    /// Where other hosts reach this one, over UDP. By default port 7433 of every interface.
    pub listen: Option<SocketAddr>,
    /// What other hosts are told to dial, instead of this host's own addresses.
    pub advertise: Vec<String>,
    /// The seconds for which it tries to reach the run. Once it has joined, the run's setting holds.
    pub host_timeout: f64,
    /// The bytes of disk for pretrained weights, which spare the next run sending them.
    pub cache_size: u64,
    /// A folder for a copy of the run's newest checkpoint, from which the run can go on.
    pub keep_copy: Option<PathBuf>,
}

impl Default for JoinSettings {
    fn default() -> Self {
        Self {
            ticket: String::new(),
            devices: Vec::new(),
            memory: Vec::new(),
            listen: None,
            advertise: Vec::new(),
            host_timeout: 30.0,
            cache_size: 20 << 30,
            keep_copy: None,
        }
    }
}

impl JoinSettings {
    pub(crate) fn check(&self) -> Result<()> {
        require(HOST_TIMEOUT, self.host_timeout, limits::HOST_TIMEOUT)
    }
}
