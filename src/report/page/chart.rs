//! The report's charts, each of which shows a quantity over the steps.

use indicatif::HumanCount;
use minijinja::{Value, context};

use super::axis::ChartAxis;
use super::format::number;
use super::loss;
use crate::report::history::{History, RewardSeries};
use crate::report::series::{Bin, Series};

/// Values further apart than this factor would flatten each other on a linear axis.
pub const WIDEST_LINEAR_RATIO: f64 = 40.0;
/// A series with more points than this is drawn as a line without dots.
const MOST_DOTS: usize = 40;
/// A chart is cut into at most this many strips, each of which shows its values under the pointer.
const MOST_READINGS: usize = 100;
/// A trend is the mean over about this share of a series, on each side of a point.
const TREND_REACH: f64 = 0.02;

#[derive(Clone, Copy)]
enum AxisScale {
    /// Covers just the values, logarithmically if they are far apart.
    Fitted,
    FromZero,
    PowersOfTwo,
}

pub fn all(history: &History) -> Value {
    let steps = ChartAxis::up_to(history.last_step as f64, 1.0);
    let chart = |title: &str, series, scale, skips| {
        context! { title, is_wide => false, plot => plot(&steps, series, scale, skips) }
    };
    let wide = |title: &str, plot| context! { title, is_wide => true, plot };
    let mut charts = vec![wide("Loss", loss::plot(&steps, history))];
    let by_file = loss::plot_by_file(&steps, history);
    charts.extend(by_file.map(|plot| wide("Validation loss by file", Some(plot))));
    charts.extend(reward_charts(&steps, &history.rewards, &history.validation_rewards));
    charts.extend([
        chart("Gradient norm", &history.grad_norm, AxisScale::Fitted, None),
        chart("Learning rate", &history.lr, AxisScale::FromZero, None),
        chart("Loss scale", &history.loss_scale, AxisScale::PowersOfTwo, Some(&history.skips)),
        chart("Tokens a second", &history.tokens_per_second, AxisScale::FromZero, None),
    ]);
    charts.into()
}

/// The margin and the accuracy, or nothing for a run without pairs.
fn reward_charts(
    steps: &ChartAxis,
    training: &RewardSeries,
    held_out: &RewardSeries,
) -> Vec<Value> {
    let margins = [&training.margin, &held_out.margin].into_iter().filter_map(Series::whole);
    let Some(Bin { lowest, highest, .. }) = margins.reduce(Bin::joined) else { return Vec::new() };
    let chart = |title: &str, values, training, held_out| {
        let paths = PathBuilder { steps, values: &values };
        context! { title, is_wide => false, plot => reward_plot(&paths, training, held_out) }
    };
    vec![
        chart(
            "Reward margin",
            ChartAxis::linear(lowest, highest),
            &training.margin,
            &held_out.margin,
        ),
        chart(
            "Reward accuracy",
            ChartAxis::linear(0.0, 1.0),
            &training.accuracy,
            &held_out.accuracy,
        ),
    ]
}

fn reward_plot(paths: &PathBuilder, training: &Series, held_out: &Series) -> Value {
    let mut curves = vec![("training", training), ("validation", held_out)];
    curves.retain(|(_, series)| !series.bins().is_empty());
    let keys = curves.iter().map(|&(kind, _)| context! { kind, label => kind });
    context! {
        is_thinned => is_thinned(training),
        layers => Value::from_iter(curves.iter().map(|(kind, series)| paths.curve(kind, series))),
        keys => Value::from_iter(keys.filter(|_| curves.len() > 1)),
        readings => paths.readings(training),
        validation_readings => has_dots(held_out).then(|| paths.readings(held_out)),
        ..paths.frame()
    }
}

/// Returns what the template needs to draw a series, or `None` if it has no point.
fn plot(
    steps: &ChartAxis,
    series: &Series,
    scale: AxisScale,
    skips: Option<&Series>,
) -> Option<Value> {
    let Bin { lowest: low, highest: high, .. } = series.whole()?;
    let values = match scale {
        AxisScale::PowersOfTwo if low > 0.0 => ChartAxis::logarithmic(low, high, 2.0),
        AxisScale::Fitted if low > 0.0 && high > low * WIDEST_LINEAR_RATIO => {
            ChartAxis::logarithmic(low, high, 10.0)
        }
        AxisScale::FromZero => ChartAxis::linear(0.0, high),
        _ => ChartAxis::linear(low, high),
    };
    let paths = PathBuilder { steps, values: &values };
    let skips = skips.filter(|skips| !skips.bins().is_empty());
    let marks = skips.map(|skips| paths.marks("skipped", skips));
    Some(context! {
        is_thinned => is_thinned(series),
        layers => Value::from_iter([paths.curve("training", series)].into_iter().chain(marks)),
        keys => Value::from_iter(skips.map(|_| context! { kind => "skipped", label => "skipped step" })),
        readings => paths.readings(series),
        ..paths.frame()
    })
}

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

    fn marks(&self, kind: &str, series: &Series) -> Value {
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
