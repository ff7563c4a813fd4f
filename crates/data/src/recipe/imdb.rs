//! The first few tokens of film reviews, as prompts.

use anyhow::{Result, ensure};
use rlhf_format::{Kind, PromptRow, Row, UsageError};
use rlhf_source::Record;
use serde_json::json;

use super::{Kept, Outcome, Recipe, Setup};
use crate::numpy_random::NumpyRandom;
use crate::split::Rule;

const FEWEST_CHARACTERS: usize = 201;
const FEWEST_TOKENS: u32 = 2;
const MOST_TOKENS: u32 = 7;

pub struct Imdb {
    /// Ends each prompt of an encoder-decoder model.
    end: Option<u32>,
}

impl Recipe for Imdb {
    const NAME: &str = "imdb";
    const COMMAND: &str = "prepare imdb";
    const KIND: Kind = Kind::Prompts;
    const DATASET: &str = "stanfordnlp/imdb";
    const ROLES: &[&str] = &["text"];
    const HELD_OUT: Rule = Rule::TestSplit(100);

    type Options = ();

    fn sample() -> String {
        // Only a review's opening becomes a prompt, so one ending serves them all.
        const ENDING: &str = "It runs for about two hours, has a handful of main characters, and moves between \
            a few locations. Viewers differ on the pacing, the music and the last act, so see it and make up \
            your own mind.";
        let openings = include_str!("../../samples/review-openings.txt").lines();
        openings.map(|opening| format!("{}\n", json!({ "text": format!("{opening} {ENDING}") }))).collect()
    }

    fn new((): (), setup: &Setup) -> Result<Self> {
        let end = setup.tokenizer.is_for_encoder_decoder().then(|| setup.eos()).transpose()?;
        ensure!(
            setup.max_length > usize::from(end.is_some()),
            UsageError("--max-length leaves no room for a prompt beside its end token".into())
        );
        Ok(Self { end })
    }

    fn convert(&self, record: &Record, setup: &Setup) -> Result<Outcome> {
        let text = record.text(0)?;
        if text.chars().nth(FEWEST_CHARACTERS - 1).is_none() {
            return Ok(Outcome::Dropped("review of 200 characters or fewer"));
        }
        let prompt_ids = setup.tokenizer.first_tokens(text, MOST_TOKENS as usize)?;
        if prompt_ids.is_empty() {
            return Ok(Outcome::Dropped("review with no token"));
        }
        Ok(Outcome::Kept(Kept::whole(Row::Prompt(PromptRow { prompt: None, prompt_ids, target: None }), 0)))
    }

    fn finisher(&self, setup: &Setup) -> impl FnMut(&mut Kept) -> Result<()> {
        let mut random = NumpyRandom::new(setup.seed);
        let room = setup.max_length - usize::from(self.end.is_some());
        move |kept| {
            let Row::Prompt(PromptRow { prompt, prompt_ids: ids, .. }) = &mut kept.row else { return Ok(()) };
            ids.truncate((FEWEST_TOKENS + random.below(MOST_TOKENS - FEWEST_TOKENS + 1)) as usize);
            kept.shortened = (ids.len() > room).then_some("--max-length");
            ids.truncate(room);
            ids.extend(self.end.filter(|end| ids.last() != Some(end)));
            kept.key = setup.key(prompt.insert(setup.tokenizer.decode(ids)?));
            Ok(())
        }
    }
}
