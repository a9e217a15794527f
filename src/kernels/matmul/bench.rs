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
    /// None if the variant gave a wrong answer or did not compile.
    pub gflops: Option<f64>,
    pub times_naive: Option<f64>,
}

/// Times the naive variant and then every other, on cubes of `size`.
pub fn measure(
    gpu: &Arc<Gpu>,
    size: usize,
    mut report: impl FnMut(Figure) -> Result<()>,
) -> Result<()> {
    let (stream, gigaflops) = (&mut Stream::new(gpu), 2e-9 * (size as f64).powi(3));
    for dtype in [Dtype::F32, Dtype::F16] {
        for order in Order::ALL {
            let form = Form::usual(order, dtype);
            let (product, mut naive) = (Trial::new(stream, form, [size; 3]).product, None);
            for variant in
                [Variant::Naive].into_iter().chain(Variant::candidates(&gpu.limits, dtype))
            {
                let gflops = match gives_right_answer(stream, variant, form)? {
                    true => Some(gigaflops / seconds(stream, variant, &product, 5)?),
                    false => None,
                };
                if variant == Variant::Naive {
                    naive = gflops;
                }
                let times_naive = gflops.zip(naive).map(|(own, naive)| own / naive);
                report(Figure { order, dtype, variant: variant.to_string(), gflops, times_naive })?;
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
