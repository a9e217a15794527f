//! The CSV format of `torch.distributed.pipelining`.

use super::validate::validate;
use super::{Action, Schedule};
use crate::delimited::{self, DELIMITERS};
use crate::error::Result;

/// Cells that move data or parameters. The executor derives its own transfers from the actions.
const COMMUNICATION: [&str; 7] =
    ["SEND_F", "RECV_F", "SEND_B", "RECV_B", "UNSHARD", "RESHARD", "REDUCE_GRAD"];

pub(super) fn write(schedule: &Schedule) -> String {
    let line = |row: &Vec<Action>| row.iter().map(Action::to_string).collect::<Vec<_>>().join(",");
    schedule.rows.iter().map(|row| line(row) + "\n").collect()
}

pub(super) fn read(text: &str) -> Result<Schedule> {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let (mut rows, mut places) = (Vec::new(), Vec::new());
    for (line_number, line) in (1..).zip(text.split(['\n', '\r'])) {
        // `sep=;` is how a file tells Excel its delimiter.
        if line.trim_start().starts_with('#') || line.starts_with("sep=") {
            continue;
        }
        let cells = split(line);
        if cells.iter().all(str::is_empty) {
            continue;
        }
        let (mut row, mut row_places) = (Vec::new(), Vec::new());
        for (column, cell) in (1..).zip(&cells) {
            for action in actions_in(cell) {
                row.push(action.map_err(|error| error.within(place(line_number, column)))?);
                row_places.push((line_number, column));
            }
        }
        rows.push(row);
        places.push(row_places);
    }
    validate(rows, |device, index| {
        let (line_number, column) = places[device][index];
        place(line_number, column)
    })
}

fn place(line_number: usize, column: usize) -> String {
    format!("line {line_number}, cell {column}")
}

/// Splits a line at the first of the usual delimiters that it holds, or else at its spaces.
fn split(line: &str) -> csv::StringRecord {
    let delimiter = DELIMITERS.into_iter().find(|delimiter| line.as_bytes().contains(delimiter));
    let mut cells = delimited::cells(line, delimiter.unwrap_or(b' '));
    cells.trim();
    cells
}

/// None for an idle or communication cell, and two for `(0F7;7B3)OVERLAP_F_B`, which runs in that
/// order because a device has one queue.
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
