//! What the outputs of a run are told about it before its first step.

use crate::status::StatusBoard;

pub struct RunDescription {
    pub title: String,
    /// The labels and texts of lines for the report: the model, the data, the plan.
    pub facts: Vec<(String, String)>,
    /// The name of each worker, by rank.
    pub workers: Vec<String>,
    /// The number of steps after which the run is finished.
    pub steps: u64,
    /// The step of the checkpoint that the run resumes from, which may be 0.
    pub done: Option<u64>,
    /// Whether to write a trace for Perfetto.
    pub trace: bool,
    /// It is told of each step, and has the marks for the report.
    pub board: StatusBoard,
}
