//! A poor network on loopback, between one agent and its coordinator.

use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use motley_transport::Ticket;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

#[derive(Clone, Copy)]
pub struct LinkQuality {
    pub largest_datagram: usize,
    /// In each direction.
    pub delay: Duration,
    pub loss: f64,
}

pub const PERFECT_LINK: LinkQuality =
    LinkQuality { largest_datagram: 65535, delay: Duration::ZERO, loss: 0.0 };

pub struct Relay {
    /// The job's, with the relay's address.
    pub ticket: Ticket,
    is_down: Arc<AtomicBool>,
}

impl Relay {
    pub fn start(mut ticket: Ticket, quality: LinkQuality) -> Self {
        let socket = Arc::new(UdpSocket::bind("127.0.0.1:0").unwrap());
        socket.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
        let coordinator = std::mem::replace(&mut ticket.addresses[0], socket.local_addr().unwrap());
        let is_down = Arc::new(AtomicBool::new(false));
        let agent = OnceLock::new();
        let (queue, delayed) = mpsc::channel::<(Instant, Vec<u8>, SocketAddr)>();

        let inward = socket.clone();
        let state = Arc::downgrade(&is_down);
        thread::spawn(move || {
            let mut random = ChaCha8Rng::seed_from_u64(1);
            let mut buffer = vec![0; 65535];
            while let Some(is_down) = state.upgrade().map(|flag| flag.load(Ordering::Relaxed)) {
                let Ok((bytes, from)) = inward.recv_from(&mut buffer) else { continue };
                // Like a NAT, it lets nobody else through to its agent.
                let to = match *agent.get_or_init(|| from) {
                    agent if from == agent => coordinator,
                    agent if from == coordinator => agent,
                    _ => continue,
                };
                if !is_down
                    && bytes <= quality.largest_datagram
                    && !random.random_bool(quality.loss)
                {
                    _ = queue.send((Instant::now() + quality.delay, buffer[..bytes].to_vec(), to));
                }
            }
        });
        thread::spawn(move || {
            for (due, datagram, to) in delayed {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                _ = socket.send_to(&datagram, to);
            }
        });
        Self { ticket, is_down }
    }

    pub fn set_down(&self, is_down: bool) {
        self.is_down.store(is_down, Ordering::Relaxed);
    }
}
