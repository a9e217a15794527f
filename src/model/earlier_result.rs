//! Finding a run's result again, after a longer run has put another in its place.

use std::path::{Path, PathBuf};

use super::Model;
use super::hf::BaseIdentity;
use crate::durable;
use crate::events::{self, Event};
use crate::run_layout::EARLIER;

impl Model {
    /// The folder that holds the weights with this `identity`: `result` itself, or one that it has
    /// replaced. It reads only a part of each, so whoever opens it must still compare the whole.
    pub(crate) fn find_result(result: &Path, identity: &BaseIdentity) -> Option<PathBuf> {
        let wanted = identity.get("base").filter(|hash| !hash.is_empty())?;
        let holds_it = |folder: &PathBuf| {
            let model = Self::open_base(folder);
            model.and_then(|model| model.hash_of_first_numbers()).is_ok_and(|hash| hash == *wanted)
        };
        let all = [result.into()].into_iter().chain(durable::renamed_aside(result, EARLIER));
        all.filter(|folder: &PathBuf| folder.is_dir()).find(holds_it)
    }

    /// This model with the weights of an adapter that `result` has replaced, if one of those gives it
    /// this [`hash_of_start`](Self::hash_of_start).
    pub(crate) fn with_earlier_adapter(&self, result: &Path, hash: &[u8; 32]) -> Option<Self> {
        self.adapter.as_ref()?;
        durable::renamed_aside(result, EARLIER).into_iter().find_map(|folder| {
            let model = self.clone().with_adapter_weights(&folder).ok()?;
            (model.hash_of_start().ok()? == *hash).then(|| {
                events::emit(Event::EarlierResultUsed { folder });
                model
            })
        })
    }

    /// Like [`find_result`](Self::find_result), if that is no longer `result` itself.
    pub(super) fn find_earlier_result(result: &str, identity: &BaseIdentity) -> Option<PathBuf> {
        Self::find_result(result.as_ref(), identity).filter(|found| found != Path::new(result))
    }
}
