//! The report's charts, each of which shows a quantity over the steps.

use minijinja::{Value, context};

use super::axis::{ChartAxis, WIDEST_LINEAR_RATIO};
use super::loss;
use super::paths::{PathBuilder, has_dots, is_thinned};
use crate::report::history::{History, RewardSeries};
use crate::report::series::{Bin, Series};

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
