//! A row that is already tokenized.

use super::fields::{Fields, OTHER_MASKS};
use super::store::Sequence;
use crate::error::{Error, Result};

/// The label that masks a token, as in PyTorch.
const MASK: f64 = -100.0;

pub fn read(fields: &Fields, vocab_size: usize) -> Result<Sequence> {
    // As floats, which hold every id exactly, because pandas writes 7 as 7.0.
    let list = |name: &str| fields.list::<Vec<f64>>(name, "flat list of numbers");
    let numbers = list("input_ids")?.unwrap_or_default();
    let beside_ids = |name: &str| match list(name)? {
        Some(values) if values.len() != numbers.len() => Err(Error::input(format!(
            "`{name}` has {} entries but `input_ids` has {}; give one for each id, unshifted",
            values.len(),
            numbers.len()
        ))),
        values => Ok(values),
    };
    let labels = beside_ids("labels")?;
    let is_list = |json: &str| json.trim_start_matches('"').starts_with('[');
    for name in OTHER_MASKS {
        if labels.is_none() && fields.get(name)?.is_some_and(is_list) {
            return Err(Error::input(format!(
                "Motley does not read `{name}`; give `labels`: the ids, with -100 for each token \
                 that should not be trained"
            )));
        }
    }
    let kept = match beside_ids("attention_mask")? {
        Some(mask) => unpadded(&mask)?,
        None => 0..numbers.len(),
    };

    let id = |name: &str, at: usize, number: f64| {
        token_id(number, vocab_size)
            .map_err(|fault| Error::input(format!("`{name}[{at}]` is {number}, {fault}")))
    };
    let ids = kept.clone().map(|at| id("input_ids", at, numbers[at])).collect::<Result<_>>()?;
    let labels = labels.map(|labels| {
        let label = |at| (labels[at] != MASK).then(|| id("labels", at, labels[at])).transpose();
        kept.map(label).collect::<Result<_>>()
    });
    Ok(Sequence { ids, labels: labels.transpose()? })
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
fn unpadded(attention_mask: &[f64]) -> Result<std::ops::Range<usize>> {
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
