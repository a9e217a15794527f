//! A worker's part in keeping f16 tensors in range: it takes up the scales that the coordinator chose.

use std::sync::Arc;

use super::Worker;
use crate::gpu::Dtype;
use crate::kernels::{Scales, Site};

impl Worker {
    /// Between orders, for an evaluation.
    pub(super) fn set_scales(&mut self, scales: Arc<Scales>) {
        if self.adopt_scales(scales) {
            self.shards.restore(&mut self.kernels);
            self.gather_weights();
        }
    }

    /// Returns whether any weight of the job has a new scale. All workers must then write their
    /// working weights again, and hand them out.
    pub(super) fn adopt_scales(&mut self, scales: Arc<Scales>) -> bool {
        let sites = &mut self.kernels.sites;
        let weights_differ = sites.scales.weights_differ(&scales);
        sites.scales = scales;
        for (&parameter, weight) in &mut self.weights {
            // A frozen weight keeps the scale that it was loaded with.
            if weight.gradient.is_some() && weight.working.dtype() == Dtype::F16 {
                let scale = sites.scale_of(Site::Weight(parameter.0));
                weight.working = weight.working.clone().with_scale(scale);
                self.shards.set_scale(parameter, scale);
            }
        }
        weights_differ
    }
}
