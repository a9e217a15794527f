//! Values as Python spells them. Another spelling would give other ids than transformers does.

use std::io;

use serde::Serialize;
use serde_json::Value;
use serde_json::ser::{Formatter, Serializer};

/// The arguments of `json.dumps` that lay its text out.
pub struct JsonLayout {
    pub indent: Option<usize>,
    pub item_separator: String,
    pub key_separator: String,
}

impl JsonLayout {
    pub fn new(indent: Option<usize>) -> Self {
        let item_separator = if indent.is_some() { "," } else { ", " };
        Self { indent, item_separator: item_separator.into(), key_separator: ": ".into() }
    }

    pub fn dumps(&self, value: &Value) -> String {
        let writer = JsonWriter { layout: self, depth: 0, has_item: false };
        let mut serializer = Serializer::with_formatter(Vec::new(), writer);
        value.serialize(&mut serializer).expect("JSON can be written to memory");
        String::from_utf8(serializer.into_inner()).expect("JSON is UTF-8")
    }
}

/// `json.dumps(value, ensure_ascii=False)`.
pub fn dumps(value: &Value) -> String {
    JsonLayout::new(None).dumps(value)
}

/// Escapes all but ASCII characters, as `json.dumps` does with `ensure_ascii`.
pub fn ascii_escaped(text: &str) -> String {
    let escaped = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x7f) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    text.encode_utf16().map(escaped).collect()
}

/// `repr(number)`: the shortest digits, with an exponent below 1e-4 and from 1e16 on.
pub fn float(number: f64) -> String {
    let scientific = format!("{number:e}");
    let parts = scientific.split_once('e');
    match parts.and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent @ (..-4 | 16..))) => format!("{digits}e{exponent:+03}"),
        Some(_) if number.fract() == 0.0 => format!("{number}.0"),
        _ => number.to_string().to_lowercase(),
    }
}

/// `repr(value)`, which is how a template prints a list or an object without `tojson`.
pub fn repr(value: &Value) -> String {
    match value {
        Value::Null => "None".into(),
        Value::Bool(true) => "True".into(),
        Value::Bool(false) => "False".into(),
        Value::Number(_) => dumps(value),
        Value::String(text) => quoted(text),
        Value::Array(items) => {
            format!("[{}]", items.iter().map(repr).collect::<Vec<_>>().join(", "))
        }
        Value::Object(fields) => {
            let fields = fields.iter().map(|(key, it)| format!("{}: {}", quoted(key), repr(it)));
            format!("{{{}}}", fields.collect::<Vec<_>>().join(", "))
        }
    }
}

fn quoted(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let escaped = |c: char| match (c, u32::from(c)) {
        ('\n' | '\r' | '\t' | '\\', _) => c.escape_default().to_string(),
        _ if c == quote => format!("\\{c}"),
        (_, code @ (..0x20 | 0x7f..=0xa0 | 0xad)) => format!("\\x{code:02x}"),
        (_, code @ (0x2000..=0x200f | 0x2028..=0x202f | 0x3000 | 0xfeff)) => {
            format!("\\u{code:04x}")
        }
        _ => c.to_string(),
    };
    format!("{quote}{}{quote}", text.chars().map(escaped).collect::<String>())
}

struct JsonWriter<'a> {
    layout: &'a JsonLayout,
    depth: usize,
    /// Whether the list or object that is open has had an item.
    has_item: bool,
}

impl JsonWriter<'_> {
    fn open(&mut self, out: &mut (impl io::Write + ?Sized), bracket: &str) -> io::Result<()> {
        self.depth += 1;
        self.has_item = false;
        out.write_all(bracket.as_bytes())
    }

    fn close(&mut self, out: &mut (impl io::Write + ?Sized), bracket: &str) -> io::Result<()> {
        self.depth -= 1;
        if std::mem::replace(&mut self.has_item, true) {
            self.new_line(out)?;
        }
        out.write_all(bracket.as_bytes())
    }

    fn start_item(&mut self, out: &mut (impl io::Write + ?Sized), first: bool) -> io::Result<()> {
        self.has_item = true;
        if !first {
            out.write_all(self.layout.item_separator.as_bytes())?;
        }
        self.new_line(out)
    }

    fn new_line(&self, out: &mut (impl io::Write + ?Sized)) -> io::Result<()> {
        match self.layout.indent {
            Some(indent) => write!(out, "\n{}", " ".repeat(indent * self.depth)),
            None => Ok(()),
        }
    }
}

impl Formatter for JsonWriter<'_> {
    fn write_f64<W: ?Sized + io::Write>(&mut self, out: &mut W, number: f64) -> io::Result<()> {
        out.write_all(float(number).as_bytes())
    }

    fn begin_array<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, "[")
    }

    fn end_array<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, "]")
    }

    fn begin_array_value<W: ?Sized + io::Write>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> io::Result<()> {
        self.start_item(out, first)
    }

    fn begin_object<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, "{")
    }

    fn end_object<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, "}")
    }

    fn begin_object_key<W: ?Sized + io::Write>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> io::Result<()> {
        self.start_item(out, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(self.layout.key_separator.as_bytes())
    }
}
