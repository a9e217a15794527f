//! An example as people read it: its text, in stretches that are trained or not.

use serde::Serialize;

use super::corpus::Unshifted;
use super::form::DataForm;
use super::tokenizer::Tokenizer;

#[derive(Serialize)]
pub struct Preview {
    pub input_ids: Vec<u32>,
    /// The labels as `input_ids` rows have them: unshifted, with -100 for a token that is not
    /// trained.
    pub labels: Vec<i64>,
    pub trained_tokens: u64,
    pub truncated: bool,
    pub spans: Vec<PreviewSpan>,
    /// In a preference pair, the rejected side. The other fields are then of the chosen one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rejected: Option<Box<Self>>,
}

#[derive(Serialize)]
pub struct PreviewSpan {
    /// The decoded text, or the ids as numbers if there is no tokenizer to decode them.
    pub text: String,
    pub trained: bool,
}

impl Preview {
    pub(super) fn new(cut: &Unshifted, kind: DataForm, tokenizer: &Tokenizer) -> Self {
        let ids = &cut.sequence.ids;
        let counts = cut.counts_of_sequence();
        let label = |at: usize| cut.sequence.labels.as_ref().map_or(Some(ids[at]), |all| all[at]);
        let label = |at| label(at).filter(|_| cut.is_trained(at)).map_or(-100, i64::from);
        let text_up_to = |end: usize| {
            let is_readable = !(kind.is_ids() && tokenizer.is_bytes());
            let text = tokenizer.decode(&ids[..end]).ok().filter(|_| is_readable);
            text.unwrap_or_else(|| {
                ids[..end].iter().map(u32::to_string).collect::<Vec<_>>().join(" ")
            })
        };
        // Spans are cut from the whole text, because a span decoded alone could lose its first
        // space or half a character.
        let text = text_up_to(ids.len());
        let mut start = 0;
        let mut spans = Vec::new();
        let is_last =
            |at: usize| at + 1 == ids.len() || cut.is_trained(at) != cut.is_trained(at + 1);
        for last in (0..ids.len()).filter(|&at| is_last(at)) {
            let same =
                text.bytes().zip(text_up_to(last + 1).bytes()).take_while(|(a, b)| a == b).count();
            let end = text.floor_char_boundary(same).max(start);
            spans
                .push(PreviewSpan { text: text[start..end].into(), trained: cut.is_trained(last) });
            start = end;
        }
        Self {
            input_ids: ids.clone(),
            labels: (0..ids.len()).map(label).collect(),
            trained_tokens: counts.trained_tokens,
            truncated: counts.truncated_rows > 0,
            spans,
            rejected: cut.rejected.as_ref().map(|side| Self::new(side, kind, tokenizer).into()),
        }
    }
}
