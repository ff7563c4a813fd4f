//! The first few tokens or words of film reviews, as prompts.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use clap::Args;
use rlhf_format::{Kind, PromptRow, Row, UsageError};
use rlhf_source::{Record, Role};
use serde::Serialize;
use serde_json::json;

use super::{Kept, Outcome, Plan, Recipe, Setup};
use crate::numpy_random::NumpyRandom;
use crate::split::Rule;

const TEXT: Role = Role::new("text", &[]);
const FEWEST_CHARACTERS: usize = 201;
const FEWEST_TOKENS: u32 = 2;
const MOST_TOKENS: u32 = 7;
const CONTROLS: [&str; 2] = ["0", "1"];

#[derive(Args, Serialize)]
pub struct ImdbOptions {
    /// Take the first N words of every review, of the train and test splits
    #[arg(long, value_name = "N", conflicts_with = "tokens")]
    words: Option<NonZeroUsize>,
    /// Take the first N tokens of every review that has as many, of the train and test splits
    #[arg(long, value_name = "N")]
    tokens: Option<NonZeroUsize>,
    /// Start each prompt with a seeded choice of the token 0 or 1, which is also its target
    #[arg(long)]
    control: bool,
}

/// How much of a review is its prompt.
#[derive(Clone, Copy, PartialEq)]
enum Opening {
    Drawn,
    Words(usize),
    Tokens(usize),
}

impl ImdbOptions {
    fn opening(&self) -> Opening {
        match (self.words, self.tokens) {
            (Some(count), _) => Opening::Words(count.get()),
            (None, Some(count)) => Opening::Tokens(count.get()),
            (None, None) => Opening::Drawn,
        }
    }
}

pub struct Imdb {
    opening: Opening,
    /// The ids of [`CONTROLS`].
    controls: Option<[u32; 2]>,
    /// Ends each prompt of an encoder-decoder model.
    end: Option<u32>,
    /// The tokens that those two leave for the review.
    room: usize,
}

impl Recipe for Imdb {
    const NAME: &str = "imdb";
    const COMMAND: &str = "prepare imdb";
    const KIND: Kind = Kind::Prompts;
    const DATASET: Option<&str> = Some("stanfordnlp/imdb");
    const ROLES: &[Role] = &[TEXT];
    const IS_SEQUENTIAL: bool = true;

    type Options = ImdbOptions;

    fn plan(options: &ImdbOptions) -> Plan<'_> {
        let both = |held_out| Plan { splits: &["train", "test"], ..Plan::new(held_out) };
        match options.opening() {
            Opening::Drawn => Plan::new(Rule::TestSplit(100)),
            Opening::Words(_) => both(Rule::Last(64)),
            Opening::Tokens(_) => both(Rule::Last(100)),
        }
    }

    fn sample() -> String {
        // Only a review's opening becomes a prompt, so one ending serves them all.
        const ENDING: &str = "It runs for about two hours, has a handful of main characters, and moves between \
            a few locations. Viewers differ on the pacing, the music and the last act, so see it and make up \
            your own mind.";
        let openings = include_str!("../../samples/review-openings.txt").lines();
        openings.map(|opening| format!("{}\n", json!({ "text": format!("{opening} {ENDING}") }))).collect()
    }

    fn new(options: &ImdbOptions, setup: &Setup) -> Result<Self> {
        let end = setup.tokenizer.is_for_encoder_decoder().then(|| setup.eos()).transpose()?;
        let controls = match options.control {
            true => Some([control_id(CONTROLS[0], setup)?, control_id(CONTROLS[1], setup)?]),
            false => None,
        };
        let room = setup.max_length.saturating_sub(usize::from(end.is_some()) + usize::from(options.control));
        let beside = if options.control { "control token" } else { "end token" };
        ensure!(
            room > 0,
            UsageError(format!("--max-length leaves no room for a prompt beside its {beside}"))
        );
        Ok(Self { opening: options.opening(), controls, end, room })
    }

    fn convert(&self, record: &Record, setup: &Setup, _: u64) -> Result<Outcome> {
        let (text, tokenizer) = (&record.text(&TEXT)?, &setup.tokenizer);
        let (prompt, prompt_ids) = match self.opening {
            Opening::Drawn if text.chars().nth(FEWEST_CHARACTERS - 1).is_none() => {
                return Ok(Outcome::Dropped("review of 200 characters or fewer"));
            }
            Opening::Drawn => (None, tokenizer.first_tokens(text, MOST_TOKENS as usize)?),
            Opening::Words(count) => {
                let words = Vec::from_iter(text.split_whitespace().take(count)).join(" ");
                if words.is_empty() {
                    return Ok(Outcome::Dropped("review with no word"));
                }
                let ids = tokenizer.encode_with_special_tokens(&words)?;
                (Some(words), ids)
            }
            Opening::Tokens(count) => match tokenizer.first_plain_tokens(text, count)? {
                ids if ids.len() < count => return Ok(Outcome::Dropped("review shorter than --tokens")),
                ids => (None, ids),
            },
        };
        if prompt_ids.is_empty() {
            return Ok(Outcome::Dropped("review with no token"));
        }
        Ok(Outcome::Kept(setup.keep(
            Row::Prompt(PromptRow { prompt, prompt_ids, ..PromptRow::default() }),
            0,
            &[text],
        )))
    }

    fn finisher(&self, setup: &Setup) -> impl FnMut(&mut Kept) -> Result<()> {
        let mut lengths = NumpyRandom::new(setup.seed);
        // With one seed for both, a prompt's length would give its control token away.
        let mut choices = NumpyRandom::new(setup.seed.wrapping_add(1));
        move |kept| {
            let Row::Prompt(PromptRow { prompt, prompt_ids: ids, target, .. }) = &mut kept.row else {
                return Ok(());
            };
            if self.opening == Opening::Drawn {
                ids.truncate((FEWEST_TOKENS + lengths.below(MOST_TOKENS - FEWEST_TOKENS + 1)) as usize);
            }
            ids.pop_if(|id| Some(*id) == self.end);
            kept.shortened = (ids.len() > self.room).then_some("--max-length");
            ids.truncate(self.room);
            ids.extend(self.end.filter(|end| ids.last() != Some(end)));
            let whole = prompt.take().filter(|_| kept.shortened.is_none());
            let text = prompt.insert(whole.map_or_else(|| setup.tokenizer.decode(ids), Ok)?);
            if let Some(controls) = self.controls {
                let choice = choices.below(2) as usize;
                ids.insert(0, controls[choice]);
                text.insert_str(0, target.insert(CONTROLS[choice].into()));
            }
            kept.key = setup.key(text);
            Ok(())
        }
    }
}

fn control_id(text: &str, setup: &Setup) -> Result<u32> {
    let ids = setup.tokenizer.encode(text)?;
    let fault = match ids[..] {
        [id] if Some(id) != setup.tokenizer.special().unk => return Ok(id),
        [_] => "the unknown token".into(),
        _ => format!("{} tokens", ids.len()),
    };
    let cause = format!("--control needs `{text}` to be one token, and this tokenizer makes it {fault}");
    Err(UsageError(format!("{cause}; choose another --model")).into())
}
