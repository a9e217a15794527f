//! The reference of a run on preference pairs: what its starting model makes of each pair.
//!
//! It is computed once, by the run's own workers, and every later checkpoint holds it. Until one
//! does, a file in the run's folder keeps what has been computed so far.

#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use itertools::{Itertools, chain};

use super::folder::weights_in;
use super::model_source;
use crate::checkpoint::{Checkpoint, References};
use crate::config::RunSettings;
use crate::data::Example;
use crate::durable;
use crate::error::{Error, Result};
use crate::events::{self, LongTask, TaskProgress, Warning};
use crate::held_folder::HeldFolder;
use crate::model::Model;
use crate::placement::Layout;
use crate::setting::{ADAPTER, MODEL};
use crate::stop::StopToken;
use crate::threads::lock;
use crate::train::{Batches, Examples, StartOptions, Trainer};

/// The most work that a killed run loses while it computes its reference.
const BETWEEN_WRITES: Duration = Duration::from_secs(60);

/// It outlives the run's sessions, so a lost host costs only the batch that was under way.
pub struct Reference {
    known: Mutex<Arc<References>>,
    /// The pairs that had no reference when the run was prepared, in the order of their first use.
    wanted: Vec<WantedPair>,
    /// The model that the run started from. It is only looked for if any pair is wanted.
    start: Option<Model>,
}

struct WantedPair {
    examples: Arc<Examples>,
    index: usize,
    key: [u8; 16],
}

/// All that decides which reference a run needs.
pub struct ReferenceNeeds<'a> {
    pub settings: &'a RunSettings,
    pub model: &'a Model,
    pub batches: &'a Batches,
    pub held_out: Option<&'a Arc<Examples>>,
    pub resumed: Option<&'a Checkpoint>,
}

impl Reference {
    /// None if the run needs no reference. It refuses a run that needs more than it has stored, and
    /// no longer has the model that it started from.
    pub fn prepare(needs: &ReferenceNeeds) -> Result<Option<Self>> {
        if !needs.model.objective.as_ref().is_some_and(|objective| objective.needs_reference()) {
            return Ok(None);
        }
        let stored = needs.resumed.map(|checkpoint| References::read(&checkpoint.folder));
        let mut known = stored.transpose()?.flatten().unwrap_or_default();
        let wanted = needs.pairs_without(&known)?;
        let mut start = None;
        if !wanted.is_empty() {
            let (model, hash) = needs.starting_model(&known).map_err(|cause| {
                Error::input(format!(
                    "{} of the run's pairs have no reference yet, which takes the model that it \
                     started from: {cause}. Name the {MODEL} and {ADAPTER} that it had then, or keep \
                     its steps and data as they were",
                    wanted.len()
                ))
                .with_source(cause)
            })?;
            known.start = hash;
            if let Some(run) = needs.resumed.and(needs.settings.out.as_deref()) {
                add_unsaved(&mut known, run);
            }
            start = Some(model);
        }
        Ok(Some(Self { known: Mutex::new(Arc::new(known)), wanted, start }))
    }

    pub fn known(&self) -> Arc<References> {
        lock(&self.known).clone()
    }

    /// Computes what is missing on workers that load the starting model, and end again.
    pub fn complete_on_own_workers(
        &self,
        settings: &RunSettings,
        layout: &Layout,
        folder: &HeldFolder,
        stop: &StopToken,
    ) -> Result<()> {
        let Some(start) = self.start.clone().filter(|_| !self.missing().is_empty()) else {
            return Ok(());
        };
        stop.watch_signals()?;
        let options = StartOptions { stop: stop.clone(), ..StartOptions::default() };
        let mut trainer = Trainer::start(start, &settings.training, layout, options)?;
        let outcome = self.complete(&mut trainer, folder, stop);
        trainer.stop(settings.training.host_timeout());
        outcome
    }

    /// Gives `trainer` the whole reference. If some is missing, it must hold the starting model.
    pub fn complete(
        &self,
        trainer: &mut Trainer,
        folder: &HeldFolder,
        stop: &StopToken,
    ) -> Result<()> {
        trainer.references = self.known();
        let missing = self.missing();
        if missing.is_empty() {
            return Ok(());
        }
        let total = self.wanted.len() as u64;
        let done = total - missing.len() as u64;
        let known_before = trainer.references.log_probabilities.len();
        let progress = TaskProgress::start(LongTask::Reference, done, total);
        let pairs =
            missing.iter().map(|pair| stop.check().and_then(|()| pair.examples.get(pair.index)));
        let mut last_write = Instant::now();
        let outcome = trainer.compute_references_with(pairs, |references| {
            progress.set_done(done + (references.log_probabilities.len() - known_before) as u64);
            if last_write.elapsed() >= BETWEEN_WRITES {
                write(references, folder);
                last_write = Instant::now();
            }
            Ok(())
        });
        write(&trainer.references, folder);
        *lock(&self.known) = trainer.references.clone();
        outcome
    }

    fn missing(&self) -> Vec<&WantedPair> {
        let known = self.known();
        self.wanted.iter().filter(|pair| !known.has(&pair.key)).collect()
    }
}

impl ReferenceNeeds<'_> {
    /// The pairs that the rest of the run trains or evaluates on, each once, unless they are `known`.
    fn pairs_without(&self, known: &References) -> Result<Vec<WantedPair>> {
        let training = &self.batches.examples;
        let evaluated = match self.held_out {
            Some(held_out) => (0..held_out.len()).map(|index| (held_out, index)).collect_vec(),
            // The result is then compared with the start on the first batch.
            None => self.batches.first_indices().map(|index| (training, index)).collect(),
        };
        let trained = self.batches.indices_to_come().map(|index| (training, index));
        let read = |(examples, index): (&Arc<Examples>, usize)| {
            let pair: Example = examples.get(index)?;
            let key = pair.key();
            let is_wanted = pair.trained_tokens() > 0 && !known.has(&key);
            Ok(is_wanted.then(|| WantedPair { examples: examples.clone(), index, key }))
        };
        let all = chain(trained, evaluated).map(read);
        all.process_results(|pairs| pairs.flatten().unique_by(|pair| pair.key).collect())
    }

    /// Also returns its hash, which must be that of the `stored` references once a step is taken.
    fn starting_model(&self, stored: &References) -> Result<(Model, [u8; 32])> {
        let has_trained = self.resumed.is_some_and(|checkpoint| checkpoint.counters.step.0 > 0);
        let mut model = self.model.clone();
        // The job's model has the checkpoint's adapter in the place of this one.
        if let Some(adapter) = self.settings.adapter.as_ref().filter(|_| has_trained) {
            model = model.with_adapter_weights(weights_in(&adapter.to_string_lossy())?.as_ref())?;
        }
        if !has_trained {
            let hash = model.hash_of_start()?;
            return Ok((model, hash));
        }
        let model = model_source::as_at_start(model, self.settings, &stored.start)?
            .ok_or_else(|| Error::input("that has gone, or its weights have changed"))?;
        Ok((model, stored.start))
    }
}

/// Adds what an earlier attempt computed with the same model, and no checkpoint holds.
fn add_unsaved(known: &mut References, run: &Path) {
    match References::read(run) {
        Ok(Some(mut unsaved)) if unsaved.start == known.start => {
            unsaved.log_probabilities.append(&mut known.log_probabilities);
            *known = unsaved;
        }
        Ok(_) => {}
        Err(cause) => events::warn(Warning::ReferenceRecomputed { cause }),
    }
}

/// A failure costs nothing unless the run ends before its next checkpoint.
fn write(references: &References, folder: &HeldFolder) {
    let replace = |run: std::path::PathBuf| {
        durable::replace_file(&run.join(References::NAME), &references.encode())
    };
    if let Err(cause) = folder.path().and_then(replace) {
        events::warn(Warning::NotWritten { cause });
    }
}
