//! A prompt and its steps, with each step's label on the last token of the separator after it.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use clap::Args;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use rlhf_format::{IGNORE, Kind, LabelledRow, Row, UsageError};
use rlhf_source::{Record, Value};
use serde::Serialize;
use serde_json::json;

use super::{Kept, Outcome, Recipe, Setup};
use crate::split::Rule;

#[derive(Args, Serialize)]
pub struct StepwiseOptions {
    /// Follows each step and carries its label; \n, \t and \\ are unescaped
    #[arg(long, value_name = "TEXT", default_value = r"\n", value_parser = unescape, allow_hyphen_values = true)]
    step_separator: String,
    /// Cut the steps to this many tokens in all
    #[arg(long, value_name = "N")]
    max_completion_length: Option<NonZeroUsize>,
    /// Label only each row's last step
    #[arg(long)]
    train_on_last_step_only: bool,
}

fn unescape(typed: &str) -> Result<String, std::convert::Infallible> {
    let parts: Vec<_> =
        typed.split(r"\\").map(|part| part.replace(r"\n", "\n").replace(r"\t", "\t")).collect();
    Ok(parts.join(r"\"))
}

pub struct Stepwise {
    options: StepwiseOptions,
    separator: Vec<u32>,
}

impl Recipe for Stepwise {
    const NAME: &str = "stepwise";
    const COMMAND: &str = "stepwise";
    const KIND: Kind = Kind::Stepwise;
    const DATASET: &str = "trl-lib/math_shepherd";
    const ROLES: &[&str] = &["prompt", "completions", "labels"];
    const HELD_OUT: Rule = Rule::Share;

    type Options = StepwiseOptions;

    /// Each step recalls a fact from the prompt, and a row ends at its first wrong one. A step is as
    /// likely to name any colour whether it is right or wrong, so only the prompt can tell.
    fn sample() -> String {
        const COLOURS: [&str; 8] = ["red", "green", "blue", "white", "black", "yellow", "brown", "pink"];
        let mut things = ["cup", "door", "hat", "kite", "boat", "lamp", "coat", "box", "wall", "car"];
        let mut random = Pcg64::seed_from_u64(0);
        let row = |_| {
            let mut colours = COLOURS;
            colours.shuffle(&mut random);
            things.shuffle(&mut random);
            let fact = |index: usize, colour| format!("The {} is {colour}.", things[index]);
            let facts: Vec<_> = (0..3).map(|index| fact(index, colours[index])).collect();
            let (mut steps, mut labels) = (Vec::new(), Vec::new());
            for index in rand::seq::index::sample(&mut random, 3, 3) {
                let wrong = colours[3..].choose(&mut random).copied().filter(|_| random.random_bool(0.35));
                steps.push(fact(index, wrong.unwrap_or(colours[index])));
                labels.push(wrong.is_none());
                if wrong.is_some() {
                    break;
                }
            }
            let prompt = format!("{} Say it again.\n", facts.join(" "));
            format!("{}\n", json!({ "prompt": prompt, "completions": steps, "labels": labels }))
        };
        (0..2000).map(row).collect()
    }

    fn new(options: StepwiseOptions, setup: &Setup) -> Result<Self> {
        let text = &options.step_separator;
        let separator = setup.tokenizer.encode(text)?;
        let is_unknown = !setup.tokenizer.unknown_characters(text, &separator)?.is_empty();
        let fault = if is_unknown { "the unknown token" } else { "nothing" };
        ensure!(
            !separator.is_empty() && !is_unknown,
            UsageError(format!(
                "--step-separator {text:?} encodes to {fault} with this tokenizer; choose another"
            ))
        );
        Ok(Self { options, separator })
    }

    fn convert(&self, record: &Record, setup: &Setup) -> Result<Outcome> {
        let (prompt, steps) = (record.text(0)?, record.list(1, "text", Value::as_text)?);
        let mut verdicts = record.list(2, "true or false (or 1 or 0)", label)?;
        ensure!(
            steps.len() == verdicts.len(),
            "`{}` has {} steps and `{}` has {} labels; they must match",
            record.column(1),
            steps.len(),
            record.column(2),
            verdicts.len()
        );
        if self.options.train_on_last_step_only {
            verdicts.iter_mut().rev().skip(1).for_each(|verdict| *verdict = IGNORE);
        }

        let mut input_ids = setup.tokenizer.encode(prompt)?;
        if let Some(bos) = setup.tokenizer.special().bos.filter(|bos| input_ids.first() != Some(bos)) {
            input_ids.insert(0, bos);
        }
        let by_steps =
            self.options.max_completion_length.map(|most| input_ids.len().saturating_add(most.get()));
        let (limit, flag) = match by_steps.filter(|&limit| limit < setup.max_length) {
            Some(limit) => (limit, "--max-completion-length"),
            None => (setup.max_length, "--max-length"),
        };
        let (mut labels, mut labelled, mut is_cut) = (Vec::new(), 0, false);
        for (step, &verdict) in steps.iter().zip(&verdicts) {
            input_ids.extend(setup.tokenizer.encode(step)?);
            input_ids.extend(&self.separator);
            is_cut = input_ids.len() > limit;
            if is_cut {
                break;
            }
            labels.resize(input_ids.len() - 1, IGNORE);
            labels.push(verdict);
            labelled += usize::from(verdict != IGNORE);
        }
        if labelled == 0 {
            return Ok(Outcome::Dropped(if is_cut {
                "no label within the length limit"
            } else {
                "no labelled step"
            }));
        }
        input_ids.truncate(limit);
        labels.resize(input_ids.len(), IGNORE);
        let with_separator = steps.iter().filter(|step| step.contains(&self.options.step_separator)).count();
        Ok(Outcome::Kept(Kept {
            row: Row::Labelled(LabelledRow { input_ids, labels }),
            key: setup.key(prompt),
            shortened: is_cut.then_some(flag),
            lost_labels: labelled < verdicts.iter().filter(|&&verdict| verdict != IGNORE).count(),
            noted: Some(("steps contain the separator, which moves no label", with_separator as u64)),
        }))
    }
}

fn label(value: &Value) -> Option<i32> {
    let number = match *value {
        Value::Bool(verdict) => return Some(verdict.into()),
        Value::Integer(number) => number as f64,
        Value::Float(number) => number,
        _ => return None,
    };
    [0, 1, IGNORE].into_iter().find(|&label| f64::from(label) == number)
}
