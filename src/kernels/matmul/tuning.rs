//! Which variant a device uses for which product: the fastest that gives the right answer there.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use super::check::{Trial, gives_right_answer};
use super::{Form, Order, Variant, bench, variant};
use crate::error::{Error, Result};
use crate::folders::remembered;
use crate::gpu::{DeviceKind, Dtype, Gpu, Stream};
use crate::threads::lock;

const LATER_ROUNDS: usize = 4;

/// The variants for one kind of product, fastest first.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Choice {
    order: Order,
    /// It serves outputs of at least this many numbers, unless a later choice does.
    from_outputs: usize,
    ranking: Vec<Variant>,
}

/// A device with its choices for one precision. Workers on the same adapter share it.
pub struct Matmuls {
    gpu: Arc<Gpu>,
    operands: Dtype,
    choices: Vec<Choice>,
    /// Each form of a variant is a shader of its own, and is checked before its first use.
    checked: Mutex<HashMap<(Variant, Form), bool>>,
}

impl Matmuls {
    /// Takes the choices from the folder `cache`, or makes and stores them, reporting how many of
    /// how many trials are done.
    pub fn tuned(
        gpu: &Arc<Gpu>,
        operands: Dtype,
        cache: &Path,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Arc<Self>> {
        let mut matmuls = Self::with(gpu, operands, Vec::new());
        let is_sound = |choices: &Vec<_>| matmuls.can_use(choices);
        matmuls.choices =
            remembered(cache, &matmuls.fingerprint(), is_sound, || matmuls.tune(progress))?;
        Ok(Arc::new(matmuls))
    }

    /// With the choices of a stored plan, so that a run repeats bit for bit.
    pub fn pinned(gpu: &Arc<Gpu>, operands: Dtype, choices: &[Choice]) -> Result<Arc<Self>> {
        let matmuls = Self::with(gpu, operands, choices.to_vec());
        match matmuls.can_use(choices) {
            true => Ok(Arc::new(matmuls)),
            false => {
                Err(Error::input(format!("it names kernels that {} cannot run", gpu.info.name)))
            }
        }
    }

    #[cfg(test)]
    pub fn untuned(gpu: &Arc<Gpu>, operands: Dtype) -> Arc<Self> {
        Self::ranked(gpu, operands, &[Variant::PLAIN])
    }

    #[cfg(test)]
    pub(super) fn ranked(gpu: &Arc<Gpu>, operands: Dtype, ranking: &[Variant]) -> Arc<Self> {
        let choice = |order| Choice { order, from_outputs: 0, ranking: ranking.to_vec() };
        Arc::new(Self::with(gpu, operands, Order::ALL.map(choice).to_vec()))
    }

    fn with(gpu: &Arc<Gpu>, operands: Dtype, choices: Vec<Choice>) -> Self {
        Self { gpu: gpu.clone(), operands, choices, checked: Mutex::default() }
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

    /// The fastest variant that is right in all these forms, which share their order.
    pub(super) fn variant_for(&self, forms: &[Form], outputs: usize) -> Result<Variant> {
        let serves =
            |choice: &&Choice| choice.order == forms[0].order && choice.from_outputs <= outputs;
        let choice = self.choices.iter().rfind(serves).expect("a choice for every order");
        'ranking: for &variant in &choice.ranking {
            for &form in forms {
                if !self.is_right(variant, form)? {
                    continue 'ranking;
                }
            }
            return Ok(variant);
        }
        Err(self.nothing_works())
    }

    fn is_right(&self, variant: Variant, form: Form) -> Result<bool> {
        let mut checked = lock(&self.checked);
        if let Some(&right) = checked.get(&(variant, form)) {
            return Ok(right);
        }
        // On a stream of its own, where a wrong variant can spoil no tensor or flag of a worker.
        let right = gives_right_answer(&mut Stream::new(&self.gpu), variant, form)?;
        checked.insert((variant, form), right);
        Ok(right)
    }

    /// For each class of products, the outputs from which it serves and the sizes to time it on.
    fn classes(&self) -> &'static [(usize, [usize; 3])] {
        match self.gpu.info.kind {
            // Small products cannot fill a real GPU with large tiles.
            DeviceKind::Discrete => &[(0, [512, 512, 1024]), (1 << 20, [2048, 2048, 1024])],
            DeviceKind::Integrated => &[(0, [256, 256, 512]), (1 << 18, [1024, 1024, 512])],
            DeviceKind::Software => &[(0, [256, 256, 256])],
        }
    }

    fn tune(&self, progress: &mut dyn FnMut(usize, usize)) -> Result<Vec<Choice>> {
        let candidates = Variant::candidates(&self.gpu.limits, self.operands);
        let trials = Order::ALL.len() * self.classes().len() * candidates.len();
        let (stream, mut choices) = (&mut Stream::new(&self.gpu), Vec::new());
        for order in Order::ALL {
            let form = Form::usual(order, self.operands);
            for &(from_outputs, sizes) in self.classes() {
                let (product, mut times) = (Trial::new(stream, form, sizes).product, Vec::new());
                for (tried, &variant) in candidates.iter().enumerate() {
                    progress(choices.len() * candidates.len() + tried, trials);
                    if self.is_right(variant, form)? {
                        times.push((bench::seconds(stream, variant, &product, 2)?, variant));
                    }
                }
                // In turns, so that a busy moment of the machine cannot decide against one of them.
                for _ in 0..LATER_ROUNDS {
                    let best =
                        times.iter().map(|(seconds, _)| *seconds).fold(f64::INFINITY, f64::min);
                    for (seconds, variant) in
                        times.iter_mut().filter(|(seconds, _)| *seconds < 4.0 * best)
                    {
                        *seconds = seconds.min(bench::seconds(stream, *variant, &product, 1)?);
                    }
                }
                if times.is_empty() {
                    return Err(self.nothing_works());
                }
                times.sort_by(|a, b| a.0.total_cmp(&b.0));
                let ranking = times.into_iter().map(|(_, variant)| variant).collect();
                choices.push(Choice { order, from_outputs, ranking });
            }
        }
        progress(trials, trials);
        Ok(choices)
    }

    /// Whether stored choices are whole, and name only variants that would be offered today.
    fn can_use(&self, choices: &[Choice]) -> bool {
        let candidates = Variant::candidates(&self.gpu.limits, self.operands);
        let offered = |choice: &Choice| {
            !choice.ranking.is_empty()
                && choice.ranking.iter().all(|variant| candidates.contains(variant))
        };
        let served =
            |&order| choices.iter().any(|choice| (choice.order, choice.from_outputs) == (order, 0));
        choices.iter().all(offered) && Order::ALL.iter().all(served)
    }

    /// Changes with the device, its driver, the candidates or their text.
    pub fn fingerprint(&self) -> String {
        let (info, candidates) =
            (&self.gpu.info, Variant::candidates(&self.gpu.limits, self.operands));
        let about =
            (&info.name, &info.backend, &info.driver, self.operands, self.classes(), candidates);
        format!("{about:?} {:?}", variant::SHADERS.map(|shader| shader.texts()))
    }

    fn nothing_works(&self) -> Error {
        let info = &self.gpu.info;
        Error::other(format!(
            "device {} ({}, {}) gives wrong answers for every way of multiplying matrices. Update \
             its driver, or leave it out with --devices",
            info.index, info.name, info.driver
        ))
    }
}
