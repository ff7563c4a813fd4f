//! Supervised fine-tuning: cross-entropy, averaged over the batch's labelled tokens.

use anyhow::Result;
use rlhf_format::LabelledRow;
use rlhf_models::Task;
use rlhf_ops::{Gradients, Tape, Weights};

use super::offline::Objective;
use super::{Evaluation, greedy};
use crate::batch::{Answers, Mean, backpropagate, pieces};
use crate::cluster;
use crate::job::Job;
use crate::memory::Needs;

pub struct Sft;

/// Nothing predicts a row's first token.
fn learned(row: &LabelledRow) -> impl DoubleEndedIterator<Item = (usize, u32)> {
    row.labelled().filter(|&(place, _)| place > 0)
}

fn answers(rows: &[LabelledRow]) -> Answers {
    let mut answers = Answers::default();
    rows.iter().for_each(|row| answers.push_labelled(&row.input_ids, &Vec::from_iter(learned(row))));
    answers
}

/// Each row's, over its learned tokens.
fn mean_log_probs(job: &Job, weights: &Weights, rows: &[LabelledRow]) -> Result<Vec<Mean>> {
    let all = pieces(rows, job.budget.tokens(), |row| Sft::tokens(job, row)).map(answers);
    let of_piece = |answers: Answers| {
        answers.log_probs(&job.model, &mut Tape::inference(weights), None)?.array().to_vec()
    };
    let log_probs: Vec<_> =
        all.filter(|answers| !answers.targets.is_empty()).map(of_piece).collect::<Result<_>>()?;
    let mut log_probs = log_probs.into_iter().flatten();
    Ok(rows.iter().map(|row| Mean::of(log_probs.by_ref().take(learned(row).count()))).collect())
}

impl Objective for Sft {
    type Row = LabelledRow;
    const TASK: Task = Task::Language(None);

    fn plan(job: &mut Job, needs: Needs) -> Result<Needs> {
        Ok(Needs { passing_bytes: greedy::cache_bytes(job), ..needs })
    }

    fn start(_: &Job, _: &Weights) -> Result<Self> {
        Ok(Self)
    }

    fn tokens(_: &Job, row: &LabelledRow) -> usize {
        learned(row).next_back().map_or(0, |(place, _)| place)
    }

    fn learn(
        &self,
        job: &Job,
        weights: &Weights,
        (piece, batch): (&[LabelledRow], &[LabelledRow]),
        gradients: &mut Gradients,
    ) -> Result<(f64, usize)> {
        let (answers, count) = (answers(piece), batch.iter().flat_map(learned).count() as f64);
        if answers.targets.is_empty() {
            return Ok((0.0, 0));
        }
        let mut tape = job.tape(weights);
        let log_probs = answers.log_probs(&job.model, &mut tape, None)?;
        let loss = backpropagate(tape, [&log_probs], gradients, |[log_probs]| log_probs.sum_all()? / -count)?;
        Ok((loss, answers.forest.len()))
    }

    fn evaluate(&mut self, job: &Job, weights: &Weights, rows: &[LabelledRow]) -> Result<Evaluation> {
        let of_own = |own: &[_]| job.budget.fit(|_| mean_log_probs(job, weights, own));
        let means = cluster::map(rows, |row| Self::tokens(job, row), of_own)?;
        let samples =
            greedy::samples(job, weights, &Vec::from_iter(rows.iter().map(LabelledRow::last_exchange)))?;
        Ok(Evaluation::new(job, samples, |samples, own| {
            let loss = -means[own].iter().copied().fold(Mean::default(), Mean::with).value();
            [("loss", loss), ("perplexity", loss.exp())]
                .into_iter()
                .chain(greedy::exact_match(job, samples))
                .collect()
        }))
    }
}
