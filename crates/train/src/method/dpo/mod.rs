//! Direct preference optimization and its variants: a loss of how much likelier the chosen answer has
//! become than the rejected one.

mod loss;

use anyhow::Result;
use candle_core::{Device, Tensor};
use rlhf_format::PreferenceRow;
use rlhf_models::{Task, Trunk};
use rlhf_ops::{Gradients, Tape, Weights};

pub use self::loss::DpoSettings;
use self::loss::Sides;
use super::offline::Objective;
use super::{Evaluation, greedy};
use crate::batch::{Answers, backpropagate, column, mean, pieces};
use crate::cluster;
use crate::job::Job;
use crate::memory::Needs;

pub struct Dpo {
    reference: Option<Weights>,
    /// Its sums on the held-out rows, once known.
    reference_sums: Option<Tensor>,
}

/// One piece of a batch.
struct Pairs<'a> {
    rows: &'a [PreferenceRow],
    answers: Answers,
    /// For each scored token, its place in [`Self::sums`].
    owners: Tensor,
    trunk: Option<Trunk>,
}

/// The tokens that are scored in the chosen answer, the rejected one and the prompt.
fn scored(job: &Job, row: &PreferenceRow) -> [usize; 3] {
    let has_prompt = job.settings.dpo.learns_prompt() && job.model.start_token().is_none();
    [row.chosen_ids.len(), row.rejected_ids.len(), if has_prompt { row.prompt_ids.len() - 1 } else { 0 }]
}

impl<'a> Pairs<'a> {
    fn new(job: &Job, weights: &Weights, rows: &'a [PreferenceRow]) -> Result<Self> {
        let mut answers = Answers::default();
        for row in rows {
            let start = answers.forest.len() as u32;
            answers.push(&row.prompt_ids, &[&row.chosen_ids, &row.rejected_ids]);
            let [.., of_prompt] = scored(job, row);
            answers.rows.extend((start..).take(of_prompt));
            answers.targets.extend(&row.prompt_ids[1..][..of_prompt]);
        }
        let counts = (0u32..).zip(rows.iter().flat_map(|row| scored(job, row)));
        let owners = Tensor::from_iter(counts.flat_map(|(owner, count)| vec![owner; count]), &Device::Cpu)?;
        Ok(Self { rows, owners, trunk: job.model.trunk(weights, &answers.forest)?, answers })
    }

    /// `[pairs, 3]`: the log-probabilities of the tokens that are [`scored`].
    fn sums(&self, log_probs: &Tensor) -> candle_core::Result<Tensor> {
        column(vec![0.0; 3 * self.rows.len()])?.index_add(&self.owners, log_probs, 0)?.reshape(((), 3))
    }

    fn sums_under(&self, job: &Job, weights: &Weights) -> Result<Tensor> {
        let log_probs =
            self.answers.log_probs(&job.model, &mut Tape::inference(weights), self.trunk.as_ref())?;
        Ok(self.sums(&log_probs.array().to_tensor()?)?)
    }
}

/// For each row: its pair's loss, its margin, and its part of the cross-entropy's sum.
fn terms(
    job: &Job,
    rows: &[PreferenceRow],
    sums: &Tensor,
    reference: Option<&Tensor>,
) -> candle_core::Result<[Tensor; 3]> {
    let lengths = rows.iter().flat_map(|row| [row.chosen_ids.len() as f64, row.rejected_ids.len() as f64]);
    let sides = Sides {
        log_probs: sums.narrow(1, 0, 2)?,
        reference: reference.map(|sums| sums.narrow(1, 0, 2)).transpose()?,
        lengths: column(lengths)?.reshape(((), 2))?,
    };
    let (losses, margins) = job.settings.dpo.losses_and_margins(&sides)?;
    Ok([losses, margins, (sums.narrow(1, 0, 1)? + sums.narrow(1, 2, 1)?)?.neg()?])
}

/// What the sum of the rows' cross-entropy is multiplied by.
fn sft_share(job: &Job, rows: &[PreferenceRow]) -> f64 {
    let learned = rows.iter().map(|row| scored(job, row)).map(|[chosen, _, prompt]| chosen + prompt);
    job.settings.dpo.sft_weight() / learned.sum::<usize>() as f64
}

impl Objective for Dpo {
    type Row = PreferenceRow;
    const TASK: Task = Task::Language(None);

    fn plan(job: &mut Job, needs: Needs) -> Result<Needs> {
        let settings = &job.settings.dpo;
        settings.check()?;
        Ok(Needs {
            row_tokens: 2 * needs.row_tokens,
            batch: (needs.batch.0, if settings.learns_prompt() { 1.0 } else { needs.batch.1 }),
            has_reference: settings.needs_reference(),
            passing_bytes: greedy::cache_bytes(job),
            ..needs
        })
    }

    fn start(job: &Job, weights: &Weights) -> Result<Self> {
        let reference = job.settings.dpo.needs_reference().then(|| weights.snapshot()).transpose()?;
        Ok(Self { reference, reference_sums: None })
    }

    fn tokens(_: &Job, row: &PreferenceRow) -> usize {
        row.prompt_ids.len() + row.chosen_ids.len() + row.rejected_ids.len() - 2
    }

    fn learn(
        &self,
        job: &Job,
        weights: &Weights,
        (piece, batch): (&[PreferenceRow], &[PreferenceRow]),
        gradients: &mut Gradients,
    ) -> Result<(f64, usize)> {
        let pairs = Pairs::new(job, weights, piece)?;
        let reference =
            self.reference.as_ref().map(|reference| pairs.sums_under(job, reference)).transpose()?;
        let mut tape = job.tape(weights);
        let log_probs = pairs.answers.log_probs(&job.model, &mut tape, pairs.trunk.as_ref())?;
        let loss = backpropagate(tape, [&log_probs], gradients, |[log_probs]| {
            let [losses, _, surprise] = terms(job, piece, &pairs.sums(log_probs)?, reference.as_ref())?;
            (losses.sum_all()? / batch.len() as f64)? + (surprise.sum_all()? * sft_share(job, batch))?
        })?;
        Ok((loss, pairs.answers.forest.len()))
    }

    fn evaluate(&mut self, job: &Job, weights: &Weights, rows: &[PreferenceRow]) -> Result<Evaluation> {
        let tokens = |row: &PreferenceRow| Self::tokens(job, row);
        let sums = |weights| {
            let of_own = |own: &[_]| {
                let of_piece = |piece| Pairs::new(job, weights, piece)?.sums_under(job, weights);
                let sums: Vec<_> =
                    job.budget.fit(|_| pieces(own, job.budget.tokens(), tokens).map(of_piece).collect())?;
                Ok(Tensor::cat(&sums, 0)?.to_vec2::<f64>()?)
            };
            anyhow::Ok(Tensor::new(cluster::map(rows, tokens, of_own)?, &Device::Cpu)?)
        };
        if self.reference_sums.is_none() {
            self.reference_sums = self.reference.as_ref().map(sums).transpose()?;
        }
        let terms = Tensor::cat(&terms(job, rows, &sums(weights)?, self.reference_sums.as_ref())?, 1)?
            .to_vec2::<f64>()?;
        let exchanges = Vec::from_iter(rows.iter().map(|row| (&row.prompt_ids[..], &row.chosen_ids[..])));
        Ok(Evaluation::new(job, greedy::samples(job, weights, &exchanges)?, |samples, own| {
            let [losses, margins, surprise] =
                [0, 1, 2].map(|term| terms[own.clone()].iter().map(move |row| row[term]));
            let figures = [
                ("loss", mean(losses) + surprise.sum::<f64>() * sft_share(job, &rows[own.clone()])),
                ("accuracy", mean(margins.clone().map(|margin| margin > 0.0))),
                ("margin", mean(margins)),
            ];
            figures.into_iter().chain(greedy::exact_match(job, samples)).collect()
        }))
    }
}
