//! From a kind and costs to a schedule that fits.

use super::costs::Pipeline;
use super::search::{FULL_EFFORT, search};
use super::simulate::{Simulator, faster};
use super::{Costs, Kind, Rows, Schedule, Work, fixed};
use crate::error::{Error, Result};

/// Both bounds are far beyond any real job, and keep a mistyped number from exhausting the host.
pub const MAX_DEVICES: usize = 1024;
pub(crate) const MAX_DEVICES_TIMES_MICROBATCHES: usize = 1 << 18;

/// A schedule inside every memory limit, and its kind, which for `Auto` is the one that won.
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
        return Err(Error::input(format!("--pp must be from 1 to {MAX_DEVICES}, not {devices}")));
    }
    let most = MAX_DEVICES_TIMES_MICROBATCHES / devices;
    if !(1..=most).contains(&microbatches) {
        return Err(Error::input(format!(
            "with --pp {devices} a step takes from 1 to {most} microbatches, not {microbatches}"
        )));
    }
    Ok(())
}

struct Candidate {
    kind: Kind,
    rows: Rows,
    step_time: f64,
}

fn build(kind: Kind, microbatches: usize, costs: &Costs) -> Result<Candidate> {
    let pipeline = Pipeline::new(costs, &kind.placement(costs.devices.len()), microbatches);
    if kind == Kind::Auto {
        check_one_microbatch_fits(&pipeline)?;
        return fastest(microbatches, costs);
    }
    let rows = order(kind, &pipeline, FULL_EFFORT)?;
    let step_time = Simulator::default().run(&pipeline, &rows).expect("generators never deadlock");
    Ok(Candidate { kind, rows, step_time })
}

/// A kind's order whatever the costs. For a search it is the one to start from.
pub(crate) fn plain(kind: Kind, devices: usize, microbatches: usize) -> Rows {
    match kind {
        Kind::Auto | Kind::OneFOneB | Kind::Zb => fixed::one_f_one_b(devices, microbatches),
        Kind::GPipe => fixed::gpipe(devices, microbatches),
        Kind::Interleaved => fixed::interleaved(devices, microbatches),
        Kind::ZbH1 => fixed::zero_bubble(devices, microbatches, 1),
        Kind::ZbH2 => fixed::zero_bubble(devices, microbatches, 2),
        Kind::ZbV => fixed::v_shape(devices, microbatches, 0),
    }
}

/// A named kind's order on a pipeline that has its placement, inside the memory limits.
pub(crate) fn order(kind: Kind, pipeline: &Pipeline, effort: usize) -> Result<Rows> {
    check_one_microbatch_fits(pipeline)?;
    let plain = |kind| plain(kind, pipeline.devices(), pipeline.microbatches);
    let rows = match kind {
        // 1F1B is here for the case in which W would keep more than there is room for.
        Kind::Zb => search(pipeline, &[Kind::OneFOneB, Kind::ZbH1, Kind::ZbH2].map(plain), effort),
        Kind::ZbV => search(pipeline, &v_shapes(pipeline), effort),
        _ => plain(kind),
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

/// The plain V, and deeper ones that hide the latency and uneven times if there is memory for them.
fn v_shapes(pipeline: &Pipeline) -> Vec<Rows> {
    let (devices, microbatches) = (pipeline.devices(), pipeline.microbatches);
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

fn fastest(microbatches: usize, costs: &Costs) -> Result<Candidate> {
    let named = Kind::ALL.into_iter().filter(|&kind| kind != Kind::Auto);
    let fitting = named.filter_map(|kind| build(kind, microbatches, costs).ok());
    let winner = fitting
        .reduce(|best, next| if faster(next.step_time, best.step_time) { next } else { best });
    // `zb` fits whenever one microbatch does, and otherwise says what is short.
    winner.map_or_else(|| build(Kind::Zb, microbatches, costs), Ok)
}

fn check_one_microbatch_fits(pipeline: &Pipeline) -> Result<()> {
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
