//! A LoRA adapter as the GGUF file that llama.cpp's `--lora` takes.
//!
//! For a base's tensor `T`, llama.cpp adds `T.lora_b` times `T.lora_a`, times the file's alpha over
//! that pair's own rank.

use std::path::Path;

use super::config::ARCHITECTURES;
use super::metadata::{ARCHITECTURE, FILE_KIND, Metadata, Value};
use super::tensors::{EMBEDDING, gguf_name, has_interleaved_rows};
use super::writer::{self, NewTensor};
use crate::error::{Error, Result};
use crate::gpu::Dtype;
use crate::model::Model;
use crate::model::config::Config;
use crate::model::definition::TableNames;
use crate::model::hf::{self, AdapterConfig, StoredWeights};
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
        refuse_unsupported(model, config)?;
        // This also folds in rsLoRA's scale, which older versions of llama.cpp do not know.
        let alpha = config.scale() * config.rank as f32;
        let source = Source { model, base, changes, alpha, dtype };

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
        let metadata = [
            (ARCHITECTURE, Value::Text(model.model_type.clone())),
            (FILE_KIND, Value::Text("adapter".into())),
            ("adapter.type", Value::Text("lora".into())),
            ("adapter.lora.alpha", Value::Float(alpha)),
        ];
        let metadata = Metadata(metadata.map(|(key, value)| (key.into(), value)).into());
        writer::write(to, &metadata, &tensors)
    }
}

fn refuse_unsupported(model: &Config, adapter: &AdapterConfig) -> Result<()> {
    let problem = if !ARCHITECTURES.contains(&model.model_type.as_str()) {
        let known = ARCHITECTURES.join(", ");
        format!("Motley writes GGUF adapters only for {known}, and not for {}", model.model_type)
    } else if model.tied && !adapter.tokens.is_empty() {
        "the adapter trains rows of the embedding (trainable_token_indices), and llama.cpp cannot \
         change an embedding that is also the head"
            .into()
    } else {
        return Ok(());
    };
    Err(Error::input(format!(
        "{problem}. Export it to a folder with {MERGE}, and convert that with llama.cpp's \
         convert_hf_to_gguf.py"
    )))
}

/// What the file's tensors are made from.
#[derive(Clone, Copy)]
struct Source<'a> {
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
    ) -> [NewTensor<'a>; 2] {
        let name = gguf_name(name).expect("every matrix of these families has a name");
        let is_interleaved = has_interleaved_rows(&self.model.model_type, &name);
        let read_b = move || {
            let values = self.read(&b)?;
            let mut stored = values.clone();
            for (row, values) in values.chunks(rank).enumerate().filter(|_| is_interleaved) {
                let row = hf::interleaved_row(row, self.model.head_dim);
                stored[row * rank..][..rank].copy_from_slice(values);
            }
            Ok(stored)
        };
        [
            self.tensor(format!("{name}.lora_a"), [rank, cols], move || self.read(&a)),
            self.tensor(format!("{name}.lora_b"), [rows, rank], read_b),
        ]
    }

    /// Replacing the rows of k tokens is a change of rank k: one factor picks a token, and the other
    /// holds how far its row has moved.
    fn token_pair(self, table: &TableNames, ids: &'a [u32]) -> Result<[NewTensor<'a>; 2]> {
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
    ) -> NewTensor<'a> {
        let format = Format::Float(self.dtype);
        let overflow =
            Error::input(format!("{name} does not fit into {}; save it as f32", format.name()));
        let make_bytes = move || {
            let bytes = format.encode(&values()?);
            format.first_damaged_block(&bytes).map_or(Ok(bytes), |_| Err(overflow.clone()))
        };
        NewTensor { name, shape: shape.into(), format, make_bytes: Box::new(make_bytes) }
    }
}
