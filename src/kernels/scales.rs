//! Which scale each f16 tensor has.
//!
//! A scale belongs to a [`Site`], which names a tensor by its place in the model. No layout, device
//! or microbatch changes that, so all workers share one table, and a checkpoint can store it.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::gpu::{Flag, Magnitude, Scale};

/// Names an f16 tensor that a pass over one layer makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Position {
    pub layer: usize,
    /// The number of the operation, counted from the start of the pass.
    pub operation: usize,
    /// The number of the tensor among the operation's f16 tensors, from 1.
    pub tensor: usize,
}

/// Something that has a scale. Sites sort in the order in which a step computes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Site {
    /// The working copy of the parameter with this number.
    Weight(usize),
    Forward(Position),
    Backward(Position),
    /// That parameter's gradient on its way between workers.
    Wire(usize),
}

impl Site {
    /// Whether it holds a gradient, which the loss scale has multiplied already.
    pub fn is_gradient(self) -> bool {
        matches!(self, Self::Backward(_) | Self::Wire(_))
    }

    /// The exponents that its scale may have. Weights and activations end at 10^12, which no working
    /// model comes near, so that a run that has diverged is noticed.
    pub fn exponents(self) -> RangeInclusive<i32> {
        if self.is_gradient() { -48..=48 } else { -24..=48 }
    }

    /// The exponent nearest to `wanted` that its scale may have.
    pub fn bounded(self, wanted: i32) -> i32 {
        wanted.clamp(*self.exponents().start(), *self.exponents().end())
    }
}

/// The largest magnitude that each site has reported.
pub type Magnitudes = BTreeMap<Site, Magnitude>;

/// Keeps the larger of `magnitude` and what `site` has reported before.
pub fn note_magnitude(magnitudes: &mut Magnitudes, site: Site, magnitude: Magnitude) {
    let known = magnitudes.entry(site).or_insert(magnitude);
    *known = magnitude.max(*known);
}

/// The exponent of every site's scale. Those that are not listed have 0.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scales(BTreeMap<Site, i32>);

impl Scales {
    pub fn exponent(&self, site: Site) -> i32 {
        self.0.get(&site).copied().unwrap_or(0)
    }

    /// Gives the site the exponent nearest to this one that it may have.
    pub fn set(&mut self, site: Site, exponent: i32) {
        match site.bounded(exponent) {
            0 => self.0.remove(&site),
            exponent => self.0.insert(site, exponent),
        };
    }

    /// The sites whose exponent is not 0.
    pub fn iter(&self) -> impl Iterator<Item = (Site, i32)> {
        self.0.iter().map(|(&site, &exponent)| (site, exponent))
    }

    pub fn weights_differ(&self, other: &Self) -> bool {
        let is_weight = |(site, _): &(Site, i32)| matches!(site, Site::Weight(_));
        self.iter().filter(is_weight).ne(other.iter().filter(is_weight))
    }
}

/// The pass that is being recorded.
#[derive(Clone, Copy)]
pub struct PassCursor {
    site: fn(Position) -> Site,
    /// The position of the last tensor that was allocated.
    position: Position,
}

/// One worker's view of the scales: it follows the passes, and gives each site a flag on its stream.
#[derive(Default)]
pub struct Sites {
    pub scales: Arc<Scales>,
    /// Whether all tensors but weights report their magnitude, and not only those that overflow.
    pub measures: bool,
    /// The sites that have a flag, by the number of that flag.
    known: Arc<Vec<Site>>,
    flags: FxHashMap<Site, Flag>,
    cursor: Option<PassCursor>,
}

impl Sites {
    pub fn scale_of(&mut self, site: Site) -> Scale {
        let flag = *self.flags.entry(site).or_insert_with(|| {
            Arc::make_mut(&mut self.known).push(site);
            Flag::numbered(self.known.len() - 1)
        });
        let measured = self.measures && !matches!(site, Site::Weight(_));
        Scale { exponent: self.scales.exponent(site), flag, measured }
    }

    /// The site of each [numbered](Flag::numbered) flag so far.
    pub fn by_flag(&self) -> Arc<Vec<Site>> {
        self.known.clone()
    }

    /// Gives the tensors that follow the sites of a pass over `layer`. `site` is `Site::Forward` or
    /// `Site::Backward`.
    pub fn begin_pass(&mut self, site: fn(Position) -> Site, layer: usize) {
        self.cursor =
            Some(PassCursor { site, position: Position { layer, operation: 0, tensor: 0 } });
    }

    /// Ends the pass. Tensors that are allocated outside a pass have no scale.
    pub fn end_pass(&mut self) {
        self.cursor = None;
    }

    /// How far the pass has come. Each piece of a microbatch [returns](Self::return_to) there, so
    /// its tensors get the sites that they would have in one pass over the whole.
    pub fn cursor(&self) -> Option<PassCursor> {
        self.cursor
    }

    pub fn return_to(&mut self, cursor: Option<PassCursor>) {
        self.cursor = cursor;
    }

    pub fn next_operation(&mut self) {
        if let Some(PassCursor { position, .. }) = &mut self.cursor {
            position.operation += 1;
            position.tensor = 0;
        }
    }

    pub(super) fn next_tensor(&mut self) -> Scale {
        let Some(cursor) = &mut self.cursor else { return Scale::default() };
        cursor.position.tensor += 1;
        let site = (cursor.site)(cursor.position);
        self.scale_of(site)
    }
}

/// A scale stays while the largest stored number is from 2^0 up to 2^12. That leaves a factor of 16
/// above it, and 2^14 below it before numbers start to lose bits.
const SUITABLE_SIZES: std::ops::Range<i32> = 0..12;
/// When a scale is lowered, the largest stored number becomes about 2 to this power. That is high,
/// because the small numbers need the room below it.
const AFTER_LOWERING: i32 = 8;
/// When a scale is raised, the largest stored number becomes about 2 to this power. That is lower,
/// because the tensor may well grow.
const AFTER_RAISING: i32 = 4;

/// The exponent for a tensor whose largest true value is about 2 to the power `size`. That is
/// `current` if it will do.
pub fn suitable_exponent(current: i32, size: i32) -> i32 {
    match size + current {
        stored if SUITABLE_SIZES.contains(&stored) => current,
        stored if stored < SUITABLE_SIZES.start => AFTER_RAISING - size,
        _ => AFTER_LOWERING - size,
    }
}
