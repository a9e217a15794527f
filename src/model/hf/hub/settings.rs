//! The environment variables of Python's `huggingface_hub`, with the same meanings.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use ureq::Proxy;
use ureq::http::Uri;

use crate::error::{Error, Result};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
/// The default is long enough for a mirror that fetches a file before it answers.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// Where the hub and the cache are. Not `Debug`, to keep the token out of logs.
#[derive(Clone)]
pub struct HubSettings {
    /// An HTTP address without a final slash.
    pub endpoint: String,
    /// The endpoint's host, for messages: the whole address may hold a password.
    pub host: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    pub offline: bool,
    /// Whether to fetch the weights. If not, only the config and the tokenizer are fetched.
    pub weights: bool,
    /// An error here is reported only when the network is needed.
    pub proxy: Result<Option<Proxy>>,
    /// How long the hub may stay silent.
    pub timeout: Duration,
    /// The pause after a first failure, which doubles with each further one.
    pub retry_pause: Duration,
}

impl HubSettings {
    pub fn from_environment() -> Result<Self> {
        Self::from_variables(|name| env::var(name).ok(), env::home_dir().as_deref())
    }

    pub fn from_variables(
        lookup: impl Fn(&str) -> Option<String>,
        home: Option<&Path>,
    ) -> Result<Self> {
        let variable = |name: &str| lookup(name).and_then(trimmed);
        let is_on = |name| {
            variable(name)
                .is_some_and(|v| matches!(&*v.to_lowercase(), "1" | "on" | "yes" | "true"))
        };
        let path = |name| {
            let path = PathBuf::from(variable(name)?);
            // Dockerfiles and .env files leave the tilde unexpanded.
            let expanded =
                path.strip_prefix("~").ok().zip(home).map(|(rest, home)| home.join(rest));
            Some(expanded.unwrap_or(path))
        };

        // ~/.cache on every platform, as in Python.
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(home?.join(".cache")));
        let hf_home = path("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let in_hf_home = |name| Some(hf_home.as_ref()?.join(name));
        let cache = path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE")).or(in_hf_home("hub"));
        let cache = cache.ok_or_else(|| {
            Error::input("there is no home folder to keep downloads in; set HF_HOME")
        })?;

        let token = variable("HF_TOKEN").or(variable("HUGGING_FACE_HUB_TOKEN")).or_else(|| {
            trimmed(fs::read_to_string(path("HF_TOKEN_PATH").or(in_hf_home("token"))?).ok()?)
        });
        let token = token.filter(|_| !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"));
        if token.as_ref().is_some_and(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(Error::input(
                "the Hugging Face token holds spaces or special characters; set HF_TOKEN to the \
                 token alone",
            ));
        }

        let endpoint = variable("HF_ENDPOINT").unwrap_or(DEFAULT_ENDPOINT.into());
        let host = host_of(&endpoint).ok_or_else(|| {
            Error::input(format!("HF_ENDPOINT must be an address such as {DEFAULT_ENDPOINT}"))
        })?;
        let timeout = match variable("HF_HUB_DOWNLOAD_TIMEOUT").map(|text| text.parse::<u32>()) {
            None => DEFAULT_TIMEOUT,
            Some(Ok(seconds @ 1..)) => Duration::from_secs(seconds.into()),
            Some(_) => {
                return Err(Error::input("HF_HUB_DOWNLOAD_TIMEOUT must be whole seconds, from 1"));
            }
        };
        let scheme = if endpoint.starts_with("https") { "https" } else { "http" };
        Ok(Self {
            proxy: super::proxy::choose(variable, scheme, &host),
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            host,
            cache,
            token,
            offline: is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE"),
            weights: true,
            timeout,
            retry_pause: Duration::from_secs(1),
        })
    }
}

fn trimmed(text: String) -> Option<String> {
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

fn host_of(endpoint: &str) -> Option<String> {
    let address: Uri = endpoint.parse().ok()?;
    matches!(address.scheme_str()?, "http" | "https").then_some(address.host()?.to_owned())
}

#[cfg(test)]
mod tests {
    use super::super::super::testing::{assert_refused, folder_with};
    use super::*;

    fn settings(variables: &[(&str, &str)], home: &Path) -> Result<HubSettings> {
        let lookup = |name: &str| Some(variables.iter().find(|pair| pair.0 == name)?.1.to_owned());
        HubSettings::from_variables(lookup, Some(home))
    }

    #[test]
    fn the_most_specific_variable_places_the_cache() {
        let home = folder_with(&[]);
        let all = [("XDG_CACHE_HOME", "~/x"), ("HF_HOME", "~/h"), ("HF_HUB_CACHE", "~/c")];
        let places = [".cache/huggingface/hub", "x/huggingface/hub", "h/hub", "c"];
        for (count, place) in places.into_iter().enumerate() {
            assert_eq!(
                settings(&all[..count], home.path()).unwrap().cache,
                home.path().join(place)
            );
        }
        assert_refused(HubSettings::from_variables(|_| None, None), "set HF_HOME");
    }

    #[test]
    fn the_token_comes_from_the_variable_and_else_from_the_login_file() {
        let home = folder_with(&[(".cache/huggingface/token", "from-file\r\n")]);
        let token = |value| settings(&[("HF_TOKEN", value)], home.path()).map(|found| found.token);
        assert_eq!(token("from-variable"), Ok(Some("from-variable".into())));
        assert_eq!(token(""), Ok(Some("from-file".into())));
        assert_refused(token("Bearer x"), "the token alone");
        let withheld =
            settings(&[("HF_TOKEN", "x"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")], home.path());
        assert_eq!(withheld.unwrap().token, None);
    }

    #[test]
    fn switches_and_addresses_are_read_as_python_reads_them() {
        let home = folder_with(&[]);
        let with = |name, value| settings(&[(name, value)], home.path());
        for (value, offline) in [("1", true), ("TRUE", true), ("0", false), ("", false)] {
            assert_eq!(with("HF_HUB_OFFLINE", value).unwrap().offline, offline);
        }
        let mirror = with("HF_ENDPOINT", "http://localhost:8080/hf/").unwrap();
        assert_eq!([mirror.endpoint, mirror.host], ["http://localhost:8080/hf", "localhost"]);
        assert_refused(with("HF_ENDPOINT", "localhost"), "HF_ENDPOINT");
        assert_eq!(with("HF_HUB_DOWNLOAD_TIMEOUT", "7").unwrap().timeout.as_secs(), 7);
        assert_refused(with("HF_HUB_DOWNLOAD_TIMEOUT", "0"), "HF_HUB_DOWNLOAD_TIMEOUT");
    }
}
