//! Proximal policy optimization. A round samples responses and scores them; then each step learns from
//! one batch of them, for several passes.

mod advantage;
mod health;
mod loss;
mod rollout;
mod round;
mod settings;

use std::collections::VecDeque;

use anyhow::{Result, ensure};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_pcg::Pcg64;
use rlhf_format::{PromptRow, UsageError};
use rlhf_models::{Response, Stored, Task, Trunk};
use rlhf_ops::{Gradients, Weights};
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

pub use settings::PpoSettings;

use self::advantage::Moments;
use self::health::Health;
use self::rollout::Rollout;
use self::round::Round;
use self::settings::Truncated;
use super::{Evaluation, Kept, Method, Outline, Sample, Step, Turn};
use crate::batch::mean;
use crate::data::Stream;
use crate::job::Job;
use crate::memory::Needs;
use crate::reward::{Exchange, Sum, SumPlan, accuracies};
use crate::settings::Settings;

const DEFAULT_NEW_TOKENS: usize = 512;
const MOST_ROLLOUTS: usize = 1 << 20;
const MOST_PASSES: usize = 1000;

pub struct Ppo {
    prompts: Stream,
    held_out: Vec<PromptRow>,
    reference: Weights,
    reward: Sum,
    state: State,
}

/// All that changes from step to step, the weights aside.
#[derive(Default, Serialize, Deserialize)]
struct State {
    kl_coef: f64,
    scores_seen: Moments,
    health: Health,
    round: Round,
}

impl Ppo {
    fn begin_round(&mut self, Turn { job, weights, logs, .. }: Turn) -> Result<()> {
        let (settings, state) = (&job.settings.ppo, &mut self.state);
        let number = state.round.number + 1;
        let rows = self.prompts.take(settings.rollouts / settings.group_size)?;
        let mut rollouts =
            job.budget.fit(|_| rollout::collect(job, (weights, &self.reference), &rows, number))?;
        let drawn = rollouts.iter().map(|rollout| (&rollout.response_ids[..], rollout.finished));
        let exchanges = Exchange::all(job, (&rows, settings.group_size), drawn)?;
        let scores = self.reward.score(job, &self.reference, &exchanges)?;
        rollouts.iter_mut().zip(&scores.values).for_each(|(rollout, &score)| rollout.score = score);
        advantage::estimate(settings, state.kl_coef, &mut state.scores_seen, &mut rollouts);
        if settings.save_rollouts {
            logs.add_rollouts(rollouts.iter().map(Rollout::line))?;
        }

        let mut order: Vec<usize> = (0..rollouts.len()).collect();
        let mut random = Pcg64::seed_from_u64(job.seed("batches", number));
        let mut batches = VecDeque::new();
        for _ in 0..settings.ppo_epochs {
            if !job.settings.run.no_shuffle {
                order.shuffle(&mut random);
            }
            batches.extend(order.chunks(job.settings.optimizer.batch_size).map(Vec::from));
        }
        let reward_figures = scores
            .figures
            .iter()
            .map(|&(name, value)| (name.into(), value.is_finite().then_some(value)))
            .collect();
        let round = Round {
            number,
            rollouts,
            batches,
            reward_figures,
            cut_inputs: scores.cut_inputs.len(),
            ..Round::default()
        };
        let warnings =
            state.health.check(job, &exchanges, &scores.values, (round.kl(), round.response_length()));
        state.round = Round { warnings, ..round };
        Ok(())
    }

    /// Adapts the KL coefficient for the next round, and lets go of this one's responses.
    fn end_round(&mut self, settings: &PpoSettings) {
        let State { kl_coef, round, .. } = &mut self.state;
        if settings.kl_target > 0.0 {
            let excess = (round.kl() / settings.kl_target - 1.0).clamp(-0.2, 0.2);
            *kl_coef *= 1.0 + excess * settings.rollouts as f64 / settings.kl_horizon as f64;
        }
        *round = Round { number: round.number, ..Round::default() };
    }
}

fn check(settings: &PpoSettings) -> Result<(), UsageError> {
    let PpoSettings { rollouts, group_size, .. } = *settings;
    Err(UsageError(if rollouts > MOST_ROLLOUTS || settings.ppo_epochs > MOST_PASSES {
        format!("the limits are {MOST_ROLLOUTS} for --rollouts and {MOST_PASSES} for --ppo-epochs")
    } else if rollouts % group_size != 0 {
        format!("--rollouts {rollouts} is not a multiple of --group-size {group_size}")
    } else if settings.ignore_eos && settings.truncated != Truncated::Keep {
        "with --ignore-eos every response is cut off, so --truncated must be keep".into()
    } else if settings.kl_target > 0.0 && rollouts >= 5 * settings.kl_horizon {
        format!(
            "--kl-horizon must be over a fifth of --rollouts {rollouts}, or the KL weight could turn negative"
        )
    } else {
        return Ok(());
    }))
}

impl Method for Ppo {
    /// Places in the round's rollouts.
    type Batch = Vec<usize>;
    type Plan = SumPlan;

    fn task(settings: &Settings) -> Task {
        Task::Language(Some(settings.ppo.value_head()))
    }

    fn plan(job: &mut Job) -> Result<(Outline, SumPlan)> {
        check(&job.settings.ppo)?;
        let reward = SumPlan::new(job)?;
        let Settings { run, optimizer, ppo, .. } = &mut job.settings;
        optimizer.batch_size = optimizer.batch_size.min(ppo.rollouts);
        let (shape, (place, longest)) = (job.model.shape(), &job.longest_row);
        let room = job.model.room_after(*longest);
        let new_tokens = *ppo.new_tokens.get_or_insert(room.clamp(1, DEFAULT_NEW_TOKENS));
        ensure!(
            new_tokens <= room,
            "{place} has {longest} tokens, and with {new_tokens} new ones would not fit the model's context of {}; \
             lower --new-tokens, or prepare the data with a smaller --max-length",
            shape.context
        );

        let per_round = ppo.ppo_epochs * ppo.rollouts.div_ceil(optimizer.batch_size);
        if let Some(rounds) = ppo.eval_every_rounds.take() {
            run.eval_every = rounds.saturating_mul(per_round);
        }
        let by_epochs = run
            .epochs
            .map(|epochs| epochs.saturating_mul(job.data.rows()).div_ceil(ppo.rollouts / ppo.group_size));
        let by_rounds =
            by_epochs.into_iter().chain(ppo.rounds).map(|rounds| rounds.saturating_mul(per_round));
        let steps = by_rounds.chain(run.steps).min().unwrap_or(per_round);
        let row_tokens = longest + new_tokens;
        let states_bytes = 2 * ppo.rollouts * row_tokens * shape.width * size_of::<f32>();
        let outline = Outline {
            steps,
            length_detail: format!(" in {} rounds of {} responses", steps.div_ceil(per_round), ppo.rollouts),
            reward: Some(reward.description()),
            reads_reference: reward.reads_reference(),
            needs: Needs {
                row_tokens,
                batch: job.data.largest_batch(optimizer.batch_size, new_tokens)?,
                has_reference: true,
                other_bytes: reward.bytes() + states_bytes,
                passing_bytes: ppo.rollouts
                    * row_tokens
                    * job.model.cache_bytes_per_token(job.device.precision()),
            },
        };
        Ok((outline, reward))
    }

    fn start(job: &Job, reward: SumPlan, weights: &Weights) -> Result<Self> {
        Ok(Self {
            prompts: job.data.stream(0),
            held_out: job.data.held_out_rows()?,
            reference: weights.snapshot()?,
            reward: reward.start(job.device)?,
            state: State { kl_coef: job.settings.ppo.kl_coef, ..State::default() },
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

    fn restore(&mut self, job: &Job, _: usize, state: &RawValue, arrays: &Stored) -> Result<()> {
        self.state = serde_json::from_str(state.get())?;
        for (place, rollout) in self.state.round.rollouts.iter_mut().enumerate() {
            rollout.trunk = Trunk::read(arrays, &format!("trunk:{place}"), job.device)?;
        }
        let settings = &job.settings.ppo;
        self.prompts = job.data.stream(self.state.round.number * (settings.rollouts / settings.group_size));
        Ok(())
    }

    fn next_batch(&mut self, turn: Turn) -> Result<Self::Batch> {
        if self.state.round.batches.is_empty() {
            self.begin_round(turn)?;
        }
        Ok(self.state.round.batches[0].clone())
    }

    fn learn(&mut self, turn: Turn, places: &Self::Batch, gradients: &mut Gradients) -> Result<Step> {
        let State { kl_coef, round, .. } = &mut self.state;
        let batch: Vec<_> =
            places.iter().map(|&place| &round.rollouts[place]).filter(|rollout| rollout.is_learned).collect();
        let learned = loss::add_gradient(turn.job, turn.weights, &batch, gradients)?;
        round.learned_tokens += learned.response_tokens;
        round.clipped_tokens += learned.clipped;
        let max_ratio = turn.job.settings.ppo.max_ratio;
        let is_declined = max_ratio > 0.0 && learned.mean_ratio > max_ratio;
        round.declined_batches += usize::from(is_declined);
        round.batches.pop_front();
        let (headline, warnings, has_ended) =
            (round.headline(), std::mem::take(&mut round.warnings), round.batches.is_empty());
        let round = (has_ended || turn.is_last).then(|| round.figures(*kl_coef));
        if has_ended {
            self.end_round(&turn.job.settings.ppo);
        }
        Ok(Step { loss: learned.loss, tokens: learned.tokens, is_declined, headline, round, warnings })
    }

    /// Every evaluation draws the same random numbers, so that only the model differs.
    fn evaluate(&mut self, job: &Job, weights: &Weights) -> Result<Evaluation> {
        let responses = job.budget.fit(|_| {
            let drawing = (job.settings.ppo.evaluation_sampler(job.greedy()), "evaluation");
            let keep = |response: Response| (response.tokens(), response.finished);
            rollout::sample(job, weights, (&self.held_out, 1), drawing, keep)
        })?;
        let drawn = responses.iter().map(|(tokens, finished)| (&tokens[..], *finished));
        let exchanges = Exchange::all(job, (&self.held_out, 1), drawn)?;
        let scores = self.reward.score(job, &self.reference, &exchanges)?;

        let sample = |(exchange, &score): (&Exchange, &f64)| Sample {
            prompt: Some(exchange.prompt.clone()),
            completion: exchange.response.clone(),
            reward: Some(score),
            target: exchange.row.target.clone(),
            ..Sample::default()
        };
        let samples = exchanges.iter().zip(&scores.values).map(sample).collect();
        let mut evaluation = Evaluation::new(job, samples, |_, rows| {
            let mut figures = vec![("reward", mean(scores.values[rows.clone()].iter().copied()))];
            if !job.data.has_control() {
                figures.extend(accuracies(&exchanges[rows.clone()]));
            }
            figures.push((
                "response_length",
                mean(responses[rows].iter().map(|(tokens, _)| tokens.len() as f64)),
            ));
            figures
        });
        evaluation.figures.splice(1..1, scores.figures);
        Ok(evaluation)
    }
}
