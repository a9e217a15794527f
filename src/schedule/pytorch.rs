//! The CSV format of `torch.distributed.pipelining`.

use std::fmt;

use super::{Action, ActionRows};
use crate::delimited::{self, DELIMITERS};
use crate::error::Result;

/// Cells that move data or parameters. The executor derives its own transfers from the actions.
const COMMUNICATION: [&str; 7] =
    ["SEND_F", "RECV_F", "SEND_B", "RECV_B", "UNSHARD", "RESHARD", "REDUCE_GRAD"];

/// Where a cell stands in a file. Both numbers count from 1.
#[derive(Clone, Copy)]
pub(super) struct CellPosition {
    line: usize,
    cell: usize,
}

impl fmt::Display for CellPosition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}, cell {}", self.line, self.cell)
    }
}

pub(super) fn write(rows: &[Vec<Action>]) -> String {
    let line = |row: &Vec<Action>| row.iter().map(Action::to_string).collect::<Vec<_>>().join(",");
    rows.iter().map(|row| line(row) + "\n").collect()
}

/// Returns each device's actions, not yet validated, and the position of each in the text.
pub(super) fn read(text: &str) -> Result<(ActionRows, Vec<Vec<CellPosition>>)> {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let mut rows = Vec::new();
    let mut positions = Vec::new();
    for (line_number, line) in (1..).zip(text.split(['\n', '\r'])) {
        // `sep=;` is how a file tells Excel its delimiter.
        if line.trim_start().starts_with('#') || line.starts_with("sep=") {
            continue;
        }
        let cells = split(line);
        if cells.iter().all(str::is_empty) {
            continue;
        }
        let mut row = Vec::new();
        let mut row_positions = Vec::new();
        for (cell_number, cell) in (1..).zip(&cells) {
            let position = CellPosition { line: line_number, cell: cell_number };
            for action in actions_in(cell) {
                row.push(action.map_err(|error| error.within(position))?);
                row_positions.push(position);
            }
        }
        rows.push(row);
        positions.push(row_positions);
    }
    Ok((rows, positions))
}

/// Splits a line at the first of the usual delimiters that it holds, or else at its spaces.
fn split(line: &str) -> csv::StringRecord {
    let delimiter = DELIMITERS.into_iter().find(|delimiter| line.as_bytes().contains(delimiter));
    let mut cells = delimited::cells(line, delimiter.unwrap_or(b' '));
    cells.trim();
    cells
}

/// Returns no action for an idle or communication cell, and two for `(0F7;7B3)OVERLAP_F_B`. Those
/// run in that order, because a device has one queue.
fn actions_in(cell: &str) -> impl Iterator<Item = Result<Action>> {
    cell.split(';').filter_map(|part| {
        // The reader leaves quotes in place when a space precedes them.
        let part = part.trim_matches(|c: char| c.is_whitespace() || "\"'(".contains(c));
        let part = match part.split_once(')') {
            Some((action, tag)) if tag.trim().eq_ignore_ascii_case("OVERLAP_F_B") => action.trim(),
            _ => part,
        };
        (!part.is_empty() && !is_communication(part)).then(|| part.parse())
    })
}

fn is_communication(cell: &str) -> bool {
    let name = cell.trim_matches(|c: char| c.is_ascii_digit()).to_ascii_uppercase();
    COMMUNICATION.contains(&name.strip_prefix("WAIT_").unwrap_or(&name))
}
