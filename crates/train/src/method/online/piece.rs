//! Some rollouts as one forest, and the clipped policy loss over their tokens.

use anyhow::Result;
use candle_core::{DType, Tensor};
use rlhf_models::Trunk;
use rlhf_ops::{Tape, Value};

use super::rollout::{Rollout, Token};
use crate::batch::{Answers, Mean, column, pieces_after};
use crate::cluster;
use crate::job::Job;
use crate::method::Learned;

pub struct Piece<'a> {
    pub rollouts: &'a [&'a Rollout],
    pub answers: Answers,
    /// The frozen layers' output.
    trunk: Option<Trunk>,
}

/// Neighbours with one prompt share it.
fn is_kin(first: &&Rollout, second: &&Rollout) -> bool {
    first.prompt_ids == second.prompt_ids
}

fn tokens(before: Option<&&Rollout>, rollout: &&Rollout) -> usize {
    let is_shared = before.is_some_and(|before| is_kin(before, rollout));
    rollout.response_ids.len() - 1 + if is_shared { 0 } else { rollout.prompt_ids.len() }
}

/// This process's share. Kin stay together as far as that leaves the shares even.
pub fn own<'a>(rollouts: &[&'a Rollout]) -> Vec<&'a Rollout> {
    let most = (rollouts.len() / (4 * cluster::place().size)).max(1);
    let runs = Vec::from_iter(rollouts.chunk_by(is_kin).flat_map(|kin| kin.chunks(most)));
    let cost = |run: &&[&Rollout]| {
        run[0].prompt_ids.len() + run.iter().map(|own| own.response_ids.len()).sum::<usize>()
    };
    cluster::own(&runs, cost).concat()
}

/// In runs that fit the budget.
pub fn cut<'a>(job: &Job, rollouts: &'a [&'a Rollout]) -> impl Iterator<Item = &'a [&'a Rollout]> + use<'a> {
    pieces_after(rollouts, job.budget.tokens(), tokens)
}

impl<'a> Piece<'a> {
    pub fn new(rollouts: &'a [&'a Rollout]) -> Result<Self> {
        let (mut answers, mut trunks) = (Answers::default(), Vec::new());
        for group in rollouts.chunk_by(is_kin) {
            answers.push(
                &group[0].prompt_ids,
                &Vec::from_iter(group.iter().map(|rollout| &rollout.response_ids[..])),
            );
            let tail =
                |rollout: &&Rollout| Some(rollout.trunk.as_ref()?.tail(rollout.response_ids.len() - 1));
            trunks.extend(group[0].trunk.clone().into_iter().chain(group[1..].iter().filter_map(tail)));
        }
        Ok(Self { rollouts, answers, trunk: Trunk::concat(&trunks)? })
    }

    /// Those that each response token is drawn from.
    pub fn states(&self, job: &Job, tape: &mut Tape) -> Result<Value> {
        job.model.states(tape, &self.answers.forest, self.trunk.as_ref(), &self.answers.rows)
    }

    /// At the sampling temperature.
    pub fn log_probs(&self, job: &Job, tape: &mut Tape, states: &Value) -> Result<Value> {
        let vocabulary = job.model.vocabulary(job.settings.online.temperature as f32)?;
        vocabulary.log_probs(tape, states, &self.answers.targets)
    }

    /// One number for each response token.
    pub fn column(&self, field: impl Fn(&Token) -> f64) -> candle_core::Result<Tensor> {
        column(self.rollouts.iter().flat_map(|rollout| &rollout.tokens).map(field))
    }

    /// Each token's probability ratio and loss. A ratio earns nothing by moving further from 1 than `below` or `above`.
    pub fn policy_losses(
        &self,
        log_probs: &Tensor,
        (below, above): (f64, f64),
        learned: &mut Learned,
    ) -> candle_core::Result<(Tensor, Tensor)> {
        let ratios = (log_probs - self.column(|token| token.log_prob)?)?.exp()?;
        learned.ratio = Mean::of(ratios.flatten_all()?.to_vec1::<f64>()?);
        let costs = self.column(|token| -token.advantage)?;
        let plain = (&ratios * &costs)?;
        let clipped = (ratios.clamp(1.0 - below, 1.0 + above)? * &costs)?;
        learned.clipped = clipped.gt(&plain)?.to_dtype(DType::F64)?.sum_all()?.to_scalar::<f64>()?;
        Ok((ratios, plain.maximum(&clipped)?))
    }
}
