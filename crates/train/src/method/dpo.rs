//! Direct preference optimization: `loss = -log σ(β × (margin - the reference's margin))`, where a margin
//! is the chosen answer's log-probability less the rejected one's.

use anyhow::Result;
use candle_core::{Device, Tensor};
use clap::{Args, ValueEnum};
use rlhf_format::PreferenceRow;
use rlhf_models::{Prompt, Stored, Task, Trunk};
use rlhf_ops::{Gradients, Tape, Value, Weights};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::value::RawValue;

use super::{Evaluation, Method, Outline, Sample, Step, Turn};
use crate::batch::{Answers, backpropagate, column, mean, pieces};
use crate::data::Stream;
use crate::job::Job;
use crate::memory::Needs;
use crate::settings::Settings;
use crate::settings::value::{count_or_zero, positive};

#[derive(Args, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub struct DpoSettings {
    /// How closely the model is held to the starting one
    #[arg(long, value_name = "X", default_value_t = 0.1, value_parser = positive)]
    beta: f64,
    /// The loss of a margin
    #[arg(long, default_value = "sigmoid")]
    loss: Loss,
    /// The most tokens in evaluation's greedy answers; 0 generates none
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = count_or_zero)]
    eval_new_tokens: usize,
}

#[derive(Clone, Copy, ValueEnum, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Loss {
    Sigmoid,
}

impl DpoSettings {
    /// Each pair's loss, given how far its margin is above the reference's.
    fn losses(&self, gains: &Tensor) -> candle_core::Result<Tensor> {
        match self.loss {
            Loss::Sigmoid => {
                // log σ(x) is the first entry of the log-softmax of (x, 0).
                let against_zero = Tensor::cat(&[(gains * self.beta)?, gains.zeros_like()?], 1)?;
                candle_nn::ops::log_softmax(&against_zero, 1)?.narrow(1, 0, 1)?.neg()
            }
        }
    }
}

pub struct Dpo {
    rows: Stream,
    reference: Weights,
    held_out: Vec<PreferenceRow>,
    /// The reference's margins on the held-out rows, once known.
    reference_margins: Option<Tensor>,
}

/// One piece of a batch.
struct Pairs {
    answers: Answers,
    count: usize,
    /// For each scored token: its pair, and 1 if it is chosen or -1 if rejected.
    owners: Tensor,
    signs: Tensor,
    trunk: Option<Trunk>,
}

impl Pairs {
    fn all<'a>(
        job: &'a Job,
        weights: &'a Weights,
        rows: &'a [PreferenceRow],
    ) -> impl Iterator<Item = Result<Self>> {
        let tokens =
            |row: &PreferenceRow| row.prompt_ids.len() + row.chosen_ids.len() + row.rejected_ids.len() - 2;
        pieces(rows, job.budget.tokens(), tokens).map(|rows| {
            let (mut answers, mut owners, mut signs) = (Answers::default(), Vec::new(), Vec::new());
            for (pair, row) in (0u32..).zip(rows) {
                answers.push(&row.prompt_ids, &[&row.chosen_ids, &row.rejected_ids]);
                signs.extend(row.chosen_ids.iter().map(|_| 1.0).chain(row.rejected_ids.iter().map(|_| -1.0)));
                owners.resize(signs.len(), pair);
            }
            let trunk = job.model.trunk(weights, &answers.forest)?;
            Ok(Self {
                answers,
                count: rows.len(),
                owners: Tensor::new(owners, &Device::Cpu)?,
                signs: column(signs)?,
                trunk,
            })
        })
    }

    fn log_probs(&self, job: &Job, tape: &mut Tape) -> Result<Value> {
        let states = job.model.states(tape, &self.answers.forest, self.trunk.as_ref(), &self.answers.rows)?;
        job.model.vocabulary(1.0)?.log_probs(tape, &states, &self.answers.targets)
    }

    fn margins(&self, log_probs: &Tensor) -> candle_core::Result<Tensor> {
        column(vec![0.0; self.count])?.index_add(&self.owners, &(log_probs * &self.signs)?, 0)
    }

    fn margins_of(&self, log_probs: &Value) -> Result<Tensor> {
        Ok(self.margins(&log_probs.array().to_tensor()?)?)
    }
}

impl Method for Dpo {
    type Batch = Vec<PreferenceRow>;
    type Plan = ();

    fn task(_: &Settings) -> Task {
        Task::Language(None)
    }

    fn plan(job: &mut Job) -> Result<(Outline, ())> {
        let held_out = job.data.held_out_parts().into_iter().map(|(_, rows)| rows.count()).sum::<usize>();
        let generated = held_out * (job.longest_row.1 + job.settings.dpo.eval_new_tokens);
        let passing_bytes = generated.saturating_mul(job.model.cache_bytes_per_token(job.device.precision()));
        let needs = Needs {
            row_tokens: 2 * job.longest_row.1,
            batch: job.data.largest_batch(job.settings.optimizer.batch_size, 0)?,
            has_reference: true,
            other_bytes: 0,
            passing_bytes,
        };
        Ok((
            Outline {
                steps: job.steps_over_rows(),
                length_detail: String::new(),
                reward: None,
                reads_reference: true,
                needs,
            },
            (),
        ))
    }

    fn start(job: &Job, (): (), weights: &Weights) -> Result<Self> {
        let held_out = job.data.held_out_rows()?;
        Ok(Self {
            rows: job.data.stream(0),
            reference: weights.snapshot()?,
            held_out,
            reference_margins: None,
        })
    }

    fn restore(&mut self, job: &Job, steps: usize, _: &RawValue, _: &Stored) -> Result<()> {
        self.rows = job.data.stream(job.rows_taken(steps));
        Ok(())
    }

    fn next_batch(&mut self, turn: Turn) -> Result<Self::Batch> {
        self.rows.batch(turn.job.settings.optimizer.batch_size)
    }

    fn learn(
        &mut self,
        Turn { job, weights, .. }: Turn,
        rows: &Self::Batch,
        gradients: &mut Gradients,
    ) -> Result<Step> {
        let mut step = Step::default();
        for pairs in Pairs::all(job, weights, rows) {
            let pairs = pairs?;
            let reference = pairs.log_probs(job, &mut Tape::inference(&self.reference))?;
            let mut tape = job.tape(weights);
            let log_probs = pairs.log_probs(job, &mut tape)?;
            let reference = pairs.margins_of(&reference)?;
            step.tokens += pairs.answers.forest.len();
            step.loss += backpropagate(tape, [&log_probs], gradients, |[log_probs]| {
                job.settings.dpo.losses(&(pairs.margins(log_probs)? - reference)?)?.sum_all()?
                    / rows.len() as f64
            })?;
        }
        Ok(step)
    }

    fn evaluate(&mut self, job: &Job, weights: &Weights) -> Result<Evaluation> {
        let margins = |weights| {
            job.budget.fit(|_| {
                let margins = Pairs::all(job, weights, &self.held_out).map(|pairs| {
                    let pairs = pairs?;
                    pairs.margins_of(&pairs.log_probs(job, &mut Tape::inference(weights))?)
                });
                Ok(Tensor::cat(&margins.collect::<Result<Vec<_>>>()?, 0)?)
            })
        };
        let reference = self.reference_margins.clone().map_or_else(|| margins(&self.reference), Ok)?;
        let gains = (margins(weights)? - &reference)?;
        self.reference_margins = Some(reference);
        let losses: Vec<f64> = job.settings.dpo.losses(&gains)?.flatten_all()?.to_vec1()?;
        let rewards: Vec<f64> = (gains * job.settings.dpo.beta)?.flatten_all()?.to_vec1()?;

        let mut samples = Vec::new();
        let mut answers = job.budget.fit(|_| greedy_answers(job, weights, &self.held_out))?.into_iter();
        for row in &self.held_out {
            samples.push(Sample {
                prompt: Some(job.tokenizer.decode(&row.prompt_ids)?),
                completion: job.tokenizer.decode(&answers.next().unwrap_or_default())?,
                target: Some(job.tokenizer.decode(&row.chosen_ids)?),
                ..Sample::default()
            });
        }
        let plain = |text: &str| text.trim().to_lowercase();
        let is_exact =
            |sample: &Sample| sample.target.as_deref().map(plain) == Some(plain(&sample.completion));
        Ok(Evaluation::new(job, samples, |samples, rows| {
            let rewards = rewards[rows.clone()].iter().copied();
            let mut figures = vec![
                ("loss", mean(losses[rows].iter().copied())),
                ("accuracy", mean(rewards.clone().map(|reward| u8::from(reward > 0.0)))),
                ("margin", mean(rewards)),
            ];
            if job.settings.dpo.eval_new_tokens > 0 {
                figures.push(("exact_match", mean(samples.iter().map(|sample| u8::from(is_exact(sample))))));
            }
            figures
        }))
    }
}

fn greedy_answers(job: &Job, weights: &Weights, rows: &[PreferenceRow]) -> Result<Vec<Vec<u32>>> {
    let most = job.settings.dpo.eval_new_tokens;
    if most == 0 {
        return Ok(Vec::new());
    }
    let room = |row: &PreferenceRow| most.min(job.model.room_after(row.prompt_ids.len()));
    let prompts: Vec<_> = rows
        .iter()
        .map(|row| Prompt { tokens: &row.prompt_ids, new_tokens: room(row), seeds: vec![0] })
        .collect();
    job.model.generate(weights, job.greedy(), &prompts, |response| response.tokens())
}
