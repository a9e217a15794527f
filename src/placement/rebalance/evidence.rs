//! Tells a lasting difference from noise and spikes.

use crate::statistics::{median_high, quantile};

/// A difference must show in this many samples in a row, with at most one exception.
pub const WINDOW: usize = 7;
/// Noise is the size that this share of the jumps from one sample to the next stay below. A change
/// of level is one jump and a spike is two, so a few of either do not count as noise.
const NOISE_QUANTILE: f64 = 0.7;
/// A difference must pass its threshold by this many such jumps. For Gaussian noise that is 2.2
/// standard deviations of a sample, and nearly 5 of a window's median.
const NOISE_MARGIN: f64 = 1.5;

/// The last window of a series, or all of a shorter one.
pub fn recent<T>(series: &[T]) -> &[T] {
    &series[series.len().saturating_sub(WINDOW)..]
}

/// Whether a series, oldest first, has clearly been above `threshold` for its last window, and still is.
pub fn is_clearly_above(series: &[f64], threshold: f64) -> bool {
    let window = recent(series);
    let jumps = series.windows(2).map(|pair| (pair[1] - pair[0]).abs());
    let noise = quantile(jumps, NOISE_QUANTILE).unwrap_or(0.0);
    window.iter().filter(|&&value| value > threshold).count() >= WINDOW - 1
        && window.last().is_some_and(|&newest| newest > threshold)
        && median_high(window.iter().copied())
            .is_some_and(|level| level > threshold + NOISE_MARGIN * noise)
}
