//! How files are read.

use super::columns::Columns;

#[derive(Clone, Debug)]
pub struct ReadOptions {
    /// The most ids in an example. The last id is only a target, so the model reads one fewer.
    pub seq_len: usize,
    /// The model's limit, if the user chose no length. `seq_len` then grows to the longest row that
    /// cannot be cut into windows, and a row that would lose a trained token is refused.
    pub grows_to: Option<usize>,
    pub vocab_size: usize,
    pub columns: Columns,
    pub skips_bad_rows: bool,
    /// Whether a row that holds a preference pair and also another form is read as the pair.
    pub prefers_pairs: bool,
    /// The tokens that will stop the trained model, if training cannot add to them: PEFT takes an
    /// adapter's stop tokens from its base. Otherwise this is empty.
    pub fixed_stops: Vec<u32>,
}

impl ReadOptions {
    pub fn new(seq_len: usize, vocab_size: usize) -> Self {
        Self {
            seq_len,
            grows_to: None,
            vocab_size,
            columns: Columns::default(),
            skips_bad_rows: false,
            prefers_pairs: false,
            fixed_stops: Vec::new(),
        }
    }
}
