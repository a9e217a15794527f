//! The loss scale, which lifts small gradients into the range of f16.

/// Chooses the loss scale. A job has one scaler, whatever its layout. It is updated once for each
/// step that had anything to train on.
pub trait LossScaler: Send {
    /// The scale of the next step: finite and above 0. Powers of two add no rounding.
    fn scale(&self) -> f32;

    /// Learns the outcome of a step. `overflow` is true if the step was skipped because a gradient
    /// overflowed and no scale of that tensor's own could prevent it. That is so for the logits'
    /// gradient, which has no such scale, and for any gradient that is infinite.
    fn update(&mut self, overflow: bool);

    /// Returns the state that a checkpoint keeps.
    #[doc(hidden)]
    fn state(&self) -> Vec<f64> {
        Vec::new()
    }

    /// Takes up a checkpoint's state, which may be that of another kind of scaler.
    #[doc(hidden)]
    fn restore(&mut self, _state: &[f64]) {}
}

/// A loss scale that never changes.
pub struct FixedScale(pub f32);

impl LossScaler for FixedScale {
    fn scale(&self) -> f32 {
        self.0
    }

    fn update(&mut self, _: bool) {}
}

/// PyTorch's GradScaler, with a floor and Megatron's hysteresis.
pub struct DynamicScale {
    pub scale: f32,
    /// The factor by which the scale rises after `growth_interval` steps without an overflow.
    pub growth: f32,
    /// The factor by which an overflow lowers the scale.
    pub backoff: f32,
    pub growth_interval: u64,
    pub floor: f32,
    /// The scale starts to fall at this many overflows since it last grew.
    pub hysteresis: u64,
    /// The steps since the last overflow or growth.
    pub clean_steps: u64,
    /// The overflows since the last growth.
    pub overflows: u64,
}

impl LossScaler for DynamicScale {
    fn scale(&self) -> f32 {
        self.scale
    }

    fn state(&self) -> Vec<f64> {
        vec![self.scale.into(), self.clean_steps as f64, self.overflows as f64]
    }

    fn restore(&mut self, state: &[f64]) {
        if let [scale, clean_steps, overflows] = *state {
            self.scale = scale as f32;
            self.clean_steps = clean_steps as u64;
            self.overflows = overflows as u64;
        }
    }

    fn update(&mut self, overflow: bool) {
        if overflow {
            self.clean_steps = 0;
            self.overflows += 1;
            if self.overflows >= self.hysteresis {
                self.scale = (self.scale * self.backoff).max(self.floor);
            }
            return;
        }
        self.clean_steps += 1;
        if self.clean_steps >= self.growth_interval {
            self.clean_steps = 0;
            self.overflows = 0;
            // Gradients of zero never overflow, so without a limit the scale would grow to
            // infinity.
            self.scale = (self.scale * self.growth).min(self.scale.max(2f32.powi(64)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the scale after each step. In `steps`, `x` is an overflow and `.` a clean step.
    fn scales(hysteresis: u64, steps: &str) -> Vec<f32> {
        let mut scaler = DynamicScale {
            scale: 16.0,
            growth: 2.0,
            backoff: 0.5,
            growth_interval: 2,
            floor: 4.0,
            hysteresis,
            clean_steps: 0,
            overflows: 0,
        };
        let after = |step| {
            scaler.update(step == 'x');
            scaler.scale()
        };
        steps.chars().map(after).collect()
    }

    #[test]
    fn the_scale_halves_to_its_floor_and_doubles_after_clean_steps() {
        assert_eq!(scales(1, ".xxx.x.."), [16.0, 8.0, 4.0, 4.0, 4.0, 4.0, 4.0, 8.0]);
        assert_eq!(scales(1, &".".repeat(400))[399], 2f32.powi(64));
    }

    #[test]
    fn hysteresis_forgives_the_first_overflow_after_each_growth() {
        assert_eq!(scales(2, "xx..x.x"), [16.0, 8.0, 8.0, 16.0, 16.0, 16.0, 8.0]);
    }
}
