//! Quantities over the steps.

use indicatif::HumanCount;
use minijinja::{Value, context};

use super::axis::Axis;
use super::format::number;
use crate::report::history::History;
use crate::report::series::{Bucket, Series};

/// Values further apart than this factor would flatten each other on a linear axis.
const WIDEST_LINEAR_RATIO: f64 = 40.0;
/// More points than this are a line alone.
const MOST_DOTS: usize = 40;
/// The strips of a chart that show their values under the pointer.
const MOST_READINGS: usize = 100;

#[derive(Clone, Copy)]
enum Scale {
    Fitted,
    FromZero,
    PowersOfTwo,
}

/// What is drawn over a chart's own series.
#[derive(Clone, Copy)]
enum Overlay<'a> {
    Validation(&'a Series),
    Skips(&'a Series),
}

pub fn all(history: &History) -> Value {
    let steps = Axis::up_to(history.last_step as f64, 1.0);
    let (validation, skips) =
        (Overlay::Validation(&history.validation_loss), Overlay::Skips(&history.skips));
    let charts = [
        ("Loss", &history.loss, Scale::Fitted, Some(validation)),
        ("Gradient norm", &history.grad_norm, Scale::Fitted, None),
        ("Learning rate", &history.lr, Scale::FromZero, None),
        ("Loss scale", &history.loss_scale, Scale::PowersOfTwo, Some(skips)),
        ("Tokens a second", &history.tokens_per_second, Scale::FromZero, None),
    ];
    let chart = |(title, series, scale, overlay)| {
        context! { title, plot => plot(&steps, series, scale, overlay) }
    };
    charts.into_iter().map(chart).collect()
}

/// None if there is no point to draw.
fn plot(
    steps: &Axis,
    series: &Series,
    scale: Scale,
    overlay: Option<Overlay<'_>>,
) -> Option<Value> {
    let other = overlay.map(|(Overlay::Validation(other) | Overlay::Skips(other))| other);
    let whole =
        [series].into_iter().chain(other).filter_map(Series::whole).reduce(Bucket::joined)?;
    let (low, high) = (whole.lowest, whole.highest);
    let values = match scale {
        Scale::PowersOfTwo if low > 0.0 => Axis::logarithmic(low, high, 2.0),
        Scale::Fitted if low > 0.0 && high > low * WIDEST_LINEAR_RATIO => {
            Axis::logarithmic(low, high, 10.0)
        }
        Scale::FromZero => Axis::linear(0.0, high),
        _ => Axis::linear(low, high),
    };
    let frame = Frame { steps, values: &values };
    // Only of points that are drawn as dots: more would cover the readings under them.
    let validation_readings = match overlay {
        Some(Overlay::Validation(other)) if has_dots(other) => Some(frame.readings(other)),
        _ => None,
    };
    let overlay = overlay.filter(|_| other.is_some_and(|other| !other.buckets().is_empty()));
    let overlay = overlay.map(|overlay| match overlay {
        Overlay::Validation(other) => frame.curve("validation", other),
        Overlay::Skips(other) => frame.marks("skipped", other),
    });
    Some(context! {
        x_ticks => steps.ticks(),
        y_ticks => values.ticks(),
        is_logarithmic => values.is_logarithmic,
        is_thinned => is_thinned(series),
        layers => Value::from_iter([frame.curve("training", series)].into_iter().chain(overlay)),
        readings => frame.readings(series),
        validation_readings,
    })
}

fn has_dots(series: &Series) -> bool {
    series.buckets().len() <= MOST_DOTS
}

fn is_thinned(series: &Series) -> bool {
    series.buckets().iter().any(|bucket| bucket.count > 1)
}

/// Makes SVG paths in a square of 100, with y upwards.
struct Frame<'a> {
    steps: &'a Axis,
    values: &'a Axis,
}

impl Frame<'_> {
    /// A line through the means, in a band from the lowest values to the highest.
    fn curve(&self, kind: &str, series: &Series) -> Value {
        let buckets = series.buckets();
        let means = || buckets.iter().map(|bucket| self.point(bucket, bucket.mean()));
        let top = buckets.iter().map(|bucket| self.point(bucket, bucket.highest));
        let bottom = buckets.iter().rev().map(|bucket| self.point(bucket, bucket.lowest));
        context! {
            kind,
            band => is_thinned(series).then(|| top.chain(bottom).collect::<Vec<_>>().join(" ")),
            line => means().collect::<Vec<_>>().join(" "),
            dots => has_dots(series).then(|| dots(means())),
        }
    }

    fn marks(&self, kind: &str, series: &Series) -> Value {
        let points = series.buckets().iter().map(|bucket| self.point(bucket, bucket.highest));
        context! { kind, band => (), line => (), dots => dots(points) }
    }

    fn readings(&self, series: &Series) -> Value {
        let buckets = series.buckets();
        let strips = buckets.chunks(buckets.len().div_ceil(MOST_READINGS).max(1));
        let strips = strips.filter_map(|strip| strip.iter().copied().reduce(Bucket::joined));
        let reading = |strip: Bucket| {
            let (first, last) = (HumanCount(strip.first_step), HumanCount(strip.last_step));
            let [mean, low, high] = [strip.mean(), strip.lowest, strip.highest].map(number);
            let text = match strip.count {
                1 => format!("step {first}: {mean}"),
                _ => format!("steps {first} to {last}: mean {mean}, from {low} to {high}"),
            };
            let left = self.steps.place(strip.first_step as f64 - 0.5).max(0.0);
            let right = self.steps.place(strip.last_step as f64 + 0.5).min(100.0);
            context! { text, left, right }
        };
        strips.map(reading).collect()
    }

    fn point(&self, bucket: &Bucket, value: f64) -> String {
        format!("{},{}", self.steps.place(bucket.middle_step()), self.values.place(value))
    }
}

/// Strokes of no length, whose round caps stay round however the square is stretched.
fn dots(points: impl Iterator<Item = String>) -> String {
    points.map(|point| format!("M{point}h0")).collect()
}
