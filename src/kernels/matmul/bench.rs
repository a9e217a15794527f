//! The speed of matrix products.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::check::{Trial, gives_right_answer};
use super::{Form, Order, Product, Variant};
use crate::error::Result;
use crate::gpu::{Dtype, Gpu, Stream};

/// The shortest stretch worth timing: the wait for a submission must not count for much.
const STRETCH: Duration = Duration::from_millis(20);

/// One variant on one product.
#[derive(Debug, Serialize)]
pub struct Figure {
    pub order: Order,
    pub dtype: Dtype,
    pub variant: String,
    pub size: usize,
    /// None if the variant gave a wrong answer or did not compile.
    pub gflops: Option<f64>,
}

/// Times every variant, and the naive one, on cubes of `size`.
pub fn measure(gpu: &Arc<Gpu>, size: usize, mut report: impl FnMut(Figure)) -> Result<()> {
    let stream = &mut Stream::new(gpu);
    for dtype in [Dtype::F32, Dtype::F16] {
        for order in Order::ALL {
            let form = Form::usual(order, dtype);
            let product = Trial::new(stream, form, [size; 3]).product;
            for variant in
                [Variant::Naive].into_iter().chain(Variant::candidates(&gpu.limits, dtype))
            {
                let gflops = match gives_right_answer(stream, variant, form)? {
                    true => {
                        Some(2e-9 * (size as f64).powi(3) / seconds(stream, variant, &product, 5)?)
                    }
                    false => None,
                };
                report(Figure { order, dtype, variant: variant.to_string(), size, gflops });
            }
        }
    }
    Ok(())
}

/// The time of one run, from the best of some stretches: other work only ever adds time.
pub(super) fn seconds(
    stream: &mut Stream,
    variant: Variant,
    product: &Product,
    stretches: usize,
) -> Result<f64> {
    let (mut runs, mut best, mut timed) = (1, f64::INFINITY, 0);
    stream.finish()?;
    while timed < stretches {
        let start = Instant::now();
        (0..runs).for_each(|_| product.run(variant, stream));
        stream.finish()?;
        let took = start.elapsed();
        best = best.min(took.as_secs_f64() / f64::from(runs));
        if took < STRETCH && runs < 1024 { runs *= 2 } else { timed += 1 }
    }
    Ok(best)
}
