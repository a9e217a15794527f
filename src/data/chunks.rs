//! Cuts long text into chunks that give, tokenized apart, the ids of the whole.
//!
//! No rule for where to cut suits every tokenizer: some merge across spaces or line ends, and some
//! put a space before whatever they are given. So the tokenizer itself is asked. A cut is taken
//! only if the text after it leaves the ids before it unchanged, and each chunk is tokenized behind
//! the end of the one before, whose ids are then dropped.

use std::ops::Range;

use rayon::prelude::*;

use super::tokenizer::Tokenizer;
use crate::error::{Error, Result};

/// The usual size of a chunk. Tokenizers need about a hundred times their input in memory, and slow
/// down on long inputs.
const CHUNK_BYTES: usize = 32 << 10;
/// How far to each side a cut is examined: well beyond any word or token.
const CONTEXT_BYTES: usize = 256;
/// How many cuts are tried for one chunk. It bounds the work on text where the tokenizer accepts no
/// cut.
const ATTEMPTS: usize = 32;

/// Divides `text[start..]` into chunks. If more text is to follow, the last chunk is left out.
pub fn divide(
    text: &str,
    start: usize,
    more_follows: bool,
    tokenizer: &Tokenizer,
) -> Vec<Range<usize>> {
    divide_every(CHUNK_BYTES, text, start, more_follows, tokenizer)
}

fn divide_every(
    chunk_bytes: usize,
    text: &str,
    start: usize,
    more_follows: bool,
    tokenizer: &Tokenizer,
) -> Vec<Range<usize>> {
    let limit = text.len().saturating_sub(CONTEXT_BYTES);
    let aims: Vec<usize> = (start + chunk_bytes..limit).step_by(chunk_bytes).collect();
    let cut_near = |aim: usize| find_cut(text, aim..limit.min(aim + chunk_bytes), tokenizer);
    let mut cuts = vec![start];
    cuts.par_extend(aims.into_par_iter().filter_map(cut_near));
    cuts.extend((!more_follows).then_some(text.len()));
    cuts.windows(2).map(|pair| pair[0]..pair[1]).collect()
}

/// The ids that one of [`divide`]'s chunks has within the whole text.
pub fn encode(text: &str, chunk: Range<usize>, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
    let context = context_start(text, chunk.start);
    let before = tokenizer.encode(&text[context..chunk.start])?;
    let mut ids = tokenizer.encode(&text[context..chunk.end])?;
    if !ids.starts_with(&before) {
        return Err(Error::input(
            "the tokenizer's ids depend on distant text or on chance, so long text cannot be \
             tokenized in chunks; turn off dropout in tokenizer.json, or give `input_ids` rows",
        ));
    }
    ids.drain(..before.len());
    Ok(ids)
}

/// The ids of a text of any length.
pub fn encode_whole(text: &str, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
    if text.len() <= CHUNK_BYTES {
        return tokenizer.encode(text);
    }
    let chunks = divide(text, 0, false, tokenizer).into_par_iter();
    Ok(chunks.map(|chunk| encode(text, chunk, tokenizer)).collect::<Result<Vec<_>>>()?.concat())
}

/// Where the text begins that must be kept to tokenize what follows `cut`.
pub fn context_start(text: &str, cut: usize) -> usize {
    text.floor_char_boundary(cut.saturating_sub(CONTEXT_BYTES))
}

fn find_cut(text: &str, within: Range<usize>, tokenizer: &Tokenizer) -> Option<usize> {
    let mut boundaries = within.filter(|&at| text.is_char_boundary(at));
    if tokenizer.is_bytes() {
        return boundaries.next();
    }
    let word_ends = boundaries.filter(|&at| ends_word(text, at));
    word_ends.take(ATTEMPTS).find(|&at| is_harmless(text, at, tokenizer))
}

/// Whether a word ends at `at`. Within a run of digits, letters or spaces, ids can depend on where
/// the run began, which may be further back than the context reaches. At the run's end they cannot.
fn ends_word(text: &str, at: usize) -> bool {
    let (before, after) = text.split_at(at);
    before.chars().next_back().zip(after.chars().next()).is_some_and(|(last, next)| {
        (last.is_alphanumeric() && !next.is_alphanumeric())
            || (!last.is_whitespace() && next.is_whitespace())
    })
}

/// Whether the text after `cut` leaves the ids before it unchanged. A failure of the tokenizer
/// counts as yes, because it will recur on the chunk, where the error gets its line.
fn is_harmless(text: &str, cut: usize, tokenizer: &Tokenizer) -> bool {
    let start = context_start(text, cut);
    let end = text.floor_char_boundary(cut + CONTEXT_BYTES);
    match (tokenizer.encode(&text[start..cut]), tokenizer.encode(&text[start..end])) {
        (Ok(before), Ok(across)) => across.starts_with(&before),
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::testing::{Folder, TokenizerFamily, prose};

    #[test]
    fn chunks_give_the_ids_of_the_whole_with_every_family_of_tokenizer() {
        let text = prose(3000) + &"1".repeat(700) + &" ".repeat(700) + &prose(1000);
        for family in
            [TokenizerFamily::ByteLevel, TokenizerFamily::Prepending, TokenizerFamily::Metaspace]
        {
            let tokenizer = Folder::new().tokenizer(family);
            let chunks = divide_every(97, &text, 0, false, &tokenizer);
            assert!(chunks.len() > 30, "{family:?} was hardly cut");
            let ids = chunks.into_iter().flat_map(|at| encode(&text, at, &tokenizer).unwrap());
            assert!(ids.eq(tokenizer.encode(&text).unwrap()), "{family:?}");
        }
    }

    #[test]
    fn a_word_end_inside_a_token_is_not_cut() {
        let tokenizer = Folder::new().tokenizer(TokenizerFamily::Prepending);
        assert!(!is_harmless("to be to", 2, &tokenizer), "`o▁` is one token");
        assert!(!is_harmless("a</s>b", 4, &tokenizer), "`</s>` is one token");
        assert!(is_harmless("to be to", 5, &tokenizer));
    }

    #[test]
    fn text_without_a_word_end_stays_in_one_chunk() {
        let text = "acgt".repeat(500);
        let tokenizer = Folder::new().tokenizer(TokenizerFamily::ByteLevel);
        assert_eq!(divide_every(100, &text, 0, false, &tokenizer), vec![0..2000; 1]);
        assert!(divide_every(100, &text, 0, true, &tokenizer).is_empty());
    }
}
