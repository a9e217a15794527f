//! The field names that Motley reads, and the user's settings that rename or ignore fields.

use super::row_form::{FORMS, RowForm};
use crate::error::{Error, Result};
use crate::setting::COLUMNS;

/// Data sets and templates use all three for an answer's reasoning.
pub const REASONING: [&str; 3] = ["reasoning_content", "reasoning", "thinking"];
const OTHER_ROW_FIELDS: [&str; 10] = [
    "prompt_ids",
    "labels",
    "attention_mask",
    "position_ids",
    "seq_lengths",
    "input",
    "history",
    "system",
    "tools",
    "chat_template_kwargs",
];
const MESSAGE_FIELDS: [&str; 4] = ["role", "content", "tool_calls", "weight"];

/// Whether `key` is `name`, apart from case and separators: `Input IDs` and `inputIds` are both
/// `input_ids`.
pub fn is_named(key: &str, name: &str) -> bool {
    let letters = |text| {
        let kept = str::chars(text).filter(|c| !c.is_whitespace() && !"_-".contains(*c));
        kept.map(|c| c.to_ascii_lowercase())
    };
    letters(key).eq(letters(name))
}

pub fn is_one_of(key: &str, names: &[&str]) -> bool {
    names.iter().any(|name| is_named(key, name))
}

fn is_row_field(name: &str) -> bool {
    let is_of_a_form = RowForm::ALL.iter().any(|form| is_one_of(name, form.fields()));
    is_of_a_form || is_one_of(name, &REASONING) || is_one_of(name, &OTHER_ROW_FIELDS)
}

fn is_message_field(name: &str) -> bool {
    is_one_of(name, &MESSAGE_FIELDS) || is_one_of(name, &REASONING)
}

/// Fields that the user has renamed, or left out knowingly.
#[derive(Clone, Debug, Default)]
pub struct Columns {
    renamed: Vec<Renaming>,
    ignored: Vec<String>,
}

#[derive(Clone, Debug)]
struct Renaming {
    read_as: String,
    in_file: String,
}

impl Columns {
    /// Each of `renamed` is Motley's name for a field, `=`, and the file's name, as in
    /// `prompt=question`.
    pub fn new(renamed: &[String], ignored: &[String]) -> Result<Self> {
        let ignored = ignored.iter().map(|name| name.trim().into()).collect();
        let mut columns = Self { renamed: Vec::new(), ignored };
        for pair in renamed {
            let refusal = |fault: &str| Error::input(format!("{COLUMNS} {pair:.80}: {fault}"));
            let names = pair.split_once('=').map(|(left, right)| (left.trim(), right.trim()));
            let Some((read_as, in_file)) = names.filter(|(_, in_file)| !in_file.is_empty()) else {
                return Err(refusal("write Motley's name and the file's, as in prompt=question"));
            };
            if !is_row_field(read_as) && !is_message_field(read_as) {
                return Err(refusal(&format!(
                    "Motley reads no field `{read_as:.40}`. Its own name comes first, as in \
                     prompt=question. It reads {FORMS}"
                )));
            }
            let repeats = |earlier: &Renaming| {
                is_named(&earlier.read_as, read_as) || is_named(&earlier.in_file, in_file)
            };
            if columns.renamed.iter().any(repeats) || columns.ignores(in_file) {
                return Err(refusal("one of these names is given twice"));
            }
            columns.renamed.push(Renaming { read_as: read_as.into(), in_file: in_file.into() });
        }
        Ok(columns)
    }

    /// Whether the user has left this field out. Ignoring one of the names for reasoning ignores
    /// all of them.
    pub fn ignores(&self, name: &str) -> bool {
        let is_reasoning = is_one_of(name, &REASONING);
        let covers = |ignored: &String| {
            is_named(ignored, name) || (is_reasoning && is_one_of(ignored, &REASONING))
        };
        self.ignored.iter().any(covers)
    }

    /// The name under which to read `key` of a row that has `all_keys`. None if the user left it
    /// out, or gave its name to another of the row's fields.
    pub fn in_row<'a>(&'a self, key: &'a str, all_keys: &[&str]) -> Option<&'a str> {
        self.resolve(key, all_keys, is_row_field)
    }

    /// Like [`in_row`](Self::in_row), for a field of a message.
    pub fn in_message<'a>(&'a self, key: &'a str, all_keys: &[&str]) -> Option<&'a str> {
        self.resolve(key, all_keys, is_message_field)
    }

    fn resolve<'a>(
        &'a self,
        key: &'a str,
        all_keys: &[&str],
        belongs_here: fn(&str) -> bool,
    ) -> Option<&'a str> {
        let renamings = || self.renamed.iter().filter(|renaming| belongs_here(&renaming.read_as));
        if let Some(renaming) = renamings().find(|renaming| is_named(key, &renaming.in_file)) {
            return Some(&renaming.read_as);
        }
        let displaces = |renaming: &Renaming| {
            is_named(key, &renaming.read_as) && is_one_of(&renaming.in_file, all_keys)
        };
        (!self.ignores(key) && !renamings().any(displaces)).then_some(key)
    }

    /// Whether the user has renamed the row's field `key`.
    pub fn renames(&self, key: &str) -> bool {
        self.renamed.iter().any(|it| is_row_field(&it.read_as) && is_named(key, &it.in_file))
    }

    /// Refuses a renaming of a field that no row has. `found` lists the renamed fields that some
    /// row does have.
    pub fn require_all_found<'a>(&self, found: impl Iterator<Item = &'a str>) -> Result<()> {
        let found: Vec<_> = found.collect();
        let mut of_rows =
            self.renamed.iter().filter(|renaming| !is_message_field(&renaming.read_as));
        match of_rows.find(|renaming| !is_one_of(&renaming.in_file, &found)) {
            Some(Renaming { read_as, in_file }) => Err(Error::input(format!(
                "{COLUMNS} {read_as}={in_file:.60}: no row has a field `{in_file:.60}`; check its spelling"
            ))),
            None => Ok(()),
        }
    }

    /// Whether some form of row reads the column `key`.
    pub fn reads(&self, key: &str) -> bool {
        self.in_row(key, &[]).is_some_and(is_row_field)
    }

    /// Whether these columns, after renaming, include all the fields of some form of row.
    pub fn complete_a_form(&self, keys: &[&str]) -> bool {
        let names: Vec<_> = keys.iter().filter_map(|key| self.in_row(key, keys)).collect();
        RowForm::ALL.iter().any(|form| form.is_complete(|name| is_one_of(name, &names)))
    }
}
