//! Generates a schedule of a given kind that fits the memory limits.

use super::costs::PipelineCosts;
use super::search::{FULL_EFFORT, search};
use super::simulate::{is_faster, step_time};
use super::{ActionRows, Costs, Kind, Schedule, Work, fixed};
use crate::error::{Error, Result};
use crate::setting::PP;

/// Both bounds are far beyond any real job, and keep a mistyped number from exhausting the host.
pub const MAX_DEVICES: usize = 1024;
pub const MAX_DEVICES_TIMES_MICROBATCHES: usize = 1 << 18;

/// Returns a schedule that keeps every memory limit, and its kind. For `Auto`, that is the kind
/// that was chosen.
///
/// The same arguments give the same schedule on every host.
pub fn generate(kind: Kind, microbatches: usize, costs: &Costs) -> Result<(Kind, Schedule)> {
    check_size(costs.devices.len(), microbatches)?;
    costs.check()?;
    let chosen = build(kind, microbatches, costs)?;
    let schedule = Schedule::new(chosen.rows).expect("generated schedules are valid");
    Ok((chosen.kind, schedule))
}

/// Refuses a pipeline that is empty or absurdly large.
pub fn check_size(devices: usize, microbatches: usize) -> Result<()> {
    if !(1..=MAX_DEVICES).contains(&devices) {
        return Err(Error::input(format!("{PP} must be from 1 to {MAX_DEVICES}, not {devices}")));
    }
    let most = MAX_DEVICES_TIMES_MICROBATCHES / devices;
    if !(1..=most).contains(&microbatches) {
        return Err(Error::input(format!(
            "with {PP} {devices} a step takes from 1 to {most} microbatches, not {microbatches}"
        )));
    }
    Ok(())
}

struct TimedRows {
    kind: Kind,
    rows: ActionRows,
    step_time: f64,
}

fn build(kind: Kind, microbatches: usize, costs: &Costs) -> Result<TimedRows> {
    let pipeline = PipelineCosts::new(costs, &kind.placement(costs.devices.len()), microbatches);
    if kind == Kind::Auto {
        check_one_microbatch_fits(&pipeline)?;
        return fastest(microbatches, costs);
    }
    let rows = generate_rows(kind, &pipeline, FULL_EFFORT)?;
    let step_time = step_time(&pipeline, &rows).expect("generators never deadlock");
    Ok(TimedRows { kind, rows, step_time })
}

/// Returns a kind's order without looking at costs. For a kind that is searched, it is the order
/// that the search starts from.
pub fn fixed_rows(kind: Kind, devices: usize, microbatches: usize) -> ActionRows {
    match kind {
        Kind::Auto | Kind::OneFOneB | Kind::Zb => fixed::one_f_one_b(devices, microbatches),
        Kind::GPipe => fixed::gpipe(devices, microbatches),
        Kind::Interleaved => fixed::interleaved(devices, microbatches),
        Kind::ZbH1 => fixed::zero_bubble(devices, microbatches, 1),
        Kind::ZbH2 => fixed::zero_bubble(devices, microbatches, 2),
        Kind::ZbV => fixed::v_shape(devices, microbatches, 0),
    }
}

/// Returns the order of a kind other than `Auto`, if it keeps the memory limits. The stages of
/// `pipeline` must be placed as the kind places them. `effort` bounds a search.
pub fn generate_rows(kind: Kind, pipeline: &PipelineCosts, effort: usize) -> Result<ActionRows> {
    check_one_microbatch_fits(pipeline)?;
    let rows_of = |kind| fixed_rows(kind, pipeline.devices(), pipeline.microbatches);
    let rows = match kind {
        // 1F1B is here for the case in which W would keep more than there is room for.
        Kind::Zb => {
            search(pipeline, &[Kind::OneFOneB, Kind::ZbH1, Kind::ZbH2].map(rows_of), effort)
        }
        Kind::ZbV => search(pipeline, &v_shapes(pipeline), effort),
        _ => rows_of(kind),
    };
    if let Some((device, needed)) = pipeline.overflow(&rows) {
        return Err(Error::input(format!(
            "{kind} needs {needed} of memory on device {device}, whose limit is {}; raise the \
             limit, or use the schedule zb or auto, which keep to it",
            pipeline.memory_limits[device]
        )));
    }
    Ok(rows)
}

/// Returns the plain V, and deeper ones that hide latency and uneven times if there is memory for
/// them.
fn v_shapes(pipeline: &PipelineCosts) -> Vec<ActionRows> {
    let devices = pipeline.devices();
    let microbatches = pipeline.microbatches;
    let forward =
        pipeline.stages.iter().map(|stage| stage.duration(Work::Forward)).fold(0.0, f64::max);
    let way_down: f64 = (0..devices).map(|stage| pipeline.delay_after(stage)).sum();
    let on_the_links = (way_down / forward).ceil() as usize;
    let mut spares = [0, on_the_links, on_the_links.saturating_add(devices / 4)]
        .map(|spare| spare.min(microbatches))
        .to_vec();
    spares.dedup();
    spares.into_iter().map(|spare| fixed::v_shape(devices, microbatches, spare)).collect()
}

fn fastest(microbatches: usize, costs: &Costs) -> Result<TimedRows> {
    let named = Kind::ALL.into_iter().filter(|&kind| kind != Kind::Auto);
    let fitting = named.filter_map(|kind| build(kind, microbatches, costs).ok());
    let winner = fitting
        .reduce(|best, next| if is_faster(next.step_time, best.step_time) { next } else { best });
    // `zb` fits whenever one microbatch does, and otherwise says what is short.
    winner.map_or_else(|| build(Kind::Zb, microbatches, costs), Ok)
}

fn check_one_microbatch_fits(pipeline: &PipelineCosts) -> Result<()> {
    let needs = pipeline.per_device(|stage| stage.growth(Work::Forward));
    match needs.iter().enumerate().find(|&(device, &needed)| !pipeline.fits(device, needed)) {
        None => Ok(()),
        Some((device, needed)) => Err(Error::input(format!(
            "no schedule fits: one microbatch needs {needed} of memory on device {device}, whose \
             limit is {}; raise the limit or make microbatches smaller",
            pipeline.memory_limits[device]
        ))),
    }
}
