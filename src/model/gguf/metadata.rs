//! The keys and values of a GGUF header, with errors that name the key.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use crate::error::{Error, Result};

pub const ARCHITECTURE: &str = "general.architecture";
/// The key that tells a model from an adapter.
pub const FILE_KIND: &str = "general.type";

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Integer(i64),
    Float(f32),
    Bool(bool),
    Text(String),
    List(Vec<Value>),
    /// Text that is not UTF-8, or an integer beyond i64. It is an error only where it is needed.
    Unreadable,
}

impl Value {
    pub fn list(values: impl IntoIterator<Item = impl Into<Self>>) -> Self {
        Self::List(values.into_iter().map(Into::into).collect())
    }

    pub fn as_count(&self) -> Option<usize> {
        if let Self::Integer(number) = *self { number.try_into().ok() } else { None }
    }

    pub fn as_float(&self) -> Option<f32> {
        match *self {
            Self::Float(number) => Some(number).filter(|number| number.is_finite()),
            Self::Integer(number) => Some(number as f32),
            _ => None,
        }
    }

    pub fn as_text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }
}

impl From<usize> for Value {
    fn from(count: usize) -> Self {
        Self::Integer(count as i64)
    }
}

impl From<f32> for Value {
    fn from(number: f32) -> Self {
        Self::Float(number)
    }
}

impl From<bool> for Value {
    fn from(flag: bool) -> Self {
        Self::Bool(flag)
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(number) => write!(f, "{number}"),
            Self::Float(number) => write!(f, "{number}"),
            Self::Bool(flag) => write!(f, "{flag}"),
            Self::Text(text) => write!(f, "{:?}", format!("{text:.80}")),
            Self::List(values) => write!(f, "a list of {}", values.len()),
            Self::Unreadable => f.write_str("unreadable"),
        }
    }
}

/// Each getter gives None for a key that is missing, and an error for a value of another type.
#[derive(Clone, Debug, Default)]
pub struct Metadata(pub BTreeMap<String, Value>);

impl Metadata {
    pub fn set(&mut self, key: impl Into<String>, value: impl Into<Value>) {
        self.0.insert(key.into(), value.into());
    }

    pub fn count(&self, key: &str) -> Result<Option<usize>> {
        self.get(key, "must be one whole number", Value::as_count)
    }

    pub fn float(&self, key: &str) -> Result<Option<f32>> {
        self.get(key, "must be a finite number", Value::as_float)
    }

    pub fn text(&self, key: &str) -> Result<Option<&str>> {
        self.get(key, "must be text", Value::as_text)
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        let as_flag =
            |value: &Value| if let Value::Bool(flag) = *value { Some(flag) } else { None };
        self.get(key, "must be true or false", as_flag)
    }

    /// A list that must be there, and all of whose values `read` must take.
    pub fn list<'a, T>(&'a self, key: &str, read: fn(&'a Value) -> Option<T>) -> Result<Vec<T>> {
        let Some(Value::List(values)) = self.0.get(key) else {
            return Err(self.invalid(key, "must be a list"));
        };
        let read_one = |(index, value)| {
            let wrong = || Error::input(format!("entry {index} of {key} cannot be {value}"));
            read(value).ok_or_else(wrong)
        };
        values.iter().enumerate().map(read_one).collect()
    }

    /// The keys that start with `prefix`, without it, and their values.
    pub fn below<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a str, &'a Value)> {
        self.0.iter().filter_map(move |(key, value)| Some((key.strip_prefix(prefix)?, value)))
    }

    /// An error that reads "KEY is VALUE, but `problem`".
    pub fn invalid(&self, key: &str, problem: impl Display) -> Error {
        let value = self.0.get(key).map_or("missing".into(), Value::to_string);
        Error::input(format!("{key:.200} is {value}, but {problem}"))
    }

    fn get<'a, T>(
        &'a self,
        key: &str,
        problem: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let read = |value| read(value).ok_or_else(|| self.invalid(key, problem));
        self.0.get(key).map(read).transpose()
    }
}
