//! The stored settings of a run, as another host needs them to take that run over.

use std::net::{Ipv6Addr, SocketAddr};

use toml::{Table, Value};

use super::hosts::JoinSettings;
use crate::error::{Error, Result};
use crate::schedule::Kind;
use crate::text_file;

impl JoinSettings {
    /// Takes the text of the coordinator's stored settings, and puts this host in its place. It
    /// works on the keys, since the files and names in there may mean nothing on this host.
    pub(crate) fn take_over_stored(&self, stored: &str) -> Result<String> {
        let mut table: Table = text_file::parse_toml(stored)?;
        let listened = table.get("listen").and_then(|address| address.as_str()?.parse().ok());
        // A run that was kept to one machine stays so.
        let on_this_host = |address: SocketAddr| match address.ip().is_loopback() {
            true => address,
            false => SocketAddr::new(Ipv6Addr::UNSPECIFIED.into(), address.port()),
        };
        let mut own = vec![
            ("devices", Value::try_from(&self.devices)),
            ("memory", Value::try_from(&self.memory)),
            ("advertise", Value::try_from(&self.advertise)),
        ];
        let listen = self.listen.or(listened.map(on_this_host));
        own.extend(listen.map(|address| ("listen", Value::try_from(address))));
        for (key, value) in own {
            let unfit = |cause| Error::input(format!("`{key}` cannot be stored: {cause}"));
            table.insert(key.into(), value.map_err(unfit)?);
        }
        // The run gets a new secret, and a plan for its new hosts.
        table.remove("secret-file");
        table.remove("plan");
        // A schedule's file is on the other host, and fixes a number of devices.
        let schedule = table.get("schedule").and_then(Value::as_str);
        if schedule.is_some_and(|name| name.parse::<Kind>().is_err()) {
            table.remove("schedule");
        }
        Ok(table.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::RunSettings;

    fn taken_over(stored: &str, host: &JoinSettings) -> RunSettings {
        toml::from_str(&host.take_over_stored(stored).unwrap()).unwrap()
    }

    #[test]
    fn the_job_stays_and_all_that_describes_the_coordinator_is_replaced() {
        let stored = "seed = 7\nhosts = 3\ndevices = [2, 3]\nmemory = [1024]\nplan = 'plan.json'\n\
            schedule = 'mine.csv'\n\
            listen = '192.0.2.1:9000'\nadvertise = ['192.0.2.9:1']\nsecret-file = 'secret'";
        let host = JoinSettings { devices: vec![1], ..JoinSettings::default() };
        let expected = "seed = 7\nhosts = 3\ndevices = [1]\nlisten = '[::]:9000'";
        assert_eq!(taken_over(stored, &host), toml::from_str(expected).unwrap());

        let loopback = taken_over("listen = '127.0.0.1:0'", &host).cluster.listen;
        assert_eq!(loopback, "127.0.0.1:0".parse().ok());
        let host = JoinSettings { listen: "192.0.2.2:5".parse().ok(), ..host };
        assert_eq!(taken_over(stored, &host).cluster.listen, host.listen);
    }
}
