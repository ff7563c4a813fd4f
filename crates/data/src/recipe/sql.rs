//! Questions about a table, with their SQL preferred to an empty answer.

use std::ops::RangeInclusive;

use anyhow::Result;
use rlhf_format::{Kind, PreferenceRow, Row};
use rlhf_source::{Record, Role};
use serde_json::json;

use super::{Outcome, Plan, Recipe, Setup, TOO_LONG, UNWANTED};
use crate::split::Rule;

const CONTEXT: Role = Role::new("context", &[]);
const QUESTION: Role = Role::new("question", &[]);
const ANSWER: Role = Role::new("answer", &[]);
const PROMPT_TOKENS: RangeInclusive<usize> = 25..=65;
const ANSWER_TOKENS: RangeInclusive<usize> = 10..=35;

pub struct Sql {
    eos: u32,
}

impl Recipe for Sql {
    const NAME: &str = "sql";
    const COMMAND: &str = "prepare sql";
    const KIND: Kind = Kind::Preference;
    const DATASET: Option<&str> = Some("b-mc2/sql-create-context");
    const ROLES: &[Role] = &[CONTEXT, QUESTION, ANSWER];

    type Options = ();

    fn plan((): &()) -> Plan<'_> {
        Plan::new(Rule::Seeded(200))
    }

    fn sample() -> String {
        const TABLES: [&str; 8] = ["teams", "shops", "farms", "ships", "clubs", "mines", "parks", "banks"];
        const COLUMNS: [&str; 8] = ["name", "year", "size", "rank", "cost", "age", "area", "code"];
        let mut lines = String::new();
        for table in TABLES {
            for (wanted, known) in COLUMNS.into_iter().flat_map(|wanted| COLUMNS.map(|known| (wanted, known)))
            {
                let number = 10 + lines.len() % 89;
                let row = json!({
                    "context": format!("CREATE TABLE {table} ({wanted} VARCHAR, {known} INTEGER)"),
                    "question": format!("Which {wanted} has {known} {number}?"),
                    "answer": format!("SELECT {wanted} FROM {table} WHERE {known} = \"{number}\""),
                });
                lines.extend((wanted != known).then(|| format!("{row}\n")));
            }
        }
        lines
    }

    fn new((): &(), setup: &Setup) -> Result<Self> {
        Ok(Self { eos: setup.eos()? })
    }

    fn convert(&self, record: &Record, setup: &Setup, highest_key: u64) -> Result<Outcome> {
        let (context, question, answer) =
            (&*record.text(&CONTEXT)?, &*record.text(&QUESTION)?, &*record.text(&ANSWER)?);
        let prompt = ["context:", context, " question:", question, " answer:"].concat();
        let key = setup.key(&prompt);
        if key > highest_key {
            return Ok(UNWANTED);
        }
        let prompt_ids = setup.tokenizer.encode(&prompt)?;
        if !PROMPT_TOKENS.contains(&prompt_ids.len()) {
            return Ok(Outcome::Dropped("prompt outside 25 to 65 tokens"));
        }
        let mut chosen_ids = setup.tokenizer.encode(answer)?;
        chosen_ids.pop_if(|id| *id == self.eos);
        if !ANSWER_TOKENS.contains(&chosen_ids.len()) {
            return Ok(Outcome::Dropped("answer outside 10 to 35 tokens"));
        }
        let unknown = setup.tokenizer.unknown_characters(answer, &chosen_ids)?;
        if !unknown.is_empty() {
            return Ok(Outcome::Unknown(unknown));
        }
        chosen_ids.push(self.eos);
        let row = Row::Preference(PreferenceRow { prompt_ids, chosen_ids, rejected_ids: vec![self.eos] });
        if row.length() > setup.max_length {
            return Ok(Outcome::Dropped(TOO_LONG));
        }
        Ok(Outcome::Kept(setup.keep(row, key, &[context, question, answer])))
    }
}
