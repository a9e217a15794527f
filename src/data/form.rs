//! The forms that a data file can have.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What a file turned out to hold, once it was read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DataForm {
    Text,
    Tokens,
    TextRows,
    IdRows,
    Messages,
    ShareGpt,
    Alpaca,
    Completions,
    TextPairs,
    ChatPairs,
    IdPairs,
}

impl DataForm {
    /// Whether it is one stream, to be cut into windows, rather than rows.
    pub fn is_stream(self) -> bool {
        matches!(self, Self::Text | Self::Tokens)
    }

    /// Whether the file held ids, so that the tokenizer had no part in it.
    pub fn is_ids(self) -> bool {
        matches!(self, Self::Tokens | Self::IdRows | Self::IdPairs)
    }

    /// Whether each row is a preference pair. A store then has two rows for it, the chosen one first.
    pub fn is_pairs(self) -> bool {
        matches!(self, Self::TextPairs | Self::ChatPairs | Self::IdPairs)
    }
}

impl fmt::Display for DataForm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Text => "running text",
            Self::Tokens => "tokens",
            Self::TextRows => "`text` rows",
            Self::IdRows => "`input_ids` rows",
            Self::Messages => "`messages` chats",
            Self::ShareGpt => "ShareGPT chats",
            Self::Alpaca => "Alpaca rows",
            Self::Completions => "`prompt`/`completion` rows",
            Self::TextPairs => "preference pairs of text",
            Self::ChatPairs => "preference pairs of chats",
            Self::IdPairs => "preference pairs of ids",
        })
    }
}
