//! Where a value stands on an axis, and which round values label it.

use minijinja::{Value, context};

use super::format::{number, percent};

/// Values further apart than this factor would flatten each other on a linear axis.
pub const WIDEST_LINEAR_RATIO: f64 = 40.0;
/// An axis has about this many gaps between its ticks.
const GAPS: f64 = 5.0;

pub struct ChartAxis {
    low: f64,
    high: f64,
    pub is_logarithmic: bool,
    ticks: Vec<f64>,
}

impl ChartAxis {
    /// Makes an axis from a round value at or below `low` to one at or above `high`.
    pub fn linear(low: f64, high: f64) -> Self {
        // The range is widened for a flat line, so that its ticks get labels that differ.
        let padding = (high.abs() * 0.02 - (high - low)).max(0.0) / 2.0;
        let is_all_zero = low == 0.0 && high == 0.0;
        let low = low - padding;
        let high = if is_all_zero { 1.0 } else { high + padding };
        let gap = round_gap(high - low);
        let multiples = (low / gap).floor() as i64..=(high / gap).ceil() as i64;
        Self::through(multiples.map(|multiple| multiple as f64 * gap).collect(), false)
    }

    /// Makes an axis with ticks at powers of `base`. `low` must be positive.
    pub fn logarithmic(low: f64, high: f64, base: f64) -> Self {
        let exponent = |value: f64| value.log2() / base.log2();
        let mut first = exponent(low).floor();
        let mut last = exponent(high).ceil();
        if first == last {
            first -= 1.0;
            last += 1.0;
        }
        let stride = ((last - first) / GAPS).ceil();
        let gaps = ((last - first) / stride).ceil() as u32;
        let ticks = (0..=gaps).map(|gap| base.powf(first + f64::from(gap) * stride));
        Self::through(ticks.collect(), true)
    }

    /// Makes an axis from 0 to exactly `end`, with ticks at least `finest` apart.
    pub fn up_to(end: f64, finest: f64) -> Self {
        let high = end.max(finest);
        let gap = round_gap(high).max(finest);
        let ticks = (0..=(high / gap) as u32).map(|multiple| f64::from(multiple) * gap).collect();
        Self { low: 0.0, high, is_logarithmic: false, ticks }
    }

    fn through(ticks: Vec<f64>, is_logarithmic: bool) -> Self {
        Self { low: ticks[0], high: ticks[ticks.len() - 1], is_logarithmic, ticks }
    }

    /// Returns where a value stands, in percent from the low end.
    pub fn position(&self, value: f64) -> f64 {
        let [low, high, value] =
            [self.low, self.high, value].map(|at| if self.is_logarithmic { at.ln() } else { at });
        percent(value - low, high - low)
    }

    pub fn ticks(&self) -> Value {
        let tick = |&tick: &f64| context! { at => self.position(tick), label => number(tick) };
        self.ticks.iter().map(tick).collect()
    }
}

/// Returns a gap between ticks that is 1, 2 or 5 times a power of ten.
fn round_gap(range: f64) -> f64 {
    let even = range / GAPS;
    let power = 10f64.powf(even.log10().floor());
    let digit = match even / power {
        ..1.4 => 1.0,
        ..3.2 => 2.0,
        ..7.0 => 5.0,
        _ => 10.0,
    };
    digit * power
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_are_round() {
        assert_eq!(ChartAxis::linear(0.3, 5.6).ticks, [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
        assert_eq!(ChartAxis::logarithmic(4096.0, 4096.0, 2.0).ticks, [2048.0, 4096.0, 8192.0]);
        assert_eq!(ChartAxis::up_to(2.0, 1.0).ticks, [0.0, 1.0, 2.0]);
    }

    #[test]
    fn any_range_fits_between_a_few_ticks_with_labels_that_differ() {
        let ranges = [(0.0, 0.0), (2.5, 2.5), (2.30001, 2.30002), (-1e-9, 3.0), (1e-30, 3e38)];
        for (low, high) in ranges {
            let logarithmic = (low > 0.0).then(|| ChartAxis::logarithmic(low, high, 10.0));
            for axis in logarithmic.into_iter().chain([ChartAxis::linear(low, high)]) {
                let labels: Vec<_> = axis.ticks.iter().copied().map(number).collect();
                assert!((2..=9).contains(&labels.len()), "{labels:?}");
                assert!(labels.windows(2).all(|pair| pair[0] != pair[1]), "{labels:?}");
                assert!(0.0 <= axis.position(low) && axis.position(high) <= 100.0, "{labels:?}");
            }
        }
    }
}
