//! A row that is already tokenized.

use std::ops::Range;

use super::fields::Fields;
use super::sequence::Sequence;
use crate::error::{Error, Result};
use crate::setting::IGNORE_COLUMNS;

/// The label that masks a token, as in PyTorch.
const MASK: f64 = -100.0;

pub struct IdRow {
    /// The whole row with its padding, which is masked, so that positions agree with the row's
    /// other lists.
    pub padded: Sequence,
    /// Whether its `labels` leave out any token but padding and the first.
    pub is_masked: bool,
    /// The range of each document that is packed into the row.
    documents: Vec<Range<usize>>,
}

impl IdRow {
    /// Splits the row into its documents, so that none attends to another.
    pub fn unpack(&self) -> Vec<Sequence> {
        let document = |range: &Range<usize>| {
            let ids = self.padded.ids[range.clone()].to_vec();
            let labels = self.padded.labels.as_ref().map(|labels| &labels[range.clone()]);
            // Labels that only repeat the ids are dropped, so that the document can be cut into
            // windows.
            let says_more = |labels: &&[Option<u32>]| {
                labels.iter().zip(&ids).skip(1).any(|(&label, &id)| label != Some(id))
            };
            Sequence { labels: labels.filter(says_more).map(<[_]>::to_vec), ids }
        };
        self.documents.iter().map(document).collect()
    }
}

/// Ids are read as floats, because pandas writes 7 as 7.0. An f64 holds every id exactly.
fn numbers_in(fields: &Fields, name: &str) -> Result<Option<Vec<f64>>> {
    fields.list(name, "flat list of numbers")
}

/// The token ids in the field `name`, if it has a value.
pub fn ids_in(fields: &Fields, name: &str, vocab_size: usize) -> Result<Option<Vec<u32>>> {
    let id = |(at, number)| id_at(name, at, number, vocab_size);
    numbers_in(fields, name)?.map(|all| all.into_iter().enumerate().map(id).collect()).transpose()
}

fn id_at(name: &str, at: usize, number: f64, vocab_size: usize) -> Result<u32> {
    token_id(number, vocab_size)
        .map_err(|fault| Error::input(format!("`{name}[{at}]` is {number}, {fault}")))
}

pub fn read(fields: &Fields, vocab_size: usize) -> Result<IdRow> {
    let list = |name: &str| numbers_in(fields, name);
    let numbers = list("input_ids")?.unwrap_or_default();
    let beside_ids = |name: &str| match list(name)? {
        Some(values) if values.len() != numbers.len() => Err(Error::input(format!(
            "`{name}` has {} entries but `input_ids` has {}; give one for each id, unshifted",
            values.len(),
            numbers.len()
        ))),
        values => Ok(values),
    };
    let given_labels = beside_ids("labels")?;
    let kept = match beside_ids("attention_mask")? {
        Some(mask) => unpadded(&mask)?,
        None => 0..numbers.len(),
    };

    let id = |name: &str, at: usize, number: f64| id_at(name, at, number, vocab_size);
    let mut ids = vec![0; numbers.len()];
    let mut labels = vec![None; numbers.len()];
    for at in kept.clone() {
        ids[at] = id("input_ids", at, numbers[at])?;
        labels[at] = match given_labels.as_ref().map(|labels| labels[at]) {
            None => Some(ids[at]),
            Some(MASK) => None,
            Some(label) => Some(id("labels", at, label)?),
        };
    }

    let is_masked = kept.clone().skip(1).any(|at| labels[at].is_none());

    let by_positions = beside_ids("position_ids")?.map(|all| runs_of_positions(&all, &kept));
    let by_lengths = list("seq_lengths")?.map(|lengths| runs_of_lengths(&lengths, &kept));
    let documents = match (by_positions.transpose()?, by_lengths.transpose()?) {
        (Some(by_positions), Some(by_lengths)) if by_positions != by_lengths => {
            return Err(Error::input(
                "`position_ids` and `seq_lengths` divide this row differently; remove the wrong one",
            ));
        }
        (by_positions, by_lengths) => by_positions.or(by_lengths).unwrap_or(vec![kept]),
    };
    Ok(IdRow { padded: Sequence { ids, labels: Some(labels) }, is_masked, documents })
}

/// A document starts wherever the position is 0.
fn runs_of_positions(positions: &[f64], kept: &Range<usize>) -> Result<Vec<Range<usize>>> {
    let mut runs = Vec::new();
    let mut start = kept.start;
    for at in kept.clone() {
        if positions[at] == 0.0 && at > start {
            runs.push(start..at);
            start = at;
        }
        if positions[at] != (at - start) as f64 {
            return Err(Error::input(format!(
                "`position_ids[{at}]` is {}, but positions must count from 0 in each document; \
                 mend them, or use {IGNORE_COLUMNS} position_ids",
                positions[at]
            )));
        }
    }
    runs.push(start..kept.end);
    Ok(runs)
}

fn runs_of_lengths(lengths: &[f64], kept: &Range<usize>) -> Result<Vec<Range<usize>>> {
    let are_counts = lengths.iter().all(|&length| length >= 0.0 && length.fract() == 0.0);
    if !are_counts || lengths.iter().sum::<f64>() != kept.len() as f64 {
        return Err(Error::input(format!(
            "`seq_lengths` must add up to the row's {} ids; mend it, or use {IGNORE_COLUMNS} \
             seq_lengths",
            kept.len()
        )));
    }
    let mut end = kept.start;
    let run = |&length: &f64| {
        let start = end;
        end += length as usize;
        start..end
    };
    Ok(lengths.iter().filter(|&&length| length > 0.0).map(run).collect())
}

fn token_id(number: f64, vocab_size: usize) -> Result<u32, String> {
    if number < 0.0 {
        Err("but no token has a negative id; to mask a token, write -100 in `labels`".into())
    } else if number.fract() != 0.0 {
        Err("but ids are whole numbers; tokenize the data again".into())
    } else if number >= vocab_size as f64 {
        Err(format!(
            "outside the model's vocabulary of {vocab_size}; tokenize the data with this model's \
             tokenizer"
        ))
    } else {
        Ok(number as u32)
    }
}

/// The positions that are left without the padding on either side.
fn unpadded(attention_mask: &[f64]) -> Result<Range<usize>> {
    let end = attention_mask.iter().rposition(|&flag| flag != 0.0).map_or(0, |last| last + 1);
    let start = attention_mask[..end].iter().take_while(|&&flag| flag == 0.0).count();
    if attention_mask[start..end].iter().any(|&flag| flag != 1.0) {
        return Err(Error::input(
            "`attention_mask` must be one run of ones, with zeros only for padding at the ends; \
             give each sequence its own row, and mask tokens with -100 in `labels`",
        ));
    }
    Ok(start..end)
}
