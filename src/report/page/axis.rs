//! Where a value stands on an axis, and which round values label it.

use minijinja::{Value, context};

use super::format::{number, percent};

/// About this many gaps between ticks.
const GAPS: f64 = 5.0;

pub struct Axis {
    low: f64,
    high: f64,
    pub is_logarithmic: bool,
    ticks: Vec<f64>,
}

impl Axis {
    /// From a round value at or below `low` to one at or above `high`.
    pub fn linear(low: f64, high: f64) -> Self {
        // A flat line gets room round it, and its ticks get labels that differ.
        let lack = (high.abs() * 0.02 - (high - low)).max(0.0) / 2.0;
        let (low, high) =
            if high == 0.0 && low == 0.0 { (0.0, 1.0) } else { (low - lack, high + lack) };
        let gap = round_gap(high - low);
        let multiples = (low / gap).floor() as i64..=(high / gap).ceil() as i64;
        Self::through(multiples.map(|multiple| multiple as f64 * gap).collect(), false)
    }

    /// With ticks at powers of `base`. `low` is positive.
    pub fn logarithmic(low: f64, high: f64, base: f64) -> Self {
        let exponent = |value: f64| value.log2() / base.log2();
        let (first, last) = (exponent(low).floor(), exponent(high).ceil());
        let (first, last) = if first == last { (first - 1.0, last + 1.0) } else { (first, last) };
        let stride = ((last - first) / GAPS).ceil();
        let gaps = ((last - first) / stride).ceil() as u32;
        let ticks = (0..=gaps).map(|gap| base.powf(first + f64::from(gap) * stride));
        Self::through(ticks.collect(), true)
    }

    /// From 0 to exactly `end`, with ticks at least `finest` apart.
    pub fn up_to(end: f64, finest: f64) -> Self {
        let high = end.max(finest);
        let gap = round_gap(high).max(finest);
        let ticks = (0..=(high / gap) as u32).map(|multiple| f64::from(multiple) * gap).collect();
        Self { low: 0.0, high, is_logarithmic: false, ticks }
    }

    fn through(ticks: Vec<f64>, is_logarithmic: bool) -> Self {
        Self { low: ticks[0], high: ticks[ticks.len() - 1], is_logarithmic, ticks }
    }

    /// In percent from the low end.
    pub fn place(&self, value: f64) -> f64 {
        let [low, high, value] =
            [self.low, self.high, value].map(|at| if self.is_logarithmic { at.ln() } else { at });
        percent(value - low, high - low)
    }

    pub fn ticks(&self) -> Value {
        let tick = |&tick: &f64| context! { at => self.place(tick), label => number(tick) };
        self.ticks.iter().map(tick).collect()
    }
}

/// 1, 2 or 5 times a power of ten.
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
        assert_eq!(Axis::linear(0.3, 5.6).ticks, [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
        assert_eq!(Axis::logarithmic(4096.0, 4096.0, 2.0).ticks, [2048.0, 4096.0, 8192.0]);
        assert_eq!(Axis::up_to(2.0, 1.0).ticks, [0.0, 1.0, 2.0]);
    }

    #[test]
    fn any_range_fits_between_a_few_ticks_with_labels_that_differ() {
        let ranges = [(0.0, 0.0), (2.5, 2.5), (2.30001, 2.30002), (-1e-9, 3.0), (1e-30, 3e38)];
        for (low, high) in ranges {
            let logarithmic = (low > 0.0).then(|| Axis::logarithmic(low, high, 10.0));
            for axis in logarithmic.into_iter().chain([Axis::linear(low, high)]) {
                let labels: Vec<_> = axis.ticks.iter().copied().map(number).collect();
                assert!((2..=9).contains(&labels.len()), "{labels:?}");
                assert!(labels.windows(2).all(|pair| pair[0] != pair[1]), "{labels:?}");
                assert!(0.0 <= axis.place(low) && axis.place(high) <= 100.0, "{labels:?}");
            }
        }
    }
}
