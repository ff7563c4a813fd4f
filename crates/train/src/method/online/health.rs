//! Says plainly when a run is going wrong, once for each way.

use std::collections::{BTreeSet, HashMap};

use serde::{Deserialize, Serialize};

use crate::batch::mean;
use crate::job::Job;
use crate::reward::Exchange;

/// By then the starting model finds each token, on average, over seven times less likely.
const MOST_KL_PER_TOKEN: f64 = 2.0;
const MOST_TIMES_TARGET: f64 = 5.0;
/// Fewer responses than this may agree by chance.
const FEWEST_RESPONSES: usize = 8;
const FEWEST_EQUAL_SCORES: usize = 32;
const COLLAPSED_SHARE: f64 = 0.9;

#[derive(Default, Serialize, Deserialize)]
pub struct Health {
    told: BTreeSet<String>,
    /// The last score, and how many in a row have been that.
    streak: (f64, usize),
}

impl Health {
    /// The new warnings about a round. `kl` and `length` are a response's, on average.
    pub fn check(
        &mut self,
        job: &Job,
        responses: &[Exchange],
        scores: &[f64],
        (kl, length): (f64, f64),
    ) -> Vec<String> {
        for &score in scores {
            self.streak = (score, if score == self.streak.0 { self.streak.1 + 1 } else { 1 });
        }
        let settings = &job.settings.online;
        let mut counts = HashMap::<&str, f64>::new();
        responses.iter().for_each(|exchange| {
            *counts.entry(exchange.response.trim()).or_default() += 1.0 / responses.len() as f64
        });
        let commonest = counts
            .into_iter()
            .find(|&(_, share)| share >= COLLAPSED_SHARE && responses.len() >= FEWEST_RESPONSES);
        let cut_off = mean(responses.iter().map(|exchange| !exchange.finished));
        // A film review goes on for longer than any run lets it.
        let is_open_ended = settings.ignore_eos
            || job.data.file.manifest().is_some_and(|manifest| manifest.recipe.name == "imdb");
        let is_far = kl > MOST_KL_PER_TOKEN * length
            || settings.kl_target > 0.0 && kl > MOST_TIMES_TARGET * settings.kl_target;
        let (score, equal) = self.streak;
        let warnings = [
            ("kl", is_far.then(|| format!("the KL is running away: {kl:.1} in a response of {length:.0} tokens; raise --kl-coef or lower --lr"))),
            (
                "flat",
                (equal >= FEWEST_EQUAL_SCORES.max(scores.len()))
                    .then(|| format!("the reward never varies: the last {equal} responses all scored {score}, so it teaches nothing; check the reward on samples.jsonl")),
            ),
            (
                "cut",
                (cut_off > 0.5 && !is_open_ended && responses.len() >= FEWEST_RESPONSES)
                    .then(|| format!("most responses are cut off ({:.0}%); raise --new-tokens, or use --truncated penalize", 100.0 * cut_off)),
            ),
            ("empty", commonest.filter(|(text, _)| text.is_empty()).map(|_| "the responses have collapsed to nothing; check what the reward gives an empty one".into())),
            (
                "same",
                commonest.filter(|(text, _)| !text.is_empty()).map(|(text, _)| {
                    format!("the responses have collapsed to one text, \"{}\"; raise --kl-coef or lower --lr", crate::progress::shortened(text))
                }),
            ),
        ];
        warnings
            .into_iter()
            .filter_map(|(kind, warning)| warning.filter(|_| self.told.insert(kind.into())))
            .collect()
    }
}
