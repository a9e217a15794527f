//! Data for a model: how its files are read, and what they then ask of the model.

use std::path::{Path, PathBuf};

use super::Settings;
use super::resolve::{check_seq_len, default_seq_len};
use crate::data::{Dataset, Example, ExampleOrder, ReadOptions, Tokenizer};
use crate::error::{Error, Result};
use crate::model::Config;
use crate::model::Model;
use crate::threads::lock;

/// `seq_len` is the user's, if any.
pub fn read_options(
    config: &Config,
    seq_len: Option<usize>,
    is_adapter: bool,
) -> Result<ReadOptions> {
    seq_len.map_or(Ok(()), |seq_len| check_seq_len(config, seq_len))?;
    let usual = default_seq_len(config.max_positions);
    Ok(ReadOptions {
        grows_to: seq_len.is_none().then_some(config.max_positions),
        fixed_stops: if is_adapter { config.end_tokens.clone() } else { Vec::new() },
        ..ReadOptions::new(seq_len.unwrap_or(usual), config.vocab_size)
    })
}

/// Tells `model` what training on `data` takes.
pub(super) fn note_needs(model: &Model, data: &Dataset, tokenizer: &Tokenizer) -> Result<()> {
    let mut needs = lock(&model.data_needs);
    needs.longest_example = needs.longest_example.max(data.summary().most_tokens());
    if model.adapter.is_some() {
        let used = data.added_tokens();
        needs.untrained_tokens.extend(model.untrained_among(&used)?);
        // Whatever its rows look like, a base has not learnt to write a token that never stops it.
        let is_new_stop = |id: &u32| used.contains(id) && !model.stops().contains(id);
        needs.untrained_tokens.extend(tokenizer.stop_tokens().into_iter().filter(is_new_stop));
    }
    Ok(())
}

/// The model with the rows to train that its data needs.
pub(super) fn with_needed_rows(model: Model) -> Model {
    let tokens = lock(&model.data_needs).untrained_tokens.clone();
    model.with_trained_tokens(&tokens)
}

/// Has the model's exported files list every token that ends what its tokenizer and template make.
pub(super) fn list_stops(model: &mut Model) {
    // Rows of ids need no tokenizer, and bytes have no end token.
    let tokenizer = model.folder().and_then(|folder| Tokenizer::open(folder).ok());
    if let Some(tokenizer) = tokenizer.filter(|tokenizer| !tokenizer.is_bytes()) {
        model.add_stops(&tokenizer.stop_tokens());
    }
}

/// The examples in some files, read as `motley train --data` reads them.
pub struct Data {
    examples: Dataset,
    order: ExampleOrder,
    batch_size: u64,
}

impl Data {
    /// Reads and checks all of the files, with an opened model's tokenizer and chat template.
    ///
    /// Call it before [`Trainer::new`](crate::Trainer::new). The model remembers how long the examples
    /// are, and which of their tokens an adapter must learn from nothing.
    pub fn open(files: &[impl AsRef<Path>], model: &Model, settings: &Settings) -> Result<Self> {
        settings.check()?;
        let origin = model.origin.as_ref().ok_or_else(|| {
            Error::input("a model of your own has no tokenizer. Make examples with `Example::new`")
        })?;
        let files: Vec<PathBuf> = files.iter().map(|file| file.as_ref().into()).collect();
        let options = read_options(&origin.config, settings.seq_len, model.adapter.is_some())?;
        let tokenizer = Tokenizer::open(&origin.folder)?;
        let examples = Dataset::open(&files, &tokenizer, &options)?;
        note_needs(model, &examples, &tokenizer)?;
        let order = ExampleOrder::new(examples.len(), Some(settings.seed.into()));
        Ok(Self { examples, order, batch_size: settings.batch_size as u64 })
    }

    /// All of them once, in file order.
    pub fn examples(&self) -> impl ExactSizeIterator<Item = Result<Example>> {
        (0..self.examples.len()).map(|index| self.examples.example(index))
    }

    /// The shuffled batches that `motley train` would take, epoch after epoch without end.
    pub fn batches(&self) -> impl Iterator<Item = Result<Vec<Example>>> {
        (0..).map(|step| {
            let positions = step * self.batch_size..(step + 1) * self.batch_size;
            positions.map(|position| self.examples.example(self.order.index(position))).collect()
        })
    }
}
