//! Chooses the scale of every f16 tensor, from the magnitudes that the workers report. No I/O.
//!
//! An attempt at a step in which a tensor left its range is thrown away, and the next runs under
//! trial scales. Those are generous, because a clamped tensor hides the size of all that follow it.
//! The first clean attempt then shows the true sizes, and only the tensors that could not have kept
//! their old scale get a new one.
//!
//! Overflow is seen in every step, but underflow only in those that measure all tensors. What lowered
//! a scale may have been one odd batch, so the steps that follow it are all measured.

use std::sync::Arc;

use crate::gpu::Magnitude;
use crate::ids::Step;
use crate::kernels::{Magnitudes, Scales, Site, suitable_exponent};

/// Tensors are measured in the steps 1, 2, 4 and so on, and then this often. When scales may be
/// wrong, this many steps in a row are measured.
const MEASURE_EVERY: u64 = 128;
/// A tensor whose largest stored number is below 2 to this power has lost too much to be used.
const UNDERFLOW: i32 = -8;
/// A tensor that was computed from clamped numbers is likely to have an exponent in this range.
const AFTER_CLAMPING: std::ops::RangeInclusive<i32> = 12..=16;
/// Such a tensor is lowered with the one that overflowed, by at most this many powers of two. It
/// does not underflow even if that turns out to be needless.
const MOST_LOWERING_AFTER_CLAMPING: i32 = 16;
/// The most times that one step is run again. Each redo cures at least the first overflow, and a
/// few are enough for all.
const MOST_REDOS: u32 = 24;

/// What becomes of an attempt at a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Review {
    Accept,
    /// Its forward passes are right, but its gradients left a range that their scales cannot extend.
    Skip,
    /// It must run again, under the scales that are now current.
    Redo,
    /// No scale can hold this weight or activation.
    OutOfRange(Site, Magnitude),
}

#[derive(Default)]
pub struct TensorScaler {
    /// The scales as they were when the step began.
    settled: Arc<Scales>,
    /// The scales of the next attempt. They differ from the settled ones during a trial.
    current: Arc<Scales>,
    /// The scales that were last sent to the workers.
    sent: Arc<Scales>,
    /// How often the current step has been run again.
    redos: u32,
    /// Every step up to this one is measured.
    measures_until: Step,
}

impl TensorScaler {
    /// The workers start with `scales`.
    pub fn new(scales: Arc<Scales>, measures_until: Step) -> Self {
        Self {
            settled: scales.clone(),
            current: scales.clone(),
            sent: scales,
            redos: 0,
            measures_until,
        }
    }

    /// Whether the first attempt at `step` measures all tensors. Later attempts always do.
    pub fn measures(&self, step: Step) -> bool {
        step <= self.measures_until
            || step.0.is_power_of_two()
            || step.0.is_multiple_of(MEASURE_EVERY)
    }

    pub fn measures_until(&self) -> Step {
        self.measures_until
    }

    /// Has the steps after `step` measured for a while, because the scales may not suit them.
    pub fn measure_steps_after(&mut self, step: Step) {
        self.measures_until = Step(step.0 + MEASURE_EVERY);
    }

    /// Whether an overflow has put any scale on trial below its settled one.
    fn has_lowered(&self) -> bool {
        let mut sites = self.current.iter().chain(self.settled.iter()).map(|(site, _)| site);
        sites.any(|site| self.current.exponent(site) < self.settled.exponent(site))
    }

    /// The scales that the next step starts with.
    pub fn settled(&self) -> &Scales {
        &self.settled
    }

    /// Returns the current scales if the workers do not have them yet, and counts them as sent.
    pub fn take_news(&mut self) -> Option<Arc<Scales>> {
        let known = std::mem::replace(&mut self.sent, self.current.clone());
        (known != self.current).then(|| self.current.clone())
    }

    /// Decides what becomes of an attempt in which the workers saw these magnitudes. `overflowed`
    /// says whether a gradient without a scale of its own overflowed, which only a lower loss scale
    /// cures.
    pub fn review(&mut self, seen: &Magnitudes, overflowed: bool) -> Review {
        let is_incurable = |&(&site, &magnitude): &(&Site, &Magnitude)| {
            let is_lowest = self.current.exponent(site) <= *site.exponents().start();
            magnitude == Magnitude::NOT_FINITE
                || (magnitude.overflows() && (is_lowest || self.redos >= MOST_REDOS))
        };
        let (incurable, mut others): (Magnitudes, Magnitudes) = seen.iter().partition(is_incurable);
        let skips = overflowed || incurable.keys().any(|site| site.is_gradient());
        others.retain(|site, _| !(skips && site.is_gradient()));

        if others.values().any(|magnitude| magnitude.overflows()) {
            self.lower(&others);
        } else if let Some((&site, &magnitude)) =
            incurable.first_key_value().filter(|(site, _)| !site.is_gradient())
        {
            return Review::OutOfRange(site, magnitude);
        } else if self.redos < MOST_REDOS / 2 && self.has_curable_underflow(&others) {
            self.raise(&others);
        } else {
            self.redos = 0;
            return if skips { Review::Skip } else { Review::Accept };
        }
        self.redos += 1;
        Review::Redo
    }

    /// Ends a step, given what its last attempt saw. The gradients of a `skipped` step say nothing,
    /// and it must not change how any weight is rounded, so the next step is measured in its place.
    pub fn settle(&mut self, step: Step, seen: &Magnitudes, skipped: bool) {
        if self.has_lowered() {
            self.measure_steps_after(step);
        } else if skipped && self.measures(step) {
            self.measures_until = self.measures_until.max(Step(step.0 + 1));
        }
        let is_settled = |site: &Site| !skipped || matches!(site, Site::Forward(_));
        for (&site, magnitude) in seen.iter().filter(|(site, _)| is_settled(site)) {
            let used = self.current.exponent(site);
            // The sums in a ring are larger than the shares that were measured, so a scale that
            // worked for them is kept.
            let kept =
                if matches!(site, Site::Wire(_)) { used } else { self.settled.exponent(site) };
            let exponent = suitable_exponent(kept, magnitude.exponent() - used);
            Arc::make_mut(&mut self.settled).set(site, exponent);
        }
        self.end_trial();
    }

    /// Goes back to the settled scales. An evaluation ends with this, so that it leaves no trace in
    /// training.
    pub fn end_trial(&mut self) {
        self.current = self.settled.clone();
        self.redos = 0;
    }

    /// Lowers the scales of the tensors that overflowed, and of those that probably would have if
    /// their input had not been clamped.
    fn lower(&mut self, seen: &Magnitudes) {
        let needed = |magnitude: &Magnitude| -suitable_exponent(0, magnitude.exponent());
        let after_clamping =
            seen.values().map(needed).max().unwrap_or(0).min(MOST_LOWERING_AFTER_CLAMPING);
        let current = Arc::make_mut(&mut self.current);
        for (&site, magnitude) in seen {
            let is_computed = !matches!(site, Site::Weight(_));
            let lowering = if is_computed && AFTER_CLAMPING.contains(&magnitude.exponent()) {
                after_clamping
            } else {
                needed(magnitude).max(0)
            };
            current.set(site, current.exponent(site) - lowering);
        }
    }

    fn has_curable_underflow(&self, seen: &Magnitudes) -> bool {
        seen.iter().any(|(&site, magnitude)| {
            magnitude.exponent() < UNDERFLOW
                && self.current.exponent(site) < *site.exponents().end()
        })
    }

    fn raise(&mut self, seen: &Magnitudes) {
        let current = Arc::make_mut(&mut self.current);
        for (&site, magnitude) in seen {
            let raising = suitable_exponent(0, magnitude.exponent()).max(0);
            current.set(site, current.exponent(site) + raising);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::Position;

    fn at(layer: usize) -> Position {
        Position { layer, operation: 0, tensor: 1 }
    }

    /// Runs a step on a chain of tensors, each of which `next` computes from the stored one before
    /// it. Returns the last review, the number of redos, and the exponents that are settled.
    fn step(
        scaler: &mut TensorScaler,
        sites: &[Site],
        measures: bool,
        next: impl Fn(usize, f32) -> f32,
    ) -> (Review, u32, Vec<i32>) {
        for redos in 0.. {
            let mut seen = Magnitudes::new();
            let mut value = 1.0;
            for (index, &site) in sites.iter().enumerate() {
                let scale = 2f32.powi(scaler.current.exponent(site));
                let stored = next(index, value) * scale;
                if stored != 0.0 && (measures || redos > 0 || Magnitude::of(stored).overflows()) {
                    seen.insert(site, Magnitude::of(stored));
                }
                value = half::f16::from_f32(stored.min(65_504.0)).to_f32() / scale;
            }
            let review = scaler.review(&seen, false);
            if matches!(review, Review::Accept | Review::Skip) {
                scaler.settle(Step(1), &seen, review == Review::Skip);
            }
            if review != Review::Redo {
                let exponents = sites.iter().map(|&site| scaler.settled().exponent(site));
                return (review, redos, exponents.collect());
            }
        }
        unreachable!()
    }

    fn forward(count: usize) -> Vec<Site> {
        (0..count).map(|layer| Site::Forward(at(layer))).collect()
    }

    #[test]
    fn a_tensor_that_overflows_only_because_another_was_clamped_keeps_its_scale() {
        // The third is the second less its true value, which cancels unless that was clamped.
        let next = |index, before: f32| [2.0, 2f32.powi(22), 2f32.powi(22) - before + 3.0][index];
        let scaler = &mut TensorScaler::default();
        // The second redo is for the third's trial scale, under which its true value underflows.
        assert_eq!(step(scaler, &forward(3), false, next), (Review::Accept, 2, vec![0, -12, 0]));
        assert_eq!(step(scaler, &forward(3), true, next), (Review::Accept, 0, vec![0, -12, 0]));
    }

    #[test]
    fn a_long_chain_behind_one_overflow_takes_two_redos() {
        let next = |index, before| if index == 0 { 1e7 } else { before };
        let outcome = step(&mut TensorScaler::default(), &forward(100), false, next);
        assert_eq!(outcome, (Review::Accept, 2, vec![-12; 100]));
    }

    #[test]
    fn a_measured_step_raises_small_tensors_and_is_redone_only_if_they_lost_bits() {
        let sites = [Site::Backward(at(1)), Site::Backward(at(0))];
        let scaler = &mut TensorScaler::default();
        assert_eq!(step(scaler, &sites, true, |_, _| 0.1), (Review::Accept, 0, vec![8, 8]));
        let next = |index, _| [0.1, 1e-12][index];
        assert_eq!(step(scaler, &sites, true, next), (Review::Accept, 1, vec![8, 44]));
    }

    #[test]
    fn beyond_every_scale_an_activation_ends_the_run_and_a_gradient_skips_the_step() {
        for value in [1e30, f32::INFINITY] {
            let (review, redos, _) =
                step(&mut TensorScaler::default(), &forward(2), false, |_, _| value);
            assert!(matches!(review, Review::OutOfRange(site, _) if site == forward(1)[0]));
            assert!(redos <= 1);

            let sites = [Site::Forward(at(0)), Site::Backward(at(0))];
            let next = |index, _| [1e5, value][index];
            let (review, _, exponents) = step(&mut TensorScaler::default(), &sites, false, next);
            assert_eq!((review, exponents), (Review::Skip, vec![-8, 0]));
        }
    }

    #[test]
    fn a_loss_scale_that_is_too_high_changes_no_gradients_own_scale() {
        let scaler = &mut TensorScaler::default();
        let seen = Magnitudes::from([(Site::Backward(at(0)), Magnitude::OVERFLOW)]);
        assert_eq!(scaler.review(&seen, true), Review::Skip);
        scaler.settle(Step(1), &seen, true);
        assert_eq!(scaler.take_news(), None);
    }

    #[test]
    fn a_skipped_step_leaves_the_scales_of_weights_to_the_next() {
        let scaler = &mut TensorScaler::default();
        let seen = Magnitudes::from([(Site::Weight(0), Magnitude::of(0.1))]);
        assert!(scaler.measures(Step(4)) && !scaler.measures(Step(5)));
        scaler.settle(Step(4), &seen, true);
        assert!(scaler.take_news().is_none() && scaler.measures(Step(5)));
        scaler.settle(Step(5), &seen, false);
        assert!(scaler.take_news().is_some() && !scaler.measures(Step(6)));
    }
}
