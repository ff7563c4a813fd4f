//! Proximal policy optimization. A round samples responses and scores them; then each step learns from
//! one batch of them, for several passes.

mod advantage;
mod loss;
mod rollout;
mod settings;

use std::collections::VecDeque;

use anyhow::{Result, ensure};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_pcg::Pcg64;
use rlhf_format::{PromptRow, UsageError};
use rlhf_models::Task;
use rlhf_ops::{Gradients, Weights};

pub use settings::PpoSettings;

use self::advantage::Moments;
use self::rollout::Rollout;
use self::settings::Truncated;
use super::{Evaluation, Figures, Method, Outline, Sample, Step, Turn};
use crate::batch::mean;
use crate::data::Stream;
use crate::job::Job;
use crate::memory::Needs;
use crate::reward::Reward;
use crate::settings::Settings;

const DEFAULT_NEW_TOKENS: usize = 512;
const MOST_ROLLOUTS: usize = 1 << 20;
const MOST_PASSES: usize = 1000;

pub struct Ppo {
    prompts: Stream,
    held_out: Vec<PromptRow>,
    reference: Weights,
    reward: Box<dyn Reward>,
    kl_coef: f64,
    scores_seen: Moments,
    round: Round,
}

#[derive(Default)]
struct Round {
    /// From 1.
    number: usize,
    rollouts: Vec<Rollout>,
    /// The batches still to learn from, as places in `rollouts`.
    batches: VecDeque<Vec<usize>>,
    cut_reward_inputs: usize,
    learned_tokens: usize,
    clipped_tokens: f64,
}

impl Round {
    fn mean(&self, of: impl Fn(&Rollout) -> f64) -> f64 {
        mean(self.rollouts.iter().map(of))
    }

    /// Summed over each response.
    fn kl(&self) -> f64 {
        self.mean(|rollout| rollout.tokens.iter().map(|token| token.kl).sum())
    }

    fn headline(&self) -> Figures {
        vec![("reward", self.mean(|rollout| rollout.score)), ("kl", self.kl())]
    }
}

impl Ppo {
    fn begin_round(&mut self, Turn { job, weights, folder, .. }: Turn) -> Result<()> {
        let settings = &job.settings.ppo;
        let number = std::mem::take(&mut self.round).number + 1;
        let rows = self.prompts.take(settings.rollouts / settings.group_size)?;
        let (mut rollouts, cut_reward_inputs) =
            rollout::collect(job, (weights, &self.reference), &*self.reward, &rows, number)?;
        advantage::estimate(settings, self.kl_coef, &mut self.scores_seen, &mut rollouts);
        if settings.save_rollouts {
            folder.append("rollouts.jsonl", &rollouts)?;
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
        self.round = Round { number, rollouts, batches, cut_reward_inputs, ..Round::default() };
        Ok(())
    }

    /// Gives the round's figures, and adapts the KL coefficient for the next.
    fn end_round(&mut self, settings: &PpoSettings) -> Figures {
        let round = &self.round;
        let tokens = round.rollouts.iter().flat_map(|rollout| &rollout.tokens);
        let details = [
            ("kl_coef", self.kl_coef),
            ("entropy", mean(tokens.map(|token| token.entropy))),
            ("clip_fraction", round.clipped_tokens / round.learned_tokens.max(1) as f64),
            ("response_length", round.mean(|rollout| rollout.tokens.len() as f64)),
            ("cut_off", round.mean(|rollout| f64::from(!rollout.finished))),
            ("reward_input_cut", round.cut_reward_inputs as f64 / round.rollouts.len() as f64),
        ];
        if settings.kl_target > 0.0 {
            let excess = (round.kl() / settings.kl_target - 1.0).clamp(-0.2, 0.2);
            self.kl_coef *= 1.0 + excess * settings.rollouts as f64 / settings.kl_horizon as f64;
        }
        [&[("round", round.number as f64)], &round.headline()[..], &details].concat()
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
    fn task(settings: &Settings) -> Task {
        Task::Language(Some(settings.ppo.value_head()))
    }

    fn plan(job: &mut Job) -> Result<Outline> {
        let Settings { run, optimizer, ppo, reward, .. } = &mut job.settings;
        check(ppo)?;
        optimizer.batch_size = optimizer.batch_size.min(ppo.rollouts);
        let (shape, (place, longest)) = (job.model.shape(), &job.longest_row);
        let room = shape.context - longest;
        let new_tokens = *ppo.new_tokens.get_or_insert(room.clamp(1, DEFAULT_NEW_TOKENS));
        ensure!(
            new_tokens <= room,
            "{place} has {longest} tokens, and with {new_tokens} new ones would not fit the model's context of {}; \
             lower --new-tokens, or prepare the data with a smaller --max-length",
            shape.context
        );
        let reward = reward.plan()?;

        let per_round = ppo.ppo_epochs * ppo.rollouts.div_ceil(optimizer.batch_size);
        let by_epochs = run
            .epochs
            .map(|epochs| epochs.saturating_mul(job.data.rows()).div_ceil(ppo.rollouts / ppo.group_size));
        let by_rounds =
            by_epochs.into_iter().chain(ppo.rounds).map(|rounds| rounds.saturating_mul(per_round));
        let steps = by_rounds.chain(run.steps).min().unwrap_or(per_round);
        let row_tokens = longest + new_tokens;
        let states_bytes = 2 * ppo.rollouts * row_tokens * shape.width * size_of::<f32>();
        Ok(Outline {
            steps,
            length_detail: format!(" in {} rounds of {} responses", steps.div_ceil(per_round), ppo.rollouts),
            reward: Some(reward.description),
            needs: Needs {
                row_tokens,
                has_reference: true,
                other_bytes: reward.bytes + states_bytes,
                passing_bytes: shape.cache_bytes(ppo.rollouts * row_tokens),
            },
        })
    }

    fn start(job: &Job, weights: &Weights) -> Result<Self> {
        Ok(Self {
            prompts: job.data.stream(),
            held_out: job.data.held_out_rows()?,
            reference: weights.clone(),
            reward: job.settings.reward.load()?,
            kl_coef: job.settings.ppo.kl_coef,
            scores_seen: Moments::default(),
            round: Round::default(),
        })
    }

    fn step(&mut self, turn: Turn, gradients: &mut Gradients) -> Result<Step> {
        if self.round.batches.is_empty() {
            self.begin_round(turn)?;
        }
        let round = &mut self.round;
        let places = round.batches.pop_front().unwrap_or_default();
        let batch: Vec<_> =
            places.iter().map(|&place| &round.rollouts[place]).filter(|rollout| rollout.is_learned).collect();
        let learned = loss::add_gradient(turn.job, turn.weights, &batch, gradients)?;
        round.learned_tokens += learned.response_tokens;
        round.clipped_tokens += learned.clipped;
        let (headline, has_ended) = (round.headline(), round.batches.is_empty() || turn.is_last);
        let round = has_ended.then(|| self.end_round(&turn.job.settings.ppo));
        Ok(Step { loss: learned.loss, tokens: learned.tokens, headline, round })
    }

    /// Every evaluation draws the same random numbers, so that only the model differs.
    fn evaluate(&mut self, job: &Job, weights: &Weights) -> Result<Evaluation> {
        let responses =
            rollout::sample(job, weights, (&self.held_out, 1), "evaluation", |response| response.tokens())?;
        let pairs = || self.held_out.iter().zip(&responses);
        let scores = rollout::score(
            job,
            &*self.reward,
            pairs().map(|(row, response)| [&row.prompt_ids[..], response]),
        )?;
        let mut samples = Vec::new();
        for ((row, response), &score) in pairs().zip(&scores.values) {
            samples.push(Sample {
                prompt: Some(row.prompt.clone().map_or_else(|| job.tokenizer.decode(&row.prompt_ids), Ok)?),
                completion: job.tokenizer.decode(response)?,
                reward: Some(score),
                target: row.target.clone(),
                ..Sample::default()
            });
        }
        let lengths = responses.iter().map(|response| response.len() as f64);
        Ok(Evaluation {
            figures: vec![("reward", mean(scores.values)), ("response_length", mean(lengths))],
            samples,
        })
    }
}
