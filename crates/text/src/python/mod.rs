//! The filters, tests and methods whose results in Python differ from the template engine's own.

mod json;

use minijinja::value::{ValueKind, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value};

pub use self::json::dumps;

pub fn imitate(environment: &mut Environment) {
    let has_items = |value: &Value| {
        matches!(value.kind(), ValueKind::String | ValueKind::Seq | ValueKind::Map | ValueKind::Undefined)
    };
    let is_float = |value: &Value| value.kind() == ValueKind::Number && !value.is_integer();
    environment.set_unknown_method_callback(method);
    environment.add_filter("tojson", json::to_json);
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

/// Rust and Python turn to an exponent at the same sizes, and Python gives it a sign and two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?))) {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text,
    }
}
