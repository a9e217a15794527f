//! A model whose layers only wait, each for as long as a layer of a large model would take on the
//! device that a plan gives it, but at a faster clock.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::waiting::{TOKENS, WIDTH, batch, idle_model, settings};
use crate::checkpoint::{Checkpoint, Retention, RunInfo, Store, Writer};
use crate::config::Settings;
use crate::error::{Error, Result};
use crate::events::StepRecord;
use crate::held_folder::HeldFolder;
use crate::ids::Stage;
use crate::kernels::Tuning;
use crate::model::Model;
use crate::placement::Layout;
use crate::planner::{Hardware, Workload};
use crate::schedule::{Plan, Work};
use crate::threads::lock;
use crate::train::{StartOptions, Trainer};

/// What a layer of one replica waits for.
#[derive(Clone, Copy)]
struct LayerWait {
    rank: usize,
    /// F, I and W: the seconds that a pass always takes, and those for each token of the stand-in.
    passes: [[f64; 2]; 3],
    is_first_of_stage: bool,
    is_last_of_stage: bool,
}

/// The pretended devices. Like a GPU, each has a queue: its worker adds a stage's layers to that
/// without a pause, and only then waits for their end.
#[derive(Default)]
struct Devices {
    /// For each replica and layer.
    waits: Vec<Vec<LayerWait>>,
    /// For each rank.
    busy_until: Vec<Instant>,
}

impl Devices {
    /// Queues a pass, and returns its end if the worker should wait for that.
    fn enqueue(
        &mut self,
        replica: usize,
        layer: usize,
        work: Work,
        tokens: usize,
    ) -> Option<Instant> {
        let wait = self.waits[replica][layer];
        let ([fixed, each], ends_stage) = match work {
            Work::Forward => (wait.passes[0], wait.is_last_of_stage),
            Work::Input | Work::Backward => (wait.passes[1], wait.is_first_of_stage),
            Work::Weight => (wait.passes[2], wait.is_first_of_stage),
        };
        let end = &mut self.busy_until[wait.rank];
        *end = Instant::now().max(*end) + Duration::from_secs_f64(fixed + each * tokens as f64);
        ends_stage.then_some(*end)
    }
}

/// A job on real workers and links, in the place of `workload` on `hardware`.
pub struct StandIn {
    workload: Workload,
    hardware: Hardware,
    /// How many times as fast as the job's own its clock runs.
    time_scale: f64,
    tuning: Arc<Tuning>,
    model: Model,
    settings: Settings,
    devices: Arc<Mutex<Devices>>,
    plan: Plan,
    /// None only while it moves its layers.
    trainer: Option<Trainer>,
}

impl StandIn {
    /// All links of `hardware` must be alike.
    pub fn start(
        workload: &Workload,
        hardware: &Hardware,
        plan: &Plan,
        time_scale: f64,
        tuning: &Arc<Tuning>,
    ) -> Result<Self> {
        let devices = Arc::new(Mutex::new(Devices::default()));
        let shared = devices.clone();
        let wait = move |replica, layer, work, tokens| {
            let end = lock(&shared).enqueue(replica, layer, work, tokens);
            if let Some(end) = end {
                std::thread::sleep(end.saturating_duration_since(Instant::now()));
            }
        };
        // Gradients shrink by the factor that activations do, and are rounded up to whole rows.
        let trained = workload.parameters.iter().filter(|own| own.gradient_bytes > 0);
        let gradient_bytes = trained.map(|own| own.numbers * workload.wire_bytes).sum::<u64>();
        let layer_bytes = gradient_bytes as f64 / workload.layers.len() as f64;
        let rows = (layer_bytes / byte_scale(workload) / (4 * WIDTH) as f64).ceil() as usize;
        let mut stand_in = Self {
            workload: workload.clone(),
            hardware: hardware.clone(),
            time_scale,
            tuning: tuning.clone(),
            model: idle_model(workload.layers.len(), rows, wait),
            settings: settings(workload.batch_size),
            devices,
            plan: plan.clone(),
            trainer: None,
        };
        stand_in.start_workers(None)?;
        Ok(stand_in)
    }

    /// From the next pass on, the devices have these speeds.
    pub fn set_hardware(&mut self, hardware: &Hardware) {
        self.hardware = hardware.clone();
        self.update_waits();
    }

    /// Changes the plan as a run does: shares in place, and layers through a checkpoint.
    pub fn change_plan(&mut self, plan: Plan) -> Result<()> {
        let keeps_layers = plan.keeps_layers_of(&self.plan);
        self.plan = plan;
        let mut trainer = self.trainer.take().expect("workers have started");
        if keeps_layers {
            trainer.set_shares(self.plan.clone())?;
            self.trainer = Some(trainer);
            return Ok(());
        }
        let folder =
            tempfile::tempdir().map_err(|cause| Error::writing(&std::env::temp_dir(), cause))?;
        let writer = Writer::new(HeldFolder::take(folder.path())?.into(), Retention::newest(1));
        let counters = trainer.counters();
        writer.save(&self.model, &mut trainer.state(), &counters, &RunInfo::default())?;
        trainer.stop(self.settings.host_timeout());
        self.start_workers(Store::of_run(folder.path()).newest()?.map(|found| found.checkpoint))
    }

    /// Takes steps up to `last_step`, or until `on_step` has returned true, and as in a run one more
    /// may have begun by then. It gets each record as the real job would give it.
    pub fn train(
        &mut self,
        last_step: u64,
        mut on_step: impl FnMut(&StepRecord) -> bool,
    ) -> Result<()> {
        let token_scale = self.workload.most_tokens / TOKENS;
        let wants_pause = std::cell::Cell::new(false);
        let trainer = self.trainer.as_mut().expect("workers have started");
        let steps = (trainer.steps_done()..last_step).take_while(|_| !wants_pause.get());
        trainer.train(steps.map(|_| Ok(batch(self.workload.batch_size))), |record| {
            let record = at_full_size(record.clone(), self.time_scale, token_scale);
            wants_pause.set(on_step(&record) | wants_pause.get());
            Ok(())
        })
    }

    pub fn steps_done(&self) -> u64 {
        self.trainer.as_ref().expect("workers have started").steps_done()
    }

    fn start_workers(&mut self, resumed: Option<Checkpoint>) -> Result<()> {
        self.update_waits();
        let layout = Layout::on_one_device(&self.tuning, self.plan.clone(), &self.settings);
        let link = self.hardware.links[0].last().expect("a device");
        let rate = link.bytes_per_second * self.time_scale / byte_scale(&self.workload);
        let options = StartOptions { resumed, link_rate: Some(rate), ..StartOptions::default() };
        self.trainer = Some(Trainer::start(self.model.clone(), &self.settings, &layout, options)?);
        Ok(())
    }

    fn update_waits(&self) {
        let token_scale = self.workload.mean_tokens / TOKENS as f64;
        let mut waits = vec![Vec::new(); self.plan.replicas.len()];
        for (replica, waits) in self.plan.replicas.iter().zip(&mut waits) {
            for (index, stage) in replica.stages.iter().enumerate() {
                let rank = replica.rank_of(Stage(index));
                let profile = &self.hardware.devices[self.plan.devices[rank]];
                waits.extend(stage.layers.clone().map(|layer| LayerWait {
                    rank,
                    passes: profile.layers[layer].map(|pass| {
                        [pass.fixed_seconds, pass.token_seconds * token_scale]
                            .map(|seconds| seconds / self.time_scale)
                    }),
                    is_first_of_stage: layer == stage.layers.start,
                    is_last_of_stage: layer + 1 == stage.layers.end,
                }));
            }
        }
        let busy_until = vec![Instant::now(); self.plan.devices.len()];
        *lock(&self.devices) = Devices { waits, busy_until };
    }
}

/// How many times as large as the stand-in's the job's messages are in f32. In f16 each row also
/// carries a scale, which makes the stand-in's short rows a little too large.
fn byte_scale(workload: &Workload) -> f64 {
    workload.mean_tokens * workload.boundary_bytes as f64 / (4 * WIDTH * TOKENS) as f64
}

fn at_full_size(mut record: StepRecord, time_scale: f64, token_scale: usize) -> StepRecord {
    record.seconds *= time_scale;
    record.tokens *= token_scale as u64;
    record.microbatch_tokens.iter_mut().flatten().for_each(|tokens| *tokens *= token_scale);
    for span in record.workers.iter_mut().flat_map(|worker| &mut worker.spans) {
        span.end = span.start + (span.end - span.start).mul_f64(time_scale);
    }
    record
}
