//! How data files are read for a model, and what they then ask of that model.

use std::path::PathBuf;

use crate::config::{RowSettings, Settings};
use crate::data::{Dataset, ReadOptions, Tokenizer};
use crate::error::{Error, Result};
use crate::events::{self, Warning};
use crate::model::{Config, Model};
use crate::threads::lock;

/// Reads files with one model's tokenizer and limits.
pub struct Loader<'a> {
    model: &'a Model,
    tokenizer: Tokenizer,
    options: ReadOptions,
}

impl<'a> Loader<'a> {
    /// `seq_len` is the user's, if they have chosen one.
    pub fn new(model: &'a Model, seq_len: Option<usize>, rows: &RowSettings) -> Result<Self> {
        let origin = model.origin.as_ref().ok_or_else(|| {
            Error::input("a model of your own has no tokenizer. Make examples with `Example::new`")
        })?;
        let options = read_options(&origin.config, seq_len, rows, model.adapter.is_some())?;
        Ok(Self { model, tokenizer: Tokenizer::open(&origin.folder)?, options })
    }

    /// With `prefers_pairs`, a row that holds a preference pair is read as one, whatever else it has.
    pub fn preferring_pairs(mut self, prefers_pairs: bool) -> Self {
        self.options.prefers_pairs = prefers_pairs;
        self
    }

    pub fn open(&self, files: &[PathBuf]) -> Result<Dataset> {
        Dataset::open(files, &self.tokenizer, &self.options)
    }

    /// Also tells the model what training on them takes.
    pub fn open_for_training(&self, files: &[PathBuf]) -> Result<Dataset> {
        let dataset = self.open(files)?;
        let mut needs = lock(&self.model.data_needs);
        needs.longest_example = needs.longest_example.max(dataset.summary().most_tokens());
        needs.has_pairs |= dataset.summary().has_pairs();
        if self.model.adapter.is_some() {
            let used = dataset.added_tokens();
            needs.untrained_tokens.extend(self.model.untrained_among(&used)?);
            // Whatever its rows look like, a base has not learnt to write a token that never stops it.
            let is_new_stop = |id: &u32| used.contains(id) && !self.model.stops().contains(id);
            needs
                .untrained_tokens
                .extend(self.tokenizer.stop_tokens().into_iter().filter(is_new_stop));
        }
        Ok(dataset)
    }

    /// Refuses a renamed column that none of `datasets` has, which is probably misspelt.
    pub fn check_columns<'d>(&self, datasets: impl Iterator<Item = &'d Dataset>) -> Result<()> {
        let found = datasets.flat_map(|dataset| dataset.summary().renamed_fields());
        self.options.columns.require_all_found(found)
    }

    pub fn into_tokenizer(self) -> Tokenizer {
        self.tokenizer
    }
}

/// `seq_len` is the user's, if they have chosen one.
pub fn read_options(
    config: &Config,
    seq_len: Option<usize>,
    rows: &RowSettings,
    is_adapter: bool,
) -> Result<ReadOptions> {
    if let Some(seq_len) = seq_len {
        check_seq_len(config, seq_len)?;
    }
    let usual = Settings::usual_seq_len(config.max_positions);
    Ok(ReadOptions {
        grows_to: seq_len.is_none().then_some(config.max_positions),
        fixed_stops: if is_adapter { config.end_tokens.clone() } else { Vec::new() },
        columns: rows.parse_columns()?,
        skips_bad_rows: rows.skip_bad_rows,
        ..ReadOptions::new(seq_len.unwrap_or(usual), config.vocab_size)
    })
}

/// A length beyond the model's positions gets a warning. It is refused if the model has a learned
/// embedding for each position, and so none for more.
pub fn check_seq_len(config: &Config, seq_len: usize) -> Result<()> {
    let positions = config.max_positions;
    // An example's last token is only a target.
    if seq_len.saturating_sub(1) <= positions {
        return Ok(());
    }
    let warning = Warning::BeyondPositions { seq_len, positions };
    if config.has_learned_positions {
        return Err(Error::input(format!("{warning}. Lower it")));
    }
    events::warn(warning);
    Ok(())
}

/// Has an adapter also train the embedding's rows for the tokens that its data needs it to learn.
pub fn with_needed_rows(model: Model) -> Model {
    let tokens = lock(&model.data_needs).untrained_tokens.clone();
    model.with_trained_tokens(&tokens)
}

/// Has the model's exported files list every token that ends what its tokenizer and template make.
/// Its tokenizer is opened unless the caller has it `at_hand`.
pub fn add_stop_tokens(model: &mut Model, at_hand: Option<Tokenizer>) {
    // A tokenizer that cannot be opened is no error, since rows of ids need none.
    let tokenizer = at_hand.or_else(|| Tokenizer::open(model.folder()?).ok());
    // Bytes have no end token.
    if let Some(tokenizer) = tokenizer.filter(|tokenizer| !tokenizer.is_bytes()) {
        model.add_stops(&tokenizer.stop_tokens());
        tokenizer.end().into_iter().for_each(|id| model.set_end_token(id));
    }
}

/// Tells the user what in the model's files is not trained as they say.
pub fn warn_of_notices(model: &Model) {
    for notice in model.notices() {
        events::warn(Warning::ModelNotice { notice: notice.clone() });
    }
}
