//! Links as serial resources: each carries one thing at a time.

use std::collections::BTreeMap;
use std::ops::Range;

use super::job::Job;

/// What a transfer occupies. Each direction is a resource of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Port {
    /// Between two devices of one host.
    Local {
        from: usize,
        to: usize,
    },
    /// A host's network interface, which all its devices share.
    Out {
        host: usize,
    },
    In {
        host: usize,
    },
}

impl Port {
    pub fn between(job: &Job, from: usize, to: usize) -> impl Iterator<Item = Port> + use<> {
        let (sender, receiver) = (job.devices[from].host, job.devices[to].host);
        let ports = if sender == receiver {
            [(from != to).then_some(Port::Local { from, to }), None]
        } else {
            [Some(Port::Out { host: sender }), Some(Port::In { host: receiver })]
        };
        ports.into_iter().flatten()
    }
}

/// Who sends to whom in a ring, and how much, when `bytes` are reduce-scattered or all-gathered.
pub fn hops(ring: &[usize], bytes: f64) -> impl Iterator<Item = (usize, usize, f64)> {
    let each = bytes * (ring.len() - 1) as f64 / ring.len() as f64;
    let pairs = ring.iter().zip(ring.iter().cycle().skip(1));
    pairs.filter(move |_| each > 0.0).map(move |(&from, &to)| (from, to, each))
}

/// The times at which a port is taken, in order.
#[derive(Default)]
struct Calendar {
    taken: Vec<Range<f64>>,
    seconds: f64,
}

impl Calendar {
    /// Takes the first free `seconds` after `from`, in pieces if need be, and returns their end.
    fn book(&mut self, from: f64, seconds: f64) -> f64 {
        let first = self.taken.partition_point(|taken| taken.end < from);
        let (mut merged, mut last) = (from..from + seconds, first);
        while let Some(taken) = self.taken.get(last).filter(|taken| taken.start <= merged.end) {
            merged = merged.start.min(taken.start)..merged.end + taken.end - taken.start.max(from);
            last += 1;
        }
        self.seconds += seconds;
        self.taken.splice(first..last, [merged.clone()]);
        merged.end
    }
}

pub struct Network<'a> {
    job: &'a Job<'a>,
    calendars: BTreeMap<Port, Calendar>,
}

impl<'a> Network<'a> {
    pub fn new(job: &'a Job<'a>) -> Self {
        Self { job, calendars: BTreeMap::new() }
    }

    /// When bytes that are ready at `start` arrive.
    pub fn send(&mut self, from: usize, to: usize, bytes: f64, start: f64) -> f64 {
        let seconds = self.job.sending_seconds(from, to, bytes);
        let book = |port| self.calendars.entry(port).or_default().book(start, seconds);
        let sent = Port::between(self.job, from, to).map(book).fold(start, f64::max);
        sent + self.job.delay_seconds(from, to)
    }

    /// When a reduce-scatter or all-gather ends. Its hops stream at once, and a shard makes all but
    /// one of them in turn.
    pub fn circulate(&mut self, ring: &[usize], bytes: f64, start: f64) -> f64 {
        let (mut end, mut delays) = (start, 0.0);
        for (from, to, bytes) in hops(ring, bytes) {
            end = end.max(self.send(from, to, bytes, start));
            delays += self.job.delay_seconds(from, to);
        }
        end + delays * ring.len().saturating_sub(2) as f64 / ring.len() as f64
    }

    /// The port that has been taken for longest, and for how long.
    pub fn busiest(&self) -> Option<(Port, f64)> {
        let loads = self.calendars.iter().rev().map(|(&port, calendar)| (port, calendar.seconds));
        loads.max_by(|a, b| a.1.total_cmp(&b.1))
    }
}

#[cfg(test)]
mod tests {
    use super::Calendar;

    #[test]
    fn a_transfer_flows_round_those_booked_before_it() {
        let mut calendar = Calendar::default();
        assert_eq!(calendar.book(2.0, 1.0), 3.0);
        assert_eq!(calendar.book(5.0, 1.0), 6.0);
        assert_eq!(calendar.book(0.0, 1.0), 1.0);
        assert_eq!(calendar.book(2.5, 3.0), 7.0);
        assert_eq!(calendar.taken, [0.0..1.0, 2.0..7.0]);
    }
}
