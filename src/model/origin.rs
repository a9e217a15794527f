//! What an opened model keeps of its folder and of its adapter.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::config::Config;
use super::hf::{AdapterConfig, Companions, ModelFolder, StoredWeights};

/// The Hugging Face folder that a model was opened from.
#[derive(Clone)]
pub struct Origin {
    /// A name that opens the model again from any working folder: a hub id, or an absolute path.
    pub name: String,
    /// The folder that holds its tokenizer: the model's own, or its adapter's.
    pub folder: ModelFolder,
    pub config: Config,
    pub companions: Arc<Companions>,
    /// None if the model starts from random weights, or came from another host.
    pub weights: Option<Arc<StoredWeights>>,
    /// For the embedding and the head, each by its tensor's name, the rows that training starts from in
    /// place of the stored ones, by token.
    pub first_rows: Arc<BTreeMap<String, BTreeMap<u32, Vec<f32>>>>,
}

/// A model's LoRA adapter.
#[derive(Clone)]
pub struct LoraAdapter {
    pub config: AdapterConfig,
    /// None if the adapter is new, or came from another host.
    pub(super) weights: Option<Arc<StoredWeights>>,
}

impl LoraAdapter {
    pub fn is_new(&self) -> bool {
        self.weights.is_none()
    }
}
