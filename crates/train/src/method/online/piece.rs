//! Some rollouts as one forest, and the clipped policy loss over their tokens.

use anyhow::Result;
use candle_core::{DType, Tensor};
use rlhf_models::Trunk;
use rlhf_ops::{Tape, Value};

use super::rollout::{Rollout, Token};
use crate::batch::{Answers, column, pieces_after};
use crate::job::Job;

pub struct Piece<'a> {
    pub rollouts: &'a [&'a Rollout],
    pub answers: Answers,
    /// The frozen layers' output.
    trunk: Option<Trunk>,
}

/// What learning from a batch has come to so far.
#[derive(Default)]
pub struct Learned {
    pub loss: f64,
    pub tokens: usize,
    /// Response tokens whose policy loss was the clipped one.
    pub clipped: f64,
    /// Of each response token's probability now to that when it was drawn: their sum and their number.
    pub ratios: (f64, usize),
}

impl<'a> Piece<'a> {
    /// Neighbours with one prompt share it.
    pub fn all(job: &Job, rollouts: &'a [&'a Rollout]) -> impl Iterator<Item = Result<Self>> + use<'a> {
        let is_kin = |a: &&Rollout, b: &&Rollout| a.prompt_ids == b.prompt_ids;
        let tokens = move |before: Option<&&Rollout>, rollout: &&Rollout| {
            let is_shared = before.is_some_and(|before| is_kin(before, rollout));
            rollout.response_ids.len() - 1 + if is_shared { 0 } else { rollout.prompt_ids.len() }
        };
        pieces_after(rollouts, job.budget.tokens(), tokens).map(move |rollouts| {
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
        })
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
        learned.ratios.0 += ratios.sum_all()?.to_scalar::<f64>()?;
        learned.ratios.1 += ratios.elem_count();
        let costs = self.column(|token| -token.advantage)?;
        let plain = (&ratios * &costs)?;
        let clipped = (ratios.clamp(1.0 - below, 1.0 + above)? * &costs)?;
        learned.clipped += clipped.gt(&plain)?.to_dtype(DType::F64)?.sum_all()?.to_scalar::<f64>()?;
        Ok((ratios, plain.maximum(&clipped)?))
    }
}
