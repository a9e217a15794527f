//! A run's examples: read from the files that its settings name, or handed in by its program.

use super::held_out::{self, Part};
use super::identity;
use crate::checkpoint::RunInfo;
use crate::config::{ObjectiveKind, RunSettings};
use crate::data::{Commits, Dataset, Example, Overlap, SourceFinder, files_of};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::placement::Lengths;
use crate::setting::{DATA, EVAL_DATA, EVAL_FRACTION, OBJECTIVE, SEQ_LEN};
use crate::train::{Examples, Loader, add_stop_tokens, check_seq_len, with_needed_rows};

/// More held-out files than this share a validation loss for each name that the user gave.
const MOST_FILES_APART: usize = 8;

/// Examples that a program gives instead of files.
#[derive(Default)]
pub struct OwnExamples {
    pub training: Option<Vec<Example>>,
    pub held_out: Option<Vec<Example>>,
}

impl OwnExamples {
    /// Refuses settings that ask for other examples in the place of these.
    pub fn check_against(&self, settings: &RunSettings) -> Result<()> {
        let refuse = |message: String| Err(Error::input(message));
        if self.training.is_some() && !settings.data.is_empty() {
            return refuse(format!("give {DATA} or call `with_examples`, not both"));
        }
        if self.training.is_some() && settings.eval_fraction.is_some() {
            return refuse(format!(
                "{EVAL_FRACTION} splits data files. Split your own examples yourself, and call \
                 `with_held_out_examples`"
            ));
        }
        match self.held_out {
            Some(_) if settings.eval_fraction.is_some() || !settings.eval_data.is_empty() => {
                refuse(format!(
                    "with `with_held_out_examples`, leave out {EVAL_DATA} and {EVAL_FRACTION}"
                ))
            }
            Some(_) => Ok(()),
            None => settings.check_eval_every(),
        }
    }
}

/// The examples of a run, and the model that has been fitted to them.
pub struct RunData {
    pub model: Model,
    pub training: Examples,
    pub held_out: Option<Examples>,
    /// Empty for examples in memory.
    pub held_out_parts: Vec<Part>,
    /// The names of the files that it trains on.
    pub file_names: Vec<String>,
    pub commits: Commits,
}

/// The training examples decide the time of a step, and all examples its memory.
pub fn lengths(training: &Examples, held_out: Option<&Examples>) -> Lengths {
    let Lengths { mean, most } = training.lengths();
    Lengths { mean, most: most.max(held_out.map_or(0, |held_out| held_out.lengths().most)) }
}

/// An adapter also trains the rows of the tokens that the data needs it to learn. A `resumed` run keeps
/// the tokens that it has, the rounding of its base, and the commits of its data sets on the hub.
pub fn open(
    settings: &RunSettings,
    model: Model,
    own: OwnExamples,
    resumed: Option<&RunInfo>,
) -> Result<RunData> {
    let checked = |examples| check_own(examples, &model, settings);
    let own_training = own.training.map(checked).transpose()?;
    let own_held_out = own.held_out.map(checked).transpose()?;

    let mut files = FileData::default();
    let mut tokenizer = None;
    if own_training.is_none() || !settings.eval_data.is_empty() {
        let loader = Loader::new(&model, settings.training.seq_len, &settings.rows)?
            .preferring_pairs(settings.training.asks_for_pairs(&model));
        files = read_files(&loader, settings, own_training.is_none(), resumed)?;
        tokenizer = Some(loader.into_tokenizer());
    }
    let training =
        own_training.or(files.training.map(Examples::from)).expect("one source of examples");
    let held_out = own_held_out.or(files.held_out.map(Examples::from));
    let model = settings.training.choose_objective(model, training.has_pairs())?;
    check_kinds(&model, &training, held_out.as_ref())?;
    let model = match resumed {
        Some(run) => model
            .with_trained_tokens(&run.trained_tokens)
            .with_base_quantize(identity::quantize_of(run)),
        None => with_needed_rows(model),
    };
    let mut model = model.quantized_for_training(settings.training.quantize)?;
    add_stop_tokens(&mut model, tokenizer);
    Ok(RunData {
        model,
        training,
        held_out,
        held_out_parts: files.held_out_parts,
        file_names: files.file_names,
        commits: files.commits,
    })
}

/// Either all examples are preference pairs and the model has an objective on them, or neither.
fn check_kinds(model: &Model, training: &Examples, held_out: Option<&Examples>) -> Result<()> {
    let kind = if model.objective.is_some() { ObjectiveKind::Dpo } else { ObjectiveKind::Sft };
    kind.check_against(training.has_pairs())?;
    if held_out.is_some_and(|held_out| held_out.has_pairs() != training.has_pairs()) {
        return Err(Error::input(format!(
            "of the data and the held-out data, only one holds preference pairs. Give both in one \
             form. Rows that hold a chat beside their pair are read as pairs with {OBJECTIVE} dpo"
        )));
    }
    Ok(())
}

#[derive(Default)]
struct FileData {
    training: Option<Dataset>,
    held_out: Option<Dataset>,
    held_out_parts: Vec<Part>,
    file_names: Vec<String>,
    commits: Commits,
}

fn read_files(
    loader: &Loader,
    settings: &RunSettings,
    needs_training: bool,
    resumed: Option<&RunInfo>,
) -> Result<FileData> {
    let commits = resumed.map(|run| run.data_commits.clone()).unwrap_or_default();
    let mut finder = SourceFinder::new(commits);
    let held_out_sources = finder.held_out(&settings.eval_data)?;
    let overlap = Overlap {
        held_out: &held_out_sources,
        is_weighted: !settings.data_weights.is_empty(),
        trained_files: resumed.map(|run| &run.data_files[..]),
    };
    let sources = overlap.resolve(finder.training(&settings.data)?)?;
    let open_training = || loader.open_for_training(&files_of(&sources));
    let open_held_out =
        || loader.open(&files_of(&held_out_sources))?.drawn_from(&held_out_sources, &[]);
    let training = needs_training.then(open_training).transpose()?;
    let held_out = (!held_out_sources.is_empty()).then(open_held_out).transpose()?;
    loader.check_columns(training.iter().chain(&held_out))?;
    let (training, held_out) = match (training, settings.eval_fraction) {
        (Some(all), Some(fraction)) => {
            let (training, held_out) = all.split(fraction, settings.training.seed.into())?;
            (Some(training), Some(held_out))
        }
        (training, _) => (training, held_out),
    };
    let held_out_from = if held_out_sources.is_empty() { &sources } else { &held_out_sources };
    let parts = |dataset| held_out::parts(dataset, held_out_from, MOST_FILES_APART);
    Ok(FileData {
        held_out_parts: held_out.as_ref().map(parts).unwrap_or_default(),
        training: training
            .map(|all| all.drawn_from(&sources, &settings.data_weights))
            .transpose()?,
        held_out,
        file_names: sources.into_iter().flat_map(|source| source.file_names).collect(),
        commits: finder.into_commits(),
    })
}

/// Refuses now what would otherwise end the run at some later step.
fn check_own(examples: Vec<Example>, model: &Model, settings: &RunSettings) -> Result<Examples> {
    if examples.iter().all(|example| example.trained_tokens() == 0) {
        return Err(Error::input(format!(
            "none of the {} given examples has a trained token",
            examples.len()
        )));
    }
    let vocabulary = model.vocabulary;
    for (index, example) in examples.iter().enumerate() {
        let refuse =
            |fault: String| Err(Error::input(format!("the example at index {index} has {fault}")));
        let mut ids = example.inputs().iter().chain(example.targets().iter().flatten());
        if let Some(id) = ids.find(|&&id| id as usize >= vocabulary) {
            return refuse(format!("the token id {id}, outside the vocabulary of {vocabulary}"));
        }
        if example.is_pair() != examples[0].is_pair() {
            return refuse("another kind than the first: either all are pairs, or none".into());
        }
        let inputs = example.most_inputs();
        if let Some(seq_len) = settings.training.seq_len.filter(|&seq_len| inputs > seq_len) {
            return refuse(format!("{inputs} inputs, and {SEQ_LEN} is {seq_len}"));
        }
    }
    let examples = Examples::InMemory(examples);
    if let Some(origin) = &model.origin {
        let longest = examples.lengths().most + 1;
        check_seq_len(&origin.config, longest)
            .map_err(|error| error.within("the longest example"))?;
    }
    Ok(examples)
}
