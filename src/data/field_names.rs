//! Classifies the fields that Motley does not read by the words in their names.

use super::columns::{REASONING, is_one_of};
use super::row_form::CHAT_FIELDS;

/// The names under which OpenAI, axolotl and others say whether an answer is trained or is only
/// context.
pub const TRAINING_SWITCHES: [&str; 5] = ["weight", "train", "training", "trainable", "loss"];

#[rustfmt::skip]
const DESCRIPTIVE: &[&str] = &[
    "id", "uid", "uuid", "idx", "index", "hash", "url", "link", "path", "file", "filename", "name",
    "title", "source", "origin", "dataset", "subset", "split", "score", "scores", "rating",
    "reward", "quality", "difficulty", "count", "length", "category", "categories", "topic",
    "subject", "domain", "task", "type", "tag", "tags", "keywords", "language", "lang", "author",
    "license", "model", "date", "time", "timestamp", "note", "notes", "comment", "meta",
    "metadata",
];
const MASKS: &[&str] = &["mask", "masks", "masked"];
const WEIGHTS: &[&str] = &["weight", "weights", "loss", "label", "labels"];
#[rustfmt::skip]
const OTHER_SETTINGS: &[&str] = &[
    "loss_scale", "train", "training", "trainable", "train_detail", "train_on_input",
    "train_on_inputs", "enable_thinking", "chat_template_kwargs", "cu_seqlens", "seq_lens",
    "segment_ids", "document_ids", "pixel_values", "image", "images", "audio", "audios", "video",
    "videos", "attachments",
];
const MEDIA: &[&str] = &["image", "img", "audio", "video"];
const LOCATIONS: &[&str] = &["path", "paths", "url", "urls", "file", "files", "filename"];
#[rustfmt::skip]
const APPROVALS: &[&str] = &[
    "correct", "accepted", "approved", "desirable", "good", "valid", "verified", "keep", "passed",
    "success", "resolved", "helpful", "liked", "preferred", "tag",
];
const OBJECTIONS: &[&str] = &["bad", "wrong", "incorrect", "skip", "ignore", "exclude", "deleted"];
const VERDICTS: &[&str] = &["feedback", "verdict", "status", "vote"];
const QUESTIONS: &[&str] =
    &["prompt", "instruction", "question", "query", "problem", "user", "text", "content", "body"];
/// Names for text that a model wrote.
const RESPONSES: &[&str] = &["response", "completion", "output", "reply"];
/// Names for an answer that may also be a reference, by which a response was judged.
#[rustfmt::skip]
const OTHER_ANSWERS: &[&str] = &[
    "responses", "answer", "answers", "outputs", "target", "targets", "solution", "assistant",
    "summary", "translation", "continuation", "refusal",
];
const SYSTEM_PROMPTS: &[&str] = &["system", "system_prompt", "system_message"];
const THOUGHTS: &[&str] = &["rationale", "thought", "cot"];
const TOOLS: &[&str] = &["tools", "functions"];
#[rustfmt::skip]
const OTHER_CONTEXT: &[&str] = &[
    "context", "contexts", "input", "inputs", "passage", "passages", "document", "documents",
    "docs", "article", "articles", "paragraph", "paragraphs", "evidence", "retrieved", "transcript",
    "choices", "options", "history", "instructions", "function_calls", "tool_responses",
];
/// Words that add nothing to the word before them, as in `context_text`.
const FILLERS: &[&str] = &["text", "texts", "str", "string", "content", "raw"];
/// Words for the parts of a tokenized row.
const PARTS: &[&str] =
    &["prompt", "prefix", "context", "source", "completion", "response", "answer"];
/// Words for the position or the length of such a part.
const EXTENTS: &[&str] = &["len", "length", "start", "end", "offset", "tokens"];

pub struct FieldName<'a> {
    /// The name as the file spells it.
    pub spelled: &'a str,
    /// Its words in lower case. `lossMask`, `Loss Mask` and `loss_mask` have the same two.
    words: Vec<String>,
}

impl<'a> FieldName<'a> {
    pub fn new(spelled: &'a str) -> Self {
        let mut spaced = String::new();
        let mut follows_lowercase = false;
        for c in spelled.chars() {
            if c.is_uppercase() && follows_lowercase {
                spaced.push(' ');
            }
            spaced.extend(c.to_lowercase());
            follows_lowercase = c.is_lowercase();
        }
        let words = spaced.split(|c: char| !c.is_alphabetic()).filter(|word| !word.is_empty());
        Self { spelled, words: words.map(String::from).collect() }
    }

    pub fn is(&self, names: &[&str]) -> bool {
        is_one_of(self.spelled, names)
    }

    pub fn has_word(&self, list: &[&str]) -> bool {
        self.words.iter().any(|word| list.contains(&word.as_str()))
    }

    fn starts_with(&self, list: &[&str]) -> bool {
        self.words.first().is_some_and(|first| list.contains(&first.as_str()))
    }

    pub fn ends_in(&self, list: &[&str]) -> bool {
        self.words.last().is_some_and(|last| list.contains(&last.as_str()))
    }

    /// Whether the name's main noun is in `list`: `gold_answer` and `answer_text` are both kinds of
    /// `answer`.
    fn is_kind_of(&self, list: &[&str]) -> bool {
        let noun = self.words.iter().rfind(|word| !FILLERS.contains(&word.as_str()));
        self.is(list) || noun.is_some_and(|noun| list.contains(&noun.as_str()))
    }

    /// Whether the field only describes its row, as an id, a source or a score does.
    pub fn is_descriptive(&self) -> bool {
        self.ends_in(DESCRIPTIVE) || self.starts_with(&["score"])
    }

    /// Whether the field is harmless whatever it holds, so that its value need not be decoded.
    pub fn is_always_harmless(&self) -> bool {
        let value_may_matter = self.is(&["source"])
            || self.ends_in(&["meta", "metadata"])
            || self.is_approval()
            || self.locates_media()
            || self.is_extent_of_a_part();
        self.is_descriptive() && !value_may_matter
    }

    pub fn is_half_of_a_pair(&self) -> bool {
        self.has_word(&["chosen", "rejected"])
    }

    fn is_mask(&self) -> bool {
        self.ends_in(MASKS)
    }

    /// Whether the field says how much of a row is trained, or how.
    pub fn is_setting(&self) -> bool {
        self.is_mask() || self.ends_in(WEIGHTS) || self.is(OTHER_SETTINGS)
    }

    /// Whether the field points to an image, audio or video, as `image_path` does.
    pub fn locates_media(&self) -> bool {
        self.starts_with(MEDIA) && self.ends_in(LOCATIONS)
    }

    /// Whether a false value in this field marks the row as bad.
    pub fn is_approval(&self) -> bool {
        self.ends_in(APPROVALS)
    }

    /// Whether a true value in this field marks the row as bad.
    pub fn is_objection(&self) -> bool {
        self.ends_in(OBJECTIONS)
    }

    /// Whether the field may mark its row as bad in words, such as "thumbs down".
    pub fn is_verdict(&self) -> bool {
        self.ends_in(VERDICTS)
    }

    /// Whether the field gives the extent of a part of the row. Other trainers use `prompt_length`
    /// and the like to mask tokens.
    pub fn is_extent_of_a_part(&self) -> bool {
        self.has_word(PARTS) && self.has_word(EXTENTS)
    }

    pub fn is_question(&self) -> bool {
        self.is(QUESTIONS)
    }

    pub fn is_response(&self) -> bool {
        self.is(RESPONSES)
    }

    pub fn is_answer(&self) -> bool {
        self.is_kind_of(RESPONSES) || self.is_kind_of(OTHER_ANSWERS)
    }

    /// Whether the field holds something that a model must have read, or thought, to give the
    /// answer.
    pub fn is_context(&self) -> bool {
        let is_choice = self.is(&["a", "b", "c", "d"]) || self.starts_with(&["option", "choice"]);
        is_choice
            || self.field_of_its_kind().is_some()
            || self.is_kind_of(OTHER_CONTEXT)
            || self.is(&CHAT_FIELDS)
    }

    /// The field of Motley's that is meant for this kind of content: `system`, `reasoning` or
    /// `tools`.
    pub fn field_of_its_kind(&self) -> Option<&'static str> {
        let kinds = [
            (SYSTEM_PROMPTS, "system"),
            (THOUGHTS, "reasoning"),
            (&REASONING, "reasoning"),
            (TOOLS, "tools"),
        ];
        kinds.into_iter().find(|(names, _)| self.is_kind_of(names)).map(|(_, field)| field)
    }
}
