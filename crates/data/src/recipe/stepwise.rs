//! A prompt and its steps, with each step's label on the last token of the separator after it.

use std::num::NonZeroUsize;

use anyhow::Result;
use clap::Args;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use rlhf_format::{IGNORE, Kind, LabelledRow, Row, UsageError};
use rlhf_source::{Record, Role};
use rlhf_text::StepLayout;
use serde::Serialize;
use serde_json::json;

use super::{Kept, Outcome, Plan, Recipe, Setup, UNWANTED};
use crate::cli::unescape;
use crate::layout;
use crate::layout::steps::{Solution, Steps};
use crate::split::Rule;

#[derive(Args, Clone, Serialize)]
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

pub struct Stepwise {
    options: StepwiseOptions,
    tokens: StepLayout,
    steps: Steps,
}

impl Recipe for Stepwise {
    const NAME: &str = "stepwise";
    const COMMAND: &str = "stepwise";
    const KIND: Kind = Kind::Stepwise;
    const DATASET: Option<&str> = Some("trl-lib/math_shepherd");
    const ROLES: &[Role] = layout::steps::ROLES;

    type Options = StepwiseOptions;

    fn plan(_: &StepwiseOptions) -> Plan<'_> {
        Plan::new(Rule::Share)
    }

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

    fn new(options: &StepwiseOptions, setup: &Setup) -> Result<Self> {
        let tokens = StepLayout::new(&setup.tokenizer, &options.step_separator)
            .map_err(|error| UsageError(format!("--step-separator {error}; choose another")))?;
        Ok(Self { options: options.clone(), tokens, steps: Steps::default() })
    }

    fn convert(&self, record: &Record, setup: &Setup, highest_key: u64) -> Result<Outcome> {
        let Solution { layout, prompt, steps } = self.steps.read(record)?;
        let key = setup.key(&prompt);
        if key > highest_key {
            return Ok(UNWANTED);
        }
        let (steps, mut verdicts): (Vec<_>, Vec<_>) = steps.into_iter().unzip();
        if self.options.train_on_last_step_only {
            verdicts.iter_mut().rev().skip(1).for_each(|verdict| *verdict = IGNORE);
        }

        let mut input_ids = self.tokens.opening(&setup.tokenizer, &prompt)?;
        let by_steps =
            self.options.max_completion_length.map(|most| input_ids.len().saturating_add(most.get()));
        let (limit, flag) = match by_steps.filter(|&limit| limit < setup.max_length) {
            Some(limit) => (limit, "--max-completion-length"),
            None => (setup.max_length, "--max-length"),
        };
        let (mut labels, mut labelled, mut is_cut) = (Vec::new(), 0, false);
        for (step, &verdict) in steps.iter().zip(&verdicts) {
            self.tokens.push(&setup.tokenizer, &mut input_ids, step)?;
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
        let texts: Vec<&str> = [&prompt].into_iter().chain(&steps).map(String::as_str).collect();
        Ok(Outcome::Kept(Kept {
            layout: Some(layout),
            shortened: is_cut.then_some(flag),
            lost_labels: labelled < verdicts.iter().filter(|&&verdict| verdict != IGNORE).count(),
            notes: vec![("steps contain the separator, which moves no label", with_separator as u64)],
            ..setup.keep(Row::Labelled(LabelledRow { input_ids, labels }), key, &texts)
        }))
    }

    fn end_input(&self) -> Result<()> {
        self.steps.end_input()
    }
}
