//! What the methods share that learn from the model's own responses. A round samples responses and scores
//! them; then each step learns from one batch of them, for one or more passes.

mod evaluation;
mod health;
mod outline;
mod piece;
mod rollout;
mod round;
mod settings;

use std::collections::VecDeque;

use anyhow::Result;
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_pcg::Pcg64;
use rlhf_format::PromptRow;
use rlhf_models::{Response, Stored, Task, Trunk};
use rlhf_ops::{Gradients, Tape, Weights};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use self::health::Health;
pub use self::outline::DEFAULT_NEW_TOKENS;
pub use self::piece::Piece;
pub use self::rollout::{Rollout, Token};
use self::round::Round;
pub use self::settings::OnlineSettings;
use super::{Evaluation, Kept, Learned, Method, Outline, Step, Turn};
use crate::batch::learn_in_pieces;
use crate::data::Stream;
use crate::job::Job;
use crate::reward::{Exchange, Placed, Sum, SumPlan};
use crate::settings::Settings;

/// Where the methods differ.
pub trait Learner {
    /// What it carries from round to round.
    type Memory: Default + Serialize + DeserializeOwned;

    fn task(settings: &Settings) -> Task;

    fn check(_settings: &Settings) -> Result<()> {
        Ok(())
    }

    fn needs_reference(settings: &Settings) -> bool;

    /// Fills in what the policy and the reference say of the first `tokens`, which are the piece's.
    fn measure(
        job: &Job,
        models: (&Weights, &Weights),
        drawn: (&Piece, &[Response]),
        tokens: &mut [Token],
    ) -> Result<()>;

    /// Fills in the advantages of a round's scored rollouts.
    fn estimate(settings: &Settings, kl_coef: f64, memory: &mut Self::Memory, rollouts: &mut [Rollout]);

    /// A rollout without one is not computed.
    fn has_gradient(_rollout: &Rollout, _kl_coef: f64) -> bool {
        true
    }

    /// Adds a piece's gradient into `gradients`, and gives its part of the batch's loss.
    fn learn(
        job: &Job,
        tape: Tape,
        piece: (&Piece, Batch),
        learned: &mut Learned,
        gradients: &mut Gradients,
    ) -> Result<f64>;
}

/// What a piece's loss needs to know of its whole batch.
#[derive(Clone, Copy)]
pub struct Batch {
    /// With those that are masked.
    pub responses: usize,
    pub learned_tokens: usize,
    pub kl_coef: f64,
}

pub struct Online<L: Learner> {
    /// Opened by the first round, wherever a resumed run stands.
    prompts: Option<Stream>,
    held_out: Vec<PromptRow>,
    reference: Option<Weights>,
    reward: Sum,
    state: State<L::Memory>,
}

/// All that changes from step to step, the weights aside.
#[derive(Default, Serialize, Deserialize)]
struct State<Memory> {
    kl_coef: f64,
    memory: Memory,
    health: Health,
    round: Round,
}

impl<L: Learner> Online<L> {
    fn begin_round(&mut self, Turn { job, weights, logs, .. }: Turn) -> Result<()> {
        let (settings, state) = (&job.settings.online, &mut self.state);
        let (number, prompts) = (state.round.number + 1, settings.rollouts / settings.group_size);
        let rows =
            self.prompts.get_or_insert_with(|| job.data.stream((number - 1) * prompts)).take(prompts)?;
        let measured_from = self.reference.as_ref().filter(|_| L::needs_reference(&job.settings));
        let mut rollouts = rollout::collect::<L>(job, (weights, measured_from), &rows, number)?;
        let drawn = rollouts.iter().map(|rollout| (&rollout.response_ids[..], rollout.finished));
        let exchanges = Exchange::all(job, (&rows, settings.group_size), drawn)?;
        let scores = self.reward.score(job, self.reference.as_ref().unwrap_or(weights), &exchanges)?;
        rollouts.iter_mut().zip(&scores.values).for_each(|(rollout, &score)| rollout.score = score);
        for &Placed { response, token, amount } in &scores.placed {
            rollouts[response].placed.push((token, amount));
        }
        L::estimate(&job.settings, state.kl_coef, &mut state.memory, &mut rollouts);
        if let Some(logs) = logs.filter(|_| settings.save_rollouts) {
            logs.add_rollouts(rollouts.iter().map(Rollout::line))?;
        }

        // A group stays together, so that its prompt is computed once.
        let mut groups: Vec<usize> = (0..prompts).collect();
        let mut random = Pcg64::seed_from_u64(job.seed("batches", number));
        let mut batches = VecDeque::new();
        for _ in 0..settings.ppo_epochs {
            if !job.settings.run.no_shuffle {
                groups.shuffle(&mut random);
            }
            let order = Vec::from_iter(
                groups.iter().flat_map(|group| (group * settings.group_size..).take(settings.group_size)),
            );
            batches.extend(order.chunks(job.settings.optimizer.batch_size).map(Vec::from));
        }
        let reward_figures =
            scores.figures().map(|(name, value)| (name.into(), value.is_finite().then_some(value))).collect();
        let round = Round {
            number,
            rollouts,
            batches,
            reward_figures,
            has_kl: measured_from.is_some(),
            cut_inputs: scores.cut_inputs.len(),
            ..Round::default()
        };
        let warnings =
            state.health.check(job, &exchanges, &scores.values, (round.kl(), round.response_length()));
        state.round = Round { warnings, ..round };
        Ok(())
    }

    /// Adapts the KL coefficient for the next round, and lets go of this one's responses.
    fn end_round(&mut self, settings: &OnlineSettings) {
        let State { kl_coef, round, .. } = &mut self.state;
        if settings.kl_target > 0.0 {
            let excess = (round.kl() / settings.kl_target - 1.0).clamp(-0.2, 0.2);
            *kl_coef *= 1.0 + excess * settings.rollouts as f64 / settings.kl_horizon as f64;
        }
        *round = Round { number: round.number, ..Round::default() };
    }
}

impl<L: Learner> Method for Online<L> {
    /// Places in the round's rollouts.
    type Batch = Vec<usize>;
    type Plan = SumPlan;

    fn task(settings: &Settings) -> Task {
        L::task(settings)
    }

    fn plan(job: &mut Job) -> Result<(Outline, SumPlan)> {
        job.settings.online.check()?;
        L::check(&job.settings)?;
        let reward = SumPlan::new(job)?;
        let has_reference = L::needs_reference(&job.settings) || reward.reads_reference();
        Ok((outline::outline(job, &reward, has_reference)?, reward))
    }

    fn start(job: &Job, reward: SumPlan, weights: &Weights) -> Result<Self> {
        let has_reference = L::needs_reference(&job.settings) || reward.reads_reference();
        Ok(Self {
            prompts: None,
            held_out: job.data.held_out_rows()?,
            reference: has_reference.then(|| weights.snapshot()).transpose()?,
            reward: reward.start(job.device)?,
            state: State { kl_coef: job.settings.online.kl_coef, ..State::default() },
        })
    }

    fn other_models(&self) -> Result<Vec<String>> {
        self.reward.fingerprints()
    }

    fn state(&self) -> Result<Kept> {
        let trunks = self
            .state
            .round
            .rollouts
            .iter()
            .enumerate()
            .filter_map(|(place, rollout)| Some((place, rollout.trunk.as_ref()?)));
        Ok((
            to_raw_value(&self.state)?,
            trunks.flat_map(|(place, trunk)| trunk.named(&format!("trunk:{place}"))).collect(),
        ))
    }

    fn restore(&mut self, job: &Job, state: &RawValue, arrays: &Stored) -> Result<()> {
        self.state = serde_json::from_str(state.get())?;
        for (place, rollout) in self.state.round.rollouts.iter_mut().enumerate() {
            rollout.trunk = Trunk::read(arrays, &format!("trunk:{place}"), job.device)?;
        }
        Ok(())
    }

    fn next_batch(&mut self, turn: Turn) -> Result<Self::Batch> {
        if self.state.round.batches.is_empty() {
            self.begin_round(turn)?;
        }
        Ok(self.state.round.batches[0].clone())
    }

    fn learn(&self, turn: Turn, places: &Self::Batch, gradients: &mut Gradients) -> Result<Learned> {
        let (job, State { kl_coef, round, .. }) = (turn.job, &self.state);
        let batch = Batch {
            responses: places.len(),
            learned_tokens: round.tokens_to_learn(places),
            kl_coef: *kl_coef,
        };
        let all = places.iter().map(|&place| &round.rollouts[place]);
        let rollouts: Vec<_> =
            all.filter(|rollout| rollout.is_learned && L::has_gradient(rollout, *kl_coef)).collect();
        learn_in_pieces(piece::cut(job, &piece::own(&rollouts)), gradients, |rollouts, gradients| {
            let (piece, mut learned) = (Piece::new(rollouts)?, Learned::default());
            let loss = L::learn(job, job.tape(turn.weights), (&piece, batch), &mut learned, gradients)?;
            Ok(Learned { loss, tokens: piece.answers.forest.len(), ..learned })
        })
    }

    fn conclude(&mut self, turn: Turn, places: &Self::Batch, learned: Learned) -> Step {
        let State { kl_coef, round, .. } = &mut self.state;
        let (learned_tokens, max_ratio) = (round.tokens_to_learn(places), turn.job.settings.online.max_ratio);
        round.learned_tokens += learned_tokens;
        round.clipped_tokens += learned.clipped;
        let is_declined = max_ratio > 0.0 && learned.ratio.value() > max_ratio;
        round.declined_batches += usize::from(is_declined);
        round.batches.pop_front();
        let (headline, warnings, has_ended) =
            (round.headline(), std::mem::take(&mut round.warnings), round.batches.is_empty());
        let round = (has_ended || turn.is_last).then(|| round.figures(*kl_coef));
        if has_ended {
            self.end_round(&turn.job.settings.online);
        }
        let is_declined = is_declined || learned_tokens == 0;
        Step { is_declined, headline, round, warnings }
    }

    fn evaluate(&mut self, job: &Job, weights: &Weights) -> Result<Evaluation> {
        let reference = self.reference.as_ref().unwrap_or(weights);
        evaluation::evaluate(job, (weights, reference), &mut self.reward, &self.held_out)
    }
}
