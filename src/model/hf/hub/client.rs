//! The hub's HTTP interface. A failure that may pass has the kind `Fault`, and is retried. Any
//! other has the kind `Input`.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, ResponseExt};

use super::super::files::is_named_template;
use super::super::names::NAMED_TEMPLATES;
use super::name::{HubName, is_commit, is_hash};
use super::settings::HubSettings;
use crate::error::{Error, Result};

/// This is short, because a user without a network waits this long for the cached copy.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// The hub's rate limits are for five minutes at a time.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const MAX_PAGES: usize = 100;

/// The top-level files of one commit, and its named chat templates.
pub struct Listing {
    pub commit: String,
    pub files: BTreeMap<String, RemoteFile>,
}

#[derive(Serialize, Deserialize)]
pub struct RemoteFile {
    #[serde(rename = "type", default)]
    kind: String,
    #[serde(rename = "path")]
    pub name: String,
    #[serde(default)]
    pub size: u64,
    oid: String,
    lfs: Option<LargeFile>,
}

impl RemoteFile {
    pub fn is_folder(&self) -> bool {
        self.kind == "directory"
    }
}

#[derive(Serialize, Deserialize)]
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

/// Asks the hub about one model or data set.
pub struct HubClient<'a> {
    pub settings: &'a HubSettings,
    pub name: &'a HubName,
    agent: Agent,
    /// How long the hub's last refusal asked us to wait before the next request.
    asked_pause: Cell<Duration>,
}

impl<'a> HubClient<'a> {
    pub fn new(settings: &'a HubSettings, name: &'a HubName) -> Self {
        // rustls objects that ring has no post-quantum key exchange; aws-lc is a far heavier build.
        #[allow(deprecated)]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .proxy(settings.proxy.clone().unwrap_or_default())
            .user_agent(concat!("motley/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // A redirect within the hub needs the token; one to a file store must not see it.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            // The timeout applies to each read, since a large file on a slow line has no sensible
            // total.
            .timeout_per_read(Some(settings.timeout))
            .timeout_per_write(Some(settings.timeout));
        Self { settings, name, agent: config.build().into(), asked_pause: Cell::default() }
    }

    /// Lists the model's files. The revision is first resolved to a commit, so that a push
    /// meanwhile cannot mix two versions.
    pub fn list(&self) -> Result<Listing> {
        let api = self.api();
        let commit = self.commit_of(&self.name.revision)?;
        let mut files = self.list_folder(format!("{api}/tree/{commit}"))?;
        if files.remove(NAMED_TEMPLATES).is_some() {
            files.extend(self.list_folder(format!("{api}/tree/{commit}/{NAMED_TEMPLATES}"))?);
        }
        files.retain(|name, _| match name.strip_prefix(NAMED_TEMPLATES) {
            Some(rest) => rest.strip_prefix('/').is_some_and(is_named_template),
            None => true,
        });
        Ok(Listing { commit, files })
    }

    /// The commit that a branch or a tag stands for now.
    pub fn commit_of(&self, revision: &str) -> Result<String> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        let escaped = utf8_percent_encode(revision, ESCAPED);
        let Revision { sha } =
            self.json(self.get(&format!("{}/revision/{escaped}", self.api()), 0)?)?;
        if is_commit(&sha) { Ok(sha) } else { Err(self.not_a_hub("it names no commit")) }
    }

    fn api(&self) -> String {
        format!("{}/api/{}/{}", self.settings.endpoint, self.name.kind.plural(), self.name.id)
    }

    /// The files of a commit in all of its folders.
    pub fn list_all(&self, commit: &str) -> Result<BTreeMap<String, RemoteFile>> {
        self.list_folder(format!("{}/tree/{commit}?recursive=true", self.api()))
    }

    fn list_folder(&self, mut url: String) -> Result<BTreeMap<String, RemoteFile>> {
        let mut files = BTreeMap::new();
        for _ in 0..MAX_PAGES {
            let response = self.get(&url, 0)?;
            let next = header(&response, "Link").and_then(next_page).map(String::from);
            let page: Vec<RemoteFile> = self.json(response)?;
            files.extend(page.into_iter().map(|file| (file.name.clone(), file)));
            // Only the link's query is used, because a mirror passes on links that point to the
            // real hub.
            let Some((_, query)) = next.as_deref().and_then(|next| next.split_once('?')) else {
                return Ok(files);
            };
            url = format!("{}?{query}", url.split_once('?').map_or(&*url, |(path, _)| path));
        }
        Err(self.not_a_hub("its list of files never ends"))
    }

    pub fn take_asked_pause(&self) -> Duration {
        self.asked_pause.take()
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
        let parts: Vec<_> =
            file.split('/').map(|part| utf8_percent_encode(part, ESCAPED).to_string()).collect();
        let endpoint = &self.settings.endpoint;
        let id = format!("{}{}", self.name.kind.prefix(), self.name.id);
        let response =
            self.get(&format!("{endpoint}/{id}/resolve/{commit}/{}", parts.join("/")), from)?;
        let start = if response.status() == StatusCode::PARTIAL_CONTENT { from } else { 0 };
        Ok((response.into_body().into_reader(), start))
    }

    pub fn unreachable(&self, cause: impl Display) -> Error {
        Error::fault(format!(
            "the connection to {} failed ({cause}); check the network, HTTPS_PROXY and HF_ENDPOINT",
            self.settings.host
        ))
    }

    fn json<T: DeserializeOwned>(&self, mut response: Response<Body>) -> Result<T> {
        let body = response.body_mut().read_to_vec();
        let body = body.map_err(|cause| self.unreachable(cause))?;
        serde_json::from_slice(&body).map_err(|cause| self.not_a_hub(cause))
    }

    fn get(&self, url: &str, from: u64) -> Result<Response<Body>> {
        self.settings.proxy.clone()?;
        let mut request = self.agent.get(url);
        // Compression is refused, because sizes and ranges count the stored bytes.
        request = request.header("Accept-Encoding", "identity");
        if let Some(token) = &self.settings.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if from > 0 {
            request = request.header("Range", format!("bytes={from}-"));
        }
        let response = request.call().map_err(|cause| self.unreachable(cause))?;
        if response.status().is_success() {
            return Ok(response);
        }
        self.asked_pause.set(asked_pause(&response).unwrap_or_default().min(LONGEST_PAUSE));
        Err(self.refusal(&response))
    }

    fn refusal(&self, response: &Response<Body>) -> Error {
        let host = &self.settings.host;
        let id = &self.name.id;
        let status = response.status();
        let code = header(response, "X-Error-Code");
        let responder = response.get_uri();
        let is_of_api = responder.path().contains(&format!("/api/{}/", self.name.kind.plural()));
        match (code, status.as_u16()) {
            (Some("GatedRepo"), _) => self.gated(),
            (Some("RevisionNotFound"), _) => Error::input(format!(
                "{id} has no branch, tag or commit named {}",
                self.name.revision
            )),
            // The model exists, and its link to the file has run out or is blocked on the way.
            (None, 401 | 403 | 404) if !is_of_api => Error::fault(format!(
                "the file store {} answers {status}; check that your network or proxy allows it",
                responder.host().unwrap_or(host)
            )),
            // Without access, a private model looks the same as a missing one.
            (_, 401 | 403 | 404) => Error::input(format!(
                "{host} offers no {} {} ({status}); check the spelling; if it is private, {}",
                self.name.kind.noun(),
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
            "{id} is gated: ask for access at https://huggingface.co/{}{id}, then {}",
            self.name.kind.prefix(),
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

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Reads how long to wait from `Retry-After: 30`, or from `RateLimit: "api";r=0;t=30`.
fn asked_pause(response: &Response<Body>) -> Option<Duration> {
    let limit = || {
        let is_limited = response.status() == StatusCode::TOO_MANY_REQUESTS;
        let mut parts = header(response, "RateLimit").filter(|_| is_limited)?.split(';');
        parts.find_map(|part| part.trim().strip_prefix("t="))
    };
    header(response, "Retry-After").or_else(limit)?.trim().parse().ok().map(Duration::from_secs)
}

/// Reads the next page's address from a header such as `<https://…>; rel="next", <https://…>;
/// rel="last"`.
fn next_page(links: &str) -> Option<&str> {
    links.split('<').find_map(|link| {
        let (url, parameters) = link.split_once('>')?;
        parameters.replace('"', "").contains("rel=next").then_some(url)
    })
}
