//! A prompt with a chosen and a rejected answer.

use anyhow::Result;
use clap::Args;
use rlhf_format::{Kind, PreferenceRow, Row};
use rlhf_source::{Record, Role};
use serde::Serialize;
use serde_json::json;

use super::{EMPTY_PROMPT, Kept, Outcome, Plan, Recipe, Setup, TOO_LONG, UNWANTED, sums};
use crate::encode::{ChatOptions, Encoder};
use crate::layout::{self, Reading, Votes};
use crate::shaped::Shaped;
use crate::split::Rule;

#[derive(Args, Serialize)]
pub struct PreferenceOptions {
    /// The votes that stand for the first of two responses, the second, and a tie [default: as the columns are named]
    #[arg(long, value_name = "FIRST,SECOND[,TIE]", value_delimiter = ',', allow_hyphen_values = true)]
    votes: Vec<String>,
    #[command(flatten)]
    #[serde(flatten)]
    chat: ChatOptions,
}

pub struct Preference {
    encoder: Encoder,
    votes: Votes,
}

impl Recipe for Preference {
    const NAME: &str = "preference";
    const COMMAND: &str = "preference";
    const KIND: Kind = Kind::Preference;
    const ROLES: &[Role] = layout::PAIR_ROLES;

    type Options = PreferenceOptions;

    fn plan(options: &PreferenceOptions) -> Plan<'_> {
        Plan { chat: Some(&options.chat), ..Plan::new(Rule::Share) }
    }

    fn sample() -> String {
        sums(
            |question, sum| json!({ "prompt": question, "chosen": format!(" It is {sum}."), "rejected": " I would rather not say." }),
        )
    }

    fn new(options: &PreferenceOptions, setup: &Setup) -> Result<Self> {
        Ok(Self { encoder: Encoder::new(&options.chat, setup)?, votes: Votes::new(&options.votes)? })
    }

    fn encoder(&self) -> Option<&Encoder> {
        Some(&self.encoder)
    }

    fn convert(&self, record: &Record, setup: &Setup, highest_key: u64) -> Result<Outcome> {
        let example = match layout::pair(record, &self.votes)? {
            Reading::Example(example) => example,
            Reading::Dropped(reason) => return Ok(Outcome::Dropped(reason)),
        };
        let (layout, shaped) = (example.layout, self.encoder.shape(example)?);
        if shaped.has_empty_prompt() {
            return Ok(Outcome::Dropped(EMPTY_PROMPT));
        }
        if shaped.has_empty_answer(0) {
            return Ok(Outcome::Dropped("empty chosen answer"));
        }
        let key = shaped.key(setup);
        if key > highest_key {
            return Ok(UNWANTED);
        }
        let (mut chosen, mut rejected) =
            (self.encoder.answered(&shaped, 0, setup)?, self.encoder.answered(&shaped, 1, setup)?);
        if !chosen.unknown.is_empty() || !rejected.unknown.is_empty() {
            return Ok(Outcome::Unknown(&chosen.unknown | &rejected.unknown));
        }
        // A token that merges across the seam in one of them belongs to the answer in both.
        let shared = chosen.ids.iter().zip(&rejected.ids).take_while(|(a, b)| a == b).count();
        let prompt_length = shared.min(chosen.prompt_length).min(rejected.prompt_length);
        let is_long = chosen.ids.len().max(rejected.ids.len()) > setup.max_length;
        let reason = match () {
            () if chosen.ids == rejected.ids => Some("equal answers"),
            () if prompt_length == 0 => Some(EMPTY_PROMPT),
            () if is_long && !self.encoder.cuts => Some(TOO_LONG),
            () if prompt_length >= setup.max_length => Some("no room for an answer within --max-length"),
            () if shared >= setup.max_length => Some("equal answers within --max-length"),
            () => None,
        };
        if let Some(reason) = reason {
            return Ok(Outcome::Dropped(reason));
        }
        let [chosen_ids, rejected_ids] = [&mut chosen.ids, &mut rejected.ids].map(|ids| {
            ids.truncate(setup.max_length);
            ids.split_off(prompt_length)
        });
        let mut notes = [chosen.notes, rejected.notes].concat();
        if matches!(&shaped, Shaped::Chat { answers, .. } if answers.iter().any(|turns| turns.len() > 1)) {
            notes.push("pairs differ for more than one turn, and all those turns count as the answer");
        }
        notes.extend(shaped.has_empty_answer(1).then_some("pairs have an empty rejected answer"));
        notes.sort_unstable();
        notes.dedup();
        let row = Row::Preference(PreferenceRow { prompt_ids: chosen.ids, chosen_ids, rejected_ids });
        Ok(Outcome::Kept(Kept {
            shortened: is_long.then_some("--max-length"),
            notes: notes.into_iter().map(|note| (note, 1)).collect(),
            layout: Some(layout),
            ..setup.keep(row, key, &shaped.texts())
        }))
    }

    fn end_input(&self) -> Result<()> {
        self.votes.end_input()
    }
}
