//! Which variant a device uses for which work: the fastest that gives the right answer there.

mod case;
mod choice;
mod contest;
#[cfg(test)]
mod tests;
mod workload;

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};

pub use case::Case;
pub use choice::{Choice, Job, Variant};
use contest::Contest;
pub use workload::Workload;

use super::matmul::{self, Product};
use super::rows::Team;
use super::{attention, head, norm};
use crate::error::{Error, Result};
use crate::folders::remembered;
use crate::gpu::{Dtype, Gpu};
use crate::threads::lock;

/// A device with its choices for one precision. Workers on the same adapter share it.
pub struct Tuning {
    gpu: Arc<Gpu>,
    operands: Dtype,
    choices: Vec<Choice>,
    /// Each case is checked before its first use. None where the variants are what is on trial.
    verdicts: Option<Mutex<HashMap<Case, bool>>>,
}

impl Tuning {
    /// Takes the choices from the folder `cache`, or makes and stores them, reporting how many of
    /// how many trials are done.
    pub fn tuned(
        gpu: &Arc<Gpu>,
        operands: Dtype,
        cache: &Path,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Arc<Self>> {
        let mut tuning = Self::with(gpu, operands, Vec::new());
        let is_sound = |choices: &Vec<_>| tuning.can_use(choices);
        let tune = || contest::hold_all(&tuning, contest::budget(gpu.info.kind), progress);
        tuning.choices = remembered(cache, &tuning.fingerprint(), is_sound, tune)?;
        Ok(Arc::new(tuning))
    }

    /// With the choices of a stored plan, so that a run repeats bit for bit.
    pub fn pinned(gpu: &Arc<Gpu>, operands: Dtype, choices: &[Choice]) -> Result<Arc<Self>> {
        let tuning = Self::with(gpu, operands, choices.to_vec());
        match tuning.can_use(choices) {
            true => Ok(Arc::new(tuning)),
            false => {
                Err(Error::input(format!("it names kernels that {} cannot run", gpu.info.name)))
            }
        }
    }

    #[cfg(test)]
    pub fn untuned(gpu: &Arc<Gpu>, operands: Dtype) -> Arc<Self> {
        Arc::new(Self::with(gpu, operands, Self::plain(gpu, operands).choices))
    }

    /// The plain variant for every job, unchecked.
    pub(super) fn plain(gpu: &Arc<Gpu>, operands: Dtype) -> Self {
        let choice = |job: Job| Choice { job, from_size: 0, ranking: vec![job.plain()] };
        Self {
            gpu: gpu.clone(),
            operands,
            choices: Job::all().map(choice).collect(),
            verdicts: None,
        }
    }

    /// The same choices, but `variant` alone for `job`, and nothing checked.
    pub(super) fn trying(&self, job: Job, variant: Variant) -> Self {
        let tried = Choice { job, from_size: 0, ranking: vec![variant] };
        let choices = self.choices.iter().cloned().chain([tried]).collect();
        Self { gpu: self.gpu.clone(), operands: self.operands, choices, verdicts: None }
    }

    fn with(gpu: &Arc<Gpu>, operands: Dtype, choices: Vec<Choice>) -> Self {
        Self { gpu: gpu.clone(), operands, choices, verdicts: Some(Mutex::default()) }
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
        let [m, n, _] = product.sizes();
        let wanted_groups = match self.ranking(Job::Split, 0) {
            &[Variant::Split(groups), ..] => groups,
            _ => 0,
        };
        self.first_right(Job::Product(product.order), m * n, |variant| {
            let Variant::Product(variant) = variant else { return None };
            let blocks = product.blocks(variant, &self.gpu.limits, wanted_groups);
            let cases = blocks.iter().map(|block| Case::Product(variant, block.form(variant)));
            Some((cases.collect(), (variant, blocks)))
        })
    }

    pub(super) fn attention(&self, form: attention::Form) -> Result<attention::Variant> {
        self.first_right(Job::Attention(form.pass), form.head_cols, |variant| {
            let Variant::Attention(variant) = variant else { return None };
            let suits = variant.suits(form.pass, form.head_cols, &self.gpu.limits);
            suits.then(|| (vec![Case::Attention(variant, form)], variant))
        })
    }

    pub(super) fn team(&self, quads: usize) -> Result<Team> {
        self.first_right(Job::Rows, quads, |variant| {
            let Variant::Rows(team) = variant else { return None };
            team.suits(quads).then(|| (vec![Case::Rows(team)], team))
        })
    }

    fn ranking(&self, job: Job, size: usize) -> &[Variant] {
        let serves = |choice: &&Choice| choice.job == job && choice.from_size <= size;
        &self.choices.iter().rfind(serves).expect("a choice for every job").ranking
    }

    /// What `apply` makes of the fastest variant that it accepts, and whose cases are all right.
    fn first_right<T>(
        &self,
        job: Job,
        size: usize,
        apply: impl Fn(Variant) -> Option<(Vec<Case>, T)>,
    ) -> Result<T> {
        'ranking: for (cases, applied) in self.ranking(job, size).iter().copied().filter_map(apply)
        {
            for case in cases {
                if !self.is_right(case)? {
                    continue 'ranking;
                }
            }
            return Ok(applied);
        }
        Err(self.nothing_works(job))
    }

    fn is_right(&self, case: Case) -> Result<bool> {
        let Some(mut verdicts) = self.verdicts.as_ref().map(lock) else { return Ok(true) };
        if let Some(&right) = verdicts.get(&case) {
            return Ok(right);
        }
        let right = case.fault(&self.gpu, self.operands)?.is_none();
        verdicts.insert(case, right);
        Ok(right)
    }

    /// Whether stored choices are whole, and name only variants that would be offered today.
    fn can_use(&self, choices: &[Choice]) -> bool {
        let offered = |Choice { job, ranking, .. }: &Choice| {
            let candidates = job.candidates(&self.gpu, self.operands);
            !ranking.is_empty() && ranking.iter().all(|variant| candidates.contains(variant))
        };
        let served = |job| choices.iter().any(|choice| (choice.job, choice.from_size) == (job, 0));
        choices.iter().all(offered) && Job::all().all(served)
    }

    /// Changes with the device, its driver, the candidates or their text.
    pub fn fingerprint(&self) -> String {
        let (gpu, info) = (&self.gpu, &self.gpu.info);
        let candidates: Vec<_> = Job::all().map(|job| job.candidates(gpu, self.operands)).collect();
        let contests = Contest::all(info.kind);
        let about = (&info.name, &info.backend, &info.driver, self.operands, contests, candidates);
        let shaders = matmul::SHADERS.iter().chain(&attention::SHADERS);
        let texts = shaders.chain(&[norm::NORM, head::CROSS_ENTROPY]).map(|shader| shader.texts());
        format!("{about:?} {:?}", texts.collect::<Vec<_>>())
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
