//! The values that parameters start from: stored weights, or random numbers.

use super::untrained_tokens::read_rows;
use super::{Model, hf};
use crate::autograd::Parameter;
use crate::error::Result;
use crate::gpu::Dtype;

impl Model {
    /// The stored weights that frozen or trained parameters start from. None if they start from
    /// random numbers.
    fn source(&self, frozen: bool) -> Option<&hf::StoredWeights> {
        match &self.adapter {
            Some(adapter) if !frozen => adapter.weights.as_deref(),
            _ => self.stored_weights(),
        }
    }

    pub(crate) fn starts_from_file(&self, parameter: Parameter) -> bool {
        self.source(self.spec(parameter).frozen).is_some()
    }

    /// A parameter's starting values, laid out as a device stores them.
    pub(crate) fn initial_values(&self, parameter: Parameter, seed: u64) -> Result<Vec<f32>> {
        let spec = self.spec(parameter);
        spec.assemble(|name, count| match (self.rows_of_base(name), self.source(spec.frozen)) {
            (Some(rows), _) => rows,
            (None, Some(weights)) => weights.read(name),
            (None, None) => Ok(spec.random_values(name, count, seed)),
        })
    }

    /// One tensor's starting values, laid out as a file has them.
    pub(crate) fn initial_tensor(&self, name: &str, seed: u64) -> Result<Vec<f32>> {
        let parameter = self.find(name)?;
        Ok(self.spec(parameter).extract(name, &self.initial_values(parameter, seed)?))
    }

    /// The type of the stored weights that the trained parameters start from.
    pub(crate) fn dtype(&self) -> Dtype {
        self.source(false).map_or(Dtype::F32, hf::StoredWeights::dtype)
    }

    /// If `name` is the tensor for an adapter's token rows and no stored adapter has it, returns
    /// those rows of the base model, which it starts from.
    fn rows_of_base(&self, name: &str) -> Option<Result<Vec<f32>>> {
        let table = self.tables.iter().find(|table| table.rows == name)?;
        let adapter = self.adapter.as_ref()?;
        if adapter.weights.iter().any(|stored| stored.names().any(|own| own == name)) {
            return None;
        }
        let ids = &adapter.config.tokens[&table.kind];
        let rows = read_rows(self.stored_weights()?, &table.tensor, ids, self.width.size());
        Some(rows.map(|rows| rows.concat()))
    }
}
