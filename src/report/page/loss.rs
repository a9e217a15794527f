//! The charts of the losses, which are there to show whether a run still learns or overfits.

use indicatif::HumanCount;
use minijinja::{Value, context};

use super::axis::{ChartAxis, WIDEST_LINEAR_RATIO};
use super::format::number;
use super::paths::{PathBuilder, has_dots, is_thinned};
use crate::report::history::History;
use crate::report::series::{Bin, Series};

/// The steps in this first share of a run are its start, whose losses may lie far above the rest.
const START_SHARE: f64 = 0.1;
/// The start may take this much of the axis, as a share of what the rest takes.
const ROOM_FOR_START: f64 = 0.5;
/// The start of a run with fewer steps is not told from the rest.
const FEWEST_STEPS_TO_CLIP: u64 = 20;
/// The style sheet has this many colours for files.
const FILE_COLOURS: usize = 8;

/// The training loss with the validation loss. None if neither has a point.
pub fn plot(steps: &ChartAxis, history: &History) -> Option<Value> {
    let History { loss, validation_loss, .. } = history;
    let (values, clipped) = axis(&[loss, validation_loss], history)?;
    let paths = PathBuilder { steps, values: &values };
    let has_validation = !validation_loss.bins().is_empty();
    let mut layers = Vec::new();
    if has_dots(loss) {
        layers.push(paths.curve("training", loss));
    } else {
        layers.extend([paths.curve("training faint", loss), paths.trend("training", loss)]);
    }
    layers.extend(has_validation.then(|| paths.curve("validation", validation_loss)));
    let keys = ["training", "validation"].map(|kind| context! { kind, label => kind });
    Some(context! {
        layers,
        clipped,
        keys => if has_validation { keys.to_vec() } else { Vec::new() },
        best => best_mark(&paths, history),
        is_thinned => is_thinned(loss),
        readings => paths.readings(loss),
        // More than a few would cover the readings of the training loss.
        validation_readings => has_dots(validation_loss).then(|| paths.readings(validation_loss)),
        ..paths.frame()
    })
}

/// The validation loss of each held-out file. None unless there are several.
pub fn plot_by_file(steps: &ChartAxis, history: &History) -> Option<Value> {
    let files = &history.validation_loss_by_file;
    let (values, clipped) = axis(&Vec::from_iter(files.values()), history)?;
    let paths = PathBuilder { steps, values: &values };
    let kinds = || (0..FILE_COLOURS).cycle().map(|colour| format!("file-{colour}")).zip(files);
    let keys = kinds().map(|(kind, (name, series))| {
        let latest = series.latest().map(|loss| format!(": {}", number(loss)));
        context! { kind, label => format!("{name}{}", latest.unwrap_or_default()) }
    });
    Some(context! {
        layers => Value::from_iter(kinds().map(|(kind, (_, series))| paths.curve(&kind, series))),
        clipped,
        keys => Value::from_iter(keys),
        ..paths.frame()
    })
}

/// One axis for all of `series`, which cuts off a start that would flatten the rest. It then also
/// returns the highest value.
fn axis(series: &[&Series], history: &History) -> Option<(ChartAxis, Option<String>)> {
    let bins = || series.iter().flat_map(|series| series.bins()).copied();
    let Bin { lowest: low, highest, .. } = bins().reduce(Bin::joined)?;
    let best = history.standing.best();
    let start_end = match history.last_step {
        ..FEWEST_STEPS_TO_CLIP => 0,
        steps => (START_SHARE * steps as f64) as u64,
    };
    let rest = bins().filter(|bin| bin.last_step >= start_end).map(|bin| bin.highest);
    let rest_high = rest.chain(best.map(|best| best.loss)).reduce(f64::max).unwrap_or(highest);
    let high = highest.min(rest_high + ROOM_FOR_START * (rest_high - low));
    // A training loss near zero must not bend the axis, since that would flatten the validation loss.
    let least_that_matters = best.map_or(low, |best| best.loss);
    let axis = if low > 0.0 && high > least_that_matters * WIDEST_LINEAR_RATIO {
        ChartAxis::logarithmic(low, high, 10.0)
    } else {
        ChartAxis::linear(low, high)
    };
    let clipped = (axis.position(highest) > 100.0).then(|| number(highest));
    Some((axis, clipped))
}

fn best_mark(paths: &PathBuilder, history: &History) -> Option<Value> {
    let best = history.standing.best().filter(|_| history.last_step > 0)?;
    Some(context! {
        left => paths.steps.position(best.step as f64),
        bottom => paths.values.position(best.loss),
        text => format!("best: {} at step {}", number(best.loss), HumanCount(best.step)),
        is_past => history.standing.evaluations_since_best() > 0,
    })
}
