//! The proxy that Python would take to the hub. ureq's own choice prefers `ALL_PROXY`, and connects
//! directly if it cannot use that.

use ureq::{Proxy, ProxyProtocol};

use crate::error::{Error, Result};

/// Chooses the proxy for a hub at `scheme` and `host`. `variable` looks up an environment variable,
/// and returns None for an empty one.
pub fn choose(
    variable: impl Fn(&str) -> Option<String>,
    scheme: &str,
    host: &str,
) -> Result<Option<Proxy>> {
    let either_case = |name: &str| variable(name).or_else(|| variable(&name.to_uppercase()));
    let names = [format!("{scheme}_proxy"), "all_proxy".into()];
    let Some((name, address)) = names.iter().find_map(|name| Some((name, either_case(name)?)))
    else {
        return Ok(None);
    };
    let exceptions = either_case("no_proxy").unwrap_or_default().to_lowercase();
    let exceptions = exceptions.split([',', ' ']).filter(|exception| !exception.is_empty());
    let domains: Vec<_> = exceptions.map(|it| it.trim_start_matches(['*', '.'])).collect();
    let is_excepted = |domain: &&str| {
        let subdomain = host.strip_suffix(domain);
        domain.is_empty() || subdomain.is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
    };

    // The address is not quoted, as it may hold a password.
    let unusable = || {
        let name = name.to_uppercase();
        Error::input(format!(
            "{name} must name an HTTP proxy, such as http://proxy:3128; SOCKS is not supported"
        ))
    };
    let given = Proxy::new(&address).ok();
    let given =
        given.filter(|it| matches!(it.protocol(), ProxyProtocol::Http | ProxyProtocol::Https));
    let Some(given) = given else {
        return if domains.iter().any(is_excepted) { Ok(None) } else { Err(unusable()) };
    };
    let mut proxy = Proxy::builder(given.protocol()).host(given.host()).port(given.port());
    if let Some(username) = given.username() {
        proxy = proxy.username(username);
    }
    if let Some(password) = given.password() {
        proxy = proxy.password(password);
    }
    // The exceptions are checked for each request, because files come from other hosts than the
    // hub.
    for domain in domains {
        proxy = match domain {
            "" => proxy.no_proxy("*"),
            _ => proxy.no_proxy(domain).no_proxy(&format!(".{domain}")),
        };
    }
    proxy.build().map(Some).map_err(|_| unusable())
}

#[cfg(test)]
mod tests {
    use super::super::super::testing::assert_refused;
    use super::*;

    const SOCKS: (&str, &str) = ("all_proxy", "socks5://socks:1080");

    fn chosen(variables: &[(&str, &str)]) -> Result<Option<Proxy>> {
        let variable = |name: &str| Some(variables.iter().find(|pair| pair.0 == name)?.1.into());
        choose(variable, "https", "hub.example")
    }

    #[test]
    fn the_proxy_for_the_scheme_wins_and_one_that_cannot_be_used_is_never_bypassed() {
        let proxy =
            chosen(&[SOCKS, ("HTTPS_PROXY", "http://me:p%40ss@gate:3128")]).unwrap().unwrap();
        assert_eq!((proxy.host(), proxy.port(), proxy.password()), ("gate", 3128, Some("p@ss")));
        assert_refused(chosen(&[SOCKS]), "ALL_PROXY must name an HTTP proxy");
        assert_eq!(chosen(&[SOCKS, ("no_proxy", "a, example")]), Ok(None));
        assert_eq!(chosen(&[("http_proxy", "http://gate:3128")]), Ok(None));
    }

    #[test]
    fn exceptions_may_have_spaces_and_cover_subdomains() {
        let variables =
            [("https_proxy", "gate:3128"), ("NO_PROXY", "localhost, Hub.example , .lan")];
        let proxy = chosen(&variables).unwrap().unwrap();
        let is_direct = |host| proxy.is_no_proxy(&format!("https://{host}/").parse().unwrap());
        let hosts = ["hub.example", "files.hub.example", "mirror.lan", "github.example"];
        assert_eq!(hosts.map(is_direct), [true, true, true, false]);
    }
}
