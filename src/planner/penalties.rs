//! What each complication of a layout must gain to be worth having.

/// Without a barrier, forward passes are redone whenever gradients are clipped.
const NO_BARRIER: f64 = 1.02;
/// Offloading pins memory that the host's other programs then lack.
const OFFLOAD: f64 = 1.02;
const TWO_STAGES: f64 = 1.002;
const RECOMPUTE: f64 = 1.002;
/// A larger microbatch takes memory and lengthens a redo.
const DOUBLE_MICROBATCH: f64 = 1.005;
/// Every device is one more that can fail.
const EACH_DEVICE: f64 = 0.0005;

pub struct Complications {
    pub devices: usize,
    pub micro_batch_size: usize,
    pub lacks_barrier: bool,
    pub has_two_stages: bool,
    pub recomputes: bool,
    pub offloads: bool,
}

impl Complications {
    /// The factor that turns a step time into the cost by which layouts are compared.
    pub fn penalty(&self) -> f64 {
        let counts = [
            (NO_BARRIER, u32::from(self.lacks_barrier)),
            (OFFLOAD, u32::from(self.offloads)),
            (TWO_STAGES, u32::from(self.has_two_stages)),
            (RECOMPUTE, u32::from(self.recomputes)),
            (DOUBLE_MICROBATCH, self.micro_batch_size.ilog2()),
        ];
        let factors =
            counts.into_iter().flat_map(|(factor, count)| (0..count).map(move |_| factor));
        factors.product::<f64>() * (1.0 + EACH_DEVICE * self.devices as f64)
    }
}
