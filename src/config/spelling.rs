//! Values as people type them, whether after a flag or in a config file.

use std::fmt::Display;
use std::net::{Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::str::FromStr;

use bytesize::ByteSize;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use toml::Value;

pub fn parse_size(text: &str) -> Result<u64, &'static str> {
    text.parse().map(|size: ByteSize| size.0).map_err(|_| "expected a size such as 8GiB")
}

/// An address to listen on. A port alone means every interface.
pub fn parse_listen_address(text: &str) -> Result<SocketAddr, &'static str> {
    if let Ok(port) = text.trim_start_matches(':').parse() {
        return Ok(SocketAddr::new(Ipv6Addr::UNSPECIFIED.into(), port));
    }
    let found = text.to_socket_addrs().ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
    found.ok_or("expected an address and a port, such as 10.0.0.2:7433 or [::1]:7433")
}

/// A TOML value as one would type it after a flag. A count written as `1e3` is a float to TOML.
pub(super) fn as_text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Float(number) => number.to_string(),
        other => other.to_string(),
    }
}

/// The items of a list as text. A single value counts as a list of one.
pub(super) fn items_as_text(value: &Value) -> Vec<String> {
    match value {
        Value::Array(items) => items.iter().map(as_text).collect(),
        single => vec![as_text(single)],
    }
}

fn parse_one<'de, D: Deserializer<'de>, T, E: Display>(
    from: D,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<T, D::Error> {
    parse(&as_text(&Value::deserialize(from)?)).map_err(D::Error::custom)
}

fn parse_list<'de, D: Deserializer<'de>, T, E: Display>(
    from: D,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<Vec<T>, D::Error> {
    let items = items_as_text(&Value::deserialize(from)?);
    let parts = items.iter().flat_map(|item| item.split(','));
    parts.map(|part| parse(part).map_err(D::Error::custom)).collect()
}

// The functions below are for `#[serde(deserialize_with)]`.

pub(super) fn parsed<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
    from: D,
) -> Result<T, D::Error> {
    parse_one(from, str::parse)
}

pub(super) fn size<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
    parse_one(from, parse_size)
}

pub(super) fn sizes<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<u64>, D::Error> {
    parse_list(from, parse_size)
}

pub(super) fn listen_address<'de, D: Deserializer<'de>>(
    from: D,
) -> Result<Option<SocketAddr>, D::Error> {
    parse_one(from, parse_listen_address).map(Some)
}

pub(super) fn names<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    parse_list(from, str::parse)
}

pub(super) fn indices<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<usize>, D::Error> {
    parse_list(from, |text| text.parse().map_err(|_| "expected whole numbers from 0"))
}

pub(super) fn numbers<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<f64>, D::Error> {
    parse_list(from, |text| text.parse().map_err(|_| "expected numbers"))
}

/// One path or a list of them. A comma is part of a name.
pub(super) fn paths<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<PathBuf>, D::Error> {
    Ok(items_as_text(&Value::deserialize(from)?).into_iter().map(PathBuf::from).collect())
}
