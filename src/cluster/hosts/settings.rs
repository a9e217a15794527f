//! How hosts find each other.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::Args;
use motley_transport::Secret;
use serde::Serialize;

use super::addresses;
use crate::cluster::settings::{HOST_TIMEOUT, HOSTS, bytes, require};
use crate::error::{Error, Result};
use crate::{console, text_file};

/// A shorter secret could be found by trying them all.
const SAFE_SECRET_CHARS: usize = 16;

#[derive(Clone, Debug, Serialize, Args)]
#[serde(rename_all = "kebab-case")]
pub struct HostSettings {
    /// Wait for this many hosts, this one included. The others need the `ticket` in the run folder
    #[arg(long, value_name = "N", help_heading = HOSTS)]
    pub hosts: Option<usize>,
    /// Where other hosts reach this one, over UDP. By default port 7433 of every interface
    #[arg(long, value_name = "ADDR:PORT", value_parser = addresses::parse, help_heading = HOSTS)]
    pub listen: Option<SocketAddr>,
    /// Put these in the ticket instead of this host's own addresses, as for a forwarded port
    #[arg(long, value_name = "ADDR:PORT,..", value_delimiter = ',', help_heading = HOSTS)]
    pub advertise: Vec<String>,
    /// Holds the job's secret, instead of MOTLEY_SECRET. Only a launcher needs either
    #[arg(long, value_name = "FILE", help_heading = HOSTS)]
    pub secret_file: Option<PathBuf>,
}

#[derive(Clone, Debug, Args)]
pub struct JoinSettings {
    /// The job's ticket, or a file that holds it. By default MOTLEY_TICKET
    #[arg(value_name = "TICKET")]
    pub ticket: Vec<String>,
    /// Adapters as `motley devices` numbers them; a repeat adds a worker. By default every real GPU
    #[arg(long, value_name = "0,1", value_delimiter = ',')]
    pub devices: Vec<usize>,
    /// What each worker may take, such as 8GiB: one size, or one for each. By default the driver's
    #[arg(long, value_name = "SIZE,..", value_delimiter = ',', value_parser = bytes)]
    pub memory: Vec<u64>,
    /// Where other hosts reach this one, over UDP. By default port 7433 of every interface
    #[arg(long, value_name = "ADDR:PORT", value_parser = addresses::parse)]
    pub listen: Option<SocketAddr>,
    /// Tell other hosts these instead of this host's own addresses, as for a forwarded port
    #[arg(long, value_name = "ADDR:PORT,..", value_delimiter = ',')]
    pub advertise: Vec<String>,
    /// How long to try to reach the job. Once in it, the job's own setting holds
    #[arg(long, value_name = "SECONDS", default_value_t = 30.0)]
    pub host_timeout: f64,
    /// The disk space for pretrained weights, which spares the next job sending them; 0 keeps none
    #[arg(long, value_name = "SIZE", default_value = "20GiB", value_parser = bytes)]
    pub cache_size: u64,
}

impl JoinSettings {
    pub(super) fn check(&self) -> Result<()> {
        require("host-timeout", self.host_timeout, HOST_TIMEOUT)
    }
}

impl HostSettings {
    pub fn check(&self) -> Result<()> {
        require(
            "hosts",
            self.hosts,
            ("from 1 to 1024", |count: usize| (1..=1024).contains(&count)),
        )?;
        match self.advertise.is_empty() || self.invites() {
            true => Ok(()),
            false => Err(Error::input("--advertise needs --hosts")),
        }
    }

    /// Whether other hosts may join with a ticket.
    pub fn invites(&self) -> bool {
        self.hosts > Some(1) || self.listen.is_some()
    }

    /// The secret that the user gave, if any.
    pub(super) fn secret(&self) -> Result<Option<Secret>> {
        let phrase = match (&self.secret_file, std::env::var_os("MOTLEY_SECRET")) {
            (Some(file), _) => text_file::read(file)?,
            (None, Some(phrase)) if !phrase.is_empty() => phrase.to_string_lossy().into_owned(),
            (None, _) => return Ok(None),
        };
        let (phrase, better) = (phrase.trim(), "Make one with `openssl rand -hex 32`");
        match phrase.chars().count() {
            0 => return Err(Error::input(format!("the job's secret is blank. {better}"))),
            1..SAFE_SECRET_CHARS => console::warn(format_args!(
                "the job's secret is short enough to be guessed. {better}"
            )),
            _ => {}
        }
        Ok(Some(Secret::from_phrase(phrase)))
    }
}
