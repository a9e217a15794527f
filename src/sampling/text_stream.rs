//! Text from tokens as they come. A token's text may depend on those before it, and a character may
//! need several tokens.

use crate::data::Tokenizer;
use crate::error::Result;

pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// The latest tokens, from one that starts a character.
    ids: Vec<u32>,
    /// How many of them there were when their text last ended with a whole character.
    whole_ids: usize,
    /// The bytes of their text that have been given out.
    shown: usize,
}

impl<'a> TextStream<'a> {
    /// The stream of the text that follows `prompt`.
    pub fn after(tokenizer: &'a Tokenizer, prompt: &[u32]) -> Result<Self> {
        let shown = tokenizer.decode(prompt)?.len();
        Ok(Self { tokenizer, ids: prompt.to_vec(), whole_ids: prompt.len(), shown })
    }

    /// The text that this token adds. Part of a character is held back until the rest has come.
    pub fn push(&mut self, id: u32) -> Result<String> {
        self.ids.push(id);
        let text = self.tokenizer.decode(&self.ids)?;
        let whole = text.trim_end_matches(char::REPLACEMENT_CHARACTER);
        let new = whole.get(self.shown..).unwrap_or_default().to_owned();
        self.shown += new.len();
        if whole.len() == text.len() {
            // Earlier tokens are dropped, so that a token costs the same however long the text is.
            // The start of a text may lose its space, so some text must be left to take that loss.
            let latest = self.tokenizer.decode(&self.ids[self.whole_ids..])?;
            if !latest.is_empty() {
                self.ids.drain(..self.whole_ids);
                self.shown = latest.len();
            }
            self.whole_ids = self.ids.len();
        }
        Ok(new)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn characters_come_whole_and_a_broken_one_does_not_hold_up_the_rest() {
        let folder = tempfile::tempdir().unwrap();
        let bytes = Tokenizer::open(folder.path()).unwrap();
        let mut stream = TextStream::after(&bytes, &[u32::from(b'>')]).unwrap();
        let text = ["aï🦀".as_bytes(), b"\xffb\xe2\x82"].concat();
        let pieces: Vec<_> = text.iter().map(|&byte| stream.push(byte.into()).unwrap()).collect();
        assert_eq!(pieces, ["a", "", "ï", "", "", "", "🦀", "", "\u{fffd}b", "", ""]);
    }
}
