//! Tasks that torchrun, mpirun or srun has started. Rank 0 coordinates, and the others are agents.

use std::io::ErrorKind::AddrInUse;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use motley_transport::{Secret, Ticket};

use super::addresses::{self, EVERY_INTERFACE, LOOPBACK, USUAL_PORT};
use super::agent::BoundAgent;
use super::lineage::Lineage;
use super::listener::Listener;
use super::membership::LaunchMode;
use super::offer::Offer;
use super::ticket;
use crate::config::{HostSettings, RunSettings};
use crate::error::{Error, ErrorKind, Result};
use crate::events::{self, Warning};
use crate::setting::{ADVERTISE, HOSTS, LISTEN, SECRET_FILE};
use crate::status::StatusBoard;
use crate::stop::StopToken;

/// The names of the environment variables that one launcher sets.
struct LauncherVariables {
    /// One that only this launcher sets.
    marker: &'static str,
    rank: &'static str,
    tasks: &'static str,
    /// The rank and the number of tasks on this machine alone.
    local_rank: &'static str,
    local_tasks: &'static str,
}

/// The inner ones come first, since torchrun and mpirun often run under srun.
const LAUNCHERS: [LauncherVariables; 4] = [
    LauncherVariables {
        marker: "WORLD_SIZE",
        rank: "RANK",
        tasks: "WORLD_SIZE",
        local_rank: "LOCAL_RANK",
        local_tasks: "LOCAL_WORLD_SIZE",
    },
    LauncherVariables {
        marker: "OMPI_COMM_WORLD_SIZE",
        rank: "OMPI_COMM_WORLD_RANK",
        tasks: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        local_tasks: "OMPI_COMM_WORLD_LOCAL_SIZE",
    },
    LauncherVariables {
        marker: "MPI_LOCALNRANKS",
        rank: "PMI_RANK",
        tasks: "PMI_SIZE",
        local_rank: "MPI_LOCALRANKID",
        local_tasks: "MPI_LOCALNRANKS",
    },
    // A batch script has a rank and tasks too, but only srun makes a step.
    LauncherVariables {
        marker: "SLURM_STEP_NUM_TASKS",
        rank: "SLURM_PROCID",
        tasks: "SLURM_STEP_NUM_TASKS",
        local_rank: "SLURM_LOCALID",
        local_tasks: "SLURM_STEP_TASKS_PER_NODE",
    },
];

/// What a launcher has told this task.
#[derive(Debug, PartialEq)]
pub struct Launcher {
    pub rank: usize,
    tasks: usize,
    local_rank: usize,
    /// Where rank 0 is. None if all tasks are on this machine.
    first_host: Option<String>,
    /// The port that rank 0 listens on.
    port: u16,
}

impl Launcher {
    /// None unless a launcher has started more than one task.
    pub fn detect(settings: &HostSettings) -> Result<Option<Self>> {
        let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        let launcher = Self::from_variables(settings, variable)?;
        if launcher.is_some() {
            warn_of_one_core();
        }
        Ok(launcher)
    }

    fn from_variables(
        settings: &HostSettings,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>> {
        let is_present = |names: &&LauncherVariables| {
            [names.marker, names.rank, names.tasks].iter().all(|name| variable(name).is_some())
        };
        let Some(names) = LAUNCHERS.iter().find(is_present) else { return Ok(None) };
        let number = |name: &str| -> Result<Option<usize>> {
            let bad = |text: &str| Error::input(format!("{name} must be a number, not `{text}`"));
            variable(name).map(|text| text.trim().parse().map_err(|_| bad(&text))).transpose()
        };
        let rank = number(names.rank)?.unwrap_or(0);
        let tasks = number(names.tasks)?.unwrap_or(0);
        if rank >= tasks {
            return Err(Error::input(format!(
                "{} is {rank}, but {} is {tasks}",
                names.rank, names.tasks
            )));
        }
        if tasks == 1 {
            return Ok(None);
        }
        if let Some(hosts) = settings.hosts.filter(|&hosts| hosts != tasks) {
            return Err(Error::input(format!(
                "{HOSTS} is {hosts}, but a launcher has started {tasks} tasks ({}). Leave out {HOSTS}",
                names.tasks
            )));
        }
        if !settings.advertise.is_empty() {
            return Err(Error::input(format!(
                "a launcher's tasks find each other without a ticket, so {ADVERTISE} has no use \
                 here. MASTER_ADDR names the first task's host"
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
            _ if variable(names.local_tasks) == variable(names.tasks) => None,
            (None, Some(host)) => Some(host).filter(|host| !is_loopback(host)),
            (None, None) => {
                return Err(Error::input(
                    "the tasks cannot find rank 0. Set MASTER_ADDR to its host, as with `mpirun -x \
                     MASTER_ADDR=node1`",
                ));
            }
        };
        let local_rank = number(names.local_rank)?.unwrap_or(0);
        Ok(Some(Self { rank, tasks, local_rank, first_host, port }))
    }

    /// The part of rank 0: it listens for the others.
    pub fn listen(
        &self,
        settings: &RunSettings,
        stop: &StopToken,
        board: &StatusBoard,
    ) -> Result<Listener> {
        // A host's own name often resolves to loopback there, so that is never what it listens on.
        let ip = if self.first_host.is_some() { EVERY_INTERFACE } else { LOOPBACK };
        let address = settings.cluster.listen.unwrap_or(SocketAddr::new(ip, self.port));
        let node =
            addresses::bind(address, &required_secret(&settings.cluster)?).map_err(|error| {
                let advice = format!("Choose another port with MASTER_PORT or {LISTEN}");
                // After a restart, the task before this one may not have ended yet.
                let is_taken =
                    UdpSocket::bind(address).is_err_and(|cause| cause.kind() == AddrInUse);
                let kind = if is_taken { ErrorKind::Fault } else { ErrorKind::Input };
                error.with_kind(kind).with_advice(advice)
            })?;
        let mode = LaunchMode::Launcher { tasks: self.tasks };
        Listener::open(node, mode, &settings.training, stop, board, None)
    }

    /// The part of every other rank: it lends its devices to rank 0 until the run ends.
    pub fn serve(&self, settings: &RunSettings, stop: &StopToken) -> Result<()> {
        let training = &settings.training;
        let secret = required_secret(&settings.cluster)?;
        let offer = Offer::own(&training.devices, &training.memory)?;
        let coordinator = self.resolve_first_host(training.stall_timeout())?;
        // Rank 0's port stays free on its machine, even if no variable gives a local rank.
        let is_beside_first = coordinator.iter().any(|first| addresses::is_own(first.ip()));
        let port = usize::from(self.port) + self.local_rank.max(is_beside_first.into());
        let port = u16::try_from(port).unwrap_or(0);
        let listen = match (&self.first_host, settings.cluster.listen) {
            (Some(_), None) => SocketAddr::new(EVERY_INTERFACE, port),
            _ => addresses::for_agent(&coordinator, port),
        };
        let node = addresses::bind_or_any_port(listen, &secret)?;
        let agent = BoundAgent {
            addresses: addresses::advertised(&[], &node)?,
            node,
            ticket: Ticket::new(secret, coordinator),
            offer,
            task_rank: Some(self.rank),
            // Home folders on clusters are small, and their networks fast, so no weights are kept.
            cache_bytes: 0,
            lineage: Lineage::default(),
            copy: None,
            stop: stop.clone(),
        };
        agent.serve(training.stall_timeout())
    }

    /// It keeps trying, since a Kubernetes pod gets its name some time after it starts.
    fn resolve_first_host(&self, timeout: Duration) -> Result<Vec<SocketAddr>> {
        let host = self.first_host.clone().unwrap_or(LOOPBACK.to_string());
        if let Ok(ip) = host.trim_matches(['[', ']']).parse() {
            return Ok(vec![SocketAddr::new(ip, self.port)]);
        }
        let start = Instant::now();
        let mut has_warned = false;
        loop {
            match addresses::resolve(&format!("{host}:{}", self.port)) {
                Ok(found) => return Ok(found),
                Err(error) if start.elapsed() >= timeout => {
                    return Err(error.with_kind(ErrorKind::Fault));
                }
                Err(cause) if !has_warned => {
                    has_warned = true;
                    events::warn(Warning::CoordinatorNotFound { cause });
                }
                Err(_) => std::thread::sleep(Duration::from_secs(1)),
            }
        }
    }
}

fn warn_of_one_core() {
    if std::thread::available_parallelism().is_ok_and(|usable| usable.get() == 1)
        && let Some(cores @ 2..) = sysinfo::System::physical_core_count()
    {
        events::warn(Warning::OneCoreOnly { cores });
    }
}

fn required_secret(settings: &HostSettings) -> Result<Secret> {
    ticket::given_secret(settings)?.ok_or_else(|| {
        Error::input(format!(
            "tasks under a launcher need a secret. Give all of them the same, as with \
             `export MOTLEY_SECRET=$(openssl rand -hex 32)`, or name a file with {SECRET_FILE}"
        ))
    })
}

/// The first node of one of SLURM's lists, such as `gpu[03-07,09],big1`.
fn first_node(list: String) -> String {
    let mut name = String::new();
    let mut rest = list.as_str();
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

    fn detect(variables: &str) -> Result<Option<Launcher>> {
        let settings = HostSettings::default();
        let pairs = || variables.split_whitespace().filter_map(|pair| pair.split_once('='));
        Launcher::from_variables(&settings, |name| {
            pairs().find(|pair| pair.0 == name).map(|pair| pair.1.into())
        })
    }

    fn launch(
        rank: usize,
        local_rank: usize,
        host: Option<&str>,
        port: u16,
    ) -> Result<Option<Launcher>> {
        Ok(Some(Launcher { rank, tasks: 4, local_rank, first_host: host.map(String::from), port }))
    }

    #[test]
    fn a_port_that_is_still_taken_is_worth_a_retry() {
        let earlier_task = UdpSocket::bind((LOOPBACK, 0)).unwrap();
        let port = earlier_task.local_addr().unwrap().port();
        let secret = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&secret, "0123456789abcdef".repeat(4)).unwrap();
        let mut settings = RunSettings::default();
        settings.cluster.secret_file = Some(secret.path().into());
        let launcher = launch(0, 0, None, port).unwrap().unwrap();
        let refusal = launcher.listen(&settings, &StopToken::new(), &StatusBoard::default()).err();
        assert_eq!(refusal.map(|error| error.kind()), Some(ErrorKind::Fault));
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
    fn the_wording_of_a_bad_variable_names_it() {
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
    fn an_address_for_the_ticket_is_refused_under_a_launcher() {
        let settings = HostSettings { advertise: vec!["a:1".into()], ..HostSettings::default() };
        let variables = [("RANK", "0"), ("WORLD_SIZE", "2"), ("MASTER_ADDR", "a")];
        let variable =
            |name: &str| variables.iter().find(|own| own.0 == name).map(|own| own.1.into());
        assert!(Launcher::from_variables(&HostSettings::default(), variable).is_ok());
        let refusal = Launcher::from_variables(&settings, variable).err();
        assert_eq!(refusal.map(|error| error.kind()), Some(ErrorKind::Input));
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
