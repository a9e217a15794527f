//! Jinja as transformers sets it up for chat templates.

use std::fmt::Write;

use chrono::{NaiveDate, NaiveDateTime, NaiveTime};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{AutoEscape, Environment, ErrorKind, State, Value};
use serde_json::{Map, Value as Json};

use crate::data::python::{self, JsonLayout};
use crate::error::{Error, Result};

const NAME: &str = "template";

/// What `strftime_now` answers: Llama 3's own default. With the real date, the same files would be
/// other data tomorrow, and a run could be neither repeated nor resumed.
const NOW: NaiveDateTime = NaiveDate::from_ymd_opt(2024, 7, 26).unwrap().and_time(NaiveTime::MIN);

/// The limits on the steps of one rendering, where a step may also make 64 bytes. A template comes
/// with a model, so it is untrusted. Real ones take some thousands of steps for a usual chat. A
/// rendering that runs out is repeated with the next limit.
const FUELS: [u64; 3] = [10_000, 250_000, 8_000_000];
/// With each step, a template can wrap a value in one more list, and dropping that recurses as deep.
/// Any thread has the stack for the first amount of fuel.
const STACK_BYTES_PER_STEP: usize = 128;
/// This depth is enough for macros that walk a tool's parameters, and safe on a thread's small
/// stack.
const RECURSION_LIMIT: usize = 200;
/// How deeply the lists and objects that a template prints may be nested.
const DEEPEST_VALUE: usize = 64;
const WIDEST_INDENT: usize = 64;

/// A compiled chat template.
pub struct Jinja {
    /// An environment for each limit in [`FUELS`].
    environments: [Environment<'static>; FUELS.len()],
}

impl Jinja {
    /// `named_tokens` are variables such as `bos_token`.
    pub fn compile(source: &str, named_tokens: &[(String, String)]) -> Result<Self> {
        let mut jinja = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        jinja.set_syntax(syntax.expect("the usual delimiters"));
        jinja.set_recursion_limit(RECURSION_LIMIT);
        jinja.set_auto_escape_callback(|_| AutoEscape::None);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.set_formatter(|out, state, value| {
            minijinja::escape_formatter(out, state, &to_string(state, value)?)
        });
        jinja.add_filter("string", to_string);
        jinja.add_filter("tojson", to_json);
        // The built-in test accepts none, which is what `tools` is in most chats.
        jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        jinja.add_function("raise_exception", |message: String| Err::<Value, _>(failure(message)));
        jinja.add_function("strftime_now", |format: &str| {
            // Python prints nothing for the zone of a time that has none.
            let format = format.replace("%z", "").replace("%Z", "");
            let mut text = String::new();
            let written = write!(text, "{}", NOW.format(&format));
            written
                .map(|()| text)
                .map_err(|_| failure(format!("{format:?} is no format of a date")))
        });
        for (name, token) in named_tokens {
            jinja.add_global(name.clone(), token.clone());
        }
        jinja
            .add_template_owned(NAME, without_generation_tags(source))
            .map_err(|cause| Error::input(format!("it is not valid Jinja ({})", reason(&cause))))?;
        let with_fuel = |fuel| {
            let mut jinja = jinja.clone();
            jinja.set_fuel(Some(fuel));
            jinja
        };
        Ok(Self { environments: FUELS.map(with_fuel) })
    }

    pub fn render(&self, variables: &Map<String, Json>) -> Result<String> {
        // An error may hold the template's values, so it is dropped on the same stack.
        let render = |jinja: &Environment| {
            let template = jinja.get_template(NAME).expect("added when compiled");
            match template.render(Serde(variables)) {
                Ok(text) => Ok(Some(text)),
                Err(cause) if cause.kind() == ErrorKind::OutOfFuel => Ok(None),
                Err(cause) => Err(Error::input(format!(
                    "the chat template refuses these messages ({})",
                    reason(&cause)
                ))),
            }
        };
        for (jinja, fuel) in self.environments.iter().zip(FUELS) {
            let text = if fuel == FUELS[0] {
                render(jinja)?
            } else {
                on_stack_of(fuel as usize * STACK_BYTES_PER_STEP, || render(jinja))?
            };
            if let Some(text) = text {
                return Ok(text);
            }
        }
        Err(Error::input("the chat template runs on or grows without end"))
    }
}

fn on_stack_of<T: Send>(bytes: usize, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(bytes).spawn_scoped(scope, work);
        let thread = thread.map_err(|cause| {
            Error::other(format!("cannot start a thread for the chat template: {cause}"))
                .with_source(cause)
        })?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn failure(message: impl Into<String>) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message.into())
}

fn reason(cause: &minijinja::Error) -> String {
    let what =
        cause.detail().map_or_else(|| cause.kind().to_string(), |text| format!("{text:.400}"));
    cause.line().map_or(what.clone(), |line| format!("its line {line}: {what}"))
}

/// Disables transformers' `{% generation %}` tags. They only mark answers, which Motley finds
/// without them.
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

/// Python's `str`.
fn to_string(state: &State, value: &Value) -> Result<Value, minijinja::Error> {
    Ok(match value.kind() {
        ValueKind::String => value.clone(),
        ValueKind::Seq | ValueKind::Map => python::repr(&as_json(state, value, 0)?).into(),
        ValueKind::Number if !value.is_integer() => python::float(value.clone().try_into()?).into(),
        _ => value.to_string().into(),
    })
}

/// Python's `json.dumps`. The built-in filter escapes for HTML, which would change the ids.
fn to_json(state: &State, value: &Value, options: Kwargs) -> Result<String, minijinja::Error> {
    let mut value = as_json(state, value, 0)?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    let indent = options.get::<Option<usize>>("indent")?;
    let mut layout = JsonLayout::new(indent.map(|indent| indent.min(WIDEST_INDENT)));
    if let Some(Serde((item, key))) =
        options.get::<Option<Serde<(String, String)>>>("separators")?
    {
        if item.len() + key.len() > WIDEST_INDENT {
            return Err(failure("the separators are too long"));
        }
        layout.item_separator = item;
        layout.key_separator = key;
    }
    let is_ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    options.assert_all_used()?;
    let json = layout.dumps(&value);
    Ok(if is_ascii { python::ascii_escaped(&json) } else { json })
}

/// Converts a template's value to JSON. This uses up fuel, because a list that holds another twice,
/// and so on, is cheap to make and takes forever to walk.
fn as_json(state: &State, value: &Value, depth: usize) -> Result<Json, minijinja::Error> {
    state.consume_fuel(8 + value.as_str().map_or(0, str::len) as u64 / 64)?;
    if depth > DEEPEST_VALUE {
        return Err(failure("a value is nested too deeply"));
    }
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => {
            value.try_iter()?.map(|item| as_json(state, &item, depth + 1)).collect()
        }
        ValueKind::Map => {
            let entry = |key: Value| {
                Ok((key.to_string(), as_json(state, &value.get_item(&key)?, depth + 1)?))
            };
            value.try_iter()?.map(entry).collect()
        }
        ValueKind::Undefined => Err(failure("an undefined value is not JSON")),
        _ => serde_json::to_value(value).map_err(|cause| failure(cause.to_string())),
    }
}
