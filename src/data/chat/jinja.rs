//! Jinja as transformers sets it up for chat templates.

use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{AutoEscape, Environment, ErrorKind, Value};
use serde::Serialize;
use serde_json::Value as Json;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

use super::message::{Chat, Message};
use crate::error::{Error, Result};

const NAME: &str = "template";

/// What `strftime_now` answers: Llama 3's own default, 26 July 2024. With the real date, the same
/// files would be other data tomorrow, and a run could be neither repeated nor resumed.
const TODAY: [(&str, &str); 13] = [
    ("%Y", "2024"),
    ("%y", "24"),
    ("%m", "07"),
    ("%-m", "7"),
    ("%B", "July"),
    ("%b", "Jul"),
    ("%d", "26"),
    ("%-d", "26"),
    ("%A", "Friday"),
    ("%a", "Fri"),
    ("%H", "00"),
    ("%M", "00"),
    ("%S", "00"),
];

/// A compiled chat template.
pub struct Jinja(Environment<'static>);

impl Jinja {
    /// `special_tokens` are variables such as `bos_token`.
    pub fn compile(source: &str, special_tokens: &[(&'static str, String)]) -> Result<Self> {
        let mut jinja = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        jinja.set_syntax(syntax.expect("the usual delimiters"));
        jinja.set_auto_escape_callback(|_| AutoEscape::None);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_filter("tojson", to_json);
        // The built-in test accepts none, which is what `tools` is in most chats.
        jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        jinja.add_function("raise_exception", |message: String| {
            Err::<Value, _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        jinja.add_function("strftime_now", |format: String| {
            TODAY.iter().fold(format, |text, (code, value)| text.replace(code, value))
        });
        for (name, token) in special_tokens {
            jinja.add_global(*name, token.clone());
        }
        jinja
            .add_template_owned(NAME, without_generation_tags(source))
            .map_err(|cause| Error::input(format!("it is not valid Jinja ({})", reason(&cause))))?;
        Ok(Self(jinja))
    }

    pub fn render(&self, chat: &Chat, add_generation_prompt: bool) -> Result<String> {
        let messages: Vec<_> = chat.messages.iter().map(Message::to_json).collect();
        let variables = minijinja::context! {
            messages => Serde(&messages),
            tools => Serde(&chat.tools),
            documents => (),
            add_generation_prompt,
        };
        let template = self.0.get_template(NAME).expect("added when compiled");
        template.render(variables).map_err(|cause| {
            Error::input(format!("the chat template refuses these messages ({})", reason(&cause)))
        })
    }
}

fn reason(cause: &minijinja::Error) -> String {
    let what = cause.detail().map_or_else(|| cause.kind().to_string(), String::from);
    cause.line().map_or(what.clone(), |line| format!("its line {line}: {what}"))
}

/// transformers' `{% generation %}` only marks answers, which are found without it.
fn without_generation_tags(source: &str) -> String {
    let neutral = |tag: &str| {
        let inside = tag.split_once("%}").map_or("", |(inside, _)| inside);
        match inside.trim_matches(|c: char| c.is_whitespace() || "+-".contains(c)) {
            "generation" => tag.replacen("generation", "if true", 1),
            "endgeneration" => tag.replacen("endgeneration", "endif", 1),
            _ => tag.into(),
        }
    };
    source.split_inclusive("{%").map(neutral).collect()
}

/// Python's `json.dumps`. The built-in filter escapes for HTML, which would change the ids.
fn to_json(value: Serde<Json>, options: Kwargs) -> Result<String, minijinja::Error> {
    let mut value = value.0;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    let separators = match options.get::<Option<Serde<(String, String)>>>("separators")? {
        Some(Serde((item, key))) => Separators { item, key },
        None => Separators { item: ", ".into(), key: ": ".into() },
    };
    let json = match options.get::<Option<usize>>("indent")? {
        Some(indent) => dump(&value, PrettyFormatter::with_indent(&b" ".repeat(indent))),
        None => dump(&value, separators),
    };
    let is_ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    options.assert_all_used()?;
    let escaped = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x7f) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    Ok(if is_ascii { json.encode_utf16().map(escaped).collect() } else { json })
}

fn dump(value: &Json, formatter: impl Formatter) -> String {
    let mut serializer = Serializer::with_formatter(Vec::new(), formatter);
    value.serialize(&mut serializer).expect("JSON can be written to memory");
    String::from_utf8(serializer.into_inner()).expect("JSON is UTF-8")
}

struct Separators {
    item: String,
    key: String,
}

impl Formatter for Separators {
    fn begin_array_value<W: ?Sized + io::Write>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> io::Result<()> {
        if first { Ok(()) } else { out.write_all(self.item.as_bytes()) }
    }

    fn begin_object_key<W: ?Sized + io::Write>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> io::Result<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(self.key.as_bytes())
    }
}
