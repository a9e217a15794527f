//! Which variant a device uses for which work: the fastest that gives the right answer there.

mod case;
mod choice;
mod contest;
mod mode;
mod shape;
#[cfg(test)]
mod tests;
mod tuner;
mod workload;

use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

pub use case::Case;
pub use choice::{Choice, Job, Variant};
pub use mode::KernelMode;
pub use shape::Shape;
use shape::{Demand, Size};
pub use tuner::Tuner;
pub use workload::Workload;

use super::attention::Pass;
use super::matmul::{self, Product};
use super::rows::Team;
use super::{Heads, Kernels, Tokens, attention, head, norm};
use crate::error::{Error, Result};
use crate::events::{self, Warning};
use crate::gpu::{Dtype, Gpu, Launch, QUAD};
use crate::threads::lock;

/// A device with its choices for one precision. Workers on the same adapter share it.
pub struct Tuning {
    gpu: Arc<Gpu>,
    operands: Dtype,
    choices: Vec<Choice>,
    /// What is wrong with each case that has been used, if anything. None where the variants are
    /// what is on trial.
    verdicts: Option<Mutex<FxHashMap<Case, Option<Error>>>>,
    /// What has been said of tensor cores that go unused: once for each job.
    warnings: Mutex<Vec<(Job, String)>>,
    /// In a dry run, the work that has been asked for.
    demand: Option<Mutex<Demand>>,
}

impl Tuning {
    /// With the choices of a stored plan, so that a run repeats bit for bit.
    pub fn pinned(gpu: &Arc<Gpu>, operands: Dtype, choices: &[Choice]) -> Result<Arc<Self>> {
        match Choice::are_among(choices, |job| job.candidates(gpu, operands)) {
            true => Ok(Arc::new(Self::with(gpu, operands, choices.to_vec()))),
            false => {
                Err(Error::input(format!("it names kernels that {} cannot run", gpu.info.name)))
            }
        }
    }

    /// The work that `job` asks of the kernels. None of it is done.
    fn demand_of(
        gpu: &Arc<Gpu>,
        operands: Dtype,
        job: impl FnOnce(&mut Kernels) -> Result<()>,
    ) -> Result<Demand> {
        let listening = Self { demand: Some(Mutex::default()), ..Self::plain(gpu, operands) };
        let mut kernels = Kernels::dry(listening);
        job(&mut kernels)?;
        Ok(lock(kernels.tuning.demand.as_ref().expect("set above")).clone())
    }

    #[cfg(test)]
    pub fn untuned(gpu: &Arc<Gpu>, operands: Dtype) -> Arc<Self> {
        Arc::new(Self::with(gpu, operands, Self::plain(gpu, operands).choices))
    }

    /// The plain variant for every job, unchecked.
    pub(super) fn plain(gpu: &Arc<Gpu>, operands: Dtype) -> Self {
        let choices = Job::all().map(|job| Choice::always(job, vec![job.plain()]));
        Self { verdicts: None, ..Self::with(gpu, operands, choices.collect()) }
    }

    /// The same choices, but `variant` alone for `job`, and nothing checked.
    pub(super) fn trying(&self, job: Job, variant: Variant) -> Self {
        let others = self.choices.iter().filter(|choice| choice.job != job).cloned();
        let choices = others.chain([Choice::always(job, vec![variant])]).collect();
        Self { verdicts: None, ..Self::with(&self.gpu, self.operands, choices) }
    }

    fn with(gpu: &Arc<Gpu>, operands: Dtype, choices: Vec<Choice>) -> Self {
        Self {
            gpu: gpu.clone(),
            operands,
            choices,
            verdicts: Some(Mutex::default()),
            warnings: Mutex::default(),
            demand: None,
        }
    }

    pub fn gpu(&self) -> &Arc<Gpu> {
        &self.gpu
    }

    pub fn operands(&self) -> Dtype {
        self.operands
    }

    pub fn choices(&self) -> &[Choice] {
        &self.choices
    }

    /// The variant for a product, and the blocks that it is launched in.
    pub(super) fn product(&self, product: &Product) -> Result<(matmul::Variant, Vec<Product>)> {
        let (job, size) = (Job::Product(product.order), Size::Product(product.sizes()));
        self.note(job, Shape::Product(product.sizes()));
        let wanted_groups = match self.ranking(Job::Split, size) {
            &[Variant::Split(groups), ..] => groups,
            _ => 0,
        };
        self.first_right(job, size, |variant| {
            let Variant::Product(variant) = variant else { return None };
            let blocks = product.blocks(variant, &self.gpu.limits, wanted_groups);
            let cases = blocks.iter().map(|block| Case::Product(variant, block.form(variant)));
            Some((cases.collect(), (variant, blocks)))
        })
    }

    pub(super) fn attention(&self, form: attention::Form) -> Result<attention::Variant> {
        self.first_right(Job::Attention(form.pass), Size::HeadCols(form.head_cols), |variant| {
            let Variant::Attention(variant) = variant else { return None };
            let suits = variant.suits(form.pass, form.head_cols, &self.gpu.limits);
            suits.then(|| (vec![Case::Attention(variant, form)], variant))
        })
    }

    /// For `rows` rows of `quads`.
    pub(super) fn team(&self, rows: usize, quads: usize) -> Result<Team> {
        let width = quads * QUAD;
        self.note(Job::Rows, Shape::Rows { rows, width });
        self.first_right(Job::Rows, Size::RowWidth(width), |variant| {
            let Variant::Rows(team) = variant else { return None };
            team.suits(quads).then(|| (vec![Case::Rows(team)], team))
        })
    }

    /// Whether the driver refuses this shader, so that a job should take another. On trial, that
    /// is for the launch to show.
    pub(super) fn must_avoid(&self, launch: &Launch) -> bool {
        self.verdicts.is_some() && self.gpu.compile_only(launch).is_err()
    }

    /// Tells a dry run of attention's whole shape, which no single pass asks by.
    pub(super) fn note_attention(&self, tokens: &Tokens, heads: Heads) {
        let shape = Shape::Attention {
            tokens: tokens.count(),
            length: tokens.packed.examples().first().map_or(1, |example| example.len()),
            heads: heads.queries,
            key_heads: heads.keys,
            head_size: heads.dim,
        };
        Pass::ALL.into_iter().for_each(|pass| self.note(Job::Attention(pass), shape));
    }

    fn note(&self, job: Job, shape: Shape) {
        if let Some(demand) = &self.demand {
            lock(demand).add(job, shape);
        }
    }

    /// That of the nearest shape that was timed.
    fn ranking(&self, job: Job, size: Size) -> &[Variant] {
        let distance = |choice: &Choice| choice.shape.map_or(0.0, |shape| shape.distance(size));
        let own = self.choices.iter().rev().filter(|choice| choice.job == job);
        let nearest = own.min_by(|a, b| distance(a).total_cmp(&distance(b)));
        &nearest.expect("a choice for every job").ranking
    }

    /// What `apply` makes of the fastest variant that it accepts, and whose cases are all right.
    fn first_right<T>(
        &self,
        job: Job,
        size: Size,
        apply: impl Fn(Variant) -> Option<(Vec<Case>, T)>,
    ) -> Result<T> {
        let mut first_failure = None;
        'ranking: for &variant in self.ranking(job, size) {
            let Some((cases, applied)) = apply(variant) else { continue };
            for case in cases {
                if let Some(why) = self.fault(case)? {
                    first_failure.get_or_insert((variant, why));
                    continue 'ranking;
                }
            }
            if let Some((failed, why)) = first_failure.filter(|(own, _)| own.is_cooperative()) {
                let device = &self.gpu.info;
                self.warn(
                    job,
                    format!("{job} on {device} takes `{variant}`, as `{failed}` failed: {why}"),
                );
            }
            return Ok(applied);
        }
        Err(self.nothing_works(job))
    }

    /// What is wrong with a case, if anything. An error means that the device is gone.
    fn fault(&self, case: Case) -> Result<Option<Error>> {
        let Some(mut verdicts) = self.verdicts.as_ref().map(lock) else { return Ok(None) };
        if let Some(known) = verdicts.get(&case) {
            return Ok(known.clone());
        }
        let fault = case.fault(&self.gpu, self.operands)?;
        verdicts.insert(case, fault.clone());
        Ok(fault)
    }

    fn warn(&self, job: Job, warning: String) {
        let mut warnings = lock(&self.warnings);
        if warnings.iter().all(|(earlier, _)| *earlier != job) {
            events::warn(Warning::KernelReplaced { description: warning.clone() });
            warnings.push((job, warning));
        }
    }

    /// Changes with the device, its driver, the candidates or their text.
    pub fn fingerprint(&self) -> String {
        let (gpu, info) = (&self.gpu, &self.gpu.info);
        let candidates: Vec<_> = Job::all().map(|job| job.candidates(gpu, self.operands)).collect();
        let about = (&info.name, &info.backend, &info.driver, self.operands, candidates);
        let shaders = matmul::SHADERS.iter().chain(&attention::SHADERS);
        let texts = shaders.chain(&[norm::NORM, head::CROSS_ENTROPY]).map(|shader| shader.texts());
        format!("{about:?} {}", texts.flatten().collect::<String>())
    }

    fn nothing_works(&self, job: Job) -> Error {
        let info = &self.gpu.info;
        Error::other(format!(
            "device {} ({}, {}) gives wrong answers for every variant of {job}. Update its driver, \
             or leave it out with --devices. `motley doctor` prints a report for a bug tracker",
            info.index, info.name, info.driver
        ))
    }
}
