//! The lines, dots and readings that draw a series between two axes.

use indicatif::HumanCount;
use minijinja::{Value, context};

use super::axis::ChartAxis;
use super::format::number;
use crate::report::series::{Bin, Series};

/// A series with more points than this is drawn as a line without dots.
const MOST_DOTS: usize = 40;
/// A chart is cut into at most this many strips, each of which shows its values under the pointer.
const MOST_READINGS: usize = 100;
/// A trend is the mean over about this share of a series, on each side of a point.
const TREND_REACH: f64 = 0.02;

pub fn has_dots(series: &Series) -> bool {
    series.bins().len() <= MOST_DOTS
}

/// Whether any point of the series stands for several steps.
pub fn is_thinned(series: &Series) -> bool {
    series.bins().iter().any(|bin| bin.count > 1)
}

/// Makes SVG paths in a square of 100, with y upwards.
pub struct PathBuilder<'a> {
    pub steps: &'a ChartAxis,
    pub values: &'a ChartAxis,
}

impl PathBuilder<'_> {
    /// The axes, and a default for each part of a plot that only some have.
    pub fn frame(&self) -> Value {
        context! {
            x_ticks => self.steps.ticks(),
            y_ticks => self.values.ticks(),
            is_logarithmic => self.values.is_logarithmic,
            is_thinned => false,
            clipped => (),
            best => (),
            readings => (),
            validation_readings => (),
        }
    }

    /// Draws a moving mean. Its window is centred, so that it does not lag.
    pub fn trend(&self, kind: &str, series: &Series) -> Value {
        let bins = series.bins();
        let reach = (TREND_REACH * bins.len() as f64).ceil() as usize;
        let point = |at: usize| {
            let reach = reach.min(at);
            let window = bins[at - reach..].iter().take(2 * reach + 1).copied().reduce(Bin::joined);
            self.point(&bins[at], window.unwrap_or(bins[at]).mean())
        };
        let line = (0..bins.len()).map(point).collect::<Vec<_>>().join(" ");
        context! { kind, band => (), line, dots => () }
    }

    /// Draws a line through the means, inside a band from the lowest values to the highest.
    pub fn curve(&self, kind: &str, series: &Series) -> Value {
        let bins = series.bins();
        let means = || bins.iter().map(|bin| self.point(bin, bin.mean()));
        let top = bins.iter().map(|bin| self.point(bin, bin.highest));
        let bottom = bins.iter().rev().map(|bin| self.point(bin, bin.lowest));
        context! {
            kind,
            band => is_thinned(series).then(|| top.chain(bottom).collect::<Vec<_>>().join(" ")),
            line => means().collect::<Vec<_>>().join(" "),
            dots => has_dots(series).then(|| dots(means())),
        }
    }

    pub fn marks(&self, kind: &str, series: &Series) -> Value {
        let points = series.bins().iter().map(|bin| self.point(bin, bin.highest));
        context! { kind, band => (), line => (), dots => dots(points) }
    }

    /// Makes the texts that appear under the pointer, each with the strip that it belongs to.
    pub fn readings(&self, series: &Series) -> Value {
        let bins = series.bins();
        let strips = bins.chunks(bins.len().div_ceil(MOST_READINGS).max(1));
        let strips = strips.filter_map(|strip| strip.iter().copied().reduce(Bin::joined));
        let reading = |strip: Bin| {
            let first = HumanCount(strip.first_step);
            let last = HumanCount(strip.last_step);
            let [mean, low, high] = [strip.mean(), strip.lowest, strip.highest].map(number);
            let text = match strip.count {
                1 => format!("step {first}: {mean}"),
                _ => format!("steps {first} to {last}: mean {mean}, from {low} to {high}"),
            };
            let left = self.steps.position(strip.first_step as f64 - 0.5).max(0.0);
            let right = self.steps.position(strip.last_step as f64 + 0.5).min(100.0);
            context! { text, left, right }
        };
        strips.map(reading).collect()
    }

    fn point(&self, bin: &Bin, value: f64) -> String {
        format!("{},{}", self.steps.position(bin.middle_step()), self.values.position(value))
    }
}

/// Draws dots as strokes of no length, whose round caps stay round however the square is stretched.
fn dots(points: impl Iterator<Item = String>) -> String {
    points.map(|point| format!("M{point}h0")).collect()
}
