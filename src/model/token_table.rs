//! A stock model's embedding or head: a row for each token, of which an adapter may train some.

use super::config::Config;
use super::definition::TableNames;
use super::hf::AdapterConfig;
use super::{Model, ParameterSpec, Role};
use crate::autograd::{Parameter, Tape, TokenRows, Value};
use crate::error::Result;

#[derive(Clone)]
pub struct TokenTable {
    matrix: Parameter,
    trained_rows: Option<TokenRows>,
}

impl TokenTable {
    /// Declares the rows of `matrix` that the model's adapter trains.
    pub fn new(model: &mut Model, matrix: Parameter) -> Self {
        model.parameters[matrix.0].is_table = true;
        let tensor = model.spec(matrix).name();
        let module = tensor.strip_suffix(".weight").unwrap_or(&tensor);
        let kind = module.rsplit('.').next().unwrap_or(module).to_owned();
        let rows = AdapterConfig::rows_name(module);
        let ids =
            model.adapter.as_ref().and_then(|adapter| adapter.config.tokens.get(&kind).cloned());
        let trained_rows = ids.map(|ids| {
            let parts = vec![(rows.clone(), ids.len().into())];
            let parameter = model.declare(ParameterSpec::new(Role::Matrix, parts, model.width));
            model.parameters[parameter.0].frozen = false;
            TokenRows { parameter, ids: ids.into() }
        });
        model.tables.push(TableNames { tensor, kind, rows });
        Self { matrix, trained_rows }
    }

    /// The model's output head: `embedding` itself if the two are tied, or else a new matrix.
    pub fn head(model: &mut Model, config: &Config, embedding: Self) -> Self {
        if config.tied {
            return embedding;
        }
        let matrix = model.matrix("lm_head.weight", config.vocab_size, config.hidden_size);
        Self::new(model, matrix)
    }

    pub fn parameters(&self) -> Vec<Parameter> {
        let trained = self.trained_rows.iter().map(|rows| rows.parameter);
        trained.chain([self.matrix]).collect()
    }

    /// The ids `read_as_padding` get the row of `padding_id`, which is not trained.
    pub fn embed(
        &self,
        tape: &mut Tape,
        padding_id: Option<u32>,
        read_as_padding: &[u32],
    ) -> Result<Value> {
        tape.embed_replacing(self.matrix, self.trained_rows.as_ref(), padding_id, read_as_padding)
    }

    pub fn cross_entropy(&self, tape: &mut Tape, x: &Value, cap: Option<f32>) -> Result<()> {
        tape.cross_entropy_replacing(x, self.matrix, self.trained_rows.as_ref(), cap)
    }
}
