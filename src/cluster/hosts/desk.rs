//! What a guest does for its coordinator, one thing at a time, on a thread that may wait for devices.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use motley_transport::{Contact, Node, NodeId, Place};
use tokio::sync::watch;

use super::guest::Visit;
use super::message::{Outbox, Question, Start, Surveyed, ToCoordinator, ToGuest, Way, Whereabouts};
use crate::cluster::rack::Rack;
use crate::error::{Error, Result};
use crate::threads::{lock, runtime};
use crate::worker::WorkerThreads;
use crate::worker::{Heartbeat, Reply, ReplySink, WeightCache};
use crate::{console, folders, wire};

/// How long another host gets to answer at any of its addresses.
const REACH: Duration = Duration::from_secs(5);
/// How long the thread gets to leave a driver before the process may end.
const FAREWELL: Duration = Duration::from_secs(5);
const IDLE: &str = "waiting for the coordinator";

pub(super) struct Desk {
    tasks: Option<mpsc::Sender<ToGuest>>,
    thread: JoinHandle<()>,
    clerk: Arc<Clerk>,
}

struct Clerk {
    node: Node,
    coordinator: (NodeId, SocketAddr),
    outbox: Outbox<ToCoordinator>,
    host_timeout: Duration,
    cache_bytes: u64,
    rack: Rack,
    errand: Heartbeat,
    /// With the number of their crew.
    workers: Mutex<(u64, WorkerThreads)>,
    /// The last crew that is to end, which cuts its start short.
    stopped: watch::Sender<u64>,
}

impl Desk {
    pub fn open(
        visit: &Visit,
        contact: &Contact,
        outbox: Outbox<ToCoordinator>,
        host_timeout: Duration,
    ) -> Result<Self> {
        let clerk = Arc::new(Clerk {
            node: visit.node.clone(),
            coordinator: (contact.node(), contact.address()),
            outbox,
            host_timeout,
            cache_bytes: visit.cache_bytes,
            rack: Rack::new(host_timeout),
            errand: Heartbeat::default(),
            workers: Mutex::default(),
            stopped: watch::Sender::new(0),
        });
        clerk.errand.beat(IDLE.into());
        let ((tasks, queue), own) = (mpsc::channel(), clerk.clone());
        let thread = thread::Builder::new().name("desk".into()).spawn(move || own.work(queue));
        let thread =
            thread.map_err(|cause| Error::other(format!("cannot start a thread: {cause}")))?;
        Ok(Self { tasks: Some(tasks), thread, clerk })
    }

    /// Never waits.
    pub fn take(&self, message: ToGuest) {
        if let ToGuest::Stop(crew) = message {
            self.clerk.stopped.send_replace(crew);
        }
        match message {
            ToGuest::Command(rank, command) => lock(&self.clerk.workers).1.send(rank, command),
            task => _ = self.tasks.as_ref().map(|tasks| tasks.send(task)),
        }
    }

    pub fn heartbeat(&self) -> ToCoordinator {
        let ((crew, workers), (beats, errand)) =
            (&*lock(&self.clerk.workers), self.clerk.errand.read());
        let mut vitals = workers.liveness();
        (vitals.group, vitals.progress) =
            (*crew, vitals.progress + beats + self.clerk.rack.finished());
        ToCoordinator::Heartbeat(vitals, errand)
    }
}

impl Drop for Desk {
    fn drop(&mut self) {
        self.tasks = None;
        self.clerk.stopped.send_replace(u64::MAX);
        self.clerk.rack.abandon();
        let start = Instant::now();
        while !self.thread.is_finished() && start.elapsed() < FAREWELL {
            thread::sleep(Duration::from_millis(2));
        }
    }
}

impl Clerk {
    fn work(&self, tasks: mpsc::Receiver<ToGuest>) {
        for task in tasks {
            match task {
                ToGuest::Ask(question) => {
                    self.outbox.send(ToCoordinator::Answer(self.answer(question)))
                }
                ToGuest::Start(start) => self.start(*start),
                ToGuest::Stop(_) => {
                    self.errand.beat("stopping its workers".into());
                    self.take_workers().stop(self.host_timeout);
                }
                ToGuest::Welcome { .. } | ToGuest::Command(..) | ToGuest::Dismiss(_) => {}
            }
            self.errand.beat(IDLE.into());
        }
        drop(self.take_workers());
    }

    fn take_workers(&self) -> WorkerThreads {
        std::mem::take(&mut lock(&self.workers).1)
    }

    fn answer(&self, question: Question) -> Vec<u8> {
        let answer = match question {
            Question::Survey(survey, adapters) => {
                self.errand.beat("measuring its devices".into());
                let measure = |adapter| (adapter, self.rack.survey(adapter, &survey));
                wire::encode(&adapters.into_iter().map(measure).collect::<Surveyed>())
            }
            Question::Measure(node, addresses) => {
                wire::encode(&self.measure(NodeId(node), addresses))
            }
            Question::RollCall => wire::encode(&self.rack.lost()),
        };
        answer.into()
    }

    fn measure(&self, node: NodeId, addresses: Vec<SocketAddr>) -> Result<Way> {
        self.errand.beat("measuring its links".into());
        // The coordinator is known to be reachable, so an outage is waited out as usual.
        let (addresses, patience) = match node == self.coordinator.0 {
            true => (vec![self.coordinator.1], REACH + 2 * self.host_timeout),
            false => (addresses, REACH),
        };
        let path = self.unless_stopped(u64::MAX, self.node.measure(node, &addresses, patience))?;
        let (address, round_trip, bytes_per_second) =
            (path.address, path.round_trip, path.bytes_per_second);
        Ok(Way { address, round_trip, bytes_per_second })
    }

    fn start(&self, start: Start) {
        self.errand.beat("connecting to the other workers".into());
        let (crew, outbox) = (start.crew, self.outbox.clone());
        let is_here = |place: &&Whereabouts| matches!(place, Whereabouts::Here { .. });
        let first = start.places.iter().position(|place| is_here(&place)).unwrap_or_default();
        let unready = AtomicUsize::new(start.places.iter().filter(is_here).count());
        let cache = Arc::new(WeightCache::new(folders::cache().join("weights"), self.cache_bytes));
        let counted = cache.clone();
        let replies: ReplySink = Arc::new(move |rank, reply| {
            if matches!(reply, Reply::Ready { .. }) && unready.fetch_sub(1, Ordering::Relaxed) == 1
            {
                let cached = ByteSize(counted.found_bytes());
                console::note(format_args!(
                    "Training, with {cached} of the weights from the cache"
                ));
            }
            outbox.send(ToCoordinator::Reply { crew, rank, reply });
        });
        if let Err(error) = self.start_workers(start, &replies, &cache) {
            replies(first, Reply::Failed(error));
        }
    }

    fn start_workers(
        &self,
        start: Start,
        replies: &ReplySink,
        cache: &Arc<WeightCache>,
    ) -> Result<()> {
        let (mut places, mut devices) = (Vec::new(), Vec::new());
        for whereabouts in start.places {
            places.push(match whereabouts {
                Whereabouts::Here { adapter, choices, description } => {
                    console::note(description);
                    devices.push(self.rack.prepared(adapter, start.operands, &choices)?);
                    if start.are_apart { Place::Apart } else { Place::Here }
                }
                Whereabouts::Dialled(node, address) => Place::Dialled(NodeId(node), address),
                Whereabouts::Awaited => Place::Awaited,
            });
        }
        let meshes = self.unless_stopped(start.crew, self.node.mesh(start.crew, &places))?;
        // Held from before they are ready, so that their first command finds them.
        let mut workers = lock(&self.workers);
        let seats = meshes.into_iter().zip(devices);
        *workers = (
            start.crew,
            WorkerThreads::start(&Arc::new(start.setup), seats, replies, Some(cache))?,
        );
        Ok(())
    }

    fn unless_stopped<T>(
        &self,
        crew: u64,
        task: impl Future<Output = motley_transport::Result<T>>,
    ) -> Result<T> {
        let mut stopped = self.stopped.subscribe();
        runtime().block_on(async {
            tokio::select! {
                outcome = task => outcome.map_err(|error| Error::fault(error.to_string())),
                _ = stopped.wait_for(|&last| last >= crew) => Err(Error::fault("it was stopped")),
            }
        })
    }
}
