//! A LoRA adapter as the GGUF file that llama.cpp's `--lora` takes.
//!
//! For a base's tensor `T`, llama.cpp adds `T.lora_b` times `T.lora_a`, times the file's alpha over
//! that pair's own rank.

use std::path::Path;

use super::architecture::architecture_of;
use super::export::advise_converter;
use super::metadata::{ARCHITECTURE, FILE_KIND, Metadata};
use super::tensors::{EMBEDDING, gguf_name, has_interleaved_rows, interleave};
use super::writer::{self, NewTensor};
use crate::error::{Error, Result};
use crate::gpu::Dtype;
use crate::model::Model;
use crate::model::config::Config;
use crate::model::definition::TableNames;
use crate::model::hf::{AdapterConfig, StoredWeights};
use crate::model::origin::LoraAdapter;
use crate::model::parameter::transpose;
use crate::model::result::refuse_diverged;
use crate::model::untrained_tokens::read_rows;
use crate::quant::Format;
use crate::setting::MERGE;

impl Model {
    /// Writes the stored adapter to the new file `to`.
    pub(crate) fn export_gguf_adapter(&self, to: &Path, dtype: Dtype) -> Result<()> {
        let (Some(origin), Some(base), Some(LoraAdapter { config, weights: Some(changes) })) =
            (&self.origin, self.stored_weights(), &self.adapter)
        else {
            return Err(Error::input("only a trained adapter on stored weights can be GGUF"));
        };
        let model = &origin.config;
        let architecture = architecture_of(model).map_err(|error| advise_converter(error, true))?;
        if model.tied && !config.tokens.is_empty() {
            return Err(Error::input(format!(
                "the adapter trains rows of the embedding (trainable_token_indices), and llama.cpp \
                 cannot change an embedding that is also the head. Add {MERGE} to write the whole model"
            )));
        }
        // This also folds in rsLoRA's scale, which older versions of llama.cpp do not know.
        let alpha = config.scale() * config.rank as f32;
        let source = Source { architecture, model, base, changes, alpha, dtype };

        let mut tensors = Vec::new();
        for (name, shape) in self.base_tensors() {
            let [a, b] = AdapterConfig::tensor_names(name.trim_end_matches(".weight"));
            if self.find(&a).is_ok() {
                tensors.extend(source.linear_pair(&name, [shape[0], shape[1]], config.rank, a, b));
            }
        }
        for table in &self.tables {
            if let Some(ids) = config.tokens.get(&table.kind) {
                tensors.extend(source.token_pair(table, ids)?);
            }
        }
        let mut metadata = Metadata::default();
        metadata.set(ARCHITECTURE, architecture);
        metadata.set(FILE_KIND, "adapter");
        metadata.set("adapter.type", "lora");
        metadata.set("adapter.lora.alpha", alpha);
        writer::write(to, &metadata, &tensors, |tensor, sink| {
            sink(&tensor.encode(&(tensor.source)()?)?)
        })
    }
}

/// One of a pair's two matrices, whose values are made only when it is written.
type Factor<'a> = NewTensor<Box<dyn Fn() -> Result<Vec<f32>> + 'a>>;

/// What the file's tensors are made from.
#[derive(Clone, Copy)]
struct Source<'a> {
    architecture: &'a str,
    model: &'a Config,
    base: &'a StoredWeights,
    changes: &'a StoredWeights,
    alpha: f32,
    dtype: Dtype,
}

impl<'a> Source<'a> {
    /// The pair for the base's matrix `name`, from the adapter's tensors `a` and `b`.
    fn linear_pair(
        self,
        name: &str,
        [rows, cols]: [usize; 2],
        rank: usize,
        a: String,
        b: String,
    ) -> [Factor<'a>; 2] {
        let name = gguf_name(name).expect("every matrix of these families has a name");
        let is_interleaved = has_interleaved_rows(self.architecture, &name);
        let read_b = move || {
            let values = self.read(&b)?;
            Ok(if is_interleaved { interleave(&values, rank, self.model.head_dim) } else { values })
        };
        [
            self.tensor(format!("{name}.lora_a"), [rank, cols], move || self.read(&a)),
            self.tensor(format!("{name}.lora_b"), [rows, rank], read_b),
        ]
    }

    /// Replacing the rows of k tokens is a change of rank k: one factor picks a token, and the other
    /// holds how far its row has moved.
    fn token_pair(self, table: &TableNames, ids: &'a [u32]) -> Result<[Factor<'a>; 2]> {
        let Config { vocab_size, hidden_size: width, .. } = *self.model;
        let rank = ids.len();
        let before = read_rows(self.base, &table.tensor, ids, width)?.concat();
        let after = self.read(&table.rows)?;
        let undo_scale = rank as f32 / self.alpha;
        let moves: Vec<_> = after.iter().zip(before).map(|(a, b)| (a - b) * undo_scale).collect();
        let picks = move || {
            let mut picks = vec![0.0; vocab_size * rank];
            ids.iter().enumerate().for_each(|(at, &id)| picks[id as usize * rank + at] = 1.0);
            Ok(picks)
        };
        let name = gguf_name(&table.tensor).expect("both tables have names");
        let [a, b] = ["a", "b"].map(|half| format!("{name}.lora_{half}"));
        // llama.cpp looks a token up in the embedding's A, which is therefore stored by token.
        Ok(if name == EMBEDDING {
            let moves = move || Ok(transpose(&moves, rank));
            [self.tensor(a, [vocab_size, rank], picks), self.tensor(b, [width, rank], moves)]
        } else {
            let moves = move || Ok(moves.clone());
            [self.tensor(a, [rank, width], moves), self.tensor(b, [vocab_size, rank], picks)]
        })
    }

    fn read(self, name: &str) -> Result<Vec<f32>> {
        let values = self.changes.read(name)?;
        refuse_diverged(name, &values).map(|()| values)
    }

    fn tensor(
        self,
        name: String,
        shape: [usize; 2],
        values: impl Fn() -> Result<Vec<f32>> + 'a,
    ) -> Factor<'a> {
        let format = Format::Float(self.dtype);
        NewTensor { name, shape: shape.into(), format, source: Box::new(values) }
    }
}
