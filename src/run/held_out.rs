//! The loss on held-out examples, file by file.

use std::collections::BTreeMap;
use std::ops::Range;

use itertools::Itertools;

use crate::checkpoint::RunInfo;
use crate::data::{Dataset, Source};
use crate::error::Result;
use crate::events::{self, Event};
use crate::ids::Step;
use crate::report::Evaluation;
use crate::stop::StopToken;
use crate::train::{Examples, LossSums, Trainer};

/// Examples that get a loss of their own: those of one file, or of all files under one name.
pub struct Part {
    pub name: String,
    pub examples: Range<usize>,
}

/// Cuts a `dataset` that was read from `sources` into its files, or into its sources if it has more
/// than `most_files`. What has no trained token is left out.
pub fn parts(dataset: &Dataset, sources: &[Source], most_files: usize) -> Vec<Part> {
    let file_names = sources.iter().flat_map(|source| &source.file_names).counts();
    let has_many_files = dataset.file_counts().len() > most_files;
    let names = sources.iter().flat_map(|source| {
        source.file_names.iter().map(|file| match file_names[file] {
            _ if has_many_files || source.files.len() == 1 => source.name.clone(),
            1 => file.clone(),
            _ => format!("{file} in {}", source.name),
        })
    });
    let mut parts = Vec::<Part>::new();
    let mut end = 0;
    for (name, counts) in names.zip(dataset.file_counts()) {
        let start = end;
        end += counts.examples as usize;
        match parts.last_mut() {
            Some(last) if last.name == name => last.examples.end = end,
            _ if counts.trained_tokens > 0 => parts.push(Part { name, examples: start..end }),
            _ => {}
        }
    }
    parts
}

/// Evaluates a `range` of the examples. `before_each` is told each one's index, and may end it.
pub fn evaluate(
    trainer: &mut Trainer,
    examples: &Examples,
    range: Range<usize>,
    before_each: impl Fn(usize) -> Result<()>,
) -> Result<LossSums> {
    trainer.sum_losses(range.map(|index| before_each(index).and_then(|()| examples.get(index))))
}

/// Evaluates all `examples` after the trainer's last step, and each of their `parts` if there are several.
pub fn evaluate_all(
    trainer: &mut Trainer,
    examples: &Examples,
    parts: &[Part],
    stop: &StopToken,
) -> Result<Evaluation> {
    let mut sums_of = |range| evaluate(trainer, examples, range, |_| stop.check());
    let mut loss_by_file = BTreeMap::new();
    let all = if parts.len() < 2 {
        sums_of(0..examples.len())?
    } else {
        let sums: Vec<_> = parts.iter().map(|part| sums_of(part.examples.clone())).try_collect()?;
        loss_by_file.extend(
            parts.iter().zip(&sums).map(|(part, sums)| (part.name.clone(), Some(sums.mean()))),
        );
        sums.iter().sum()
    };
    let overall = Evaluation::new(Step(trainer.steps_done()), all.mean());
    Ok(Evaluation { loss_by_file, rewards: all.mean_rewards(), ..overall })
}

pub fn announce(evaluation: &Evaluation) {
    let step = evaluation.step.0;
    events::emit(Event::Evaluated { step, loss: evaluation.loss.unwrap_or(f64::NAN) });
    if let Some(rewards) = evaluation.rewards {
        events::emit(Event::RewardsEvaluated { step, rewards });
    }
    for (file, loss) in evaluation.loss_by_file.clone() {
        events::emit(Event::FileEvaluated { step, file, loss: loss.unwrap_or(f64::NAN) });
    }
}

/// What marks the evaluations whose losses compare: enough of the held-out data's fingerprint to tell
/// that from other data, and any beta, with which DPO's loss scales.
pub fn mark(run: &RunInfo, dpo_beta: Option<f64>) -> Option<String> {
    let data = run.held_out_fingerprint.as_ref()?.get(..12)?;
    Some(dpo_beta.map_or(data.into(), |beta| format!("{data}, beta {beta}")))
}
