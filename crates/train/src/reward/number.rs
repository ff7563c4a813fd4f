//! 1 if the response's final number is the target's.

use std::sync::LazyLock;

use anyhow::{Context, Result};
use regex::Regex;
use rlhf_format::UsageError;
use rlhf_ops::Weights;

use super::exchange::excerpt;
use super::{Exchange, Plan, Reward, RewardSettings, Scores, first_target};
use crate::job::Job;

const USER: &str = "--reward number";
/// What stands before an answer that is marked as final, the stronger first.
const MARKS: [&str; 2] = ["####", r"\boxed"];
/// Ways to write money, a minus and thousands, and their plain forms.
const SPELLINGS: [(&str, &str); 6] =
    [(r"\$", ""), ("$", ""), ("\u{2212}", "-"), ("{,}", ","), (r"\!", ""), (r"\,", "")];

static FRACTION: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\\[dt]?frac\{(-?[0-9]+)\}\{([0-9]+)\}").expect("it is valid"));
/// A minus between two terms is no sign.
static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(\B-)?(?:([0-9]{1,3}(?:,[0-9]{3})+[0-9]*|[0-9]+)(?:\.([0-9]+))?|\B\.([0-9]+))(?:/([0-9]+))?")
        .expect("it is valid")
});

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

/// The first number after the last mark, or else the last of all, spelled so that equal numbers are equal texts.
fn final_number(text: &str) -> Option<String> {
    let text = SPELLINGS
        .iter()
        .fold(FRACTION.replace_all(text, "$1/$2").into_owned(), |text, (from, to)| text.replace(from, to));
    // `####` also begins a heading, which has a word before any number.
    let after = |mark: &&str| {
        Some(text.rsplit_once(mark)?.1)
            .filter(|rest| *mark != MARKS[0] || !rest.trim_start().starts_with(char::is_alphabetic))
    };
    let marked = MARKS.iter().filter_map(after).find_map(|rest| NUMBER.captures(rest));
    let found = marked.or_else(|| NUMBER.captures_iter(&text).last())?;
    let part = |index| found.get(index).map_or("", |part| part.as_str());
    let (whole, decimals) = (part(2).replace(',', ""), [part(3), part(4)].concat());
    let mut digits = format!("0{whole}.{decimals}");
    if !part(5).is_empty() {
        digits = format!("{:.12}", digits.parse::<f64>().ok()? / part(5).parse::<f64>().ok()?);
    }
    let digits = digits.trim_matches('0');
    Some(if digits == "." { digits.into() } else { [part(1), digits].concat() })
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
