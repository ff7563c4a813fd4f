//! The filters, tests and methods whose results in Python differ from the template engine's own.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value};

const DEEPEST: usize = 200;

pub fn imitate(environment: &mut Environment) {
    let has_items = |value: &Value| {
        matches!(value.kind(), ValueKind::String | ValueKind::Seq | ValueKind::Map | ValueKind::Undefined)
    };
    let is_float = |value: &Value| value.kind() == ValueKind::Number && !value.is_integer();
    environment.set_unknown_method_callback(method);
    environment.add_filter("tojson", to_json);
    environment.add_filter("trim", trim);
    environment.add_filter("truncate", minijinja_contrib::filters::truncate);
    environment.add_filter("string", move |state: &State, value: &Value| match is_float(value) {
        true => Ok(float(value.clone().try_into()?).into()),
        false => minijinja::filters::string(state, value),
    });
    environment.add_test("sequence", has_items);
    environment
        .add_test("iterable", move |value: &Value| has_items(value) || value.kind() == ValueKind::Iterable);
    environment.set_formatter(move |out, state, value| match is_float(value) {
        true => Ok(out.write_str(&float(value.clone().try_into()?))?),
        false => minijinja::escape_formatter(out, state, value),
    });
}

fn method(state: &mut State, value: &Value, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    let one = || from_args::<(&str,)>(arguments).map(|(text,)| text);
    let three = |parts: [&str; 3]| Value::from(parts.map(Value::from).to_vec());
    Ok(match (value.as_str(), name) {
        (Some(text), "removeprefix") => text.strip_prefix(one()?).unwrap_or(text).into(),
        (Some(text), "removesuffix") => text.strip_suffix(one()?).unwrap_or(text).into(),
        (Some(text), "partition") => {
            one().map(|mark| three(text.split_once(mark).map_or([text, "", ""], |(a, b)| [a, mark, b])))?
        }
        (Some(text), "rpartition") => {
            one().map(|mark| three(text.rsplit_once(mark).map_or(["", "", text], |(a, b)| [a, mark, b])))?
        }
        (Some(text), "rsplit") => {
            let (mark, most): (&str, Option<usize>) = from_args(arguments)?;
            let parts: Vec<_> =
                text.rsplitn(most.unwrap_or(text.len()).saturating_add(1), mark).map(Value::from).collect();
            Vec::from_iter(parts.into_iter().rev()).into()
        }
        (None, "copy") if arguments.is_empty() => value.clone(),
        _ => return minijinja_contrib::pycompat::unknown_method_callback(state, value, name, arguments),
    })
}

pub fn fault(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// Python also counts four separator characters as spaces.
pub fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

fn trim(text: std::borrow::Cow<str>, characters: Option<&str>) -> String {
    text.trim_matches(|c| characters.map_or_else(|| is_space(c), |listed| listed.contains(c))).into()
}

/// `json.dumps`. Jinja's own filter would escape for HTML.
fn to_json(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|width| width.min(64));
    let separators: Vec<String> = options.get::<Option<_>>("separators")?.unwrap_or_default();
    let mut dump = Dump {
        out: String::new(),
        comma: separators.first().map_or(if indent.is_some() { "," } else { ", " }, String::as_str),
        colon: separators.get(1).map_or(": ", String::as_str),
        indent,
        is_ascii: options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii) == Some(true),
        sorts_keys: options.get::<Option<bool>>("sort_keys")? == Some(true),
    };
    options.assert_all_used()?;
    dump.value(value, 0)?;
    Ok(dump.out)
}

struct Dump<'a> {
    out: String,
    comma: &'a str,
    colon: &'a str,
    indent: Option<usize>,
    is_ascii: bool,
    sorts_keys: bool,
}

impl Dump<'_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            _ if depth > DEEPEST => return Err(fault("tojson's value is nested too deeply")),
            ValueKind::None => self.out.push_str("null"),
            ValueKind::Bool => self.out.push_str(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number if value.is_integer() => write!(self.out, "{value}")?,
            ValueKind::Number => self.out.push_str(&float(value.clone().try_into()?)),
            ValueKind::String => self.text(value.as_str().unwrap_or_default())?,
            ValueKind::Seq | ValueKind::Iterable => self.items(value.try_iter()?, None, depth)?,
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sorts_keys {
                    keys.sort();
                }
                self.items(keys.into_iter(), Some(value), depth)?;
            }
            other => return Err(fault(format!("tojson cannot write a value that is {other}"))),
        }
        Ok(())
    }

    /// A list's items, or the keys of `map`.
    fn items(
        &mut self,
        items: impl Iterator<Item = Value>,
        map: Option<&Value>,
        depth: usize,
    ) -> Result<(), Error> {
        self.out.push(if map.is_some() { '{' } else { '[' });
        let mut is_empty = true;
        for mut item in items {
            if !std::mem::take(&mut is_empty) {
                self.out.push_str(self.comma);
            }
            self.new_line(depth + 1);
            if let Some(map) = map {
                self.text(&item.as_str().map_or_else(|| item.to_string().into(), std::borrow::Cow::from))?;
                self.out.push_str(self.colon);
                item = map.get_item(&item)?;
            }
            self.value(&item, depth + 1)?;
        }
        if !is_empty {
            self.new_line(depth);
        }
        self.out.push(if map.is_some() { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(width) = self.indent {
            self.out.push('\n');
            self.out.extend(std::iter::repeat_n(' ', width * depth));
        }
    }

    fn text(&mut self, text: &str) -> Result<(), Error> {
        let quoted = serde_json::to_string(text).map_err(fault)?;
        if !self.is_ascii {
            self.out.push_str(&quoted);
            return Ok(());
        }
        for unit in quoted.encode_utf16() {
            match u8::try_from(unit) {
                Ok(byte @ ..0x7f) => self.out.push(byte.into()),
                _ => write!(self.out, "\\u{unit:04x}")?,
            }
        }
        Ok(())
    }
}

/// Rust and Python turn to an exponent at the same sizes, and Python gives it a sign and two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?))) {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text,
    }
}

/// [`to_json`] with no options.
pub fn dumps(value: &Value) -> Result<String, Error> {
    to_json(value, None, Kwargs::from_iter::<[(&str, Value); 0]>([]))
}
