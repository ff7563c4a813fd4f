//! Demonstrations, with labels on what the assistant says.

use anyhow::Result;
use rlhf_format::{IGNORE, Kind, LabelledRow, Row};
use rlhf_source::{Record, Role};
use serde_json::json;

use super::{EMPTY_PROMPT, Kept, Outcome, Plan, Recipe, Setup, TOO_LONG, UNWANTED, sums};
use crate::encode::{ChatOptions, Encoded, Encoder};
use crate::layout::{self, Layout, Reading};
use crate::split::Rule;

pub struct Sft {
    encoder: Encoder,
}

impl Recipe for Sft {
    const NAME: &str = "sft";
    const COMMAND: &str = "sft";
    const KIND: Kind = Kind::Sft;
    const ROLES: &[Role] = layout::DEMONSTRATION_ROLES;

    type Options = ChatOptions;

    fn plan(options: &ChatOptions) -> Plan<'_> {
        Plan { chat: Some(options), ..Plan::new(Rule::Share) }
    }

    fn sample() -> String {
        sums(|question, sum| json!({ "prompt": question, "completion": format!(" It is {sum}.") }))
    }

    fn new(options: &ChatOptions, setup: &Setup) -> Result<Self> {
        Ok(Self { encoder: Encoder::new(options, setup)? })
    }

    fn encoder(&self) -> Option<&Encoder> {
        Some(&self.encoder)
    }

    fn convert(&self, record: &Record, setup: &Setup, highest_key: u64) -> Result<Outcome> {
        if let Some((layout, text)) = layout::document(record)? {
            if text.trim().is_empty() {
                return Ok(Outcome::Dropped("empty text"));
            }
            let key = setup.key(&text);
            if key > highest_key {
                return Ok(UNWANTED);
            }
            return Ok(self.label(self.encoder.document(&text, setup)?, layout, key, &[&text], setup));
        }
        let example = match layout::demonstration(record)? {
            Reading::Example(example) => example,
            Reading::Dropped(reason) => return Ok(Outcome::Dropped(reason)),
        };
        let (layout, shaped) = (example.layout, self.encoder.shape(example)?);
        if shaped.has_empty_answer(0) {
            return Ok(Outcome::Dropped(layout::NO_ANSWER));
        }
        if shaped.has_empty_prompt() {
            return Ok(Outcome::Dropped(EMPTY_PROMPT));
        }
        let key = shaped.key(setup);
        if key > highest_key {
            return Ok(UNWANTED);
        }
        Ok(self.label(self.encoder.answered(&shaped, 0, setup)?, layout, key, &shaped.texts(), setup))
    }
}

impl Sft {
    fn label(&self, encoded: Encoded, layout: Layout, key: u64, texts: &[&str], setup: &Setup) -> Outcome {
        let Encoded { ids: mut input_ids, learned, unknown, notes, .. } = encoded;
        let is_long = input_ids.len() > setup.max_length;
        match learned.first() {
            None => return Outcome::Dropped("every answer has a weight of 0"),
            _ if !unknown.is_empty() => return Outcome::Unknown(unknown),
            _ if is_long && !self.encoder.cuts => return Outcome::Dropped(TOO_LONG),
            // Nothing predicts a row's first token.
            Some(first) if first.start.max(1) >= setup.max_length => {
                return Outcome::Dropped("nothing to learn within --max-length");
            }
            _ => {}
        }
        let mut labels = vec![IGNORE; input_ids.len()];
        learned.into_iter().flatten().for_each(|at| labels[at] = input_ids[at].cast_signed());
        input_ids.truncate(setup.max_length);
        labels.truncate(setup.max_length);
        Outcome::Kept(Kept {
            shortened: is_long.then_some("--max-length"),
            notes: notes.into_iter().map(|note| (note, 1)).collect(),
            layout: Some(layout),
            ..setup.keep(Row::Labelled(LabelledRow { input_ids, labels }), key, texts)
        })
    }
}
