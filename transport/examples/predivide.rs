//! Why the division of a mean is split around its sum.
//!
//! 1024 replicas average their gradients in f16 through a real ring. Dividing after the sum
//! overflows on large gradients, dividing before it flushes tiny ones to zero, and dividing by 32
//! on each side does neither.
//!
//! ```text
//! cargo run --release --example predivide
//! ```

use bytes::Bytes;
use half::f16;
use motley_transport::{Divisors, Dtype, Mesh, Result, Tag};
use tokio::task::JoinSet;

pub(crate) const REPLICAS: usize = 1024;
const ELEMENTS: usize = 16;

/// The typical size of a gradient that a high loss scale has made large.
pub(crate) const LARGE: f32 = 500.0;
/// The typical size of one near the bottom of f16's range.
pub(crate) const TINY: f32 = 1e-5;

/// What became of a mean.
#[derive(Debug, PartialEq)]
pub(crate) enum Outcome {
    /// A partial sum passed 65504, so the step would be skipped.
    Overflow,
    /// Every element came out as zero, and nothing would tell the trainer.
    Underflow,
    /// The largest error of any element, relative to the exact mean.
    Mean { error: f64 },
}

/// Averages gradients of about `size` over all replicas.
pub(crate) async fn average(size: f32, divisors: Divisors) -> Result<Outcome> {
    let members: Vec<usize> = (0..REPLICAS).collect();
    let tag = Tag { channel: 0, round: 0, index: 0 };
    let mut replicas = JoinSet::new();
    for mesh in Mesh::in_memory(REPLICAS) {
        let addend: Vec<f16> = (0..ELEMENTS)
            .map(|element| f16::from_f32(gradient(size, mesh.rank(), element) / divisors.pre))
            .collect();
        // Replica 0 owns this small tensor, and the other shards are empty.
        let mut shards = vec![Bytes::new(); REPLICAS];
        shards[0] = Bytes::copy_from_slice(bytemuck::cast_slice(&addend));
        let ring = mesh.ring(&members);
        replicas.spawn(async move { ring.reduce_scatter(tag, Dtype::F16, shards).await });
    }

    let mut sums: Vec<f16> = Vec::new();
    for reduced in replicas.join_all().await {
        let reduced = reduced?;
        if reduced.overflow {
            return Ok(Outcome::Overflow);
        }
        sums.extend(bytemuck::pod_collect_to_vec::<u8, f16>(&reduced.sum));
    }
    if sums.iter().all(|&sum| sum == f16::ZERO) {
        return Ok(Outcome::Underflow);
    }
    let errors = sums.iter().enumerate().map(|(element, sum)| {
        let mean = sum.to_f32() / divisors.post;
        (f64::from(mean) / exact_mean(size, element) - 1.0).abs()
    });
    Ok(Outcome::Mean { error: errors.fold(0.0, f64::max) })
}

/// Spread evenly from 0 to twice `size`, and different on every replica.
fn gradient(size: f32, replica: usize, element: usize) -> f32 {
    let position = (replica * ELEMENTS + element) as f64 * std::f64::consts::SQRT_2;
    2.0 * size * position.fract() as f32
}

fn exact_mean(size: f32, element: usize) -> f64 {
    let gradients = (0..REPLICAS).map(|replica| f64::from(gradient(size, replica, element)));
    gradients.sum::<f64>() / REPLICAS as f64
}

fn describe(outcome: &Outcome) -> String {
    match outcome {
        Outcome::Overflow => "overflows".into(),
        Outcome::Underflow => "underflows to 0".into(),
        Outcome::Mean { error } => format!("within {:.2}%", 100.0 * error),
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    println!("The mean of {REPLICAS} replicas' gradients, summed in f16\n");
    let large = format!("near {LARGE}");
    let tiny = format!("near {TINY:e}");
    println!("{:<12}{:>6}{:>6}   {large:<16}{tiny}", "divide", "pre", "post");
    for (name, divisors) in [
        ("afterwards", Divisors::with_pre(REPLICAS, 1.0)),
        ("first", Divisors::with_pre(REPLICAS, REPLICAS as f32)),
        ("split", Divisors::for_replicas(REPLICAS)),
    ] {
        let large = describe(&average(LARGE, divisors).await?);
        let tiny = describe(&average(TINY, divisors).await?);
        println!("{name:<12}{:>6}{:>6}   {large:<16}{tiny}", divisors.pre, divisors.post);
    }
    Ok(())
}
