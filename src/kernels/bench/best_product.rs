//! The fastest that a device multiplies, as a yardstick for a whole training step.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::error::Result;
use crate::gpu::DeviceKind;
use crate::kernels::tuner::{TimedWork, best_seconds};
use crate::kernels::tuning::{Operation, WorkShape};
use crate::kernels::{Kernels, MatmulOrder, Tuning};

/// The device's chosen product on a cube that fills it, in its fastest order.
pub struct BestProduct {
    kernels: Kernels,
    workload: TimedWork,
    flops: f64,
}

impl BestProduct {
    pub fn find(tuning: &Arc<Tuning>) -> Result<Self> {
        let size = if tuning.gpu().info.kind == DeviceKind::Software { 512 } else { 2048 };
        let mut kernels = Kernels::new(tuning);
        let orders = MatmulOrder::ALL.map(|order| {
            TimedWork::new(&mut kernels, Operation::Product(order), WorkShape::Product([size; 3]))
        });
        let timed = best_seconds(&mut kernels, &orders)?.into_iter().zip(orders);
        let (_, workload) = timed.min_by(|a, b| a.0.total_cmp(&b.0)).expect("three orders");
        Ok(Self { flops: workload.work(&mut kernels).flops as f64, workload, kernels })
    }

    /// Its mean GFLOP/s over about `span`.
    pub fn gflops_for(&mut self, span: Duration) -> Result<f64> {
        let start = Instant::now();
        let mut seconds = Vec::new();
        while seconds.is_empty() || start.elapsed() < span {
            seconds.push(self.workload.seconds(&mut self.kernels, 1)?);
        }
        Ok(self.flops * seconds.len() as f64 / seconds.iter().sum::<f64>() / 1e9)
    }
}
