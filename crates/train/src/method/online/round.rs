//! One round's responses, and how far learning from them has come.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::rollout::Rollout;
use crate::batch::mean;
use crate::method::{Figures, figure_name};

#[derive(Default, Serialize, Deserialize)]
pub struct Round {
    /// From 1.
    pub number: usize,
    pub rollouts: Vec<Rollout>,
    /// The batches still to learn from, as places in `rollouts`.
    pub batches: VecDeque<Vec<usize>>,
    /// The rewards' own. JSON has no NaN.
    pub reward_figures: Vec<(String, Option<f64>)>,
    /// Whether there is a reference to measure it from.
    pub has_kl: bool,
    pub cut_inputs: usize,
    pub learned_tokens: usize,
    pub clipped_tokens: f64,
    pub declined_batches: usize,
    /// Not yet told.
    pub warnings: Vec<String>,
}

impl Round {
    fn mean(&self, of: impl Fn(&Rollout) -> f64) -> f64 {
        mean(self.rollouts.iter().map(of))
    }

    /// In the rollouts at `places` that are not masked.
    pub fn tokens_to_learn(&self, places: &[usize]) -> usize {
        let learned = places.iter().map(|&place| &self.rollouts[place]).filter(|rollout| rollout.is_learned);
        learned.map(|rollout| rollout.tokens.len()).sum()
    }

    /// Summed over each response.
    pub fn kl(&self) -> f64 {
        if self.has_kl {
            self.mean(|rollout| rollout.tokens.iter().map(|token| token.kl).sum())
        } else {
            f64::NAN
        }
    }

    pub fn response_length(&self) -> f64 {
        self.mean(|rollout| rollout.tokens.len() as f64)
    }

    pub fn headline(&self) -> Figures {
        vec![("reward", self.mean(|rollout| rollout.score)), ("kl", self.kl())]
    }

    pub fn figures(&self, kl_coef: f64) -> Figures {
        let tokens = self.rollouts.iter().flat_map(|rollout| &rollout.tokens);
        let details = [
            ("kl_coef", kl_coef),
            ("entropy", mean(tokens.map(|token| token.entropy))),
            ("clip_fraction", self.clipped_tokens / self.learned_tokens.max(1) as f64),
            ("response_length", self.response_length()),
            ("cut_off", self.mean(|rollout| f64::from(!rollout.finished))),
            ("reward_input_cut", self.cut_inputs as f64 / self.rollouts.len() as f64),
            ("skipped_batches", self.declined_batches as f64),
        ];
        let of_rewards =
            self.reward_figures.iter().map(|(name, value)| (figure_name(name), value.unwrap_or(f64::NAN)));
        [("round", self.number as f64)]
            .into_iter()
            .chain(self.headline())
            .chain(of_rewards)
            .chain(details)
            .collect()
    }
}
