//! How the settings of a resumed run relate to those that it has stored.

use std::collections::BTreeSet;
use std::path::Path;

use toml::Table;

use super::run::RunSettings;
use super::spelling::items_as_text;
use super::training::Settings;
use crate::error::Result;
use crate::events::Event;
use crate::quant::Quantize;
use crate::setting::{OUT, RESUME};

impl RunSettings {
    /// These stored settings, less those that were chosen to go with a value that `asked` changes.
    /// A number of stages, say, was meant for the devices that the run had then.
    pub(crate) fn without_superseded(&self, asked: &Self) -> Self {
        let was = &self.training;
        let now = &asked.training;
        let has_other_devices = now.devices != was.devices;
        let has_other_hardware = has_other_devices || asked.cluster.hosts != self.cluster.hosts;
        let has_other_pp = now.pp != was.pp;
        let has_other_dp = now.dp != was.dp;
        let has_other_plan = now.plan != was.plan;
        let contradicts_plan = now.schedule != was.schedule
            || now.micro_batch_size != was.micro_batch_size
            || now.precision != was.precision
            || now.kernels != was.kernels
            || now.cut_dtype != was.cut_dtype
            || now.recompute != was.recompute
            || now.offload != was.offload
            || now.optimizer_barrier != was.optimizer_barrier;

        let mut kept = self.clone();
        if now.steps != was.steps {
            kept.epochs = None;
        }
        if asked.epochs != self.epochs {
            kept.training.steps = None;
        }
        if asked.data.len() != self.data.len() {
            kept.data_weights.clear();
        }
        if now.lr_schedule != was.lr_schedule {
            kept.training.decay_steps = None;
        }
        if asked.eval_data != self.eval_data {
            kept.eval_fraction = None;
        }
        if asked.eval_fraction != self.eval_fraction {
            kept.eval_data.clear();
        }
        if has_other_devices {
            kept.training.memory.clear();
        }
        if has_other_hardware || has_other_plan || has_other_dp {
            kept.training.pp = None;
        }
        if has_other_hardware || has_other_plan || has_other_pp {
            kept.training.dp = None;
            kept.training.schedule = Settings::default().schedule;
        }
        if has_other_plan {
            kept.training.micro_batch_size = None;
        }
        // A checkpoint holds its plan itself, so a plan file that has gone is not missed.
        let has_lost_plan = was.plan.as_ref().is_some_and(|file| !file.exists());
        if has_other_hardware || has_other_pp || has_other_dp || contradicts_plan || has_lost_plan {
            kept.training.plan = None;
        }
        kept
    }

    /// Takes the values that the run derived at its start, unless they are given now. Derived again,
    /// for more steps or from a checkpoint's weights, they would bend the learning rate's curve, or
    /// round the base differently.
    pub(crate) fn inherit_derived_values(&mut self, stored: &Self) {
        self.training.lr = self.training.lr.or(stored.training.lr);
        self.training.warmup_steps = self.training.warmup_steps.or(stored.training.warmup_steps);
        if self.training.quantize == Quantize::Auto && stored.training.quantize.format().is_some() {
            self.training.quantize = stored.training.quantize;
        }
    }

    /// Whether both name the same model, and the same chat template and kind of adapter for it. The base of a given
    /// adapter may lie elsewhere, as on another host, since it is compared by its content.
    pub(crate) fn names_same_model_as(&self, other: &Self) -> bool {
        let own = self.with_canonical_paths();
        let other = other.with_canonical_paths();
        (own.model == other.model || own.adapter.is_some())
            && own.adapter == other.adapter
            && own.lora_rank == other.lora_rank
            && own.chat_template == other.chat_template
    }

    /// An event for each setting that differs from the `stored` one. Another path to the same file is
    /// no difference.
    pub(crate) fn changes_from(&self, stored: &Self) -> Result<Vec<Event>> {
        let was = stored.as_stored().to_table()?;
        let now = self.as_stored().to_table()?;
        let canonical_was = stored.with_canonical_paths().to_table()?;
        let canonical_now = self.with_canonical_paths().to_table()?;
        let keys: BTreeSet<_> = was.keys().chain(now.keys()).collect();
        let changed =
            keys.into_iter().filter(|&key| canonical_was.get(key) != canonical_now.get(key));
        let event = |key: &String| Event::SettingChanged {
            setting: key.replace('-', "_"),
            was: describe(&was, key),
            now: describe(&now, key),
        };
        Ok(changed.map(event).collect())
    }

    fn with_canonical_paths(&self) -> Self {
        let mut canonical = self.as_stored();
        // TOML cannot hold a path that is not Unicode, as the working folder's may be.
        canonical.map_input_paths(|path| Some(path.canonicalize().ok()?.to_str()?.into()));
        canonical
    }
}

fn describe(table: &Table, key: &str) -> String {
    let items = table.get(key).map(items_as_text).unwrap_or_default();
    if items.is_empty() { "not set".into() } else { items.join(", ") }
}

/// What resumes the run in `folder`, fit to be pasted into a shell.
pub fn resume_arguments(folder: &Path) -> String {
    format!("{RESUME} {OUT} {}", quoted_path(folder))
}

/// A path as one word for a shell.
pub fn quoted_path(path: &Path) -> String {
    let path = path.to_string_lossy();
    match shlex::try_quote(&path) {
        Ok(quoted) if cfg!(unix) => quoted.into(),
        // The shells of Windows take a backslash as it is, and its paths hold no quotation mark.
        _ => format!("\"{path}\""),
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn the_message_on_resuming_quotes_a_folder_only_if_a_shell_needs_that() {
        for (folder, word) in [
            ("runs/chat-1", "runs/chat-1"),
            ("my runs/$5", "'my runs/$5'"),
            ("Ada's run", "\"Ada's run\""),
        ] {
            assert_eq!(resume_arguments(folder.as_ref()), format!("{RESUME} {OUT} {word}"));
        }
    }
}
