//! The model that a run's settings name, and what stands in for it when a resumed run cannot find it.

use std::path::Path;

use super::folder::weights_in;
use crate::checkpoint::{Checkpoint, Identity, weights_folder};
use crate::config::RunSettings;
use crate::data::NewTemplate;
use crate::error::{Error, Result};
use crate::events::{self, Event};
use crate::model::{Lora, Model, hf};
use crate::run_layout::is_in_checkpoint;
use crate::setting::{ADAPTER, CHAT_TEMPLATE, LORA_RANK, MODEL};

pub struct SourcedModel {
    pub model: Model,
    /// Whether it comes from the run's own checkpoint, because its base has gone or changed.
    pub has_lost_base: bool,
}

impl From<Model> for SourcedModel {
    fn from(model: Model) -> Self {
        Self { model, has_lost_base: false }
    }
}

/// The model that the settings name, with their adapter and their chat template.
pub fn open(settings: &RunSettings) -> Result<Model> {
    with_template_of(settings, open_with_adapter(settings)?)
}

fn open_with_adapter(settings: &RunSettings) -> Result<Model> {
    let name = match (&settings.model, &settings.adapter) {
        (Some(name), _) => weights_in(name)?,
        // An adapter names its base.
        (None, Some(adapter)) => {
            return with_dropout_of(
                settings,
                Model::open(weights_in(&adapter.to_string_lossy())?)?,
            );
        }
        (None, None) => {
            return Err(Error::input(format!(
                "there is no model: name a hub id or a folder with {MODEL}"
            )));
        }
    };
    if (settings.adapter.is_some() || settings.lora_rank.is_some())
        && is_in_checkpoint(name.as_ref())
    {
        return Err(Error::input(format!(
            "an adapter needs its base for good, and {name} is a checkpoint that its run will \
             remove. Make a lasting copy with `motley export`, and name that"
        )));
    }
    with_adapter_of(settings, Model::open(&name)?)
}

/// A model that the program has made, with the adapter that the settings ask for.
pub fn adopt(settings: &RunSettings, model: Model) -> Result<Model> {
    if settings.model.is_some() {
        return Err(Error::input(format!("give {MODEL} or call `with_model`, not both")));
    }
    if model.origin.is_none() && (settings.adapter.is_some() || settings.lora_rank.is_some()) {
        return Err(Error::input(format!("a model of your own takes no {ADAPTER} or {LORA_RANK}")));
    }
    with_template_of(settings, with_adapter_of(settings, model)?)
}

pub fn with_template_of(settings: &RunSettings, model: Model) -> Result<Model> {
    match &settings.chat_template {
        Some(donor) => with_template(model, donor),
        None => Ok(model),
    }
}

/// The `donor` of the chat template is a file, a model or a run.
pub fn with_template(model: Model, donor: &str) -> Result<Model> {
    let no_tokenizer = || Error::input(format!("a model of your own takes no {CHAT_TEMPLATE}"));
    let NewTemplate { folder, markers } =
        NewTemplate::fit(model.folder().ok_or_else(no_tokenizer)?, &weights_in(donor)?)?;
    model.with_tokenizer(folder, &markers)
}

fn with_adapter_of(settings: &RunSettings, model: Model) -> Result<Model> {
    let model = match (&settings.adapter, settings.lora_rank.map(Lora::new)) {
        (Some(folder), _) => model.with_adapter(weights_in(&folder.to_string_lossy())?),
        (None, Some(usual)) => {
            let alpha = settings.lora_alpha.unwrap_or(usual.alpha);
            model.with_lora(&Lora { alpha, targets: settings.lora_targets.clone(), ..usual })
        }
        (None, None) => Ok(model),
    };
    with_dropout_of(settings, model?)
}

fn with_dropout_of(settings: &RunSettings, model: Model) -> Result<Model> {
    match settings.lora_dropout {
        Some(rate) => model.with_lora_dropout(rate),
        None => Ok(model),
    }
}

/// For a resumed run whose settings name the same model as before. Its checkpoint holds all that is
/// trained, so it can do without the files that it started from, except for an adapter's base.
pub fn reopen(settings: &RunSettings, checkpoint: &Checkpoint) -> Result<SourcedModel> {
    let settings = &with_starting_result(settings, &checkpoint.run.identity);
    let Ok(saved_weights) = checkpoint.weights_folder() else {
        return open(settings).map(SourcedModel::from);
    };
    let settings = &with_saved_template(settings, checkpoint);
    if hf::is_adapter(&saved_weights) {
        let adapter = settings.adapter.as_ref().map(|_| saved_weights);
        return open(&RunSettings { adapter, ..settings.clone() }).map(SourcedModel::from);
    }
    let is_unchanged = |model: &Model| has_identity(model, &checkpoint.run.identity);
    if let Some(base) = open(settings).ok().filter(is_unchanged) {
        return Ok(base.into());
    }
    events::emit(Event::BaseModelReplaced);
    Ok(SourcedModel { model: Model::open(saved_weights)?, has_lost_base: true })
}

/// Whether it is the model that a run with this `identity` has started from.
pub fn has_identity(model: &Model, identity: &Identity) -> bool {
    let agrees = |(key, now): (&String, &String)| identity.get(key) == Some(now);
    model.identity().is_ok_and(|own| own.iter().all(agrees))
}

/// A run with this `identity` may have started from the result of another, which has gone on since.
pub fn with_starting_result(settings: &RunSettings, identity: &Identity) -> RunSettings {
    let find = |name: &String| {
        let named = Path::new(name);
        let of_run = weights_folder(named).filter(|_| !named.join("config.json").exists());
        let result = of_run.unwrap_or(named.into());
        let folder = Model::find_result(&result, identity)?;
        if folder != result {
            events::emit(Event::EarlierResultUsed { folder: folder.clone() });
        }
        Some(folder.to_string_lossy().into_owned())
    };
    let model = settings.model.as_ref().map(|name| find(name).unwrap_or_else(|| name.clone()));
    RunSettings { model, ..settings.clone() }
}

/// The `model` that the settings open, as it was when its run began with this `hash` of its start. The
/// adapter that it went on from may have been replaced since by a later result of its own run.
pub fn as_at_start(model: Model, settings: &RunSettings, hash: &[u8; 32]) -> Result<Option<Model>> {
    if model.hash_of_start()? == *hash {
        return Ok(Some(model));
    }
    let adapter = settings.adapter.as_ref().map(|adapter| adapter.to_string_lossy().into_owned());
    let result = adapter.or(settings.model.clone()).and_then(|name| weights_in(&name).ok());
    Ok(result.and_then(|result| model.with_earlier_adapter(result.as_ref(), hash)))
}

/// For a resumed run whose template is the same as before. One on the hub may have changed or be out of
/// reach, and one on the disk may have gone, so the checkpoint's then stands in.
pub fn with_saved_template(settings: &RunSettings, checkpoint: &Checkpoint) -> RunSettings {
    let chat_template =
        settings.chat_template.clone().map(|donor| match checkpoint.weights_folder() {
            Ok(saved) if !Path::new(&donor).exists() => saved.to_string_lossy().into(),
            _ => donor,
        });
    RunSettings { chat_template, ..settings.clone() }
}
