//! The model that a stored result was trained from, which is the reference for its preference pairs.

use std::path::Path;

use super::folder::newest_checkpoint;
use super::model_source;
use crate::checkpoint::References;
use crate::config::RunSettings;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::setting::{COLUMNS, IGNORE_COLUMNS};

pub struct StartingModel {
    pub model: Model,
    /// What messages call it.
    pub name: String,
}

impl StartingModel {
    /// As the run in `folder`, with these `stored` settings, opened it. An adapter's `base` may have moved.
    pub fn of_run(folder: &Path, stored: &RunSettings, base: Option<&str>) -> Result<Self> {
        let checkpoint = newest_checkpoint(folder)?;
        let mut settings = model_source::with_saved_template(stored, &checkpoint);
        if let Some(base) = base {
            let named = settings.model.replace(base.into());
            // Without a rank or an adapter, that was the adapter that it went on from.
            let adapter = named.filter(|_| settings.lora_rank.is_none()).map(Into::into);
            settings.adapter = settings.adapter.or(adapter);
        }
        let settings = model_source::with_starting_result(&settings, &checkpoint.run.identity);
        let adapter = settings.adapter.as_ref().map(|adapter| adapter.display().to_string());
        let name = adapter.or(settings.model.clone()).unwrap_or_default();

        let missing = |cause: Error| {
            cause.within("pairs are scored against the model that the run started from")
        };
        let model = model_source::open(&settings).map_err(missing)?;
        let model = model.with_trained_tokens(&checkpoint.run.trained_tokens);
        let model = match References::read(&checkpoint.folder)? {
            Some(references) => model_source::as_at_start(model, &settings, &references.start)?,
            None => model_source::has_identity(&model, &checkpoint.run.identity).then_some(model),
        };
        let model =
            model.ok_or_else(|| missing(Error::input(format!("{name} has changed since"))))?;
        Ok(Self { model, name })
    }

    /// For a model outside any run, which was opened from `weights`. Only an adapter has a known start.
    pub fn of_adapter(tuned: &Model, weights: &str) -> Result<Self> {
        let Some(origin) = tuned.origin.as_ref().filter(|_| tuned.adapter.is_some()) else {
            return Err(Error::input(format!(
                "preference pairs are scored against a starting model, and only a run or an adapter \
                 has one. Name that, or evaluate the better answers with {COLUMNS} completion=chosen \
                 (messages=chosen if that is the whole chat) and {IGNORE_COLUMNS} rejected"
            )));
        };
        let mut model = Model::open(&origin.name)?;
        if model.vocabulary < tuned.vocabulary {
            model = model_source::with_template(model, weights)?;
        }
        Ok(Self { model, name: origin.name.clone() })
    }
}
