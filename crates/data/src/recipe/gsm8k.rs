//! GSM8K's word problems, as prompts whose target is the final number.

use anyhow::{Context, Result};
use rlhf_format::Kind;
use rlhf_source::{Record, Role};
use serde_json::{Map, json};

use super::prompts::prompt_row;
use super::{Outcome, Plan, Recipe, Setup, sums};
use crate::encode::{ChatOptions, Encoder};
use crate::layout::Example;
use crate::split::Rule;

const QUESTION: Role = Role::new("question", &[]);
const ANSWER: Role = Role::new("answer", &[]);
/// Stands before the final number.
const MARK: &str = "####";
const TEST_ROWS: u64 = 1319;

pub struct Gsm8k {
    encoder: Encoder,
}

impl Recipe for Gsm8k {
    const NAME: &str = "gsm8k";
    const COMMAND: &str = "prepare gsm8k";
    const KIND: Kind = Kind::Prompts;
    const DATASET: Option<&str> = Some("openai/gsm8k/main");
    const ROLES: &[Role] = &[QUESTION, ANSWER];

    type Options = ChatOptions;

    fn plan(options: &ChatOptions) -> Plan<'_> {
        Plan { chat: Some(options), ..Plan::new(Rule::TestSplit(TEST_ROWS)) }
    }

    fn sample() -> String {
        sums(|question, sum| json!({ "question": question, "answer": format!("{MARK} {sum}") }))
    }

    fn new(options: &ChatOptions, setup: &Setup) -> Result<Self> {
        Ok(Self { encoder: Encoder::new(options, setup)? })
    }

    fn encoder(&self) -> Option<&Encoder> {
        Some(&self.encoder)
    }

    fn convert(&self, record: &Record, setup: &Setup, _: u64) -> Result<Outcome> {
        let (question, answer) = (record.text(&QUESTION)?, record.text(&ANSWER)?);
        let number = answer.rsplit(MARK).next().unwrap_or_default().trim().replace(',', "");
        let number = Some(number).filter(|number| number.parse().is_ok_and(f64::is_finite));
        let number = number.with_context(|| format!("its answer does not end in `{MARK} NUMBER`"))?;
        let example = Example::asking(question.into());
        prompt_row(&self.encoder, &self.encoder.shape(example)?, (Some(number), Map::new()), setup)
    }
}
