//! 1 if the response's final number is the target's.

use std::sync::LazyLock;

use anyhow::{Context, Result};
use regex::{Captures, Regex};
use rlhf_format::UsageError;
use rlhf_ops::Weights;

use super::exchange::excerpt;
use super::{Exchange, Plan, Reward, RewardSettings, Scores, first_target};
use crate::job::Job;

const USER: &str = "--reward number";
/// Ways to write money, a minus and thousands, and their plain forms.
const SPELLINGS: [(&str, &str); 10] = [
    (r"\$", ""),
    ("$", ""),
    ("\u{2212}", "-"),
    ("\u{2013}", "-"),
    ("{,}", ","),
    (r"\!", ""),
    (r"\,", ","),
    (r"\ ", ","),
    ("\u{202f}", ","),
    ("\u{2009}", ","),
];

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("it is valid")
}

static FRACTION: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"(-?)\\[dt]?frac(?:\{(-?[0-9]+)\}\{([0-9]+)\}|([0-9])([0-9]))"));
/// As in `m^2`.
static POWER_OF_UNIT: LazyLock<Regex> = LazyLock::new(|| pattern(r"([[:alpha:]]\}?)\^(?:[23]|\{[23]\})"));
/// A minus between two terms is no sign.
static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"(?x) (?<sign>\B-)? (?:
            (?:(?<whole>[0-9]+)\ )? (?<above>[0-9]+) / (?<below>[0-9]+)
            | (?<digits> (?:[0-9]{1,3}(?:,[0-9]{3})+[0-9]* | [0-9]+) (?:\.[0-9]+)? | \B\.[0-9]+) (?<exponent>[eE][-+]?[0-9]+)?
        )",
    )
});
/// A heading may begin so too, and then has words.
static MARKED: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?m)####[ \t*]*([-.,/0-9]*[0-9])[ \t*%\r]*$"));

struct Number;

pub fn plan(settings: &RewardSettings, job: &Job) -> Result<Plan> {
    settings.allow(USER, &[])?;
    let target = first_target(job, USER)?;
    final_number(&target).with_context(|| UsageError(no_number(&target)))?;
    Ok(Plan::new("the target's number as the final one".into(), |_| Ok(Number)))
}

fn no_number(target: &str) -> String {
    format!("{USER} needs a number in each target, and there is none in \"{}\"", excerpt(target))
}

/// The one after the first `####`, else in the last `\boxed{}`, else the last of all.
fn final_number(text: &str) -> Option<String> {
    let text = SPELLINGS.iter().fold(text.to_owned(), |text, (from, to)| text.replace(from, to));
    let text = FRACTION.replace_all(&text, " $1$2$4/$3$5");
    let text = POWER_OF_UNIT.replace_all(&text, "$1");
    let marked = MARKED.captures(&text).and_then(|found| Some(found.get(1)?.as_str()));
    let Some(answer) = marked.or_else(|| boxed(&text)) else {
        return spelled(&NUMBER.captures_iter(&text).last()?);
    };
    // A list or a formula is no number, though it holds some.
    let answer =
        answer.rsplit('=').next().filter(|answer| !answer.contains(r"\sqrt") && !answer.contains(r"\pi"))?;
    let [only] = &Vec::from_iter(NUMBER.captures_iter(answer).take(2))[..] else { return None };
    spelled(only)
}

fn boxed(text: &str) -> Option<&str> {
    let (inside, mut depth) = (text.rsplit_once(r"\boxed{")?.1, 1);
    let end = inside.find(|character| {
        depth += i32::from(character == '{') - i32::from(character == '}');
        depth == 0
    });
    Some(&inside[..end?])
}

/// So that equal numbers are equal texts, however long.
fn spelled(found: &Captures) -> Option<String> {
    let part = |name| found.name(name).map_or(String::new(), |part| part.as_str().replace(',', ""));
    let value = |text: String| text.parse::<f64>().ok();
    let computed = |value: f64| value.is_finite().then(|| format!("{value:.12}"));
    let digits = match (part("digits"), part("exponent")) {
        (digits, _) if digits.is_empty() => {
            computed(value(part("whole")).unwrap_or(0.0) + value(part("above"))? / value(part("below"))?)?
        }
        (digits, exponent) if !exponent.is_empty() => computed(value(digits + &exponent)?)?,
        (digits, _) if digits.contains('.') => digits,
        (digits, _) => digits + ".",
    };
    let digits = digits.trim_matches('0');
    Some(if digits == "." { digits.into() } else { part("sign") + digits })
}

pub fn is_right(exchange: &Exchange) -> Result<bool> {
    let target = exchange.target()?;
    Ok(Some(final_number(target).with_context(|| no_number(target))?) == final_number(&exchange.response))
}

impl Reward for Number {
    fn score(&mut self, _: &Job, _: &Weights, batch: &[Exchange]) -> Result<Scores> {
        batch
            .iter()
            .map(|exchange| is_right(exchange).map(f64::from))
            .collect::<Result<_>>()
            .map(Scores::plain)
    }
}
