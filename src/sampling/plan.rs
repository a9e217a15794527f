//! Where a model's layers and weights go, so that they fit with the cache. This opens no device.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;

use bytesize::ByteSize;
use itertools::Itertools;

use crate::autograd::Parameter;
use crate::config::{Precision, Switch};
use crate::error::{Error, Result};
use crate::gpu::{DeviceInfo, DeviceKind};
use crate::kernels::TextLimits;
use crate::model::{MemoryNeeds, Model, WeightStorage, WeightWidth};
use crate::setting::{CONTEXT, DEVICES, OFFLOAD, PRECISION, QUANTIZE};

/// The tokens of a prompt that are read in one pass. Fewer would leave that bound by decoding the
/// weights, and more would only take memory.
const PIECE_TOKENS: usize = 512;
/// A context is not shortened below this to save memory.
const USEFUL_CONTEXT: usize = 2048;

/// A device, and what may be taken of its memory.
#[derive(Clone)]
pub struct Room {
    pub device: DeviceInfo,
    pub bytes: u64,
}

/// The tokens that the model should see, and the fewest that will do where memory is short.
#[derive(Clone, Copy, Debug)]
pub struct ContextRange {
    wanted: usize,
    least: usize,
}

impl ContextRange {
    /// The context that the user has `given`. Without one, it should hold `wanted` tokens, and must
    /// hold `needed`, as far as the model has positions for them.
    pub fn new(model: &Model, given: Option<usize>, wanted: usize, needed: usize) -> Result<Self> {
        let longest = model.longest_context();
        match given {
            Some(tokens) if !(2..=model.most_positions().max(2)).contains(&tokens) => {
                Err(Error::input(format!(
                    "{CONTEXT} must be from 2 to {}, the positions that the model was made for, not \
                     {tokens}",
                    model.most_positions()
                )))
            }
            Some(tokens) => Ok(Self { wanted: tokens.min(longest), least: tokens.min(longest) }),
            None => {
                let wanted = wanted.clamp(2, longest);
                Ok(Self { wanted, least: needed.max(USEFUL_CONTEXT).min(wanted) })
            }
        }
    }

    /// From the longest to the shortest.
    fn candidates(self) -> impl Iterator<Item = usize> {
        let halve =
            move |&tokens: &usize| (tokens > self.least).then(|| self.least.max(tokens / 2));
        std::iter::successors(Some(self.wanted), halve)
    }
}

#[derive(Clone, Copy)]
pub struct Wishes {
    pub precision: Precision,
    pub offload: Switch,
    pub context: ContextRange,
    /// Whether the layers are spread over all devices. Otherwise they take as few as they can.
    pub uses_all: bool,
}

#[derive(Debug)]
pub struct Plan {
    pub storage: WeightStorage,
    pub limits: TextLimits,
    pub stages: Vec<StagePlan>,
    offloaded_bytes: u64,
    pub needs: MemoryNeeds,
}

#[derive(Debug)]
pub struct StagePlan {
    pub device: DeviceInfo,
    pub layers: Range<usize>,
    pub bytes: u64,
}

impl Plan {
    /// Takes the first of these that fits: more devices, weights of 16 bits, a shorter context, and
    /// only then matrices in the host's memory, of which `host_bytes` may be taken.
    pub fn find(model: &Model, rooms: &[Room], host_bytes: u64, wishes: Wishes) -> Result<Self> {
        let widths: &[_] = match wishes.precision {
            Precision::Auto => &[WeightWidth::AsStored, WeightWidth::Narrow],
            Precision::F32 => &[WeightWidth::Wide],
            Precision::F16 => &[WeightWidth::Narrow],
        };
        let (movable, looked_up) = offload_order(model);
        let harmless = match wishes.offload {
            Switch::Auto => vec![0, looked_up],
            Switch::On => vec![movable.len()],
            Switch::Off => vec![0],
        };
        let fewest_devices = if wishes.uses_all { rooms.len() } else { 1 };
        let mut most_frugal = None;
        for (context, &width) in wishes.context.candidates().cartesian_product(widths) {
            let limits = TextLimits { context, piece: PIECE_TOKENS.min(context) };
            let needs = MemoryNeeds::count(model, width, limits)?;
            let attempt = Attempt { model, width, limits, needs, host_bytes };
            let mut layouts = (fewest_devices..=rooms.len()).cartesian_product(&harmless);
            let place = |(devices, &moved)| attempt.place(&rooms[..devices], &movable[..moved]);
            if let Some(plan) = layouts.find_map(place) {
                return Ok(plan);
            }
            most_frugal = Some(attempt);
        }
        let attempt = most_frugal.expect("there is a context and a width");
        let mut counts = (looked_up..=movable.len()).filter(|_| wishes.offload == Switch::Auto);
        let plan = counts.find_map(|moved| attempt.place(rooms, &movable[..moved]));
        plan.ok_or_else(|| attempt.refusal(rooms, wishes))
    }
}

/// The matrices that may be offloaded, those that a token reads the least of first. The number is
/// that of the tables at their start, of which it reads only a row.
fn offload_order(model: &Model) -> (Vec<Parameter>, usize) {
    let mut shares: Vec<_> = model.all_parameters().map(|parameter| (parameter, 0.0)).collect();
    for layer in model.layers.iter().filter(|layer| layer.has_input) {
        for &parameter in &layer.parameters {
            shares[parameter.0].1 = layer.cost.active_share(parameter);
        }
    }
    shares.retain(|&(parameter, _)| model.is_base_matrix(parameter));
    shares.sort_by(|a, b| a.1.total_cmp(&b.1));
    let looked_up = shares.partition_point(|&(_, share)| share == 0.0);
    (shares.into_iter().map(|(parameter, _)| parameter).collect(), looked_up)
}

/// One width of the weights with one context.
struct Attempt<'a> {
    model: &'a Model,
    width: WeightWidth,
    limits: TextLimits,
    needs: MemoryNeeds,
    host_bytes: u64,
}

impl Attempt<'_> {
    fn place(&self, rooms: &[Room], offloaded: &[Parameter]) -> Option<Plan> {
        let offloaded_bytes = offloaded.iter().map(|&own| self.needs.of_parameter(own)).sum();
        let offloaded = BTreeSet::from_iter(offloaded.iter().copied());
        let mut stages = self.fill(rooms, 1.0, &offloaded)?;
        // The smallest share of every room that will do leaves them all equally full.
        let mut shares = 0.0..1.0;
        for _ in 0..if rooms.len() > 1 { f64::MANTISSA_DIGITS } else { 0 } {
            let middle = f64::midpoint(shares.start, shares.end);
            match self.fill(rooms, middle, &offloaded) {
                Some(tighter) => (stages, shares.end) = (tighter, middle),
                None => shares.start = middle,
            }
        }

        let in_host_memory = stages.iter().filter(|own| own.device.kind != DeviceKind::Discrete);
        let taken = offloaded_bytes + in_host_memory.map(|own| own.bytes).sum::<u64>();
        let pinnable = stages.iter().filter_map(|own| own.device.pinnable_bytes).min();
        let fits = taken <= self.host_bytes && pinnable.is_none_or(|most| offloaded_bytes <= most);
        fits.then(|| Plan {
            storage: WeightStorage { width: self.width, offloaded },
            limits: self.limits,
            stages,
            offloaded_bytes,
            needs: self.needs.clone(),
        })
    }

    /// Gives each room in turn as many layers as fit this `share` of it. None if some are left.
    fn fill(
        &self,
        rooms: &[Room],
        share: f64,
        offloaded: &BTreeSet<Parameter>,
    ) -> Option<Vec<StagePlan>> {
        let mut stages = Vec::new();
        let mut done = 0;
        for room in rooms {
            let first = done;
            let mut bytes = self.needs.scratch;
            let mut held = BTreeSet::new();
            for (layer, cache) in self.model.layers.iter().zip(&self.needs.caches).skip(first) {
                let new = layer
                    .parameters
                    .iter()
                    .filter(|&own| !offloaded.contains(own) && held.insert(own));
                let more = cache + new.map(|&own| self.needs.of_parameter(own)).sum::<u64>();
                if (bytes + more) as f64 > share * room.bytes as f64 {
                    break;
                }
                bytes += more;
                done += 1;
            }
            if done > first {
                stages.push(StagePlan { device: room.device.clone(), layers: first..done, bytes });
            }
        }
        (done == self.model.layers.len()).then_some(stages)
    }

    fn refusal(&self, rooms: &[Room], wishes: Wishes) -> Error {
        let Self { model, needs, .. } = self;
        let weights = model.all_parameters().map(|own| needs.of_parameter(own)).sum();
        let sizes = rooms.iter().map(|room| format!("{} on {}", ByteSize(room.bytes), room.device));
        let is_quantized = model.parameters.iter().any(|spec| spec.formats.is_some());
        let ways_on = [
            (wishes.precision == Precision::F32, format!("{PRECISION} f16")),
            (!is_quantized, format!("{QUANTIZE} nf4")),
            (wishes.offload != Switch::Auto, format!("{OFFLOAD} auto")),
            (true, format!("a shorter {CONTEXT}")),
            (true, format!("more {DEVICES}")),
        ];
        let ways_on = ways_on.into_iter().filter_map(|(helps, way)| helps.then_some(way));
        Error::does_not_fit(format!(
            "the model does not fit: its weights take {}, the cache of {} tokens {}, and a pass {} \
             on each device. There is room for {}, and the host has {}. Try {}",
            ByteSize(weights),
            self.limits.context,
            ByteSize(needs.caches.iter().sum()),
            ByteSize(needs.scratch),
            sizes.format(" and "),
            ByteSize(self.host_bytes),
            ways_on.format(", or ")
        ))
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stages =
            self.stages.iter().map(|own| format!("{} on {}", ByteSize(own.bytes), own.device));
        write!(f, "Sampling with a context of {} tokens", self.limits.context)?;
        if self.storage.width == WeightWidth::Narrow {
            write!(f, " and weights of at most 16 bits")?;
        }
        write!(f, ": {}", stages.format(", "))?;
        if self.offloaded_bytes > 0 {
            write!(f, ", {} in the host's memory", ByteSize(self.offloaded_bytes))?;
        }
        Ok(())
    }
}
