//! Tasks that torchrun, mpirun or srun has started. Rank 0 coordinates, and the others are guests.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use motley_transport::{Secret, Ticket};

use super::addresses::{self, EVERY_INTERFACE, LOOPBACK, USUAL_PORT};
use super::guest::Visit;
use super::{Door, HostSettings, Offer};
use crate::cluster::JobSettings;
use crate::error::{Error, Result};

/// The variables of a launcher: its mark, the rank, the tasks, and both again for this machine.
/// The inner ones come first, since torchrun and mpirun often run under srun.
const LAUNCHERS: [[&str; 5]; 4] = [
    ["WORLD_SIZE", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"],
    [
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ],
    ["MPI_LOCALNRANKS", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
    // A batch script has a rank and tasks too, but only srun makes a step.
    [
        "SLURM_STEP_NUM_TASKS",
        "SLURM_PROCID",
        "SLURM_STEP_NUM_TASKS",
        "SLURM_LOCALID",
        "SLURM_STEP_TASKS_PER_NODE",
    ],
];

#[derive(Debug, PartialEq)]
pub struct Launch {
    pub rank: usize,
    tasks: usize,
    local_rank: usize,
    /// Where rank 0 is. None if all tasks are on this machine.
    first_host: Option<String>,
    port: u16,
}

impl Launch {
    /// None unless a launcher has started more than one task.
    pub fn detect(settings: &HostSettings) -> Result<Option<Self>> {
        Self::from(settings, |name| std::env::var(name).ok().filter(|value| !value.is_empty()))
    }

    fn from(
        settings: &HostSettings,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>> {
        let is_present =
            |names: &&[&str; 5]| names[..3].iter().all(|name| variable(name).is_some());
        let Some(&[_, rank_name, tasks_name, local_rank, local_tasks]) =
            LAUNCHERS.iter().find(is_present)
        else {
            return Ok(None);
        };
        let number = |name: &str| {
            let bad = |text: &str| Error::input(format!("{name} must be a number, not `{text}`"));
            variable(name).map(|text| text.trim().parse().map_err(|_| bad(&text))).transpose()
        };
        let (rank, tasks): (usize, usize) =
            (number(rank_name)?.unwrap_or(0), number(tasks_name)?.unwrap_or(0));
        if rank >= tasks {
            return Err(Error::input(format!(
                "{rank_name} is {rank}, but {tasks_name} is {tasks}"
            )));
        }
        if tasks == 1 {
            return Ok(None);
        }
        if let Some(hosts) = settings.hosts.filter(|&hosts| hosts != tasks) {
            return Err(Error::input(format!(
                "--hosts is {hosts}, but a launcher has started {tasks} tasks ({tasks_name}). Leave out --hosts"
            )));
        }

        let port = match (settings.listen, number("MASTER_PORT")?) {
            (Some(listen), _) => listen.port().into(),
            (None, port) => port.unwrap_or(USUAL_PORT.into()),
        };
        let port = u16::try_from(port).ok().filter(|&port| port > 0).ok_or_else(|| {
            Error::input(format!(
                "the other tasks cannot find rank 0 at port {port}. Give one from 1 to 65535"
            ))
        })?;
        let listened = settings.listen.map(|at| at.ip()).filter(|ip| !ip.is_unspecified());
        let named = variable("MASTER_ADDR").or_else(|| {
            variable("SLURM_STEP_NODELIST").or(variable("SLURM_JOB_NODELIST")).map(first_node)
        });
        let is_loopback = |host: &str| {
            host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
        };
        let first_host = match (listened, named) {
            (Some(ip), _) => Some(ip.to_string()),
            _ if variable(local_tasks) == variable(tasks_name) => None,
            (None, Some(host)) => Some(host).filter(|host| !is_loopback(host)),
            (None, None) => {
                return Err(Error::input(
                    "the tasks cannot find rank 0. Set MASTER_ADDR to its host, as with `mpirun -x MASTER_ADDR=node1`",
                ));
            }
        };
        let local_rank = number(local_rank)?.unwrap_or(0);
        Ok(Some(Self { rank, tasks, local_rank, first_host, port }))
    }

    /// For rank 0.
    pub fn open_door(&self, settings: &JobSettings) -> Result<Arc<Door>> {
        // Its own name often leads to loopback here, so that is never what it listens on.
        let ip = if self.first_host.is_some() { EVERY_INTERFACE } else { LOOPBACK };
        let address = settings.hosts.listen.unwrap_or(SocketAddr::new(ip, self.port));
        let node = addresses::bind(address, &secret(settings)?).map_err(|error| {
            Error::input(format!("{error}. Choose another port with MASTER_PORT or --listen"))
        })?;
        Ok(Door::open(node, &settings.training, self.tasks))
    }

    /// For the other ranks.
    pub fn serve(&self, settings: &JobSettings) -> Result<()> {
        let (training, secret) = (&settings.training, secret(settings)?);
        let (offer, patience) = (
            Offer::own(&training.devices, &training.memory)?,
            Duration::from_secs(training.stall_timeout),
        );
        let coordinator = self.find_first(patience)?;
        // Rank 0's port stays free on its machine, even if no variable gives a local rank.
        let is_beside = coordinator.iter().any(|first| addresses::is_own(first.ip()));
        let port = usize::from(self.port) + self.local_rank.max(is_beside.into());
        let port = u16::try_from(port).unwrap_or(0);
        let listen = match (&self.first_host, settings.hosts.listen) {
            (Some(_), None) => SocketAddr::new(EVERY_INTERFACE, port),
            _ => addresses::for_guest(&coordinator, port),
        };
        let node = addresses::bind_near(listen, &secret)?;
        // Home folders on clusters are small, and their networks fast, so no weights are kept.
        let (ticket, addresses) =
            (Ticket::new(secret, coordinator), addresses::advertised(&[], &node)?);
        Visit { node, addresses, ticket, offer, rank: Some(self.rank), cache_bytes: 0 }
            .pay(patience)
    }

    /// A pod gets its name some time after it starts.
    fn find_first(&self, patience: Duration) -> Result<Vec<SocketAddr>> {
        let (host, start) =
            (self.first_host.clone().unwrap_or(LOOPBACK.to_string()), Instant::now());
        if let Ok(ip) = host.trim_matches(['[', ']']).parse() {
            return Ok(vec![SocketAddr::new(ip, self.port)]);
        }
        let mut is_told = false;
        loop {
            match addresses::resolve(&format!("{host}:{}", self.port)) {
                Err(error) if start.elapsed() >= patience => {
                    return Err(Error::fault(error.to_string()));
                }
                Err(error) if !std::mem::replace(&mut is_told, true) => {
                    crate::console::warn(format_args!("{error}. Trying again"));
                }
                Err(_) => std::thread::sleep(Duration::from_secs(1)),
                found => return found,
            }
        }
    }
}

fn secret(settings: &JobSettings) -> Result<Secret> {
    settings.hosts.secret()?.ok_or_else(|| {
        Error::input(
            "tasks under a launcher need a secret. Give all of them the same, as with \
             `export MOTLEY_SECRET=$(openssl rand -hex 32)`, or name a file with --secret-file",
        )
    })
}

/// Of one of SLURM's lists, such as `gpu[03-07,09],big1`.
fn first_node(list: String) -> String {
    let (mut name, mut rest) = (String::new(), list.as_str());
    loop {
        let end = rest.find(['[', ',']).unwrap_or(rest.len());
        name += &rest[..end];
        let Some((range, after)) =
            rest[end..].strip_prefix('[').and_then(|rest| rest.split_once(']'))
        else {
            return name;
        };
        name.extend(range.chars().take_while(char::is_ascii_digit));
        rest = after;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn detect(variables: &str) -> Result<Option<Launch>> {
        let settings =
            HostSettings { hosts: None, listen: None, advertise: Vec::new(), secret_file: None };
        let pairs = || variables.split_whitespace().filter_map(|pair| pair.split_once('='));
        Launch::from(&settings, |name| {
            pairs().find(|pair| pair.0 == name).map(|pair| pair.1.into())
        })
    }

    fn launch(
        rank: usize,
        local_rank: usize,
        host: Option<&str>,
        port: u16,
    ) -> Result<Option<Launch>> {
        Ok(Some(Launch { rank, tasks: 4, local_rank, first_host: host.map(String::from), port }))
    }

    const SRUN: &str = "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 SLURM_LOCALID=1 \
        SLURM_STEP_TASKS_PER_NODE=2(x2) SLURM_STEP_NODELIST=gpu[03-04]";

    #[test]
    fn each_launcher_is_understood_and_the_innermost_wins() {
        assert_eq!(detect(SRUN), launch(3, 1, Some("gpu03"), 7433));
        let torchrun =
            "RANK=2 WORLD_SIZE=4 LOCAL_RANK=0 LOCAL_WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=29500";
        assert_eq!(detect(&format!("{SRUN} {torchrun}")), launch(2, 0, Some("a"), 29500));
        let mpich = "PMI_RANK=1 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2";
        assert_eq!(detect(&format!("{SRUN} {mpich}")), launch(1, 1, Some("gpu03"), 7433));
        let local = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=4";
        assert_eq!(detect(local), launch(1, 0, None, 7433));
        assert_eq!(detect("RANK=1 WORLD_SIZE=4 MASTER_ADDR=localhost"), launch(1, 0, None, 7433));
    }

    #[test]
    fn one_task_or_a_batch_script_is_an_ordinary_run() {
        for variables in
            ["", "RANK=0 WORLD_SIZE=1", "SLURM_PROCID=0 SLURM_NTASKS=4", "WORLD_SIZE=4"]
        {
            assert_eq!(detect(variables), Ok(None));
        }
    }

    #[test]
    fn bad_variables_are_named() {
        for (variables, cause) in [
            ("RANK=4 WORLD_SIZE=4", "RANK is 4, but WORLD_SIZE is 4"),
            ("RANK=x WORLD_SIZE=4", "RANK must be a number"),
            ("RANK=1 WORLD_SIZE=4", "Set MASTER_ADDR"),
            ("RANK=1 WORLD_SIZE=4 MASTER_ADDR=a MASTER_PORT=70000", "port 70000"),
        ] {
            assert!(detect(variables).unwrap_err().to_string().contains(cause), "{variables}");
        }
    }

    #[test]
    fn the_first_node_of_a_list_is_found() {
        for (list, first) in
            [("a", "a"), ("a1,b[2-3]", "a1"), ("n[09,11-12],m", "n09"), ("r[1-2]n[3-4]x", "r1n3x")]
        {
            assert_eq!(first_node(list.into()), first);
        }
    }
}
