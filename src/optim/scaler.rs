//! The loss scale, which lifts small gradients into the range of f16.

/// Chooses the loss scale. A job has one scaler, whatever its layout, and it hears one verdict for
/// each step that had anything to train on.
pub trait LossScaler: Send {
    /// The scale of the next step: finite and above 0. Powers of two add no rounding.
    fn scale(&self) -> f32;

    /// Tells whether the step was skipped, because a gradient overflowed that no scale of its own could
    /// hold. The logits' gradient has none, and infinity fits none.
    fn update(&mut self, overflow: bool);

    /// What a checkpoint keeps of it. Only `motley train` has those.
    #[doc(hidden)]
    fn state(&self) -> Vec<f64> {
        Vec::new()
    }

    /// Takes up a checkpoint's state, which may be that of another kind of scaler.
    #[doc(hidden)]
    fn restore(&mut self, _state: &[f64]) {}
}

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
    pub growth: f32,
    pub backoff: f32,
    pub growth_interval: u64,
    pub floor: f32,
    /// The overflows since the last growth at which the scale starts to fall.
    pub hysteresis: u64,
    pub clean_steps: u64,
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
            (self.scale, self.clean_steps, self.overflows) =
                (scale as f32, clean_steps as u64, overflows as u64);
        }
    }

    fn update(&mut self, overflow: bool) {
        if overflow {
            (self.clean_steps, self.overflows) = (0, self.overflows + 1);
            if self.overflows >= self.hysteresis {
                self.scale = (self.scale * self.backoff).max(self.floor);
            }
            return;
        }
        self.clean_steps += 1;
        if self.clean_steps >= self.growth_interval {
            (self.clean_steps, self.overflows) = (0, 0);
            // Gradients of zero never overflow, and would let it grow to infinity.
            self.scale = (self.scale * self.growth).min(self.scale.max(2f32.powi(64)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The scale after each step, where `x` overflows.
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
