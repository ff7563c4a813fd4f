//! Prompts for a model to answer, with what a reward needs to know.

use anyhow::{Result, ensure};
use clap::Args;
use rlhf_format::{Kind, PromptRow, Row, UsageError};
use rlhf_source::{Field, Record, Role};
use rlhf_text::{Message, Speaker};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::{EMPTY_PROMPT, Kept, Outcome, Plan, Recipe, Setup, TOO_LONG, UNWANTED, sums};
use crate::encode::{ChatOptions, Encoded, Encoder};
use crate::layout::{self, Reading};
use crate::shaped::Shaped;
use crate::split::Rule;

/// Columns that a reader gives a meaning of its own.
const RESERVED: [&str; 8] = [
    "prompt",
    "prompt_ids",
    "target",
    "messages",
    "attention_mask",
    "input_ids",
    "chosen_ids",
    "rejected_ids",
];

#[derive(Args, Serialize)]
pub struct PromptsOptions {
    /// Columns to carry through to a reward; repeatable, or with commas between
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    keep: Vec<String>,
    #[command(flatten)]
    #[serde(flatten)]
    chat: ChatOptions,
}

pub struct Prompts {
    encoder: Encoder,
    keep: Vec<String>,
}

impl Recipe for Prompts {
    const NAME: &str = "prompts";
    const COMMAND: &str = "prompts";
    const KIND: Kind = Kind::Prompts;
    const ROLES: &[Role] = layout::PROMPT_ROLES;

    type Options = PromptsOptions;

    fn plan(options: &PromptsOptions) -> Plan<'_> {
        Plan { keep: &options.keep, chat: Some(&options.chat), ..Plan::new(Rule::Share) }
    }

    fn sample() -> String {
        sums(|question, sum| json!({ "prompt": question, "target": sum }))
    }

    fn new(options: &PromptsOptions, setup: &Setup) -> Result<Self> {
        for name in &options.keep {
            ensure!(
                !RESERVED.contains(&name.as_str()),
                UsageError(format!("--keep {name}: a prepared file has its own use for that name"))
            );
        }
        Ok(Self { encoder: Encoder::new(&options.chat, setup)?, keep: options.keep.clone() })
    }

    fn encoder(&self) -> Option<&Encoder> {
        Some(&self.encoder)
    }

    fn convert(&self, record: &Record, setup: &Setup, highest_key: u64) -> Result<Outcome> {
        let example = match layout::prompt(record)? {
            Reading::Example(example) => example,
            Reading::Dropped(reason) => return Ok(Outcome::Dropped(reason)),
        };
        let target = record.find(&layout::TARGET)?.filter(|field| !field.value.is_blank());
        let target = target.map(|field| field.text().map(String::from)).transpose()?;
        let kept =
            |name: &String| Ok((name.clone(), record.column(name)?.map_or(Ok(Value::Null), Field::to_json)?));
        let (layout, others) = (example.layout, self.keep.iter().map(kept).collect::<Result<_>>()?);
        let shaped = self.encoder.shape(example)?;
        if shaped.key(setup) > highest_key {
            return Ok(UNWANTED);
        }
        let mut outcome = prompt_row(&self.encoder, &shaped, (target, others), setup)?;
        if let Outcome::Kept(kept) = &mut outcome {
            kept.layout = Some(layout);
        }
        Ok(outcome)
    }

    fn training_flags(has_targets: bool) -> &'static str {
        if has_targets { " --reward match" } else { " --reward command --reward-command YOUR_PROGRAM" }
    }
}

/// The prompt with its target and other columns.
pub fn prompt_row(
    encoder: &Encoder,
    shaped: &Shaped,
    (target, kept): (Option<String>, Map<String, Value>),
    setup: &Setup,
) -> Result<Outcome> {
    if shaped.has_empty_prompt() {
        return Ok(Outcome::Dropped(EMPTY_PROMPT));
    }
    let Encoded { ids: mut prompt_ids, notes, .. } = encoder.prompt(shaped, setup)?;
    let excess = prompt_ids.len().saturating_sub(setup.max_length);
    let start = usize::from(prompt_ids.first().copied() == setup.tokenizer.special().bos);
    if excess > 0 && (!encoder.cuts || start >= setup.max_length) {
        return Ok(Outcome::Dropped(TOO_LONG));
    }
    prompt_ids.drain(start.min(prompt_ids.len())..(start + excess).min(prompt_ids.len()));

    let mut other_columns = Map::new();
    let prompt = match shaped {
        Shaped::Plain { prompt, .. } => prompt.clone(),
        Shaped::Chat { prompt, tools, .. } => {
            other_columns.insert("messages".into(), prompt.iter().map(Message::to_json).collect());
            other_columns.extend(tools.clone().map(|tools| ("tools".into(), tools)));
            let question = prompt.iter().rfind(|message| message.speaker == Speaker::User);
            question.map(|message| message.content.clone()).unwrap_or_default()
        }
    };
    other_columns.extend(kept);
    let row = Row::Prompt(PromptRow { prompt: Some(prompt), prompt_ids, target, other_columns });
    Ok(Outcome::Kept(Kept {
        shortened: (excess > 0).then_some("--max-length"),
        notes: notes.into_iter().map(|note| (note, 1)).collect(),
        ..setup.keep(row, shaped.key(setup), &shaped.texts())
    }))
}
