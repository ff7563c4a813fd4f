//! The kinds of value that settings take.

use std::str::FromStr;

use clap::{Arg, ArgAction};
use rlhf_models::Trained;
use schemars::JsonSchema;
use serde::Serialize;

/// The largest count of rows, steps or the like, so that products of two cannot overflow.
const LARGEST_COUNT: f64 = 1e9;

fn number(text: &str, is_allowed: impl Fn(f64) -> bool, allowed: &str) -> Result<f64, String> {
    let value = text.parse().ok().filter(|&value: &f64| value.is_finite() && is_allowed(value));
    value.ok_or_else(|| format!("it must be a number {allowed}"))
}

pub fn finite(text: &str) -> Result<f64, String> {
    number(text, |_| true, "that is finite")
}

pub fn positive(text: &str) -> Result<f64, String> {
    // It must stay above zero in f32 too.
    number(text, |value| value >= f32::MIN_POSITIVE.into(), "above 0")
}

pub fn not_negative(text: &str) -> Result<f64, String> {
    number(text, |value| value >= 0.0, "of 0 or more")
}

pub fn zero_to_one(text: &str) -> Result<f64, String> {
    number(text, |value| (0.0..=1.0).contains(&value), "from 0 to 1")
}

pub fn below_one(text: &str) -> Result<f64, String> {
    number(text, |value| (0.0..1.0).contains(&value), "from 0 to below 1")
}

pub fn below_half(text: &str) -> Result<f64, String> {
    number(text, |value| (0.0..0.5).contains(&value), "from 0 to below 0.5")
}

pub fn positive_to_one(text: &str) -> Result<f64, String> {
    number(text, |value| value > 0.0 && value <= 1.0, "above 0 and up to 1")
}

fn whole(text: &str, least: f64) -> Result<usize, String> {
    // Read as a float, because configs also say `1e4` and `4.0`.
    let is_allowed = |value: f64| value.fract() == 0.0 && (least..=LARGEST_COUNT).contains(&value);
    Ok(number(text, is_allowed, &format!("from {least} to {LARGEST_COUNT}, with no fraction"))? as usize)
}

pub fn count(text: &str) -> Result<usize, String> {
    whole(text, 1.0)
}

pub fn count_or_zero(text: &str) -> Result<usize, String> {
    whole(text, 0.0)
}

/// Lets `--flag=false` undo what a preset or a config turned on.
pub trait Switch {
    /// For a setting whose default depends on others.
    fn optional_switch(self) -> Self;

    fn switch(self, default: bool) -> Self;
}

impl Switch for Arg {
    fn optional_switch(self) -> Self {
        self.action(ArgAction::Set)
            .num_args(0..=1)
            .require_equals(true)
            .value_name("BOOL")
            .default_missing_value("true")
            .hide_possible_values(true)
    }

    fn switch(self, default: bool) -> Self {
        self.optional_switch().default_value(default.to_string()).hide_default_value(true)
    }
}

#[derive(Clone, Copy, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Layers {
    All,
    #[serde(untagged)]
    Top(usize),
}

impl FromStr for Layers {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "all" {
            Ok(Self::All)
        } else {
            text.parse().map(Self::Top).or(Err("it must be a number or `all`"))
        }
    }
}

impl From<Layers> for Trained {
    fn from(layers: Layers) -> Self {
        match layers {
            Layers::All => Self::All,
            Layers::Top(count) => Self::Top(count),
        }
    }
}
