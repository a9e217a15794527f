//! The hub's HTTP interface. A failure that may pass is a fault; any other is an input error.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::name::{HubName, is_commit, is_hash};
use super::settings::Settings;
use crate::error::{Error, Result};

/// Short, because a user without a network waits this long for the cached copy.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// The top-level files of one commit.
pub struct Listing {
    pub commit: String,
    pub files: BTreeMap<String, RemoteFile>,
}

#[derive(Deserialize)]
pub struct RemoteFile {
    #[serde(rename = "path")]
    pub name: String,
    #[serde(default)]
    pub size: u64,
    oid: String,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    oid: String,
}

/// The hash of a file, in hexadecimal, which also names its blob.
#[derive(Clone, Copy)]
pub enum Checksum<'a> {
    Sha256(&'a str),
    GitBlob(&'a str),
}

impl<'a> Checksum<'a> {
    pub fn hex(self) -> &'a str {
        let (Self::Sha256(hex) | Self::GitBlob(hex)) = self;
        hex
    }
}

/// Asks the hub about one model.
pub struct Client<'a> {
    pub settings: &'a Settings,
    pub name: &'a HubName,
    agent: Agent,
}

impl<'a> Client<'a> {
    pub fn new(settings: &'a Settings, name: &'a HubName) -> Self {
        // rustls objects that ring has no post-quantum key exchange; aws-lc is a far heavier build.
        #[allow(deprecated)]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .proxy(settings.proxy.clone())
            .user_agent(concat!("motley/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // A redirect within the hub needs the token; one to a file store must not see it.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            // For each read, since a large file on a slow line has no sensible total.
            .timeout_per_read(Some(settings.timeout))
            .timeout_per_write(Some(settings.timeout));
        Self { settings, name, agent: config.build().into() }
    }

    /// Pins the revision to a commit, so that a push meanwhile cannot mix two versions.
    pub fn list(&self) -> Result<Listing> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        let api = format!("api/models/{}", self.name.id);
        let revision = utf8_percent_encode(&self.name.revision, ESCAPED);
        let Revision { sha: commit } = self.json(&format!("{api}/revision/{revision}"))?;
        if !is_commit(&commit) {
            return Err(self.not_a_hub("it names no commit"));
        }
        let files: Vec<RemoteFile> = self.json(&format!("{api}/tree/{commit}"))?;
        let files = files.into_iter().map(|file| (file.name.clone(), file)).collect();
        Ok(Listing { commit, files })
    }

    pub fn checksum<'f>(&self, file: &'f RemoteFile) -> Result<Checksum<'f>> {
        match &file.lfs {
            Some(large) if is_hash(&large.oid, 64) => Ok(Checksum::Sha256(&large.oid)),
            // The hub masks the hashes of a gated model's large files.
            Some(large) if large.oid.starts_with('*') => Err(self.gated()),
            None if is_hash(&file.oid, 40) => Ok(Checksum::GitBlob(&file.oid)),
            _ => Err(self.not_a_hub(format!("it gives no hash for {}", file.name))),
        }
    }

    /// A file's bytes, and where they start: at `from`, or at 0 if the server cannot skip.
    pub fn open(&self, commit: &str, file: &str, from: u64) -> Result<(impl Read + use<>, u64)> {
        let file = utf8_percent_encode(file, ESCAPED);
        let response = self.get(&format!("{}/resolve/{commit}/{file}", self.name.id), from)?;
        let start = if response.status() == StatusCode::PARTIAL_CONTENT { from } else { 0 };
        Ok((response.into_body().into_reader(), start))
    }

    pub fn unreachable(&self, cause: impl Display) -> Error {
        Error::fault(format!(
            "the connection to {} failed ({cause}); check the network, HTTPS_PROXY and HF_ENDPOINT",
            self.settings.host
        ))
    }

    fn json<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        let body = self.get(path, 0)?.body_mut().read_to_vec();
        let body = body.map_err(|cause| self.unreachable(cause))?;
        serde_json::from_slice(&body).map_err(|cause| self.not_a_hub(cause))
    }

    fn get(&self, path: &str, from: u64) -> Result<Response<Body>> {
        let mut request = self.agent.get(format!("{}/{path}", self.settings.endpoint));
        // Sizes and ranges count the stored bytes.
        request = request.header("Accept-Encoding", "identity");
        if let Some(token) = &self.settings.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if from > 0 {
            request = request.header("Range", format!("bytes={from}-"));
        }
        let response = request.call().map_err(|cause| self.unreachable(cause))?;
        if response.status().is_success() { Ok(response) } else { Err(self.refusal(&response)) }
    }

    fn refusal(&self, response: &Response<Body>) -> Error {
        let (host, id, status) = (&self.settings.host, &self.name.id, response.status());
        let code = response.headers().get("X-Error-Code").and_then(|code| code.to_str().ok());
        match (code, status.as_u16()) {
            (Some("GatedRepo"), _) => self.gated(),
            (Some("RevisionNotFound"), _) => Error::input(format!(
                "{id} has no branch, tag or commit named {}",
                self.name.revision
            )),
            // To strangers the hub does not tell a private model from a missing one.
            (_, 401 | 403 | 404) => Error::input(format!(
                "{host} offers no model {} ({status}); check the spelling; if it is private, {}",
                self.name,
                self.how_to_log_in()
            )),
            (_, 408 | 429 | 500..) => Error::fault(format!("{host} answers {status}; try later")),
            _ => self.not_a_hub(status),
        }
    }

    fn gated(&self) -> Error {
        let id = &self.name.id;
        Error::input(format!(
            "{id} is gated: ask for access at https://huggingface.co/{id}, then {}",
            self.how_to_log_in()
        ))
    }

    fn how_to_log_in(&self) -> &'static str {
        match self.settings.token {
            None => "set HF_TOKEN to a token from https://huggingface.co/settings/tokens",
            Some(_) => {
                "check that your token (HF_TOKEN or `hf auth login`) is valid and may read it"
            }
        }
    }

    fn not_a_hub(&self, cause: impl Display) -> Error {
        Error::input(format!(
            "{} does not answer as the hub does ({cause}); check HF_ENDPOINT and HTTPS_PROXY",
            self.settings.host
        ))
    }
}
