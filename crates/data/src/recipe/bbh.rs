//! The questions of one BIG-Bench Hard task, as prompts with their answers.

use std::path::Path;

use anyhow::{Result, ensure};
use clap::Args;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use rlhf_format::{Kind, PromptRow, Row, UsageError};
use rlhf_source::{Record, Role, is_collection};
use serde::Serialize;
use serde_json::json;

use super::{Kept, Outcome, Plan, Recipe, Setup};
use crate::cli::Common;
use crate::split::Rule;

const INPUT: Role = Role::new("input", &[]);
const TARGET: Role = Role::new("target", &[]);
const DEFAULT_TASK: &str = "date_understanding";
const CHAIN_OF_THOUGHT: &str = ". \nLet's think step by step";
/// With the special tokens.
const MOST_TOKENS: usize = 412;

#[derive(Args, Serialize)]
pub struct BbhOptions {
    /// The task to read from the hub or a folder [default: date_understanding, or an input file's name]
    #[arg(long, value_name = "T")]
    task: Option<String>,
    /// End each prompt with "Let's think step by step"
    #[arg(long)]
    chain_of_thought: bool,
}

impl BbhOptions {
    /// Fills in the task, where the inputs tell it.
    pub fn settled(mut self, common: &Common) -> Result<Self> {
        ensure!(
            !common.sample || self.task.as_deref().is_none_or(|task| task == DEFAULT_TASK),
            UsageError(format!("--sample has only the task {DEFAULT_TASK}; leave out --task"))
        );
        self.task = self.task.or_else(|| match &common.input[..] {
            [file] if Path::new(file).is_file() => Some(Path::new(file).file_prefix()?.to_str()?.into()),
            inputs if inputs.is_empty() || inputs.iter().any(|name| is_collection(name)) => {
                Some(DEFAULT_TASK.into())
            }
            _ => None,
        });
        Ok(self)
    }
}

pub struct Bbh {
    ending: &'static str,
    most_tokens: usize,
}

impl Recipe for Bbh {
    const NAME: &str = "bbh";
    const COMMAND: &str = "prepare bbh";
    const KIND: Kind = Kind::Prompts;
    const DATASET: Option<&str> = Some("lukaemon/bbh");
    const MODEL: &str = "google/flan-t5-base";
    const ROLES: &[Role] = &[INPUT, TARGET];

    type Options = BbhOptions;

    fn plan(options: &BbhOptions) -> Plan<'_> {
        Plan { task: options.task.as_deref(), splits: &["test"], ..Plan::new(Rule::LastFifth) }
    }

    /// Days of the week, each question asked once.
    fn sample() -> String {
        const DAYS: [&str; 7] =
            ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];
        const LETTERS: [&str; 4] = ["(A)", "(B)", "(C)", "(D)"];
        let mut random = Pcg64::seed_from_u64(0);
        let mut questions = Vec::new();
        for (today, name) in DAYS.iter().enumerate() {
            for gap in 2..12 {
                let [later, earlier] =
                    [today + gap, today + 2 * DAYS.len() - gap].map(|day| day % DAYS.len());
                questions.push((
                    format!(
                        "A parcel is sent on a {name} and comes {gap} days later. On which day does it come?"
                    ),
                    later,
                ));
                questions.push((
                    format!(
                        "A parcel comes on a {name}, {gap} days after it was sent. On which day was it sent?"
                    ),
                    earlier,
                ));
            }
        }
        questions.shuffle(&mut random);
        let row = |(question, answer): (String, usize)| {
            let mut days: Vec<_> = DAYS.into_iter().filter(|&day| day != DAYS[answer]).collect();
            days.shuffle(&mut random);
            let place = random.random_range(0..LETTERS.len());
            days.insert(place, DAYS[answer]);
            let options: String =
                LETTERS.iter().zip(days).map(|(letter, day)| format!("\n{letter} {day}")).collect();
            format!(
                "{}\n",
                json!({ "input": format!("{question}\nOptions:{options}"), "target": LETTERS[place] })
            )
        };
        questions.into_iter().map(row).collect()
    }

    fn new(options: &BbhOptions, setup: &Setup) -> Result<Self> {
        ensure!(
            setup.max_length > setup.tokenizer.encode_with_special_tokens("")?.len(),
            UsageError("--max-length leaves no room for a prompt beside its special tokens".into())
        );
        let ending = if options.chain_of_thought { CHAIN_OF_THOUGHT } else { "" };
        Ok(Self { ending, most_tokens: setup.max_length.min(MOST_TOKENS) })
    }

    fn convert(&self, record: &Record, setup: &Setup, _: u64) -> Result<Outcome> {
        let (question, target) = (record.text(&INPUT)?, record.text(&TARGET)?);
        // An empty target would be found in every response.
        if question.trim().is_empty() || target.trim().is_empty() {
            return Ok(Outcome::Dropped("empty question or target"));
        }
        let prompt = [&question, self.ending].concat();
        // The question and its options come last, so the start is what can be spared.
        let (prompt_ids, is_cut) = setup.tokenizer.encode_end(&prompt, self.most_tokens)?;
        let limit = if self.most_tokens < MOST_TOKENS { "--max-length" } else { "the recipe's 412 tokens" };
        let is_garbled = !setup.tokenizer.unknown_characters(&prompt, &prompt_ids)?.is_empty();
        let key = setup.key(&prompt);
        let row = Row::Prompt(PromptRow {
            prompt: Some(prompt),
            prompt_ids,
            target: Some(target.into()),
            ..PromptRow::default()
        });
        Ok(Outcome::Kept(Kept {
            shortened: is_cut.then_some(limit),
            notes: vec![("prompts have a character that the tokenizer lacks", is_garbled.into())],
            ..setup.keep(row, key, &[&question])
        }))
    }
}
