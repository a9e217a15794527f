//! The ways in which a row can hold an example, and the fields that each of them needs.

/// The forms in words, for messages.
pub const FORMS: &str = "`text`, `messages`, `conversations`, `instruction` and `output`, `prompt` \
                         and `completion`, `chosen` and `rejected`, or `input_ids`";
/// Any one of these fields holds the messages of a chat.
pub const CHAT_FIELDS: [&str; 3] = ["messages", "conversations", "conversation"];
pub const ALPACA: [&str; 2] = ["instruction", "output"];
pub const COMPLETION: [&str; 2] = ["prompt", "completion"];
pub const PAIR: [&str; 2] = ["chosen", "rejected"];
pub const PAIR_IDS: [&str; 2] = ["chosen_ids", "rejected_ids"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RowForm {
    Ids,
    Chat,
    Alpaca,
    Completion,
    Text,
    IdPair,
    Pair,
}

impl RowForm {
    /// A row that fits several forms is read as the first of them in this list.
    pub const ALL: [Self; 7] = [
        Self::Ids,
        Self::Chat,
        Self::Alpaca,
        Self::Completion,
        Self::Text,
        Self::IdPair,
        Self::Pair,
    ];

    pub fn is_pair(self) -> bool {
        matches!(self, Self::IdPair | Self::Pair)
    }

    /// The fields by which the form is recognised.
    pub fn fields(self) -> &'static [&'static str] {
        match self {
            Self::Ids => &["input_ids"],
            Self::Chat => &CHAT_FIELDS,
            Self::Alpaca => &ALPACA,
            Self::Completion => &COMPLETION,
            Self::Text => &["text"],
            Self::IdPair => &PAIR_IDS,
            Self::Pair => &PAIR,
        }
    }

    /// Whether a row has the fields that this form needs. `has_field` tells which fields it has.
    pub fn is_complete(self, has_field: impl Fn(&str) -> bool) -> bool {
        let mut fields = self.fields().iter().copied();
        match self {
            Self::Alpaca | Self::Completion | Self::IdPair | Self::Pair => fields.all(has_field),
            Self::Ids | Self::Chat | Self::Text => fields.any(has_field),
        }
    }
}
