//! A run's examples: read from the files that its settings name, or handed in by its program.

use std::collections::BTreeSet;

use crate::config::RunSettings;
use crate::data::{Dataset, Example};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::placement::Lengths;
use crate::setting::{DATA, EVAL_DATA, EVAL_FRACTION, SEQ_LEN};
use crate::train::{Examples, Loader, add_stop_tokens, check_seq_len, with_needed_rows};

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
}

/// The training examples decide the time of a step, and all examples its memory.
pub fn lengths(training: &Examples, held_out: Option<&Examples>) -> Lengths {
    let Lengths { mean, most } = training.lengths();
    Lengths { mean, most: most.max(held_out.map_or(0, |held_out| held_out.lengths().most)) }
}

/// An adapter also trains the rows of the tokens that the data needs it to learn. A resumed run keeps
/// the `trained_tokens` that it has.
pub fn open(
    settings: &RunSettings,
    model: Model,
    own: OwnExamples,
    trained_tokens: Option<&BTreeSet<u32>>,
) -> Result<RunData> {
    let checked = |examples| check_own(examples, &model, settings);
    let own_training = own.training.map(checked).transpose()?;
    let own_held_out = own.held_out.map(checked).transpose()?;

    let mut files = FileData::default();
    let mut tokenizer = None;
    if own_training.is_none() || !settings.eval_data.is_empty() {
        let loader = Loader::new(&model, settings.training.seq_len, &settings.rows)?;
        files = read_files(&loader, settings, own_training.is_none())?;
        tokenizer = Some(loader.into_tokenizer());
    }
    let model = match trained_tokens {
        Some(tokens) => model.with_trained_tokens(tokens),
        None => with_needed_rows(model),
    };
    let mut model = model.quantized_for_training(settings.training.quantize)?;
    add_stop_tokens(&mut model, tokenizer);
    Ok(RunData {
        model,
        training: own_training
            .or(files.training.map(Examples::from))
            .expect("one source of examples"),
        held_out: own_held_out.or(files.held_out.map(Examples::from)),
    })
}

#[derive(Default)]
struct FileData {
    training: Option<Dataset>,
    held_out: Option<Dataset>,
}

fn read_files(loader: &Loader, settings: &RunSettings, needs_training: bool) -> Result<FileData> {
    let RunSettings { data, eval_data, .. } = settings;
    let training = needs_training.then(|| loader.open_for_training(data)).transpose()?;
    let held_out = (!eval_data.is_empty()).then(|| loader.open(eval_data)).transpose()?;
    loader.check_columns(training.iter().chain(&held_out))?;
    match (training, settings.eval_fraction) {
        (Some(all), Some(fraction)) => {
            let (training, held_out) = all.split(fraction, settings.training.seed.into())?;
            Ok(FileData { training: Some(training), held_out: Some(held_out) })
        }
        (training, _) => Ok(FileData { training, held_out }),
    }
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
        let inputs = example.inputs().len();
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
