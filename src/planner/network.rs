//! Queues transfers on links, each of which carries one transfer at a time.

use std::collections::BTreeMap;
use std::ops::Range;

use super::context::PlanningContext;

/// What a transfer occupies. Each direction is a resource of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LinkResource {
    /// The link between two devices of one host.
    Local { from: usize, to: usize },
    /// The sending side of a host's network interface, which all its devices share.
    Out { host: usize },
    /// The receiving side of that interface.
    In { host: usize },
}

impl LinkResource {
    pub fn between(
        context: &PlanningContext,
        from: usize,
        to: usize,
    ) -> impl Iterator<Item = LinkResource> + use<> {
        let sender = context.devices[from].host;
        let receiver = context.devices[to].host;
        let resources = if sender == receiver {
            [(from != to).then_some(LinkResource::Local { from, to }), None]
        } else {
            [Some(LinkResource::Out { host: sender }), Some(LinkResource::In { host: receiver })]
        };
        resources.into_iter().flatten()
    }
}

/// What one member of a ring sends to the next.
pub struct RingHop {
    pub from: usize,
    pub to: usize,
    pub bytes: f64,
}

/// The transfers in a ring when `bytes` are reduce-scattered or all-gathered.
pub fn hops(ring: &[usize], bytes: f64) -> impl Iterator<Item = RingHop> {
    let each = bytes * (ring.len() - 1) as f64 / ring.len() as f64;
    let pairs = ring.iter().zip(ring.iter().cycle().skip(1));
    pairs.filter(move |_| each > 0.0).map(move |(&from, &to)| RingHop { from, to, bytes: each })
}

/// For how long a resource is taken.
#[derive(Clone, Copy)]
pub struct LinkLoad {
    pub resource: LinkResource,
    pub seconds: f64,
}

/// The times at which a resource is taken, in order.
#[derive(Default)]
struct Reservations {
    taken: Vec<Range<f64>>,
    seconds: f64,
}

impl Reservations {
    /// Takes the first free `seconds` after `from`, in pieces if need be, and returns their end.
    fn book(&mut self, from: f64, seconds: f64) -> f64 {
        let first = self.taken.partition_point(|taken| taken.end < from);
        let mut merged = from..from + seconds;
        let mut last = first;
        while let Some(taken) = self.taken.get(last).filter(|taken| taken.start <= merged.end) {
            merged = merged.start.min(taken.start)..merged.end + taken.end - taken.start.max(from);
            last += 1;
        }
        self.seconds += seconds;
        self.taken.splice(first..last, [merged.clone()]);
        merged.end
    }
}

pub struct LinkQueues<'a> {
    context: &'a PlanningContext<'a>,
    reservations: BTreeMap<LinkResource, Reservations>,
}

impl<'a> LinkQueues<'a> {
    pub fn new(context: &'a PlanningContext<'a>) -> Self {
        Self { context, reservations: BTreeMap::new() }
    }

    /// Queues bytes that are ready at `start`, and returns when they arrive.
    pub fn send(&mut self, from: usize, to: usize, bytes: f64, start: f64) -> f64 {
        let seconds = self.context.sending_seconds(from, to, bytes);
        let book = |resource| self.reservations.entry(resource).or_default().book(start, seconds);
        let sent = LinkResource::between(self.context, from, to).map(book).fold(start, f64::max);
        sent + self.context.delay_seconds(from, to)
    }

    /// Queues a reduce-scatter or an all-gather, and returns when it ends. All hops stream at once,
    /// but a shard crosses all hops but one in turn, so their delays add up.
    pub fn circulate(&mut self, ring: &[usize], bytes: f64, start: f64) -> f64 {
        let mut end = start;
        let mut delays = 0.0;
        for RingHop { from, to, bytes } in hops(ring, bytes) {
            end = end.max(self.send(from, to, bytes, start));
            delays += self.context.delay_seconds(from, to);
        }
        end + delays * ring.len().saturating_sub(2) as f64 / ring.len() as f64
    }

    /// The resource that has been taken for longest.
    pub fn busiest(&self) -> Option<LinkLoad> {
        let loads = self
            .reservations
            .iter()
            .rev()
            .map(|(&resource, reservations)| LinkLoad { resource, seconds: reservations.seconds });
        loads.max_by(|a, b| a.seconds.total_cmp(&b.seconds))
    }
}

#[cfg(test)]
mod tests {
    use super::Reservations;

    #[test]
    fn a_transfer_takes_the_gaps_between_those_booked_before_it() {
        let mut reservations = Reservations::default();
        assert_eq!(reservations.book(2.0, 1.0), 3.0);
        assert_eq!(reservations.book(5.0, 1.0), 6.0);
        assert_eq!(reservations.book(0.0, 1.0), 1.0);
        assert_eq!(reservations.book(2.5, 3.0), 7.0);
        assert_eq!(reservations.taken, [0.0..1.0, 2.0..7.0]);
    }
}
